import io
import json

import numpy as np
import pytest
from rich.console import Console

from benchmarks import tricks
from rllib_masked_trading import Experiment, backtest, load_bars
from rllib_masked_trading.evaluation.report.console import render
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.evaluation.statistics.what_if import one_bar_late
from tests.data.helpers import SPX
from tests.evaluation.markets import FREE, frame, trade
from tests.evaluation.report.helpers import HOSTILE, Page

DAY = "a day's return, joined to its own hours"


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("name", "column"),
    [
        (DAY, "x"),
        ("a five-day return, joined to its own five days", "x"),
        ("a day's return, for one symbol of five", "x"),
        ("a day's return, in only the last 40% of the bars", "x"),
        ("the next return, split between two noisy columns", "target"),
        ("`can_buy` only on days that rise", "can_buy"),
        ("targets that follow the day's own return", "target"),
    ],
)
def test_a_leak_is_no_edge_whatever_it_earns(name, column):
    summary = analyse(tricks.TRICKS[name](1)).summary
    assert max(summary["evidence"]["p_profit"], summary["evidence"]["p_timing"]) < 0.025
    assert not summary["edge"]
    assert repr(column) in summary["reason"] and "data.trusted_columns" in summary["reason"]


@pytest.mark.parametrize("name", [name for name in tricks.TRICKS if "coin flips" in name])
def test_exits_make_no_edge_of_coin_flips_whichever_prices_are_missing(name):
    assert not analyse(tricks.TRICKS[name](1)).summary["edge"]


@pytest.mark.parametrize("name", tricks.EDGES)
def test_a_planted_signal_in_a_users_table_is_an_edge(name):
    summary = analyse(tricks.EDGES[name](1)).summary
    assert summary["edge"] and not summary["suspect_columns"]


@pytest.mark.skipif(not SPX.exists(), reason="needs the vendors' files")
def test_yesterdays_sign_was_an_edge_in_the_sp500():
    bars = load_bars(SPX, start="1950-01-01", end="1981-01-01")
    bars["sign"] = np.sign(tricks.returns(bars))
    for columns in ([], ["sign"]):
        result = tricks.replayed(bars, bars["sign"], data={"columns": columns}, account=FREE)
        assert analyse(result).summary["edge"]


@pytest.fixture(scope="module")
def leaking():
    bars = tricks.market(0, 6000)
    bars = bars.assign(**{HOSTILE: np.nan_to_num(tricks.days_return(bars))})
    return tricks.fitted(bars, ["signal", HOSTILE])[0], bars


def test_a_column_rules_out_an_edge_until_it_is_vouched_for(leaking):
    policy, bars = leaking
    assert not backtest(policy, data=bars).summary["edge"]
    other = backtest(policy, data=bars, overrides={"data.trusted_columns": "signal"})
    assert not other.summary["edge"]
    vouched = backtest(policy, data=bars, overrides={"data.trusted_columns": HOSTILE}).summary
    assert vouched["edge"] and f"trusting {HOSTILE!r}" in vouched["reason"]
    assert vouched["suspect_columns"][HOSTILE]["trusted"]


def test_what_was_vouched_for_in_training_stays_so(leaking):
    bars = leaking[1]
    policy, _ = tricks.fitted(bars, [HOSTILE], trusted_columns=[HOSTILE])
    assert backtest(policy, data=bars).summary["edge"]


def test_targets_can_be_vouched_for(tmp_path):
    bars = tricks.market(0, 1000)
    ahead = bars.assign(target=np.sign(tricks.returns(bars).shift(-1)))
    ahead[["timestamp", "target"]].to_csv(tmp_path / "t.csv", index=False)
    for trusted in ([], ["target"]):
        experiment = Experiment(data={"source": bars, "trusted_columns": trusted})
        assert backtest(experiment, targets=tmp_path / "t.csv").summary["edge"] == bool(trusted)


def test_what_is_left_is_in_the_summary_on_the_page_and_in_the_console(leaking, tmp_path):
    policy, bars = leaking
    summary = backtest(policy, data=bars, out=tmp_path).summary
    late, blanked = summary["robustness"]["one_bar_late"], summary["robustness"]["blanked"]
    assert blanked[HOSTILE]["sharpe"] < summary["sharpe"] / 2 < blanked["signal"]["sharpe"]
    assert 8 < late["sharpe"] != summary["sharpe"]  # most of the day is still ahead
    console = Console(file=io.StringIO(), width=300)
    console.print(render(json.loads((tmp_path / "summary.json").read_text())))
    for text in (console.file.getvalue(), "\n".join(Page(tmp_path / "report.html").texts)):
        assert f"With {HOSTILE!r} held at its mean" in text and "one bar late" in text
        assert f"{late['sharpe']:.2f}" in text and f"{blanked[HOSTILE]['sharpe']:.2f}" in text


def test_one_bar_late_on_a_literal_market():
    result = trade(frame([100, 110, 132, 66, 66]), [1, 0, -1, 0, None])
    assert result.curve.total_return == pytest.approx(1.1 * 1.5 - 1)
    assert one_bar_late(result).curve.total_return == pytest.approx(0.2)


def test_a_late_hold_does_not_buy_back_what_a_stop_sold():
    result = trade(frame([100, 100, 100, 80, 160, 160]), [1] + [None] * 5, rules={"stop_loss": 0.1})
    assert one_bar_late(result).curve.total_return == pytest.approx(-0.1)
