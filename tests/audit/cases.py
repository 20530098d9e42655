"""Seeded random markets, accounts and rules, and their trades through the public API."""

import itertools
from typing import NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading import Experiment, backtest

PRICES = ("open", "high", "low")
MISSING = [names for count in range(4) for names in itertools.combinations(PRICES, count)]
ZONES = ("UTC", "America/New_York", "Asia/Shanghai", "Asia/Kolkata", "Australia/Lord_Howe")
HOURS = (["09:30", "16:00"], ["22:00", "15:00"], ["00:00", "20:00"], ["03:00", "01:00"])
WINDOWS = (
    [["Fri 20:00", "Sun 22:00"]],
    [["Sun 23:00", "Mon 03:10"], ["2024-06-03 12:00", "2024-06-05 09:30"]],
    [["Wed 16:00", "Wed 17:00"]],
)
MINUTES = (5, 30, 60, 65, 240, 1440)
LEVELS = (-10, -3, -2, -1, -0.51, -0.49, 0.1, 0.5, 0.99, 1.01, 2, 3, 10)
SPLITS = (2, 3, 1.5, 1.25, 7, 1 / 2, 1 / 10)
MODEST = (-0.5, 0, 1)  # always on offer, so that no mix of level rules leaves nothing to trade


class Case(NamedTuple):
    bars: pd.DataFrame
    account: dict
    rules: dict
    targets: pd.DataFrame


def trade(case, folder):
    """The backtest's trades.parquet, and how often the mask blocked a target under each rule."""
    case.targets.to_parquet(folder / "targets.parquet")
    experiment = Experiment(
        data={"source": case.bars, "jumps": "real", "stamped": "start"},
        account=case.account,
        rules=case.rules,
    )
    result = backtest(experiment, targets=folder / "targets.parquet", out=folder / "out")
    return pd.read_parquet(folder / "out" / "trades.parquet"), result.summary["blocked_by"]


def no_shorts_after_a_rise(account, bar, positions):
    """A mask function that reads both the bar and the account."""
    wary = (bar["close"] > bar["open"]) | (account["quantity"] > 0)
    return ~(wary[:, None] & (positions < 0))


def random_case(seed, symbols, length):
    """About `length` bars of each symbol."""
    rng = np.random.default_rng(seed)
    levels = rng.choice(LEVELS, rng.integers(9), replace=False).tolist()
    account = _account(rng, sorted({*MODEST, *levels}), symbols)
    rules = _rules(rng, account, account["cash"] / symbols)
    bars = _lose_prices(rng, random_bars(rng, symbols, length, account["cash"] / symbols))
    steps = bars.groupby("symbol")["timestamp"].diff().groupby(bars["symbol"]).median()
    if steps.min() > pd.Timedelta(hours=4):  # daily bars have no hours, and the rule is refused
        rules.pop("trading_hours", None)
    return Case(bars, account, rules, random_targets(rng, bars, account["positions"]))


def with_desk_terms(rng, bars, account, rules, cash):
    """The same with a desk's costs, some of them a symbol's own, and times to be flat."""
    count, price = len(bars), bars.groupby("symbol")["close"].median()
    bars = bars.assign(
        gap=bars["close"] * rng.choice([0, 1e-4, 2e-3, 0.01], count),
        hard=rng.choice([0, 0.01, 2], count),
        paid=np.where(rng.random(count) < 0.3, rng.normal(0, 1e-3, count), np.nan),
        must_exit=1 * (rng.random(count) < 0.03),
    )
    if "volume" not in bars:
        bars["volume"] = cash / bars["close"] * rng.lognormal(3, 1, count)
    choices = {
        **{
            "fee_min": (1e-4 * cash, 1e-3 * cash),
            "fee_max": (1e-3 * cash,),
            "fee_max_bps": (5, 100),
        },
        **dict.fromkeys(("buy_tax_bps", "sell_tax_bps"), (3, 50)),
        **{"impact": (0.1, 1), "multiplier": (0.1, 50)},
    }
    columns = {"spread_column": ("gap",), "borrow_column": ("hard",), "funding_column": ("paid",)}
    general = {"interest_rate": (-0.01, 0.3), "impact_bars": (1, 30), **choices, **columns}
    account = account | _some(rng, general) | {"by_symbol": {}}
    for symbol in price.index[::2]:
        own = {"fee_per_share": (1e-4 * price[symbol],), "lot_size": (1,), "fee_bps": (0, 8)}
        own |= {} if "spread_column" in account else {"spread": (1e-3 * price[symbol],)}
        own |= {} if "borrow_column" in account else {"borrow_rate": (0, 0.7)}
        account["by_symbol"][symbol] = _some(rng, choices | own)
    return bars, account, rules | {"flat_during": _one(rng, WINDOWS)}


def as_traded(rng, bars, often=0.03):
    """Adjusted `bars` as an exchange shows them, with its record of splits and dividends."""
    bars = bars.sort_values(["symbol", "timestamp"], ignore_index=True)
    count, symbol = len(bars), bars["symbol"]
    later = symbol.duplicated().to_numpy()
    split = np.where(later & (rng.random(count) < often), rng.choice(SPLITS, count), 1)
    paying = later & (rng.random(count) < 3 * often) & (split != 1.25)
    share = np.where(paying, rng.uniform(0.001, 0.025, count), 0)
    factor = pd.Series(split / (1 - share)).groupby(symbol).cumprod()
    in_price = [name for name in (*PRICES, "close", "gap") if name in bars]
    traded = bars.assign(**{name: bars[name] / factor for name in in_price})
    return traded.assign(
        adj_close=bars["close"] / np.pi,  # on no tick, so that no dividend passes for rounding
        split=split,
        dividend=share * traded["close"].shift(fill_value=0),
    )


def as_futures(rng, bars, often=0.05):
    """`bars` as contracts at other prices, with the exchange's record of each roll and its gap."""
    bars = bars.sort_values(["symbol", "timestamp"], ignore_index=True)
    symbol, count = bars["symbol"], len(bars)
    rolls = symbol.duplicated() & (rng.random(count) < often)
    scale = np.exp((rolls * rng.normal(0, 0.1, count)).groupby(symbol).cumsum())
    before = bars["close"].groupby(symbol).shift()
    points = ((bars["close"] - before) * scale).fillna(0).groupby(symbol).cumsum()
    in_price = [name for name in (*PRICES, "close", "gap") if name in bars]
    return bars.assign(
        **{name: bars[name] * scale for name in in_price},
        adj_close=points,  # which starts at 0
        contract=rolls.groupby(symbol).cumsum() + 1,
        rolls=rolls,
        dividend=(before * (scale.shift() - scale)).fillna(0),
    )


def _some(rng, choices):
    return {name: _one(rng, values) for name, values in choices.items() if rng.random() < 0.55}


def random_targets(rng, bars, positions):
    """Some symbols ask on every bar, and others leave a position to drift."""
    codes, names = pd.factorize(bars["symbol"])
    asks = rng.random(len(bars)) < rng.choice([0.05, 0.2, 0.5, 1], len(names))[codes]
    targets = bars.loc[asks, ["timestamp", "symbol"]]
    return targets.assign(target=rng.choice(positions, len(targets)))


def random_bars(rng, symbols, length, cash):
    start = pd.Timestamp("2024-03-01", tz="UTC") + pd.Timedelta(days=int(rng.integers(240)))
    minutes = rng.choice(MINUTES, rng.integers(1, 4))
    tables = []
    for number in range(symbols):
        count = int(length * rng.choice([rng.uniform(0.01, 1), 1, 1.25, 1.25])) + 1
        table = _symbol(rng, count, cash)
        table["timestamp"] = _times(rng, count, rng.choice(minutes)) * 60 * 10**9 + start.value
        table["symbol"] = np.full(count, f"S{number}")
        tables.append(table)
    bars = pd.DataFrame({name: np.concatenate([t[name] for t in tables]) for name in tables[0]})
    bars["timestamp"] = pd.to_datetime(bars["timestamp"], utc=True).dt.tz_convert(_one(rng, ZONES))
    return bars


def _lose_prices(rng, bars):
    """From the whole table, from single bars, or from whole symbols: as copies, or left empty."""
    style = rng.integers(4)
    if style == 0:
        bars = bars.drop(columns=list(_one(rng, MISSING)))
    elif style == 1:
        for name in PRICES:
            bars[f"has_{name}"] = (rng.random(len(bars)) < 0.7).astype(int)
        _stand_in(bars, {name: bars[f"has_{name}"] == 0 for name in PRICES})
    else:
        codes, _ = pd.factorize(bars["symbol"])
        absent = {n: np.array([n in names for names in MISSING])[codes % 8] for n in PRICES}
        absent = {name: rows & (codes % 16 >= 8) for name, rows in absent.items()}
        if style == 2:
            _stand_in(bars, absent)
        else:
            bars = bars.assign(**{name: bars[name].mask(rows) for name, rows in absent.items()})
    return bars


def _stand_in(bars, absent):
    bars["open"] = bars["open"].mask(absent["open"], bars["close"])
    bars["high"] = bars["high"].mask(absent["high"], np.maximum(bars["open"], bars["close"]))
    bars["low"] = bars["low"].mask(absent["low"], np.minimum(bars["open"], bars["close"]))


def _one(rng, choices):
    return choices[rng.integers(len(choices))]


def _times(rng, count, minutes):
    """Minutes from the start: a late listing, nights, gaps long enough for a delisting, and
    bars that come sooner than their interval, and so on a day that the mask did not expect."""
    steps = np.ones(count, dtype=np.int64)
    steps[0] = rng.choice([0, 0, rng.integers(200)])
    steps += (rng.random(count) < rng.choice([0, 0.02, 0.1])) * rng.integers(1, 20, count)
    steps += (rng.random(count) < 0.002) * rng.integers(1, 30 * 1440 // minutes, count)
    early = (rng.random(count) < rng.choice([0, 0.3])) & (steps == 1)
    return np.cumsum(np.where(early, minutes // 5, steps * minutes))


def _symbol(rng, count, cash):
    price = rng.choice([0.02, 1, 100, 100, 100_000])
    volatility = rng.choice([0.002, 0.01, 0.03])

    def moves(scale, crashes):
        jumps = (rng.random(count) < crashes) * rng.normal(0, 0.4, count)
        return rng.standard_t(4, count) * volatility * scale + jumps

    crashes = rng.choice([0, 0.002, 0.02])
    gaps, bodies = moves(0.5, crashes) * (rng.random(count) < 0.7), moves(1, crashes)
    close = np.cumsum(gaps + bodies)
    high = np.maximum(close - bodies, close) + np.abs(moves(0.5, crashes / 2))
    low = np.minimum(close - bodies, close) - np.abs(moves(0.5, crashes / 2))
    logs = {"open": close - bodies, "high": high, "low": low, "close": close}
    table = {name: price * np.exp(values) for name, values in logs.items()}
    if rng.random() < 0.3:  # coarse ticks, so that prices land exactly on stops and targets
        tick = price / 100
        table = {name: np.maximum(np.round(p / tick), 1) * tick for name, p in table.items()}
    volume = np.round(cash / price * rng.lognormal(2, 1.5, count), 3)
    table["volume"] = volume * (rng.random(count) < 0.97)
    share = rng.choice([0, 0.05, 0.3])
    halted = np.repeat(rng.random(count) < share / 2, 3)[:count]
    for name in ("can_buy", "can_sell"):
        table[name] = (~halted & (rng.random(count) >= share / 2)).astype(int)
    table["can_short"] = np.repeat(rng.random(count) >= share, 5)[:count].astype(int)
    return table


def _account(rng, positions, symbols):
    cash = _one(rng, (1_000, 100_000, 10_000_000))
    free = rng.random() < 0.25
    return {
        "cash": cash * symbols,
        "positions": positions,
        "fee_bps": 0 if free else _one(rng, (0, 1, 5, 30)),
        "slippage_bps": 0 if free else _one(rng, (0, 1, 5, 30)),
        "fee_fixed": 0 if free else cash * _one(rng, (0, 0, 1e-5, 1e-3, 1e-2)),
        "borrow_rate": _one(rng, (None, 0.05, 1)),
        "maintenance_margin": _one(rng, (0, 0, 0.05, 0.25, 0.45)),
        "delist_after_days": _one(rng, (0.25, 2, 14)),
        "delist_loss": _one(rng, (0, 0.3, 1)),
    }


def _rules(rng, account, cash):
    shares = (0.004, 0.02, 0.05, 0.25)
    choices = {
        **dict.fromkeys(("stop_loss", "trailing_stop", "take_profit"), shares),
        **dict.fromkeys(("min_hold_bars", "cooldown_bars", "max_trades_per_day"), (1, 2, 5)),
        **dict.fromkeys(("max_leverage", "max_real_leverage", "max_step"), (1, 2, 3, 10)),
        "max_hold_bars": (1, 5, 8, 30),
        "long_only": (True,),
        "allowed_positions": (sorted({*MODEST, *account["positions"][::2]}),),
        "lot_size": (0.001, 0.1, 1, 100),
        "min_order_value": (0.1 * cash, 0.5 * cash),
        "max_volume_share": (0.1, 0.5),
        "daily_loss_limit": (0.005, 0.03, 0.2),
        "max_drawdown": (0.3, 0.6, 0.9),
        "trading_hours": HOURS,
        "t_plus_one": (True,),
    }
    share = _one(rng, (0.15, 0.35, 0.6))
    rules = {name: _one(rng, values) for name, values in choices.items() if rng.random() < share}
    if rng.random() < 0.12:  # seldom, since it takes the backtest out of its compiled loop
        rules["mask_function"] = f"{__name__}:{no_shorts_after_a_rise.__name__}"
    return {**rules, "timezone": _one(rng, ZONES)}
