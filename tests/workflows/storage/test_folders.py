import re
import subprocess
import sys
from pathlib import Path, PurePosixPath

import pytest
from gcp_storage_emulator.server import create_server
from pyarrow import ArrowCapacityError, fs

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import new_folder, remove_folder, write_file
from rllib_masked_trading.workflows.storage import folders
from rllib_masked_trading.workflows.storage.folders import display, local_copy, output_folder
from rllib_masked_trading.workflows.storage.mirror import Mirror, download, visible
from tests.processes import closed_port
from tests.s3 import s3_server

CHECKPOINT = ["a.pkl", "checkpoint.json", "learner/state.pkl", "z.pkl"]


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as monkeypatch, s3_server(monkeypatch) as s3:
        yield s3


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(folders, "RETRY_SECONDS", (0, 0))
    yield server
    server.before_request = lambda method, path: False


def save(run, step):
    """What a training does at a checkpoint, keeping only the newest."""
    write_file(run / "policy/weights.safetensors", b"weights %d" % step)
    write_file(run / "policy/policy.json", b"{}")
    with new_folder(run / f"checkpoints/{step:04}") as folder:
        for name in CHECKPOINT:
            write_file(folder / name, b"%d" % step)
    remove_folder(run / f"checkpoints/{step - 1:04}")
    write_file(run / "result.json", b"line\n" * step)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def test_a_folder_with_results_is_refused_unless_resumed(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with output_folder(tmp_path, resume=False) as folder:
        (folder.path / "result.json").write_text("kept")
    with pytest.raises(UserError, match=r"not empty.*--resume"):
        output_folder(tmp_path, resume=False).__enter__()
    with output_folder(tmp_path.as_uri(), resume=True) as folder:
        assert (folder.path / "result.json").read_text() == "kept"


def test_a_second_writer_is_refused_until_the_first_is_killed(tmp_path):
    code = (
        "import sys; from rllib_masked_trading.workflows.storage.folders import output_folder\n"
        "with output_folder(sys.argv[1], resume=False): print(flush=True); input()"
    )
    command = [sys.executable, "-c", code, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        first.stdout.readline()
        with pytest.raises(UserError, match="another process is writing"):
            output_folder(tmp_path, resume=True).__enter__()
        first.kill()
    with output_folder(tmp_path, resume=True) as folder:
        assert folder.path == tmp_path


def test_a_command_that_fails_before_writing_leaves_no_folder(tmp_path):
    with pytest.raises(KeyError), output_folder(tmp_path / "run", resume=False):
        raise KeyError
    assert list(tmp_path.iterdir()) == []


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "bars.csv").touch()
    with pytest.raises(UserError, match="it is a file"):
        output_folder(tmp_path / "bars.csv", resume=False).__enter__()


def test_a_run_on_s3_is_resumed_and_read_as_it_was_written(s3):
    uri = s3.uri("bucket/my runs/a")
    with output_folder(uri, resume=False) as folder:
        save(folder.path, 1)
        folder.sync()
        save(folder.path, 2)
        write_file(folder.path / "notes.gz", b"not compressed again")
        written = contents(folder.path)
        write_file(folder.path / ".half/done", b"")
    assert not folder.path.exists()
    assert s3.files("bucket/my runs/a") == sorted(written)

    with pytest.raises(UserError, match="not empty"):
        output_folder(uri, resume=False).__enter__()
    assert contents(local_copy(uri)) == {k: v for k, v in written.items() if "checkpoints" not in k}
    with output_folder(uri, resume=True) as folder:
        assert contents(folder.path) == written
        requests = []
        s3.before_request = lambda *request: requests.append(request)
    assert requests == []  # nothing changed, so nothing is sent again


def test_a_reader_finds_a_whole_checkpoint_and_policy_between_any_two_requests(s3):
    states = []

    def look(method, path):
        if method in ("PUT", "POST", "DELETE"):
            states.append(s3.files("bucket/watched"))

    with output_folder(s3.uri("bucket/watched"), resume=False) as folder:
        s3.before_request = look
        for step in (1, 2):
            save(folder.path, step)
            folder.sync()

    counts = []
    for files in states:
        sealed = [name[:-15] for name in files if name.endswith("checkpoint.json")]
        assert {folder + name for folder in sealed for name in CHECKPOINT} <= set(files)
        assert "policy/weights.safetensors" in files or "policy/policy.json" not in files
        assert "policy/policy.json" in files or not sealed
        counts.append(str(len(sealed)))
    assert re.fullmatch("0+1+2+1+", "".join(counts))


def test_an_outage_loses_nothing_and_a_resume_ignores_the_half_sent_checkpoint(s3, caplog):
    uri = s3.uri("bucket/outage")
    with pytest.raises(UserError, match="could not be sent") as error:  # noqa: SIM117
        with output_folder(uri, resume=False) as folder:
            save(folder.path, 1)
            s3.before_request = lambda method, path: True
            folder.sync()
            assert "will try again" in caplog.text
            s3.before_request = lambda method, path: path.endswith("0002/z.pkl")
            folder.sync()
            save(folder.path, 2)
    assert str(folder.path) in str(error.value)
    assert (folder.path / "checkpoints/0002/z.pkl").exists()
    remove_folder(folder.path)
    assert "checkpoints/0002/a.pkl" in s3.files("bucket/outage")

    with output_folder(uri, resume=True) as folder:
        assert [path.name for path in (folder.path / "checkpoints").iterdir()] == ["0001"]
    assert s3.files("bucket/outage/checkpoints") == [f"0001/{name}" for name in CHECKPOINT]


def test_the_last_upload_outlasts_a_short_outage(s3):
    refusals = iter([True, True])
    with output_folder(s3.uri("bucket/blip"), resume=False) as folder:
        save(folder.path, 1)
        written = contents(folder.path)
        s3.before_request = lambda method, path: method != "HEAD" and next(refusals, False)
    assert s3.files("bucket/blip") == sorted(written) and not list(refusals)


def test_a_run_on_gcs_outlives_its_first_checkpoint(caplog, monkeypatch):
    monkeypatch.setattr(folders, "RETRY_SECONDS", ())
    port = closed_port()
    uri = f"gs://anonymous@bucket/run?endpoint_override=127.0.0.1:{port}&scheme=http"
    with create_server("127.0.0.1", port, in_memory=True, default_bucket="bucket"):
        with output_folder(uri, resume=False) as folder:
            for step in (1, 2, 3):
                save(folder.path, step)
                folder.sync()
            written = contents(folder.path)
        with output_folder(uri, resume=True) as folder:
            assert contents(folder.path) == written
    assert "try again" not in caplog.text


class AzureLike:
    """A local folder is like Azure in that opening a file empties it. This one is also busy."""

    type_name, busy = "abfs", False

    def __init__(self, folder):
        self.base_fs, self.files = self, fs.SubTreeFileSystem(str(folder), fs.LocalFileSystem())

    def __getattr__(self, name):
        return getattr(self.files, name)

    def open_output_stream(self, path, **options):
        stream = self.files.open_output_stream(path, **options)
        if self.busy:
            raise ArrowCapacityError("too many requests")
        return stream


def test_a_store_that_fails_in_mid_file_keeps_the_old_one_and_the_run(tmp_path, monkeypatch):
    store = AzureLike(tmp_path)
    monkeypatch.setattr(folders, "_mirror", lambda local, uri: Mirror(local, store))
    with output_folder("abfs://box/run", resume=False) as folder:
        for content, store.busy in ((b"old", False), (b"new", True)):
            write_file(folder.path / "weights", content)
            folder.sync()
        assert (tmp_path / "weights").read_bytes() == b"old"
        store.busy = False
    assert contents(tmp_path) == {"weights": b"new"}


def test_a_download_starts_again_when_the_run_drops_a_checkpoint_meanwhile(tmp_path):
    run, copy = tmp_path / "run", tmp_path / "copy"
    save(run, 1)
    copy.mkdir()

    def read(name):
        if str(name) == "checkpoints/0001/z.pkl":
            save(run, 2)
        return (run / name).read_bytes()

    download(lambda: [PurePosixPath(name) for name in contents(run)], read, copy)
    assert contents(copy) == contents(run)


def test_a_stored_name_cannot_lead_out_of_the_folder():
    names = map(PurePosixPath, ["../up", "/root", "a/../../b", ".tmp/a", "policy/policy.json"])
    assert visible(names) == [PurePosixPath("policy/policy.json")]


def test_a_wrong_uri_is_found_before_any_work(s3):
    with pytest.raises(UserError, match="cannot write to s3://no-bucket/run:"):
        output_folder(s3.uri("no-bucket/run"), resume=False).__enter__()
    with pytest.raises(UserError, match="s4://bucket/run is not a URI") as error:
        output_folder("s4://key:secret@bucket/run", resume=False).__enter__()
    assert "secret" not in str(error.value)
    with pytest.raises(UserError, match="no run or policy at s3://bucket/nothing;"):
        local_copy(s3.uri("bucket/nothing"))


def test_messages_leave_out_credentials():
    assert display("s3://key:se/cret@bucket/run?session_token=x") == "s3://bucket/run"
    assert display("abfs://container@account/run") == "abfs://container@account/run"
    assert display(Path("runs/why?")) == "runs/why?"
