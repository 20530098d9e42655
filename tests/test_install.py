"""The package, installed away from the checkout. Its dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.saved.store import write_policy
from rllib_masked_trading.workflows.serve.control import request_swap
from rllib_masked_trading.workflows.serve.settings import TOKEN_VARIABLE
from tests.cluster.clusters import with_checkouts_cache
from tests.pages import following
from tests.serving import fixed_policy, whole_bars

ROOT, PACKAGE = Path(__file__).parents[1], "rllib_masked_trading"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def files(folder):
    found = (path for path in (folder / PACKAGE).rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(folder): path.read_bytes() for path in found if path.is_file()}


def install(requirement, target):
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-compile")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", target, requirement)
    return target


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / PACKAGE, folder / PACKAGE, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for arguments in (("init",), ("add", "."), (*author, "commit", "-m", "Add the package")):
        run("git", *arguments, cwd=folder)
    return folder


@pytest.mark.slowest
def test_a_git_url_installs_every_file(source, tmp_path):
    assert files(install(f"git+{source.as_uri()}", tmp_path)) == files(ROOT)


@pytest.fixture(scope="module")
def user(source, tmp_path_factory):
    """The environment of one who has installed the wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source)
    site = install(next(folder.glob("*.whl")), folder / "site")
    assert files(site) == files(ROOT)
    with (site / PACKAGE / "cli/__init__.py").open("a") as file:
        file.write("print('the installed copy')\n")
    variables = with_checkouts_cache()
    variables["PYTHONPATH"] = f"{site}{os.pathsep}{variables['PYTHONPATH']}"
    variables["PATH"] = f"{site / 'bin'}{os.pathsep}{variables['PATH']}"
    return variables | {"no_proxy": "127.0.0.1", TOKEN_VARIABLE: "", "PYTHONSAFEPATH": "1"}


@pytest.mark.ray
def test_a_user_trades_their_own_bars(user, tmp_path):
    with following(ROOT / "docs/trade-your-bars.md", tmp_path, user) as done:
        _, seen, trained, _, swept, decided = done.outputs
    assert "the installed copy" in seen and "5,031" in seen
    assert "steps/s" in trained and "runs/first/test/report.html" in trained
    assert "buy and hold" in trained.lower().replace("-", " ")
    assert "WARNING" not in trained + swept and "INFO" not in trained + swept
    first, costlier, sweep = (
        summary(tmp_path / n) for n in ("runs/first/test", "higher-fee", "runs/sweep")
    )
    assert (first["illegal_actions"], first["fee_bps"], costlier["fee_bps"]) == (0, 2, 10)
    assert (sweep["sweep"]["trials"], sweep["sweep"]["failed"]) == (3, 0)
    assert float(decided.split()[0]) in (0, 0.5, 1) and "Order(side=" in decided


@pytest.mark.ray
def test_a_user_trains_on_a_cluster_serves_the_result_and_swaps_it(user, tmp_path):
    # This policy's mask function is found only through the server's working directory.
    second = fixed_policy([2, 1, 0, 0, 0])
    rules = second.rules.model_copy(update={"mask_function": "desk:small"})
    write_policy(
        tmp_path / "second", second.manifest.model_copy(update={"rules": rules}), second.tensors
    )
    (tmp_path / "desk.py").write_text("def small(account, bar, to): return abs(to[None]) < 1")

    with following(ROOT / "docs/run-on-a-cluster.md", tmp_path, user) as done:
        (_, log, _, answer), port, server = done.outputs, done.ports["8000"], done.running[1]
        assert "The results are in runs/cluster" in log
        last = json.loads((tmp_path / "runs/cluster/result.json").read_text().splitlines()[-1])
        assert last["workers"] == 2
        assert summary(tmp_path / "runs/cluster/test")["illegal_actions"] == 0
        assert float(answer.split()[0]) in (-1, -0.5, 0, 0.5, 1) and "'side'" in answer

        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False)
        first = client.get("/health").json()
        with pytest.raises(UserError, match=r"allow_imports.*still serving"):
            request_swap(tmp_path / "second", port=int(port))
        assert client.get("/health").json() == first
        swap = ("masked-trading", "swap", "second", "--port", port, "--allow-imports")
        assert "Now serving" in run(*swap, cwd=tmp_path, env=user).stdout
        assert client.post("/v1/act", json={"bars": whole_bars(1, 1)}).json()["target"] == -0.5

        server.terminate()
        assert "Traceback" not in server.communicate(timeout=60)[0] and server.returncode == 0
    with pytest.raises(httpx.ConnectError):
        client.get("/health")
    with pytest.raises(UserError, match="no `masked-trading serve`"):
        request_swap(tmp_path / "second", port=int(port))


def summary(folder):
    return json.loads((folder / "summary.json").read_text())
