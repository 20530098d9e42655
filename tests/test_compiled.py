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


@pytest.mark.slow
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


@pytest.mark.slow
def test_only_a_first_run_says_that_it_is_compiling(tmp_path):
    script = (
        "from rllib_masked_trading.workflows.starting import announce_compiling\n"
        "from rllib_masked_trading.learning.fused_optimizer import shrink, np\n"
        "announce_compiling()\n"
        "for kind in ('f4', 'f8'): shrink(np.ones((2, 2), kind), 0.1)\n"
    )
    options = {"env": os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}, "capture_output": True}
    runs = [subprocess.run([sys.executable, "-c", script], check=True, **options) for _ in range(2)]
    assert [run.stderr.count(b"Compiling for this CPU") for run in runs] == [1, 0]
