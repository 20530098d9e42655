import numpy as np
import pandas as pd
import pytest

from benchmarks.tricks import HONEST, LEAKS, days_return, market, of_own_day
from rllib_masked_trading import load_bars
from tests.data.helpers import SPX


def warned(frame, **settings):
    notes = load_bars(frame, **settings).attrs["notes"]
    return {note.split("'")[1]: note for note in notes if "suspiciously well" in note}


@pytest.fixture(scope="module")
def walk():
    return market(0).drop(columns="signal")


@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_warned_of_as_the_bars_are_read(walk, name):
    assert list(warned(walk.assign(x=LEAKS[name](walk)))) == ["x"]


def test_a_days_return_hides_from_the_next_bar_and_not_from_its_own_span(walk):
    frame = walk.assign(x=days_return(walk))
    assert frame["x"].corr(frame["close"].pct_change().shift(-1), "spearman") < 0.25
    assert "the return of the next 24 bars" in warned(frame)["x"]


def test_news_once_a_day_is_found_in_a_column_that_moves_with_every_bar(walk):
    high = walk["high"].groupby(walk.index // 24).transform("max")
    notes = warned(walk.assign(ratio=high / walk["close"], gap=high - walk["close"]))
    assert all("correlation 0.8" in notes[name] for name in ("ratio", "gap"))  # else under 0.5


def test_prices_from_the_future_are_warned_of(walk):
    frame = walk.assign(
        days_close=of_own_day(walk, lambda close: close),
        days_average=of_own_day(walk, lambda close: close.rolling(20).mean()),
        days_mean=walk["close"].groupby(walk.index // 24).transform("mean"),
    )
    assert list(warned(frame)) == ["days_close", "days_average", "days_mean"]


@pytest.mark.parametrize("kind", ["random-walk", "planted"])
@pytest.mark.parametrize("bars", [40, 400, 4000])
def test_honest_columns_are_not(kind, bars):
    for seed in range(3):
        frame = market(seed, bars, kind)
        assert not warned(frame.assign(**{name: f(frame) for name, f in HONEST.items()}))


def test_a_strong_signal_passes_because_the_prices_show_its_drift():
    frame = market(0, kind="planted", options="&edge=0.6")
    assert frame["signal"].corr(frame["close"].pct_change().shift(-1), "spearman") > 0.4
    assert not warned(frame)


def test_symbols_that_move_together_are_no_further_evidence():
    frame = market(0, 400)
    # Right 6 times in 7, on 20 days: luck that 50 copies of the symbol do not make any rarer.
    daily = np.sign(np.nan_to_num(days_return(frame))) * np.where(frame.index // 24 % 7, 1, -1)
    frame = frame.assign(x=daily + frame.index // 24 * 1e-3)
    assert not warned(pd.concat([frame.assign(symbol=f"S{i}") for i in range(50)]))


@pytest.mark.skipif(not SPX.exists(), reason="needs the vendors' files")
def test_the_momentum_of_the_sp500_before_1980_is_honest():
    frame = load_bars(SPX, start="1950-01-01", end="1981-01-01")
    assert not warned(frame.assign(**{name: f(frame) for name, f in HONEST.items()}))


def test_a_trusted_column_is_not_warned_of_and_a_misspelt_one_is(walk):
    frame = walk.assign(x=days_return(walk))
    assert not warned(frame, trusted_columns="x")
    notes = load_bars(frame, trusted_columns="y").attrs["notes"]
    assert any("trusted_columns names 'y'" in note for note in notes)
