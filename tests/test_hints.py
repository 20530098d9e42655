"""What an error advises works when it is followed, as a user would type it."""

import ast
import re
from pathlib import Path

import pytest
import typer.main
import yaml

import rllib_masked_trading
from rllib_masked_trading import Experiment, UserError, load_bars
from rllib_masked_trading.cli import app
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.settings import parse_overrides
from rllib_masked_trading.workflows.sweep.settings import Sweep

OHLC = "date,open,high,low,close\n2024-01-02,2,3,1,2\n"
KEY = r"\b(?:data|rules|reward|algorithm|run|walk_forward)\.[a-z_.]*[a-z]"
VALUE = r"\{.*?\}|\[.*?\]|[\w/+-]+"


@pytest.fixture
def attempt(tmp_path):
    def attempt(content, *assignments):
        (tmp_path / "bars.csv").write_bytes(content if type(content) is bytes else content.encode())
        values = {"data": {"source": tmp_path / "bars.csv"}}
        return read_bars(Experiment.load(values, parse_overrides(assignments)).data)

    return attempt


def advice(message):
    """Each `KEY=VALUE` of "set KEY to A or B", "KEY: A" and "KEY, such as A"."""
    message = re.sub(r" \(.*?\)|to a fixed zone", "", message).replace(" ,", ",")
    form = rf"({KEY})(?: to |: |, such as )({VALUE})(?: or ({VALUE})(?![\w.]*\.\w))?"
    found = re.findall(form, message)
    return [f"{key}={value}" for key, *values in found for value in values if value]


# The bars, what was typed, and how many different things the error advises.
MISTAKES = {
    "decimal mark": ('date,close\n2024-01-02,"1,234"\n', [], 2),
    "duplicates": (OHLC + "2024-01-02,2,3,1,3\n", [], 2),
    "venues": ("date,venue,close\n" + "2024-01-02,NO,1\n2024-01-02,ON,2\n" * 2, [], 3),
    "zero price": (OHLC + "2024-01-03,0,3,1,2\n", [], 2),
    "outside its bar": (OHLC + "2024-01-03,2,3,1,4\n", [], 1),
    "gap": ("date,close,x\n2024-01-02,1,1\n2024-01-03,1,\n", ["data.columns=x"], 2),
    "encoding": (OHLC.encode("utf-16"), [], 1),
    "summer time": ("time,close\n2024-03-10 02:30,1\n", ["data.timezone=America/New_York"], 1),
    "one bar": (OHLC, ["data.stamped=end"], 1),
    "moving bound": (OHLC, ["reward.clamp_moving_win_bound=true"], 1),
    "workers": (OHLC, ["run.workers=2", "run.runners=1"], 1),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_each_value_that_an_error_offers_mends_it(attempt, name):
    content, typed, count = MISTAKES[name]
    with pytest.raises(UserError) as error:
        attempt(content, *typed)
    offered = advice(str(error.value))
    assert len(offered) == count, (str(error.value), offered)
    for assignment in offered:
        assert len(attempt(content, *typed, assignment))


@pytest.mark.parametrize(
    ("content", "assignment"),
    [
        ("date;close\n01.02.2024;1\n", "data.date_order=day-first"),
        ("date,close\n2024|032,1\n", "data.time_format=%Y|%j"),
        ("date:close\n2024-02-01:1\n", "data.separator=:"),
        ("date#close\n2024-02-01#1\n", "data.separator=#"),
        ("date,no,words\n2024-02-01,1,x\n", "data.roles.close=no"),
        ("date,1.10,words\n2024-02-01,1,x\n", "data.roles.close=1.10"),
        ("2024-02-01,1\n", "data.header=[timestamp, close]"),
        ('date,close\n2024-02-01,"1,000"\n', "data.decimal=,"),
    ],
)
def test_a_key_that_an_error_names_takes_the_value_as_typed(attempt, content, assignment):
    with pytest.raises(UserError, match=re.escape(assignment.partition("=")[0])):
        attempt(content)
    bars = attempt(content, assignment)
    assert (bars.time.tolist(), bars.close.tolist()) == ([1706745600_000_000], [1])


@pytest.mark.parametrize(
    "typed", ["rules.fee_bps=2", "algorithm.steps=9", "steps=9", "run.step=9", "data.test=0.1"]
)
def test_the_key_that_was_meant_exists(typed):
    key, value = typed.split("=")
    with pytest.raises(UserError) as error:
        Experiment.load("sp500", parse_overrides([typed]))
    meant = re.search("did you mean '(.*)'", str(error.value))[1]
    meant = meant if re.fullmatch(r"(run|account)\..*", meant) else f"{key.split('.')[0]}.{meant}"
    assert meant.rpartition(".")[2].startswith(key.rpartition(".")[2])
    assert Experiment.load("sp500", parse_overrides([f"{meant}={value}"])).flat()[meant] == float(
        value
    )


@pytest.mark.parametrize("name", ["quick", "tuning/quick.yaml"])
def test_a_ready_sweep_is_found_away_from_the_checkout(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text("data: {source: bars.csv}")
    sweep = Sweep.load(name, {"experiment": "mine.yaml"})
    assert (sweep.settings.trials, sweep.experiment.data.source) == (12, str(tmp_path / "bars.csv"))
    with pytest.raises(UserError, match=r"no experiment file mien\.yaml"):
        Sweep.load(name, {"experiment": "mien.yaml"})
    with pytest.raises(UserError) as error:
        Sweep.load("qiuck")
    assert len(list(map(Sweep.load, str(error.value).partition(" are ")[2].split(", ")))) >= 5


@pytest.mark.parametrize("in_the_file", [False, True])
def test_a_key_that_is_both_set_and_searched_is_fixed_as_advised(tmp_path, in_the_file):
    fixed, path = {"algorithm.gamma": 0.7}, tmp_path / "sweep.yaml"
    sweep = {"experiment": "sp500", "space": {"algorithm.gamma": {"uniform": [0.5, 0.9]}}}
    path.write_text(yaml.safe_dump(sweep | {"set": fixed if in_the_file else {}}))
    with pytest.raises(UserError) as error:
        Sweep.load(path, {} if in_the_file else fixed)
    advised = re.search("--set '(.*)'", str(error.value))[1].replace("VALUE", "0.6")
    sweep = Sweep.load(path, parse_overrides([advised]))
    assert sweep.experiment_at(sweep.random_point(0)).algorithm.gamma == 0.6


TICKERS = ["ON", "NO", "YES", "OFF", "TRUE", "NULL", "Y", "1E3", "0700", "7203", "1.10", "0x1"]


def test_tickers_stay_text_in_a_file_on_the_command_line_and_when_saved(tmp_path):
    listed = f"[{', '.join(TICKERS)}]"
    (tmp_path / "e.yaml").write_text(
        f"data:\n  source: b.csv\n  symbols: {listed}\n  symbol: ON\n  context: {{NO: b.csv}}\n"
        "  features: [{name: returns, of: NO}]\n  adjust: off\n"
    )
    experiment = Experiment.load(tmp_path / "e.yaml")
    experiment.save(tmp_path / "saved.yaml")
    for data in (experiment.data, Experiment.load(tmp_path / "saved.yaml").data):
        assert (data.symbols, data.symbol, data.adjust) == (TICKERS, "ON", False)
    typed = parse_overrides([f"data.symbols={listed}", "data.symbol=null", "env.config.columns=7"])
    assert list(typed.values()) == [TICKERS, None, 7]
    assert parse_overrides(["space.data.columns={choice: [[ON], null]}"]) == {
        "space.data.columns": yaml.safe_load("{choice: [['ON'], null]}")
    }
    (tmp_path / "b.csv").write_text("date,symbol,close\n2024-01-02,ON,1\n2024-01-02,NO,2\n")
    assert list(load_bars(tmp_path / "b.csv", symbols=["ON"])["close"]) == [1]


@pytest.mark.slow
def test_every_key_and_flag_that_an_error_names_exists():
    keys = [*Experiment.load("sp500").flat()]
    commands = typer.main.get_command(app).commands.values()
    flags = {flag for command in commands for p in command.params for flag in p.opts}
    wrong, seen = [], 0
    for path in Path(rllib_masked_trading.__file__).parent.rglob("*.py"):
        errors = (node for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Raise)
        constants = (node for e in errors for node in ast.walk(e) if type(node) is ast.Constant)
        for text in (node.value for node in constants if type(node.value) is str):
            for key in re.findall(rf"(?<![\w./]){KEY}\b(?![(_])", text):
                seen += 1
                if not any(f"{k}.".startswith(f"{key}.") or key.startswith(f"{k}.") for k in keys):
                    wrong.append((path.name, key))
            wrong += [(path.name, f) for f in re.findall(r"--[a-z][a-z-]+", text) if f not in flags]
    assert seen > 30 and not wrong
