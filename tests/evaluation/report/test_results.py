"""Results as pandas objects and in a notebook, and targets that are pandas objects."""

import base64
import re
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import rllib_masked_trading
from rllib_masked_trading import Experiment, UserError, backtest
from rllib_masked_trading.evaluation.report.record import read_record
from tests.evaluation.markets import FREE, frame
from tests.evaluation.report.helpers import HOSTILE
from tests.market.panels import random_panel
from tests.policies import random_policy

BARS = pd.concat([frame([10, 10, 11, 12, 9], "A"), frame([20, 20, 18, 19, 21], "7203")])
PAIR = Experiment(data={"source": BARS}, account=FREE)
DAYS = pd.date_range("2024-01-01", periods=3)
WIDE = pd.DataFrame({"A": [1, None, 0], "7203": [-1, 0.5, None]}, DAYS)
LONG = WIDE.stack().rename_axis(["timestamp", "symbol"]).rename("target").reset_index()


def levels(targets):
    return backtest(PAIR, targets=targets).steps.groupby("symbol")["target"].agg(list).to_dict()


@pytest.mark.parametrize(
    "targets",
    [
        LONG,
        LONG.set_index("timestamp"),
        WIDE,
        WIDE.rename(columns={"7203": 7203}).tz_localize("UTC").tz_convert("Asia/Tokyo"),
        WIDE.reset_index(),
        WIDE.stack(),
        WIDE.stack().swaplevel().rename("signal"),
    ],
    ids=["long", "indexed", "wide", "zoned", "wide with a column", "stacked", "symbol first"],
)
def test_targets_in_any_layout(targets):
    before = targets.copy()
    assert levels(targets) == {"A": [1, 1, 0, 0, 0], "7203": [-1, 0.5, 0.5, 0.5, 0.5]}
    assert targets.equals(before)


def test_a_series_is_for_every_symbol_unless_it_is_named_after_one():
    rising = pd.Series([True, False, True], DAYS, name="close")
    assert levels(rising) == dict.fromkeys(["A", "7203"], [1, 0, 1, 1, 1])  # noqa: RUF024
    assert levels(rising.rename("A")) == {"A": [1, 0, 1, 1, 1], "7203": [0] * 5}


@pytest.mark.parametrize(
    ("targets", "words"),
    [
        (pd.Series([1, 0]), "needs the bars' times as its index"),
        (pd.Series([1], DAYS[:1] + pd.Timedelta(hours=1)), "matches no bar"),
        (WIDE.assign(B=1), "not among the source's symbols"),
        (WIDE.add_prefix("x"), "needs the header timestamp,target"),
        (WIDE.set_axis(["A", "A"], axis=1), "two columns named 'A'"),
        ([1, 0], "a file, a DataFrame or a Series"),
    ],
)
def test_bad_targets_are_refused(targets, words):
    with pytest.raises(UserError, match=words):
        backtest(PAIR, targets=targets)


def test_quantstats_takes_the_series_and_finds_the_same_figures():
    import quantstats

    result = backtest(random_policy({"data": {"source": "sample:sp500"}})[0])
    summary, stats, yearly = result.summary, quantstats.stats, result.summary["bars_per_year"]
    assert result.equity.to_numpy() == approx(result.steps["equity"].to_numpy())
    assert list(result.equity.index) == list(result.steps["timestamp"])
    assert stats.comp(result.returns) == approx(summary["total_return"])
    assert stats.sharpe(result.returns, periods=yearly) == approx(summary["sharpe"])
    for series in (result.returns, result.equity):
        assert stats.max_drawdown(series) == approx(-summary["max_drawdown"])
    naive = result.returns.tz_localize(None).rename("index")  # as a benchmark usually comes
    assert "Sharpe" in quantstats.reports.metrics(result.returns, naive, display=False).index


@pytest.mark.parametrize("book", [None, {}], ids=["accounts", "book"])
def test_a_folder_gives_back_the_equity_through_halts_and_delistings(book, tmp_path):
    sections = {
        "data": {
            "source": (bars := random_panel(np.random.default_rng(5), 8, 260)),
            "jumps": "real",
        },
        "account": {"positions": [-0.3, 0, 0.3], "delist_after_days": 2, "delist_loss": 0.3},
        "book": book,
    }
    targets = bars[["timestamp", "symbol"]].assign(target=0.3)
    result = backtest(Experiment.parse(sections), targets=targets, out=tmp_path)
    assert {row["resumed"] for row in result.summary["delistings"] if row["loss"]} == {True, False}
    assert read_record(tmp_path).curve.equity == approx(result.equity.to_numpy(), rel=1e-12)


def test_a_notebook_shows_the_verdict_and_a_picture_and_runs_nothing():
    bars = pd.concat([frame([100] * 3, HOSTILE), frame(np.linspace(100, 150, 40), "Z")])
    result = backtest(Experiment(data={"source": bars}), targets=pd.Series([1], DAYS[:1]))
    shown = result._repr_html_()
    assert result.summary["verdict"] in shown and "&lt;/script&gt;" in shown and len(shown) < 20_000
    assert set(re.findall(r"<(\w+)", shown)) == {"div", "p", "b", "img", "table", "tr", "th", "td"}
    (encoded,) = re.findall('<img src="data:image/svg\\+xml;base64,([^"]*)"', shown)
    line, *texts = ElementTree.fromstring(base64.b64decode(encoded))
    assert len(line.get("points").split()) == 40
    assert texts[0].text == f"{result.equity.max():,.0f}"


def test_the_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert rllib_masked_trading.__version__ == project["version"]
