import pickle
from pathlib import Path

import pytest

from rllib_masked_trading import Experiment, UserError
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.experiment import BUNDLED
from rllib_masked_trading.settings import parse_overrides

CLEAN = """\
data:
  source: bars.csv
rules:
  stop_loss: 0.02
  trading_hours: [09:30, 16:00]
algorithm:
  lr: 1e-4
run:
  steps: 1_000
"""


def load(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "e.yaml").write_bytes(text.encode(encoding))
    return Experiment.load(tmp_path / "e.yaml", **options)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN.replace("\n", "\r\n"), "utf-8-sig"),
        (CLEAN, "utf-16"),
        (
            "---\n# a title\n\n" + CLEAN.replace("  ", "    ") + "reward:\n  # clamp: true\n",
            "utf-8",
        ),
        (CLEAN.replace("1_000", "1e3").replace("0.02", '"0.02"'), "utf-8"),
    ],
)
def test_a_file_reads_alike_however_it_was_saved(tmp_path, text, encoding):
    experiment = load(tmp_path, text, encoding)
    assert experiment.rules.trading_hours == ("09:30", "16:00")
    assert (experiment.rules.stop_loss, experiment.algorithm.lr) == (0.02, 1e-4)
    assert experiment.run.steps == 1000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            CLEAN.replace("stop_loss", "stoploss"),
            "unknown key 'stoploss'; did you mean 'stop_loss'",
        ),
        (CLEAN.replace("stop_loss", "STOP_LOSS"), "did you mean 'stop_loss'"),
        (CLEAN.replace("lr:", "learning_rate:"), "did you mean 'lr'"),
        (CLEAN + "reward: clamp\n", r"reward: this is a section; .* reward\.KEY=VALUE"),
        (CLEAN + "stop_loss: 0.1\n", "did you mean 'rules.stop_loss'"),
        (CLEAN.replace("0.02", "2"), "rules.stop_loss: Input should be less than 1"),
        (CLEAN.replace("0.02", "0,02"), "rules.stop_loss: .* not '0,02'"),
        (CLEAN.replace("1e-4", ".nan"), "algorithm.lr: Input should be a finite number"),
        (CLEAN.replace("1_000", "yes"), "run.steps: .*not True"),
        (CLEAN + "rules: {}\n", "'rules' is given twice"),
        (CLEAN + "account: {positions: [-1, 1]}\n", "0 must be among the levels"),
        (CLEAN.replace("  lr", "\tlr"), "not valid YAML"),
        ("run: {steps: 5}", "data: Field required"),
        ("", "must be a YAML file of `key: value`"),
        ("a: " + "[" * 100 + "]" * 100, "nested more than 20 levels"),
        ("a: &a [1]\nb: [*a, *a]", "an alias may repeat one value only"),
        ("#" * (1 << 20) + "\n", "over 1 MiB"),
    ],
    ids=range(17),
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_a_path_counts_from_its_file_and_an_override_from_the_working_directory(tmp_path):
    assert load(tmp_path, CLEAN).data.source == str(tmp_path / "bars.csv")
    moved = load(tmp_path, CLEAN, overrides={"data.source": "other.csv"})
    assert moved.data.source == str(Path.cwd() / "other.csv")


def test_set_reads_yaml_values():
    given = ["algorithm.hidden=[8, 4]", "rules.stop_loss=null", "data.source=synthetic:planted?a=1"]
    assert list(parse_overrides(given).values()) == [[8, 4], None, "synthetic:planted?a=1"]
    with pytest.raises(UserError, match=r"--set takes key\.path=value"):
        parse_overrides(["run.seed"])


def test_changing_the_algorithm_changes_the_defaults_that_were_not_set():
    experiment = Experiment.load("sp500", {"algorithm.lr": 0.5})
    algorithm = experiment.with_overrides({"algorithm.name": "dqn"}).algorithm
    assert (algorithm.lr, algorithm.rollout_length) == (0.5, 4)


@pytest.mark.parametrize("path", sorted(BUNDLED.glob("*.yaml")), ids=lambda path: path.stem)
def test_a_bundled_experiment_survives_saving(path, tmp_path):
    Experiment.load(path.stem).save(tmp_path / "saved.yaml")
    saved = Experiment.load(tmp_path / "saved.yaml")
    assert saved.model_dump() == Experiment.load(path.stem).model_dump()


def test_what_goes_into_a_policy_has_no_credentials():
    source = "s3://me:p%2Fs@s@bucket/bars?secret_key=x&scheme=http&endpoint_override=host:9000"
    shared = DataSettings(source=source).shareable()["source"]
    assert shared == "s3://bucket/bars?scheme=http&endpoint_override=host:9000"


def test_a_pickle_from_before_a_key_existed_gets_its_default():
    old = Experiment.load("sp500", {"rules.stop_loss": 0.1})
    del old.rules.__dict__["cooldown_bars"]
    rules = pickle.loads(pickle.dumps(old)).rules
    assert (rules.stop_loss, rules.cooldown_bars) == (0.1, 0)
