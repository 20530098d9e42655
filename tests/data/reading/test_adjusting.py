"""A split is never a profit or a loss, and a crash is never taken for one in silence."""

import numpy as np
import pandas as pd
import pytest
import yaml

from rllib_masked_trading import UserError, load_bars
from rllib_masked_trading.data.inspection.summary import inspect
from rllib_masked_trading.data.inspection.template import starter_experiment
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.settings import DataSettings

DAYS, AT, DAY = pd.bdate_range("2020-01-01", periods=120), 60, "2020-03-25"
PRICES = ["open", "high", "low", "close"]
AFTER = np.arange(len(DAYS)) >= AT


def share(ratio=1.0, move=0.0, symbol="ACME"):
    """A walk that moves by `move` overnight as each share becomes `ratio`."""
    rng = np.random.default_rng(0)
    moves = rng.normal(0, [0.005, 0.015], (len(DAYS), 2))
    moves[AT] = np.log1p(move), 0.002
    opens, close = (100 * np.exp(moves.cumsum())).reshape(-1, 2).T / np.where(AFTER, ratio, 1)
    high, low = np.maximum(opens, close) * 1.005, np.minimum(opens, close) / 1.005
    columns = dict(zip(PRICES, (opens, high, low, close), strict=True))
    return pd.DataFrame({"date": DAYS, "symbol": symbol, **columns, "volume": 1e6})


def same_returns(*frames):
    one, other = (frame["close"].pct_change().to_numpy()[1:] for frame in frames)
    return np.allclose(one, other, atol=2e-4)


@pytest.mark.parametrize("columns", [["close"], [*PRICES, "volume"]], ids=["closes", "bars"])
@pytest.mark.parametrize("move", [-0.04, 0, 0.04])
@pytest.mark.parametrize("ratio", [1.5, 2, 3, 7, 20, 1 / 2, 1 / 5, 1 / 10])
def test_a_split_that_nothing_shows_is_asked_about(ratio, move, columns):
    frame = share(ratio, move)[["date", "symbol", *columns]]
    with pytest.raises(UserError, match=f"ACME {DAY} from .*data.jumps to adjust .* or to real"):
        load_bars(frame)
    assert same_returns(load_bars(frame, jumps="adjust"), share(1, move))
    assert load_bars(frame, jumps="real")["close"].equals(frame["close"])


@pytest.mark.parametrize("move", [-0.2, -0.25, -0.3, -0.4, -0.44, -0.6, -0.7, 0.3, 0.5, 0.7])
def test_a_move_that_fits_no_usual_split_is_kept(move):
    for frame in (share(move=move), share(move=move)[["date", "close"]]):
        assert load_bars(frame)["close"].equals(frame["close"])


def test_a_halving_is_real_on_heavy_trading_or_by_one_tick():
    heavy, within = share(move=-0.48), share(move=-0.5)
    heavy.loc[AT, "volume"] *= 20
    within.loc[AT, ["open", "high", "volume"]] = *[within["close"][AT - 1]] * 2, 3e6
    cheap = pd.DataFrame({"close": np.where(AFTER, 0.01, 0.02)}, DAYS)
    scaled = pd.DataFrame({"close": 0.00791 * (1 + np.arange(len(DAYS)) // 20 % 2)}, DAYS)
    for frame in (heavy, within, cheap, scaled):
        assert list(load_bars(frame)["close"]) == list(frame["close"])


def weekly(frame):
    parts = {"date": "first", "open": "first", "high": "max", "low": "min", "close": "last"}
    return frame.groupby(DAYS.to_period("W")).agg(parts | {"volume": "mean"}).reset_index(drop=True)


def opening_at_the_last_close(frame):
    frame = frame.assign(open=frame["close"].shift().bfill())
    return frame.assign(high=frame[PRICES].max(axis=1), low=frame[PRICES].min(axis=1))


def with_a_dividend(frame):
    return frame.assign(adj_close=frame["close"] * np.where(DAYS < "2020-02", 0.99, 1))


@pytest.mark.parametrize("ratio", [2, 4, 1 / 10])
@pytest.mark.parametrize("saved", [weekly, opening_at_the_last_close, with_a_dividend])
def test_a_split_within_a_bar_or_beside_dividends_is_asked_about(saved, ratio):
    frame, true = saved(share(ratio)), load_bars(saved(share()))
    with pytest.raises(UserError, match=r"data\.jumps to adjust"):
        load_bars(frame)
    bars = load_bars(frame, jumps="adjust")
    ends = ["open", "close"]
    np.testing.assert_allclose(bars[ends] * ratio, true[ends])
    assert (bars["high"] * ratio <= true["high"] + 1e-9).all()
    assert (bars["low"] * ratio >= true["low"] - 1e-9).all()
    traded = load_bars(frame, jumps="adjust", traded_prices=True)
    np.testing.assert_allclose(traded["open"] / traded["close"], true["open"] / true["close"])
    if ratio > 1:
        stored = load_bars(frame, jumps="adjust", reader_version=1)
        assert list(stored["close"]) == pytest.approx(list(frame.get("adj_close", frame["close"])))


@pytest.mark.parametrize("saved", [weekly, opening_at_the_last_close, with_a_dividend])
@pytest.mark.parametrize(("move", "volume"), [(-0.34, 1), (-0.6, 1), (-0.5, 10), (-0.75, 30)])
def test_a_crash_within_a_bar_or_beside_dividends_is_kept(saved, move, volume):
    frame = share(move=move)
    frame.loc[AT, "volume"] *= volume
    assert len(load_bars(saved(frame)))


def test_an_adjusted_close_that_shows_a_split_within_a_bar_mends_its_open():
    true = weekly(share())
    bars = load_bars(weekly(share(4)).assign(adj_close=true["close"]))
    np.testing.assert_allclose(bars["open"], true["open"])


def test_a_rare_ratio_is_a_split_if_the_volume_follows_it():
    with pytest.raises(UserError, match="like a 5-for-4 split"):
        load_bars(share(1.25).assign(volume=np.where(AFTER, 1.25e6, 1e6)))


def shown(ratio):
    frame, true = share(ratio), share()["close"]
    return frame, {
        "Adj Close": true,
        "pre_close": frame["close"] * true.shift() / true,
        "pct_chg": (100 * true.pct_change()).round(2),
        "RET": true.pct_change(),
        "adj_factor": np.where(AFTER, 3 * ratio, 3),
        "cfacpr": np.where(AFTER, 1, ratio),
        "splitFactor": np.where(DAYS == DAY, ratio, 1),
        "AdjustmentFactor": np.where(DAYS == DAY, 1 / ratio, 1),
        "Stock Splits": np.where(DAYS == DAY, ratio, 0),
        "split": np.where(DAYS == DAY, f"{ratio * 10:g}:10", ""),
    }


@pytest.mark.slow
@pytest.mark.parametrize("column", shown(2)[1])
@pytest.mark.parametrize("ratio", [2, 1 / 10, 1.1])
def test_a_split_that_a_column_shows_is_adjusted_once(ratio, column, tmp_path):
    frame, columns = shown(ratio)
    frame.assign(**{column: columns[column]}).to_csv(tmp_path / "bars.csv", index=False)
    adjusted = load_bars(tmp_path / "bars.csv")
    assert same_returns(adjusted, share())
    traded = read_bars(DataSettings(source=tmp_path / "bars.csv")).traded
    assert traded["close"] == pytest.approx(frame["close"].to_numpy())
    # Beside prices that are adjusted already, the column changes nothing.
    assert same_returns(load_bars(adjusted.assign(**{column: columns[column]})), share())


@pytest.mark.parametrize("dividends", [{}, {"Adj Close": share()["close"] * 0.9}])
@pytest.mark.parametrize("ratio", [4, 1 / 20])
def test_splits_beside_adjusted_prices_give_the_shares_that_were_traded(ratio, dividends):
    bars = load_bars(share().assign(**{"Stock Splits": (DAYS == DAY) * ratio}, **dividends))
    since = np.where(AFTER, 1, ratio)
    for frame in (bars, load_bars(bars)):
        assert same_returns(frame, share())
        assert list(frame["traded_close"]) == pytest.approx(list(share()["close"] * since))
        assert list(frame["volume"]) == pytest.approx(list(1e6 / since))


def test_a_previous_close_shows_a_dividend(load):
    frame = load("trade_date,close,pre_close\n20240102,10,10\n20240103,9.5,9.5\n")
    assert list(frame["close"]) == pytest.approx([9.5, 9.5])


def test_columns_that_mean_something_else_change_no_price():
    frame = share()
    close, noise = frame["close"], np.random.default_rng(1).lognormal(size=len(frame))
    for other in (
        frame.assign(ret=close.pct_change().shift(-1), factor=noise, change="up"),
        frame.assign(prev_close=close.shift()).drop(index=[11, 31, 32, 70]),
    ):
        assert list(load_bars(other)["close"]) == list(other["close"])


def test_one_message_lists_every_jump_and_each_can_have_its_answer():
    frame = pd.concat([share(2, symbol="A"), share(1 / 10, symbol="B"), share(1.1, symbol="C")])
    with pytest.raises(UserError, match=f"A {DAY} .* 2-for-1 split; B {DAY} .* 1-for-10 split"):
        load_bars(frame)
    with pytest.raises(UserError, match=f"loss: B {DAY}"):
        load_bars(frame, jumps={f"A {DAY}": "adjust"})
    bars = load_bars(frame, jumps={f"A {DAY}": "adjust", "B": "real", f"C {DAY}": 1.1})
    for symbol, ratio in {"A": 1, "B": 1 / 10, "C": 1}.items():
        assert same_returns(bars[bars["symbol"] == symbol], share(ratio))
    for wrong in ("split", {"A": 2}, {"A 2020-13-01": "real"}):
        with pytest.raises(UserError, match="jumps"):
            load_bars(frame, jumps=wrong)


@pytest.mark.slowest
def test_inspect_shows_the_file_and_init_writes_the_setting(tmp_path):
    share(2).to_csv(path := tmp_path / "bars.csv", index=False)
    found = inspect(DataSettings(source=path))
    assert found["symbols"]["ACME"]["bars"] == 120 and "data.jumps" in found["problems"][0]
    data = yaml.safe_load(starter_experiment(str(path), tmp_path))["data"]
    assert data["jumps"] == {f"ACME {DAY}": "adjust"}
    assert same_returns(load_bars(**data), share())


def test_a_context_has_splits_too_but_a_rate_may_double():
    def context(source, **keys):
        settings = DataSettings(source=share(), context={"peer": {"source": source, **keys}})
        return read_bars(settings).context["peer"].bars.close

    for peer in (share(2), share(2)[["date", "close"]]):
        with pytest.raises(UserError, match=r"data\.context\.peer\.jumps"):
            context(peer)
        assert context(peer, jumps="adjust") == pytest.approx(share()["close"].to_numpy() / 2)
    rate = np.where(AFTER, 0.5, 0.25)
    assert (context(pd.DataFrame({"date": DAYS, "close": rate})) == rate).all()


def test_a_stored_run_keeps_its_unadjusted_bars_and_is_warned():
    frame, columns = shown(2)
    stored = DataSettings.completed({}) | {"source": frame.assign(pre_close=columns["pre_close"])}
    bars = read_bars(DataSettings.parse(stored))
    assert (bars.close == frame["close"]).all() and "2-for-1 split" in bars.notes[0]


def test_loaded_bars_still_know_the_prices_that_were_traded():
    raw = share(2)
    frame = load_bars(raw, jumps="adjust")
    again = read_bars(DataSettings(source=frame))
    assert list(again.close) == list(frame["close"])
    assert list(again.traded["close"]) == list(raw["close"])
    assert list(again.traded["open"]) == pytest.approx(list(raw["open"]))


def test_a_fall_by_a_fifth_on_heavy_trading_is_no_split():
    volume = np.where(AFTER, 1.3e6, 1e6)
    volume[AT] = 3.5e6
    assert len(load_bars(share(1.25).assign(volume=volume)))


def test_a_reverse_split_on_heavy_trading_shows_in_the_volume_after():
    volume = np.where(AFTER, 1e6 / 3, 1e6)
    volume[AT] = 9e6
    with pytest.raises(UserError, match="like a 1-for-3 split"):
        load_bars(share(1 / 3).assign(volume=volume))


def test_a_previous_close_shows_a_dividend_in_weekly_bars():
    close = pd.Series([10, 10, 10, 10, 9.8, 9.8], pd.date_range("2024-01-05", periods=6, freq="7D"))
    assert load_bars(pd.DataFrame({"close": close, "pre_close": close}))["close"].std() < 1e-9
