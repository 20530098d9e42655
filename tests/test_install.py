"""The package, installed away from the checkout. Its dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.cluster.clusters import with_checkouts_cache
from tests.pages import follow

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


def test_a_git_url_installs_every_file(source, tmp_path):
    assert files(install(f"git+{source.as_uri()}", tmp_path)) == files(ROOT)


@pytest.fixture(scope="module")
def user(source, tmp_path_factory):
    """The environment of one who has installed the wheel."""
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", folder, source)
    site = install(next(folder.glob("*.whl")), folder / "site")
    assert files(site) == files(ROOT)
    with (site / PACKAGE / "cli.py").open("a") as file:
        file.write("print('the installed copy')\n")
    variables = with_checkouts_cache()
    variables["PYTHONPATH"] = f"{site}{os.pathsep}{variables['PYTHONPATH']}"
    variables["PATH"] = f"{site / 'bin'}{os.pathsep}{variables['PATH']}"
    return variables | {"no_proxy": "127.0.0.1"}


@pytest.mark.ray
def test_a_user_trades_their_own_bars(user, tmp_path):
    _, seen, trained, _, swept, decided = follow(ROOT / "docs/trade-your-bars.md", tmp_path, user)
    assert "the installed copy" in seen and "5,031" in seen
    assert "steps/s" in trained and "runs/first/test/report.html" in trained
    assert "buy and hold" in trained.lower().replace("-", " ")
    assert "WARNING" not in trained + swept and "INFO" not in trained + swept
    first, dearer, sweep = (
        summary(tmp_path / n) for n in ("runs/first/test", "dearer", "runs/sweep")
    )
    assert (first["illegal_actions"], first["fee_bps"], dearer["fee_bps"]) == (0, 2, 10)
    assert (sweep["sweep"]["trials"], sweep["sweep"]["failed"]) == (3, 0)
    assert float(decided.split()[0]) in (0, 0.5, 1) and "Order(side=" in decided


@pytest.mark.ray
def test_a_user_trains_on_a_cluster_and_serves_the_result(user, tmp_path):
    _, log, _, answer = follow(ROOT / "docs/run-on-a-cluster.md", tmp_path, user)
    assert "The results are in runs/cluster" in log
    last = json.loads((tmp_path / "runs/cluster/result.json").read_text().splitlines()[-1])
    assert last["workers"] == 2 and summary(tmp_path / "runs/cluster/test")["illegal_actions"] == 0
    assert float(answer.split()[0]) in (-1, -0.5, 0, 0.5, 1) and "'side'" in answer


def summary(folder):
    return json.loads((folder / "summary.json").read_text())
