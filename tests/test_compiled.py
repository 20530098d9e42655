import os
import subprocess
import sys

import pytest

SOURCES = {
    "__init__": "",
    "fees": "RATE = 2\n",
    "ledger": (
        "from rllib_masked_trading.compiled import inlined\n"
        "from desk.fees import RATE\n"
        "@inlined\n"
        "def fee(value): return RATE * value\n"
    ),
    "loop": (
        "from rllib_masked_trading.compiled import compiled\n"
        "from desk import ledger\n"
        "@compiled\n"
        "def total(value): return ledger.fee(value)\n"
    ),
}


@pytest.mark.slowest
def test_the_cache_is_used_until_a_module_two_imports_away_changes(tmp_path):
    (tmp_path / "desk").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / f"desk/{name}.py").write_text(source)

    def run():
        script = "from desk.loop import total; print(total(10), len(total.stats.cache_hits))"
        path = {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
        command = [sys.executable, "-B", "-c", script]
        return subprocess.check_output(command, env=os.environ | path, text=True).split()

    assert [run(), run()] == [["20", "0"], ["20", "1"]]
    (tmp_path / "desk/fees.py").write_text("RATE = 3\n")
    assert run() == ["30", "0"]


@pytest.mark.slowest
def test_only_a_first_run_says_that_it_is_compiling(tmp_path):
    script = (
        "from rllib_masked_trading.workflows.startup import announce_compiling\n"
        "from rllib_masked_trading.learning.fused_optimizer import shrink, np\n"
        "announce_compiling()\n"
        "for kind in ('f4', 'f8'): shrink(np.ones((2, 2), kind), 0.1)\n"
    )
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "capture_output": True}
    runs = [subprocess.run([sys.executable, "-c", script], check=True, **options) for _ in range(2)]
    assert [run.stderr.count(b"Compiling for this CPU") for run in runs] == [1, 0]


@pytest.fixture
def locked_down(tmp_path):
    """Runs a compiled loop where neither its package nor the home folder can hold a cache.

    Files stand in the way of both, since root may write to any folder. Returns the cache's hits.
    """
    for folder in ("desk", "tmp"):
        (tmp_path / folder).mkdir()
    for name, source in SOURCES.items():
        (tmp_path / f"desk/{name}.py").write_text(source)
    for obstacle in ("desk/__pycache__", "home"):
        (tmp_path / obstacle).touch()
    env = {
        "PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path]),
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path / "tmp"),
    }

    def run():
        script = (
            "from desk.loop import total; assert total(10) == 20\n"
            "import numba; assert not numba.config.CACHE_DIR\n"
            "print(len(total.stats.cache_hits))"
        )
        return int(subprocess.check_output([sys.executable, "-B", "-c", script], env=env))

    return run


@pytest.mark.slowest
def test_a_read_only_install_keeps_its_cache_where_nobody_else_can_write(locked_down, tmp_path):
    assert [locked_down(), locked_down()] == [0, 1]
    (folder,) = (tmp_path / "tmp").iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700

    folder.chmod(0o777)
    assert locked_down() == 0
    folder.chmod(0o700)

    folder.symlink_to(elsewhere := folder.rename(tmp_path / "elsewhere"))
    assert locked_down() == 0
    folder.unlink()

    if os.geteuid() == 0:
        os.chown(elsewhere.rename(folder), 12345, -1)
        assert locked_down() == 0
