"""A symbol that sees other symbols or a context too early gets no edge, and an honest one does."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks import file_tricks, tricks
from benchmarks.file_tricks import CITIES, VENUES, catching_up, later, prices, seeing, walk, world
from rllib_masked_trading import load_bars
from rllib_masked_trading.evaluation.baselines import passive
from rllib_masked_trading.evaluation.statistics.leak_suspects import suspect_columns
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.market.settings.book import BookSettings
from tests.data.helpers import SPX

LATE = ["S001", "S003", "S005"]


@pytest.fixture(autouse=True)
def one_random_play(monkeypatch):
    monkeypatch.setattr(passive, "MAX_RANDOM_PLAYS", 1)


def idle(frame):
    """What is suspect in a book of these bars, although it trades nothing."""
    result = file_tricks.traded(frame, np.zeros(len(frame)), book=False)
    book = replace(result.scenario, book=BookSettings())  # quicker than playing one
    return suspect_columns(replace(result, scenario=book), False)


def test_days_that_end_at_different_hours_are_no_edge_until_they_are_vouched_for():
    frame = world(0, VENUES * 3, 1000)
    summary = analyse(catching_up(frame, LATE)).summary
    assert summary["evidence"]["p_timing"] < 0.025 and not summary["edge"]
    found = summary["suspect_columns"]["other_symbols"]
    assert (found["leaders"], found["followers"]) == (LATE, ["S000", "S002", "S004"])
    for words in ("S001, S003, S005", "true start time", "data.trusted_columns"):
        assert words in summary["reason"]
    assert analyse(catching_up(frame, LATE, trusted_columns="other_symbols")).summary["edge"]


@pytest.mark.slowest
@pytest.mark.parametrize(
    ("name", "suspect"),
    [
        ("the same, as separate accounts", "other_symbols"),
        ("the same, with true start times, and targets that pair them by date", "other_symbols"),
        ("venues two hours apart", "other_symbols"),
        ("two late symbols among 40", "other_symbols"),
        ("three cities' indices that open at the last close", "other_symbols"),
        ("a rank across venues", "other_symbols"),
        ("unrecognised end stamps beside an index", "index_returns"),
        ("bars five hours off their index", "index_returns"),
        ("a daily index that closes eight hours later", "index_returns"),
    ],
)
def test_what_is_seen_too_early_is_no_edge_whatever_it_earns(name, suspect):
    summary = analyse(file_tricks.TRICKS[name](1)).summary
    assert max(summary["evidence"]["p_profit"], summary["evidence"]["p_timing"]) < 0.025
    assert not summary["edge"] and list(summary["suspect_columns"]) == [suspect]


@pytest.mark.parametrize("seed", [1012, 1015])  # by chance, a move seems to be undone later
def test_a_slight_lead_is_not_lost_in_noise(seed):
    result = file_tricks.different_hours(seed, [(-2, 22), (0, 24)] * 3, book=False, alike=0.8)
    assert "other_symbols" in suspect_columns(result, True)


def test_with_true_start_times_a_loss_limit_gives_nothing_away():
    summary = analyse(file_tricks.loss_limit_across_hours(0)).summary
    assert summary["trades"] > 1000 and not summary["edge"]


def test_each_asset_on_two_venues_is_found_among_assets_that_share_nothing():
    pairs = [
        world(i, VENUES[:1] * 2 if i else [(-12, 12), (0, 24)], 800, alike=1) for i in range(30)
    ]
    frame = pd.concat(
        [pair.assign(symbol=pair["symbol"] + f"-{i}") for i, pair in enumerate(pairs)]
    )
    found = idle(frame)["other_symbols"]
    assert (found["leaders"], found["followers"]) == (["S001-0"], ["S000-0"])


def test_a_symbol_that_is_dated_two_days_early_is_found_with_closes_only():
    frame = world(0, VENUES[1:] * 4, 500, opens="none")
    frame.loc[frame["symbol"] == "S002", "timestamp"] -= pd.Timedelta(days=2)
    assert idle(frame)["other_symbols"]["leaders"] == ["S002"]


@pytest.mark.parametrize(
    ("hours", "options"),
    [
        (VENUES[1:], {}),
        (CITIES, {}),  # what one city learns overnight is in its open, where no order gets it
        (CITIES, {"opens": "none"}),
        (VENUES, {"stamps": "starts"}),
    ],
)
def test_bars_that_give_nothing_away_are_not_accused(hours, options):
    for seed in range(3):
        assert not idle(world(seed, hours * 3, **options))


def test_late_symbols_are_found_behind_many_sectors():
    frame = world(0, [(-4, 20), (0, 24)] * 30, 1500, alike=0.7)
    sectors = np.cumprod(1 + np.random.default_rng(0).normal(0, 0.008, (10, 1501)), axis=1)
    own = sectors.repeat(6, axis=0)
    frame = frame.drop(columns=["high", "low"]).assign(
        open=frame["open"] * own[:, :-1].ravel(), close=frame["close"] * own[:, 1:].ravel()
    )
    late = frame["symbol"].unique()[1::2]
    found = suspect_columns(catching_up(frame, late, book=False), True)["other_symbols"]
    assert len(set(found["leaders"]) ^ set(late)) < 10


def test_a_column_that_is_made_from_later_symbols_is_no_edge():
    frame = world(0, VENUES * 3, 8000)
    moves = (frame["close"] / frame["open"] - 1).to_numpy().reshape(6, -1)
    frame["behind"] = np.outer([1, 0] * 3, moves[1::2].mean(0) - moves[::2].mean(0)).ravel()
    summary = analyse(tricks.on_test(frame, ["behind"], window=1)).summary
    assert summary["evidence"]["p_timing"] < 0.025 and not summary["edge"]
    assert list(summary["suspect_columns"]) == ["other_symbols"]


@pytest.mark.parametrize(("early", "book"), [(2, True), (12, False)])
def test_a_lead_is_no_fault_of_a_profit_that_does_not_rest_on_it(early, book):
    frame = world(0, [(-early, 24 - early), (0, 24)] * 3, 2000, alike=0.8)
    assert "other_symbols" in suspect_columns(catching_up(frame, LATE, book=book), True)
    assert analyse(file_tricks.with_signal(frame, 0, book=book)).summary["edge"]


def test_luck_in_some_of_many_symbols_is_not_taken_for_following_a_lead():
    frame = world(0, [(-12, 12), (0, 24)] * 100, 300, alike=0.9, stamps="starts")
    assert not suspect_columns(file_tricks.with_signal(frame, 0, 0.0001, book=False), True)


def test_momentum_that_symbols_share_is_no_lead():
    rng, days = np.random.default_rng(0), pd.date_range("2000-01-01", periods=4000)
    shared = np.convolve(rng.normal(0, 0.01, 4001), [1, 0.4], "valid")
    moves = shared + rng.normal(0, 0.005, (4, 4000))
    frame = pd.concat([prices(walk(own), days, symbol=f"S{i}") for i, own in enumerate(moves)])
    result = file_tricks.traded(frame, np.tile(shared, 4))
    assert analyse(result).summary["edge"]


@pytest.mark.skipif(not SPX.exists(), reason="needs the vendors' files")
def test_real_shares_and_industries_are_not_accused():
    shares = load_bars(SPX.with_name("dow30"), outside_range="widen", bad_prices="drop")
    returns = pd.read_csv(SPX.with_name("french_10_industries.csv"), index_col=0) / 100
    days = pd.to_datetime(returns.index.astype(str))
    industries = [prices(walk(own), days, symbol=name) for name, own in returns.items()]
    assert not idle(shares) and not idle(pd.concat(industries))


def test_a_shifted_context_is_named_with_the_settings_that_mend_it():
    bars, index = file_tricks.with_index(0, 4000)
    reason = analyse(seeing(later(bars, 1), index)).summary["reason"]
    assert "data.stamped" in reason and "data.context.index" in reason
    assert not suspect_columns(seeing(later(bars, 1), index, stamped="end"), True)
    for name in ("index", "index_returns"):
        assert analyse(seeing(later(bars, 1), index, trusted_columns=name)).summary["edge"]


@pytest.mark.parametrize("slower", ["bars", "index"])
def test_a_context_of_another_interval_is_found_when_it_is_hours_early(slower):
    def suspects(hours):
        bars, index = file_tricks.with_index(0, 30_000, alike=0.6)
        both = {"bars": bars, "index": later(index, -hours)}
        days = both[slower].resample("D", on="timestamp")
        both[slower] = days.agg({"open": "first", "close": "last"}).reset_index()
        return list(suspect_columns(seeing(both["bars"], both["index"]), False))

    assert (suspects(0), suspects(12)) == ([], ["index_returns"])


@pytest.mark.slowest
@pytest.mark.parametrize("name", file_tricks.EDGES)
def test_an_honest_signal_among_symbols_or_beside_a_context_is_an_edge(name):
    assert analyse(file_tricks.EDGES[name](1)).summary["edge"]
