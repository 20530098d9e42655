"""The package, installed away from the checkout. Its dependencies are this environment's."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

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


@pytest.mark.ray
def test_a_wheel_trains_the_demo_quietly_and_prints_its_table(source, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source)
    site = install(next(tmp_path.glob("*.whl")), tmp_path / "site")
    assert files(site) == files(ROOT)
    for cached in (ROOT / PACKAGE).rglob("*.nb[ic]"):  # compiling again would take a minute
        copy = site / cached.relative_to(ROOT)
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(cached, copy)
    with (site / PACKAGE / "cli.py").open("a") as file:
        file.write("print('the installed copy')\n")
    command = (site / "bin/masked-trading", "train", "sp500", "--set", "run.steps=30000")
    result = run(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert "the installed copy" in result.stdout
    assert "steps/s" in result.stdout and "runs/sp500/test/report.html" in result.stdout
    assert "buy and hold" in result.stdout.lower().replace("-", " ")
    assert "WARNING" not in result.stderr and "INFO" not in result.stderr
    summary = json.loads((tmp_path / "runs/sp500/test/summary.json").read_text())
    assert summary["illegal_actions"] == 0
