import os
import subprocess
import sys
from collections import namedtuple

import numba
import numpy as np
import pytest
from numba.extending import overload

from rllib_masked_trading.compiled.families import FAMILIES, family_of, host_features
from rllib_masked_trading.compiled.fingerprint import fingerprint
from rllib_masked_trading.networks.fused.products import vectors_of

SOURCES = {
    "__init__": "",
    "fees": "RATE = 2\n",
    "ledger": (
        "from rllib_masked_trading.compiled import inlined, shared\n"
        "from desk import fees\n"
        "@shared\n"
        "def charge(value): return fees.RATE * value\n"
        "@inlined\n"
        "def fee(value): return charge(value)\n"
    ),
    "loop": (
        "from rllib_masked_trading.compiled import compiled\n"
        "from desk import ledger\n"
        "@compiled\n"
        "def total(value): return ledger.fee(value)\n"
    ),
}


@pytest.mark.slowest
def test_one_process_compiles_for_all_until_a_constant_two_calls_away_changes(tmp_path):
    (tmp_path / "desk").mkdir()
    for name, source in SOURCES.items():
        (tmp_path / f"desk/{name}.py").write_text(source)

    def run(processes=1, **target):
        script = "from desk.loop import total; print(total(10), len(total.stats.cache_hits))"
        env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])} | target
        env["NUMBA_CACHE_DIR"] = str(tmp_path / "cache")
        bound = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)  # by file modes
        command = [*bound, sys.executable, "-B", "-c", script]
        runs = [subprocess.Popen(command, env=env, stdout=-1, text=True) for _ in range(processes)]
        return sorted(run.communicate()[0].strip() for run in runs)

    # As in an image: compiled for this CPU's family on another, and then read-only.
    family = family_of(host_features())
    assert run(2, **family.environment() if family else {}) == ["20 0", "20 1"]
    subprocess.run(["chmod", "-R", "a-w", tmp_path / "cache"], check=True)
    (tmp_path / "desk/ledger.py").write_text("# A comment is no change.\n" + SOURCES["ledger"])
    assert run() == ["20 1"]
    (tmp_path / "desk/fees.py").write_text("RATE = 3\n")
    assert run() == ["30 0"]


def test_a_cpu_loads_only_a_family_that_it_can_run_and_that_has_its_vectors():
    amd, intel, avx2 = FAMILIES
    for features, family in (
        (f"{amd.features},+gfni", amd),
        (f"{intel.features},+avx512bf16,-sse4a", intel),
        (f"{avx2.features},+sse4a,-avx512f", avx2),
        (intel.features.replace("+avx512vl", "-avx512vl"), None),
        (avx2.features.replace("+fma", "-fma"), None),
    ):
        assert family_of(features) == family
        assert not family or vectors_of("x86_64", features) == vectors_of("x86_64", family.features)


@pytest.mark.parametrize(
    ("source", "one", "other"),
    [
        ("TABLE = np.arange(5000); TABLE[2500] = {}\ndef f(i): return TABLE[i]", 0, 1),
        ("def g(x, rate={}): return x * rate\ndef f(x): return g(x)", 1, 1.0),
        ("def make(rate): return lambda x: x * rate\nf = make({})", 2, 3),
        ("def f(x): return [np.{}(y) for y in x]", "sin", "cos"),
        ("from math import {} as g\ndef f(x): return g(x)", "sin", "cos"),
        ("g = numba.njit(lambda x: x + {})\ndef f(x): return g(x)", 1, 2),
        ("Pair = namedtuple('Pair', '{}')\ndef f(x): return Pair(x, 0).a", "a b", "b a"),
        ("class Rules: MOST = {}\ndef f(x): return f(x - Rules.MOST)", 1, 2),
        ("def g(): pass\noverload(g)(lambda: lambda: {})\ndef f(): return g()", 1, 2),
    ],
)
def test_a_fingerprint_follows_all_that_a_function_reads(source, one, other):
    def of(value):
        names = {"__name__": "desk", "np": np, "numba": numba, "namedtuple": namedtuple}
        exec(source.format(value), names := names | {"overload": overload})
        return fingerprint(names["f"])

    assert of(one) == of(one) != of(other)


@pytest.mark.slowest
def test_only_a_first_run_says_that_it_is_compiling(tmp_path):
    script = (
        "from rllib_masked_trading.workflows.startup import announce_compiling\n"
        "from rllib_masked_trading.learning.fused_optimizer import shrink, np\n"
        "announce_compiling()\n"
        "for kind in ('f4', 'f8'): shrink(np.ones((2, 2), kind), 0.1, np.arange(0))\n"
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
