"""Prices without their splits: by what the file shows, or else by `data.jumps`."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import ADJUSTED, DAY, PRICES, TRADED, Bars
from rllib_masked_trading.data.corporate_actions import SMALLEST_SPLIT
from rllib_masked_trading.data.jumps import BODY, LARGE, Jump, find_jumps, is_clear, moves_within
from rllib_masked_trading.data.reading.cleaning import split_factors
from rllib_masked_trading.data.reading.cleaning.rows import IN_POINTS, Rows
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.columns.layout import ADJUSTING
from rllib_masked_trading.data.reading.columns.vendors import DIVIDENDS, FACTORS
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.data.settings.values import JUMP_DAY

LISTED = 200  # jumps in one message


class Adjustment(NamedTuple):
    traded: dict[str, np.ndarray]  # `Bars.traded`
    splits: np.ndarray | None  # `Bars.splits`
    unsettled: list[Jump]


def adjust(rows: Rows, settings: DataSettings, *, seek_jumps: bool = True) -> Adjustment:
    """Scale the prices of `rows`, so that splits and dividends are no profit or loss."""
    traded = {name: rows[name] for name in PRICES}
    adjusted = rows.fields.pop(ADJUSTED, None)
    as_traded = rows.fields.pop(headings.plain(TRADED), None)
    if adjusted is None and as_traded is not None:
        adjusted, as_traded = rows["close"], np.where(as_traded > 0, as_traded, rows["close"])
        traded = {name: as_traded * (rows[name] / adjusted) for name in PRICES}
    elif adjusted is not None:
        factor = np.nan_to_num(adjusted / rows["close"], nan=1)
        _scale(rows, factor, "the adjusted close; data.adjust turns that off")
        adjusted = np.where(np.isnan(adjusted), traded["close"], adjusted)
    by_adjusted_close, as_given = rows["close"], traded["close"]
    if as_traded is None and (shares := _split_since(rows, traded)) is not None:
        adjusted = rows["close"] if adjusted is None else adjusted
        traded = {name: prices * shares for name, prices in traded.items()}
        rows.fields["volume"] = rows["volume"] / shares
    splits = None
    if settings.adjust:
        steps = _adjust_by_columns(rows, settings, traded["close"])
        _adjust_by_dividends(rows, settings, as_given, steps)
        splits = _stated_splits(rows, traded["close"]) if settings.reader_version > 2 else None
    if settings.reader_version > 1 and rows["close"] is not traded["close"]:
        _restate_shown_splits(rows, traded)
    unsettled = _adjust_jumps(rows, settings, traded) if seek_jumps else []
    if rows["close"] is not by_adjusted_close:
        adjusted = rows["close"]
    return Adjustment({} if adjusted is None else traded | {ADJUSTED: adjusted}, splits, unsettled)


def refusal(source: str, jumps: list[Jump]) -> str | None:
    if not jumps:
        return None
    listed = "; ".join(f"{jump.name} {jump}" for jump in jumps[:LISTED])
    more = f"; and {len(jumps) - LISTED:,} more" if len(jumps) > LISTED else ""
    return (
        f"{source}: prices jump as if by a split, which would count as profit or loss: "
        f"{listed}{more}. Set data.jumps to adjust if these are splits, or to real if the price "
        f"did move so. For some of each, name them: {{{jumps[0].name!r}: adjust}}"
    )


def _scale(rows: Rows, factor: np.ndarray, by: str) -> None:
    rows.note(factor != 1, f"prices were adjusted by {by}")
    for name in PRICES:
        rows.fields[name] = rows[name] * factor


def _take_steps(rows: Rows, steps: np.ndarray, by: str) -> None:
    """Each symbol's last prices stay as they are. `steps` are at the bars that open after them."""
    if steps.any():
        _scale(rows, np.exp(-_later(rows, steps)), by)


def _later(rows: Rows, steps: np.ndarray) -> np.ndarray:
    """The sum of each bar's later steps."""
    sums = np.zeros(len(rows))
    for own in _shares(rows):
        sums[own][:-1] = np.cumsum(steps[own][:0:-1])[::-1]
    return sums


def _split_since(rows: Rows, prices: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """What each bar's share has since become, by the splits that yfinance lists beside prices and
    volumes which already allow for them. Costs for each share need the shares of the time."""
    if (ratios := rows.fields.get("stocksplits")) is None:
        return None
    steps = np.log(np.where(ratios > 0, ratios, 1))
    gaps = np.log(np.roll(prices["close"], 1) / prices["open"])
    later = _later(rows, steps * (np.abs(gaps) < np.abs(gaps - steps)))
    rows.note(later != 0, "volume and costs count the shares as they were before Stock Splits")
    return np.exp(later) if later.any() else None


def _shares(rows: Rows) -> Iterator[slice]:
    points = rows.fields.get(IN_POINTS)
    return (own for own in rows.by_symbol() if points is None or np.isnan(points[own.start]))


def _is_adjusted(close: np.ndarray, traded_close: np.ndarray) -> bool:
    """An adjusted close that only copies the close shows nothing."""
    return bool(np.ptp(np.log(close / traded_close)) > split_factors.ROUNDING)


def _adjust_by_columns(
    rows: Rows, settings: DataSettings, traded_close: np.ndarray
) -> np.ndarray | None:
    """Returns the steps that columns of splits have made, if any."""
    splits = None
    for key in filter(rows.fields.__contains__, ADJUSTING):
        steps = np.zeros(len(rows))
        for own in _shares(rows):
            close, version = traded_close[own], settings.reader_version
            if len(close) > 1 and not _is_adjusted(rows["close"][own], close):
                steps[own][1:] = split_factors.shown_steps(rows, own, key, close, version)
        _take_column(rows, settings, key, steps)
        if FACTORS.get(key, "multiplier") != "multiplier":
            splits = steps if splits is None else splits + steps
    return splits


def _adjust_by_dividends(
    rows: Rows, settings: DataSettings, given: np.ndarray, splits: np.ndarray | None
) -> None:
    """For the symbols whose closes, as `given`, nothing but `splits` has adjusted."""
    if not (key := next(filter(rows.fields.__contains__, DIVIDENDS), None)):
        return
    steps = np.zeros(len(rows))
    unsplit = given if splits is None else given * np.exp(-_later(rows, splits))
    for own in _shares(rows):
        close = rows["close"][own]
        if len(close) > 1 and not _is_adjusted(close, unsplit[own]):
            share = (rows[key][own] * close / given[own])[1:] / close[:-1]
            # yfinance lists dividends beside prices that allow for them, and so are not in cents.
            in_cents = np.mean(np.abs(given[own].round(2) / given[own] - 1) < 2e-7) > 0.9
            paid = bool(in_cents) or not (key == "dividends" and "stocksplits" in rows.fields)
            gaps = np.log(close[:-1] / rows["open"][own][1:])
            steps[own][1:] = split_factors.dividend_steps(share, gaps, paid=paid)
    _take_column(rows, settings, key, steps)


def _take_column(rows: Rows, settings: DataSettings, key: str, steps: np.ndarray) -> None:
    _take_steps(rows, steps, f"the {key} column; data.adjust turns that off")
    if key in (*FACTORS, *DIVIDENDS) and steps.any():  # or `load_bars` would adjust them again
        for name in rows.columns.keys() - settings.needed_columns.keys():
            if headings.plain(name) == key:
                del rows.columns[name]


def _stated_splits(rows: Rows, traded_close: np.ndarray) -> np.ndarray | None:
    """A small adjustment is paid in shares if a column of splits has it, or one of dividends does
    not; and else in cash."""
    splits = (key for key in FACTORS if "split" in key)
    if not (key := next(filter(rows.fields.__contains__, (*splits, *DIVIDENDS)), None)):
        return None
    factor, listed = rows["close"] / traded_close, rows[key] > 0
    change = np.where(np.diff(rows["symbol"], prepend=-1) == 0, factor / np.roll(factor, 1), 1)
    stated = (
        np.where(listed, rows[key], 1) if key in FACTORS else np.where(listed, 1, change.round(3))
    )
    small = (change > 1.01) & (change < SMALLEST_SPLIT)
    small &= (stated >= 1) & (stated < change + split_factors.ROUNDING)
    return np.where(small, stated, np.nan) if small.any() else None


def _restate(rows: Rows, traded: Mapping[str, np.ndarray], row: int, ratio: float) -> None:
    """Move a split from within a bar to before its open. Its open and one extreme were still old
    prices. The other extreme is that of the part after the split, since no more is known."""
    both = rows.fields, traded  # which may share their arrays
    bars = [[prices[name][row] for name in PRICES] for prices in both]
    for prices, (first, high, low, close) in zip(both, bars, strict=True):
        first /= ratio
        prices["open"][row] = first
        prices["high"][row] = max(high / max(ratio, 1), first, close)
        prices["low"][row] = min(low / min(ratio, 1), first, close)


def _restate_shown_splits(rows: Rows, traded: Mapping[str, np.ndarray]) -> None:
    """A column's factor is that of a bar's close, which is wrong for an open before the split."""
    steps = np.diff(np.log(rows["close"] / traded["close"]))
    splits = (np.abs(steps) > np.log(BODY)) & (np.diff(rows["symbol"]) == 0)
    for last in np.flatnonzero(splits).tolist():
        moves = np.log(rows["open"][last + 1] / rows["close"][last : last + 2])
        if (np.abs(moves - steps[last]) < np.abs(moves)).all():
            _restate(rows, traded, last + 1, np.exp(steps[last]))


def _unexplained(bars: Bars, jump: Jump, traded_close: np.ndarray, *, thorough: bool) -> bool:
    """A column that adjusts for splits vouches for the other moves. One that shows only dividends
    may have left them out, or stand beside prices that allow for them, as Yahoo's does."""
    clear = thorough and is_clear(bars, jump)
    if jump.within and not clear:
        return False
    own = bars.rows(bars.symbols.index(jump.symbol))
    close, traded = bars.close[own], traded_close[own]
    if not jump.within and (jump.size >= LARGE or not _is_adjusted(close, traded)):
        return True
    return clear and np.abs(np.diff(np.log(close / traded))).max() < np.log(SMALLEST_SPLIT)


def _adjust_jumps(
    rows: Rows, settings: DataSettings, traded: Mapping[str, np.ndarray]
) -> list[Jump]:
    bars, steps, unsettled = rows.bars(), np.zeros(len(rows)), []
    thorough = settings.reader_version > 1
    within = {jump.row: jump for jump in moves_within(bars)} if thorough else {}
    # A future's close jumps at its rolls, and a return that is given needs no guess.
    vouched = [rows[key] for key in (IN_POINTS, headings.RETURN) if key in rows.fields]
    jumps = {
        jump.row: jump
        for jump in (*find_jumps(bars, settings.reader_version), *within.values())
        if all(np.isnan(values[jump.row]) for values in vouched)
        and _unexplained(bars, jump, traded["close"], thorough=thorough)
    }
    found = {jump.name for jump in jumps.values()}
    jumps |= {jump.row: jump for jump in _named(bars, settings, within) if jump.name not in found}
    for row, jump in sorted(jumps.items()):
        answer = _answer(jump, settings)
        if answer is None and settings.adjust and settings.reader_version > 1:
            unsettled.append(jump)
        elif answer is None:
            rows.notes.append(
                f"{rows.where(row)}: warning: {jump.symbol} jumps {jump}, and that counts as "
                "profit or loss. Set data.jumps to adjust, or to real if the price did move so"
            )
        elif answer != "real":
            ratio = jump.ratio if isinstance(answer, str) else answer
            steps[row] = np.log(ratio)
            if jump.within:
                _restate(rows, traded, row, ratio)
    _take_steps(rows, steps, "the splits in data.jumps")
    return unsettled


def _answer(jump: Jump, settings: DataSettings) -> str | float | None:
    given = settings.jumps
    if not isinstance(given, Mapping):
        return given
    return next((given[key] for key in (jump.name, jump.day, jump.symbol) if key in given), None)


def _named(bars: Bars, settings: DataSettings, within: Mapping[int, Jump]) -> Iterator[Jump]:
    """The largest jump of each day that `data.jumps` names with a symbol, whatever its size."""
    for key in settings.jumps if isinstance(settings.jumps, Mapping) else ():
        symbol, _, day = key.rpartition(" ")
        alone = not symbol and len(bars.symbols) == 1
        if JUMP_DAY.fullmatch(day) and (symbol in bars.symbols or alone):
            own = bars.rows(bars.symbols.index(symbol) if symbol else 0)
            days = bars.time[own][1:] // DAY
            rows = own.start + 1 + np.flatnonzero(days == np.datetime64(day).astype(int))
            if len(rows):
                jumps = (within.get(row) or Jump.at(bars, row) for row in rows.tolist())
                yield max(jumps, key=lambda jump: jump.size)
