import io
import json

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from rllib_masked_trading import Experiment, backtest
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.round_trips import round_trips
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.evaluation.report.charts import scores_by_setting, thin
from rllib_masked_trading.evaluation.report.console import render
from rllib_masked_trading.evaluation.report.messages import without_folders
from rllib_masked_trading.evaluation.report.output import read_history, write_analysis
from rllib_masked_trading.evaluation.statistics.summary import analyse
from tests.evaluation.markets import FREE, frame, trade
from tests.evaluation.report.helpers import HOSTILE, Page
from tests.policies import ensemble_of, random_policy, varied

HISTORY = [{"steps": 10, "entropy": 1.5}, {"steps": 20, "entropy": 1, "validation_score": 0.3}]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("backtest")
    closes = 100 * np.exp(np.random.default_rng(0).normal(0, 0.01, 600).cumsum())
    sections = {"data": {"source": frame(closes, HOSTILE)}, "rules": {"min_hold_bars": 5}}
    result = run_policy(*random_policy(sections), "test")
    analysis = analyse(result)
    write_analysis(analysis, folder, history=HISTORY)
    return folder, result, analysis.summary


def test_the_files_hold_what_the_backtest_does(written):
    folder, result, summary = written
    assert json.loads((folder / "summary.json").read_text()) == summary
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "steps.parquet"), result.steps_frame())
    pd.testing.assert_frame_equal(pd.read_parquet(folder / "trades.parquet"), result.trades_frame())


def test_the_page_opens_with_its_verdict_and_draws_the_real_equity(written):
    folder, result, summary = written
    page = Page(folder / "report.html")
    assert page.texts[:2] == [summary["verdict"], summary["reason"]]
    assert {"Monthly returns", "Minimum hold", "Validation score", "Entropy"} <= set(page.texts)
    lines = {line["name"]: line for line in page.charts[0]["data"]}
    assert list(lines) == [
        "Buy and hold",
        "Flat",
        "Random trading",
        "Ridge regression",
        "Trend rule",
        "Policy",
    ]
    assert lines["Policy"]["y"] == pytest.approx(result.curve.equity)


def test_the_page_fetches_nothing_and_a_symbol_stays_text(written):
    page = Page(written[0] / "report.html")
    assert not [tag for tag, attributes in page.tags if attributes.keys() & {"src", "href"}]
    assert (written[0] / "report.html").stat().st_size < 700_000
    assert page.texts.count(HOSTILE) == 2  # at the top, and in the table
    labels = scores_by_setting([["<b>x</b>"], ["y"]], [1, 2])["data"][0]["x"]
    assert labels[0] == "['&lt;b&gt;x&lt;/b&gt;']"


def test_the_console_shows_users_text_as_it_is(written):
    console = Console(file=io.StringIO(), width=200)
    console.print(render(written[2] | {"notes": [HOSTILE + "\x1b[2J"]}))
    text = console.file.getvalue()
    assert HOSTILE in text and "\x1b" not in text
    assert "Buy and hold" in text and written[2]["verdict"] in text


def test_round_trips_through_an_addition_a_flip_and_a_position_left_open():
    bars = pd.concat([frame([100, 100, 200, 100, 100, 50], "A"), frame([10] * 6, "B")])
    levels = [0.5, None, 1, -1, 0, 1, *[1, -1, None, None, None, None]]
    trades = trade(bars, levels, FREE | {"fee_per_share": 1e-6}).trades_frame()
    trips, trip_of = round_trips(trades[trades["filled"]].reset_index(drop=True))
    assert trip_of.tolist() == [0, 0, 0, 1, 2, 2]
    assert trips[["first", "last", "long"]].values.tolist() == [[0, 2, 1], [2, 3, 0], [4, 5, 1]]
    assert trips["size"].tolist() == pytest.approx([375, 375, 5000])  # 250 at 100, and 125 at 200
    assert trips["entry"].tolist() == pytest.approx([50_000 / 375, 100, 10])
    assert trips["costs"].tolist() == pytest.approx([750e-6, 750e-6, 0.01])
    assert trips["profit"][0] == pytest.approx(375 * 100 - 50_000)


def test_thinning_keeps_the_ends_and_the_extremes():
    values = np.random.default_rng(0).normal(size=100_003)
    kept = thin(values, 100)
    assert len(kept) <= 102
    assert {0, 100_002, values.argmin(), values.argmax()} <= set(kept)


def test_half_a_line_of_history_is_passed_over(tmp_path):
    (tmp_path / "result.json").write_text('{"steps": 1}\n{"ste')
    assert read_history(tmp_path / "result.json") == [{"steps": 1}]
    (tmp_path / "result.json").write_text('{"ste\n{"steps": 2}\n')
    with pytest.raises(UserError, match=r"delete its line '\{.ste'"):
        read_history(tmp_path / "result.json")


def shown(result, folder):
    """The summary, and the text of the page and of the console."""
    analysis = analyse(result)
    write_analysis(analysis, folder)
    summary = analysis.summary
    console = Console(file=io.StringIO(), width=300)
    console.print(render(summary))
    return summary, "\n".join(Page(folder / "report.html").texts), console.file.getvalue()


@pytest.mark.parametrize("tolerance", [None, 0.02])
def test_leverage_that_drifts_gets_a_warning_only_if_nothing_cuts_it_back(tmp_path, tolerance):
    account, rules = FREE | {"positions": [0, 3]}, {"max_leverage": 3, "limit_tolerance": tolerance}
    result = trade(frame([100, 100, 80, 80]), [3, None, None, None], account, rules)
    summary, *texts = shown(result, tmp_path)
    assert summary["largest_leverage"] == pytest.approx(240 / 40)
    assert summary["exits"] == ({"max_leverage": 1} if tolerance else {})
    assert all("6.00×" in text for text in texts)
    assert {"Real leverage reached 6.00" in text for text in texts} == {not tolerance}
    assert f"drift past a limit {'2%' if tolerance else 'unlimited'}" in texts[0]


@pytest.mark.parametrize(
    ("account", "words"),
    [
        ({}, "0.5% a year on shorts and 5% a year on cash"),
        ({"interest_rate": 0.06}, "0.5% a year on shorts and 7.5% a year on cash"),
        ({"borrow_rate": 0}, "0% a year\n"),
    ],
)
def test_the_page_states_the_borrowing_rates_in_force(tmp_path, account, words):
    _, page, _ = shown(trade(frame([100, 100, 80]), [-1, None, None], account), tmp_path)
    assert f"; borrowing {words}" in page and "past a limit" not in page


def test_an_open_trade_is_stated_beside_the_win_rate(tmp_path):
    bars = frame([100, 100, 99, 99, 99, 120, 130])
    bars["open"] = bars["low"] = bars["high"] = bars["close"]
    summary, *texts = shown(trade(bars, [1, 0, None, 1, None, None, None], FREE), tmp_path)
    assert (summary["round_trips"], summary["win_rate"], summary["open_trades"]) == (1, 0, 1)
    assert summary["open_profit"] == pytest.approx(1000 * (130 - 99))
    assert all("1 trade is still open at the end, with a profit of 31,000.00" in t for t in texts)


def test_interest_is_no_part_of_an_open_trades_profit():
    account = FREE | {"interest_rate": 0.5}
    analysis = analyse(trade(frame([100] * 30 + [90]), [0.5, 0, -0.5, *[None] * 28], account))
    assert analysis.summary["interest"] > 1000
    assert analysis.summary["open_profit"] == pytest.approx(-10 * analysis.trades["position"][2])


def test_the_worst_month_is_stated(tmp_path):
    _, page, _ = shown(trade(frame([100] * 35 + [80] * 30 + [88] * 5), [1] * 70, FREE), tmp_path)
    assert "worst month was February 2024, at -20.0%, and the best was March 2024, at +10" in page


def test_warnings_come_first_and_once_and_name_no_folder(tmp_path):
    source = tmp_path / "my private data" / "bars.csv"
    source.parent.mkdir()
    bars = pd.concat([frame([100, 101, 102], name) for name in "ABCDEFGHIJKL"])
    bars.drop(columns="volume", errors="ignore").to_csv(source, index=False)
    bars.assign(target=1)[["timestamp", "symbol", "target"]].to_csv(tmp_path / "t.csv", index=False)
    experiment = Experiment(data={"source": str(source)})
    report = backtest(experiment, targets=tmp_path / "t.csv", out=tmp_path / "out").report
    texts = Page(report).texts
    assert texts[2].startswith("bars.csv: all 12 symbols last to the final bar")
    assert sum("survivorship" in text for text in texts) == 1
    assert not any(word in report.read_text() for word in ("private data", str(tmp_path)))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/a b/x.csv, row 3: BTC/USD jumps", "x.csv, row 3: BTC/USD jumps"),
        ("the bars of ~/x.csv are not BTC/USD's", "the bars of x.csv are not BTC/USD's"),
        ("/a/dow, with vix from /b/c/v.csv", "dow, with vix from v.csv"),
        (r"C:\Users\me\x.csv", "x.csv"),
        ("/data/dow/*.txt", "dow/*.txt"),
        ("/data/dow/: empty", "dow/: empty"),
        *((same, same) for same in ("s3://bucket/a/x.csv", "data/x.csv", "/ES, /NQ", "1 / 2 / 3")),
    ],
)
def test_only_this_machines_folders_are_left_out(text, expected):
    assert without_folders(text) == expected


def test_a_liquidation_is_shown(tmp_path):
    account = FREE | {"positions": [0, 3], "maintenance_margin": 0.25}
    summary, *texts = shown(trade(frame([100, 100, 80]), [3, None, None], account), tmp_path)
    assert summary["liquidations"] == 1
    assert all("Liquidated: 1 position" in text for text in texts)


def test_a_delisting_is_shown_with_its_loss(tmp_path):
    bars = pd.concat([frame([100] * 3, HOSTILE), frame([100] * 40, "Z")])
    summary, page, console = shown(trade(bars, [1] * 43, FREE | {"delist_loss": 0.3}), tmp_path)
    (row,) = summary["delistings"]
    assert (row["symbol"], row["last_bar"][:10]) == (HOSTILE, "2024-01-03")
    assert row["loss"] == pytest.approx(15_000)  # 30% of half the cash
    assert summary["symbols"][HOSTILE]["total_return"] == pytest.approx(-0.3)
    assert "Delistings" in page and "15,000" in page
    assert all("Delisted after 14 days" in text and HOSTILE in text for text in (page, console))


def test_an_ensembles_members_are_shown_beside_it(tmp_path):
    policy, dataset = random_policy({"data": {"source": "synthetic:planted?bars=400"}})
    parts = varied(policy, 3)
    _, page, console = shown(run_policy(ensemble_of(parts), dataset, "test"), tmp_path)
    alone = [run_policy(part, dataset, "test").curve for part in parts]
    assert "An ensemble of 0, 1, 2" in page and f"{alone[2].sharpe:.2f}." in console
    assert page.split("Seed 1\n")[1].split("\n")[1] == f"{alone[1].sharpe:.2f}"
    lines = Page(tmp_path / "report.html").charts[0]["data"]
    drawn = [line["y"] for line in lines if line["name"] == "Members"]
    np.testing.assert_allclose(drawn, [curve.equity for curve in alone], rtol=1e-6)


def test_the_console_shows_a_summary_of_the_first_release(written):
    added = ("test_looks", "suspect_columns", "robustness", "largest_leverage", "liquidations")
    old = {key: value for key, value in written[2].items() if key not in (*added, "delistings")}
    console = Console(file=io.StringIO(), width=200)
    console.print(render(old))
    assert old["verdict"] in console.file.getvalue()
