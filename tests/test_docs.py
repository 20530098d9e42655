"""The docs' examples. A `python` block is run, after those above it; a `py` block is a fragment."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import typer.main
import yaml

from rllib_masked_trading import Experiment
from rllib_masked_trading.cli import app
from rllib_masked_trading.settings import parse_overrides

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def each_page(*languages):
    pages = [p for p in PAGES if not languages or any(blocks(p, name) for name in languages)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.stem)


@pytest.fixture
def elsewhere(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@each_page("python")
def test_python_examples_run(page, elsewhere):
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "example"})


def test_the_taxi_example_delivers_its_passenger(elsewhere):
    assert runpy.run_path(str(ROOT / "examples/taxi.py"))["total"] > 0


@each_page("py")
def test_fragments_compile(page):
    assert all(compile(block, page.name, "exec") for block in blocks(page, "py"))


@each_page("yaml")
def test_experiments_are_valid(page):
    for values in map(yaml.safe_load, blocks(page, "yaml")):
        if values.keys() <= Experiment.model_fields.keys():
            data = {"data": {"source": "bars.csv"} | values.get("data", {})}
            Experiment.parse(values if "env" in values else values | data)


@each_page("sh")
def test_commands_parse(page):
    group = typer.main.get_command(app)
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^\S*masked-trading (.*)", text, re.MULTILINE):
        name, *arguments = shlex.split(line.removesuffix("&"), comments=True)
        given = group.commands[name].make_context(name, arguments).params
        if name in ("train", "walk-forward"):
            Experiment.load("sp500", parse_overrides(given["assignments"] or ()))


@each_page()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", h).replace(" ", "-").lower() for h in headings}


def test_the_settings_page_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text() == generated, "run: python docs/settings.py"
