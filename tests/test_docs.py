"""The docs' examples. A `python` block is run, after those above it; a `py` block is a fragment.

test_install.py follows two of the guides from a wheel, and `make docs` builds the site.
"""

import dataclasses
import inspect
import json
import re
import runpy
import shlex
import sys
from functools import partial

import pytest
import typer.main
import yaml

import rllib_masked_trading
from rllib_masked_trading import Experiment
from rllib_masked_trading.cli import app
from rllib_masked_trading.policy.decide.decision import Decision
from rllib_masked_trading.settings import parse_overrides
from rllib_masked_trading.workflows.sweep.settings import SweepSettings
from tests.pages import ROOT, blocks, saved_files

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
WORDS_A_MINUTE = 200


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


def test_the_demo_comes_near_the_optimum_that_naive_trading_misses(elsewhere, monkeypatch):
    briefly = partial(rllib_masked_trading.train, overrides={"run.steps": 200_000})
    monkeypatch.setattr(rllib_masked_trading, "train", briefly)
    demo = runpy.run_path(str(ROOT / "examples/costly.py"), run_name="__main__")
    naive, learned, best = demo["gains"].values()
    assert naive < 0 < 0.9 * best < learned < 1.02 * best


def test_the_compiled_env_of_the_guide_passes_its_own_check(tmp_path):
    (script := tmp_path / "van.py").write_text(saved_files(ROOT / "docs/fast-env.md")["van.py"])
    assert runpy.run_path(str(script), run_name="__main__")["Van"]().action_space.n == 20


@each_page("py")
def test_fragments_compile(page):
    assert all(compile(block, page.name, "exec") for block in blocks(page, "py"))


@each_page("yaml")
def test_experiments_and_sweeps_are_valid(page):
    for values in map(yaml.safe_load, blocks(page, "yaml")):
        if values.keys() <= Experiment.model_fields.keys():
            data = {"data": {"source": "bars.csv"} | values.get("data", {})}
            Experiment.parse(values if "env" in values else values | data)
        else:
            SweepSettings.parse(values)


@each_page("sh")
def test_commands_parse(page):
    group = typer.main.get_command(app)
    text = "".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^\S*masked-trading (.*)", text, re.MULTILINE):
        name, *arguments = shlex.split(line.removesuffix("&"), comments=True)
        given = group.commands[name].make_context(name, arguments).params
        if name in ("train", "walk-forward"):
            overrides = parse_overrides(given["assignments"] or ())
            on_env = any(key.startswith("env.") for key in overrides)
            Experiment.load({"env": {"name": "Taxi-v3"}} if on_env else "sp500", overrides)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).replace(" ", "-").lower() for heading in headings}


@each_page()
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            assert anchor in anchors(target)


def test_the_api_page_has_each_public_name_with_its_real_arguments():
    rows = re.findall(r"^- (.*?): ", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    entries = re.findall(r"`(\w+)(?:\((.*?)\))?`", " ".join(rows))
    assert sorted(name for name, _ in entries) == sorted(rllib_masked_trading.__all__)
    for name, arguments in entries:
        if arguments:
            real = inspect.signature(getattr(rllib_masked_trading, name)).parameters
            assert re.findall(r"\w+", arguments) == list(real), name


def test_the_answer_that_is_shown_has_every_field():
    _, answer = map(json.loads, blocks(ROOT / "docs/serving.md", "json"))
    assert answer.keys() == {field.name for field in dataclasses.fields(Decision)}


def test_each_page_is_in_the_readme_and_each_page_that_the_code_names_exists():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    for pattern in ("rllib_masked_trading/**/*.py", "cluster/*.yaml", "*/*.py"):
        for source in ROOT.glob(pattern):
            for path, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", source.read_text()):
                assert anchor in {"", *anchors(ROOT / path)}, source


def test_the_guides_take_under_half_an_hour_to_read():
    nav = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]
    guides = re.findall(r"[\w-]+\.md", str(next(part for part in nav if "Guides" in part)))
    assert guides == re.findall(r"^\d+\. .*?\(docs/(.*?)\)", PAGES[0].read_text(), re.MULTILINE)
    words = sum(len((ROOT / "docs" / name).read_text().split()) for name in guides)
    assert 0 < words < 30 * WORDS_A_MINUTE


def test_the_settings_page_is_up_to_date():
    generated = runpy.run_path(str(ROOT / "docs/settings.py"))["page"]()
    assert (ROOT / "docs/settings.md").read_text() == generated, "run: python docs/settings.py"
