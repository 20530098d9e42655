"""No credential in a URI reaches anything that is written or printed."""

import io
import json
import sys
import tempfile
import zipfile

import pytest
import yaml

from rllib_masked_trading import Experiment, load_bars
from rllib_masked_trading.cli import main
from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.settings import parse_overrides
from rllib_masked_trading.workflows.submit import bundle
from rllib_masked_trading.workflows.sweep.settings import Sweep
from tests.evaluation.markets import SMALL, SOURCE
from tests.s3 import s3_server

SECRET = "hunter2"
REMOTE = """
import gymnasium, torch
def make(config): return gymnasium.make("Taxi-v3")
class Net(torch.nn.Linear):
    def __init__(self, space, outputs, start=None): super().__init__(space.shape[0], outputs)
"""


@pytest.mark.parametrize(
    ("uri", "clean"),
    [
        ("s3://me:a/b+c@d@bucket/x?region=eu", "s3://bucket/x?region=eu"),
        ("s3:/me:pw@bucket/x", "s3:/bucket/x"),
        ("s3://bucket/x?Session_Token=t&scheme=http", "s3://bucket/x?scheme=http"),
        ("abfs://account:a2V5==@host/box", "abfs://host/box"),
        ("abfs://box@account/x?sv=2024&sp=r&sig=abc%3D&enable_tls=1", None),
        ("https://ghp_token@host/x?X-Amz-Credential=a&X-Amz-Signature=b&v=1", "https://host/x?v=1"),
        ("cannot read 'gs://b/x?token=t': no", "cannot read 'gs://b/x?': no"),
        ("gs://anonymous@bucket/x", "gs://anonymous@bucket/x"),
        ("http://127.0.0.1:8265 wrote to me@host", "http://127.0.0.1:8265 wrote to me@host"),
        ("synthetic:planted?seed=1", "synthetic:planted?seed=1"),
    ],
)
def test_only_credentials_are_taken_out(uri, clean):
    assert without_credentials(uri) == (clean or "abfs://box@account/x?enable_tls=1")


@pytest.fixture(scope="module")
def s3():
    with pytest.MonkeyPatch.context() as patch, s3_server(patch) as s3:
        with s3.filesystem.open_output_stream("bucket/bars.csv") as stream:
            stream.write(load_bars(SOURCE).to_csv(index=False).encode())
        yield s3


@pytest.fixture
def uri(s3):
    return lambda path: s3.uri(f"key:{SECRET}@{path}")


@pytest.fixture
def command(tmp_path, monkeypatch, capfd, caplog):
    """Runs the command line, and checks all that it printed, logged and wrote in its folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)  # `main` replaces it

    def run(*arguments):
        typed = set(tmp_path.rglob("*"))
        monkeypatch.setattr(sys, "argv", ["masked-trading", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        output = "".join(capfd.readouterr()) + caplog.text
        assert SECRET not in output
        for path in set(tmp_path.rglob("*")) - typed:
            assert SECRET not in str(path)
            assert path.is_dir() or SECRET.encode() not in path.read_bytes(), path
        return stop.value.code, output

    return run


MISTAKES = [
    "inspect {missing}",
    "inspect {unparsed}",
    "inspect {bars} --set data.columns=absent",
    "inspect {bars} {bars}",
    "inspect sample:sp500 --set {bars}",
    "inspect sample:sp500 --set data.window={bars}",
    "inspect sample:sp500 --set data.window=[" + "1," * 20 + "{plain}]",
    "inspect sample:sp500 --set data.source=[[{plain}",
    "init {missing}",
    "init {bars} --out {missing}",
    "train {missing}",
    "train {plain} --resume",
    "train sp500 --out {unparsed}",
    "train sp500 --set data.source={missing}",
    "tune {missing}",
    "walk-forward sp500 --out {missing}",
    "backtest {missing} --out x",
    "backtest sp500 --targets {missing} --out x",
    "compare {missing} {plain}",
    "compare {plain} {plain}",
    "serve {missing}",
    "export {missing}",
    "submit --address http://me:hunter2@127.0.0.1:9 -- train sp500",
    "submit --address http://127.0.0.1:9 -- train sp500 {missing}",
    "fetch job --address http://127.0.0.1:9 --out {missing}",
]


@pytest.mark.parametrize("line", MISTAKES)
@pytest.mark.slow
def test_no_error_shows_them(command, uri, line):
    uris = {
        "bars": uri("bucket/bars.csv"),
        "missing": uri("no-bucket/x"),
        "unparsed": uri("bucket/x").replace("key:", "key:a/"),
        "plain": f"s4://key:{SECRET}@bucket-with-a-long-name",
    }
    status, output = command(*line.format(**uris).split())
    assert status == 2 and "error" in output.lower()


@pytest.mark.slow
def test_settings_neither_show_nor_save_them(command, uri, s3):
    source = uri("bucket/bars.csv")
    assert command("init", source)[0] == command("inspect", source, "--json")[0] == 0
    assert Experiment.load("experiment.yaml").data.source == s3.uri("bucket/bars.csv")
    experiment = Experiment.load(SMALL, {"data.source": source, "data.context.index": source})
    assert SECRET not in f"{experiment} {experiment!r} {experiment.flat()}"
    assert experiment.with_overrides({"run.seed": 1}).data.source == source


@pytest.mark.parametrize(
    "line",
    [
        "train sp500 --set=data.source={uri} --out={uri}",
        "train sp500 --set=data.source={uri} --out=earlier --resume",
        "walk-forward sp500 --set=data.context.index={uri}",
        "tune quick --set=data.source={uri} --set=data.context.index={uri}",
        "tune env.yaml",
    ],
)
def test_a_jobs_archive_has_none_and_its_private_arguments_restore_them(
    line, tmp_path, monkeypatch
):
    uri = f"s3://key:{SECRET}@bucket/bars?region=eu"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "earlier").mkdir()
    (tmp_path / "earlier/experiment.yaml").write_text(f"data: {{source: '{uri}'}}")
    (tmp_path / "remote.py").write_text(REMOTE)
    space = {"algorithm.network_options.start": {"choice": [uri, "none"]}}
    sweep = {"experiment": "e.yaml", "set": {"algorithm.network": "remote:Net"}, "space": space}
    env = {"name": "remote:make", "config": {"logs": {"a.b": [uri]}}}
    (tmp_path / "env.yaml").write_text(json.dumps(sweep))
    (tmp_path / "e.yaml").write_text(json.dumps({"env": env}))
    monkeypatch.setattr(sys, "path", [*sys.path])

    def meaning(job):
        overrides = parse_overrides(job.overrides)
        sweep = Sweep.load(job.file, overrides) if job.name == "tune" else None
        experiment = sweep.experiment if sweep else Experiment.load(job.file, overrides)
        return experiment.model_dump(), sweep and sweep.settings.space, job.out

    typed = bundle.parse_command(line.format(uri=uri).split())
    expected, private = meaning(typed), bundle.private_arguments(typed)
    local = None if typed.out == uri else tmp_path / "earlier"
    with zipfile.ZipFile(io.BytesIO(bundle.job_archive(typed, local))) as files:
        assert not [name for name in files.namelist() if SECRET.encode() in files.read(name)]
        files.extractall("job")
    monkeypatch.chdir("job")
    arguments = json.loads((tmp_path / "job/arguments.json").read_text())["arguments"]
    out = ["--out=earlier"] * typed.resume
    assert meaning(bundle.parse_command([*arguments, *private, *out])) == expected


def test_no_run_sweep_or_report_holds_them(ray_cluster, command, uri, s3, tmp_path, monkeypatch):
    # Temporary folders stay to be searched, as they would after `kill -9`.
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(tempfile.TemporaryDirectory, "_rmtree", lambda *_, **__: None)
    monkeypatch.setattr(sys, "path", [*sys.path])
    (tmp_path / "remote.py").write_text(REMOTE)
    data = SMALL["data"] | {"source": uri("bucket/bars.csv")}
    (tmp_path / "e.yaml").write_text(yaml.safe_dump(SMALL | {"data": data}))
    sweep = {"experiment": "e.yaml", "trials": 1, "set": {"algorithm.network": "remote:Net"}}
    sweep["space"] = {"algorithm.network_options.start": {"choice": [uri("bucket/weights")]}}
    (tmp_path / "s.yaml").write_text(yaml.safe_dump(sweep))
    run = uri("bucket/run")
    for arguments in (
        ("train", "e.yaml", "--out", run),
        ("train", "e.yaml", "--out", run, "--resume", "--set", "run.steps=5120"),
        ("backtest", run, "--data", data["source"], "--out", "report"),
        ("compare", run, run, "report", "--out", "compared"),
        ("tune", "s.yaml", "--out", "sweep"),
        ("tune", "sweep/sweep.yaml", "--out", "sweep", "--resume"),
        ("walk-forward", "e.yaml", "--set", "walk_forward={folds: 2, seeds: 1}", "--out", "walk"),
    ):
        status, output = command(*arguments)
        assert status == 0, output
    names = s3.files("bucket/run")
    assert "experiment.yaml" in names
    for name in names:
        assert SECRET.encode() not in s3.filesystem.open_input_file(f"bucket/run/{name}").read()
