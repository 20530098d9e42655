"""Rows become sound bars, or an error that names the file, the row and the setting that helps."""

import numpy as np

from rllib_masked_trading.data.bars import MUST_EXIT, PRICES, iso_time
from rllib_masked_trading.data.reading.cleaning.contracts import NEEDS
from rllib_masked_trading.data.reading.cleaning.rows import IN_POINTS, Rows
from rllib_masked_trading.data.reading.columns.headings import VALUES, listing, role_in_any_language
from rllib_masked_trading.data.reading.formats.cells import and_more
from rllib_masked_trading.data.reading.formats.tables import Table
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

ROUNDING = 1e-6  # how far outside its bar a price may be, as a share: float32 is this coarse
PRICE_RANGE = (1e-100, 1e100)  # so that every ratio of two prices is finite
MOST_COLUMNS, MOST_VALUES = 32, 100  # in the search for a column that tells duplicates apart
MOVES_TO_TELL = 100  # no real price equals its stand-in through this many moves of the close


def sort(rows: Rows) -> None:
    """By symbol, then time. Rows at one time keep the order of their files."""
    if (np.diff(rows["symbol"]) < 0).any():
        rows.take(np.argsort(rows["symbol"], kind="stable"))
    backward = (np.diff(rows["time"]) < 0) & (np.diff(rows["symbol"]) == 0)
    if backward.any():
        inside = np.append(False, backward & (np.diff(rows["file"]) == 0))
        if inside.any():
            where = rows.where(int(inside.argmax()))
            rows.notes.append(f"{where}: earlier than the row above, so rows were sorted by time")
        rows.take(np.lexsort((rows["time"], rows["symbol"])))


def drop_duplicates(rows: Rows, settings: DataSettings) -> None:
    same = (np.diff(rows["time"]) == 0) & (np.diff(rows["symbol"]) == 0)
    earlier = np.flatnonzero(same)
    if settings.duplicates == "error":
        compared = {name: rows[name] for name in VALUES if name in rows.fields}
        compared |= {name: rows.columns[name] for name in _required(rows, settings)}
        for name, values in compared.items():
            a, b = values[earlier], values[earlier + 1]
            differ = ~np.isclose(a, b, rtol=1e-9, atol=0, equal_nan=True)
            if differ.any():
                i = earlier[differ.argmax()]
                raise UserError(
                    f"{rows.where(i + 1)}: conflicting duplicate of {rows.where(i)}. Both are "
                    f"{_bar(rows, i)}, with {name} {values[i + 1]:.10g} and {values[i]:.10g}. "
                    + _remedy(rows, earlier[differ])
                )
    repeats = np.append(same, False) if settings.duplicates == "last" else np.append(False, same)
    rows.drop(repeats, "being a duplicate")


def _remedy(rows: Rows, earlier: np.ndarray) -> str:
    """For conflicts between the rows `earlier` and those after them."""
    file = rows["file"][earlier[0]]
    inside = earlier[(rows["file"][earlier] == file) & (rows["file"][earlier + 1] == file)]
    pairs = rows["row"][inside], rows["row"][inside + 1]
    if len(inside) and (found := _telling_column(rows.tables[file], *pairs)):
        name, values = found
        return (
            f"The column {name} tells them apart: set data.where to {{{name!r}: {values[0]!r}}} "
            f"to keep one of its values ({listing(values)}), or data.duplicates to first or last"
        )
    return (
        "Set data.duplicates to first or last to keep one; or, if a column tells them apart, name "
        "it in data.where, data.roles.symbol or data.roles.time"
    )


def _telling_column(
    table: Table, rows: np.ndarray, twins: np.ndarray
) -> tuple[str, list[str]] | None:
    """The column with the fewest values that sets each of `rows` apart from its twin, and those
    values, commonest first."""
    others = [i for i, name in table.names.items() if name and not role_in_any_language(name)]
    if table.header.tickers or not others:
        return None
    found = []
    for column in table.read(others[:MOST_COLUMNS]).values():
        try:
            texts, which = column.distinct()
        except UserError:  # of lists, say
            continue
        differ = which[rows - table.first_row] != which[twins - table.first_row]
        repeats = len(texts) <= min(MOST_VALUES, len(which) / 2)  # as a venue does, and no price
        if repeats and differ.all():
            order = np.argsort(-np.bincount(which), kind="stable")
            found.append((column.name, [texts[i] for i in order]))
    return min(found, key=lambda candidate: len(candidate[1]), default=None)


def complete_prices(rows: Rows, settings: DataSettings) -> None:
    """Refuse prices that cannot be traded at, and stand in for those that a symbol never has."""
    fields = rows.fields
    if not settings.adjust:
        fields.pop("adj_close", None)
    if settings.reader_version > 1 and "volume" in fields:
        _complete_suspended(rows)
    bad = np.zeros(len(rows), bool)
    for name in ("close", "open", "high", "low", "adj_close"):
        if name not in fields:
            continue
        values = fields[name]
        wrong = ~((values > PRICE_RANGE[0]) & (values < PRICE_RANGE[1]))
        if name != "close" and wrong.any():
            wrong &= rows.whole_symbols(~np.isnan(values))
            if name in PRICES and settings.reader_version > 2 and settings.bad_prices == "error":
                wrong &= ~np.isnan(values)
        if wrong.any() and settings.bad_prices == "error":
            raise UserError(_not_a_price(rows, name, wrong))
        bad |= wrong
    rows.drop(bad, "having a missing or non-positive price")
    for name in ("open", "high", "low", "volume"):
        fields.setdefault(name, np.full(len(rows), np.nan))
    no_open = _stand_in(rows, "open", fields["close"])
    if no_open.any() and (no_open & rows.whole_symbols(~no_open)).any():
        rows.note(no_open, "no open, so orders fill at the close")
    elif no_open.any():
        file = rows.file_at(int(no_open.argmax()))
        rows.notes += [f"{file}: close-only data, with no open, so orders fill at the next close"]
    for name, extreme, side in (("high", np.maximum, "short"), ("low", np.minimum, "long")):
        missing = _stand_in(rows, name, extreme(fields["open"], fields["close"]))
        rows.note(missing & ~no_open, f"no real {name}, so a {side}'s stop fills at a close")


def _not_a_price(rows: Rows, name: str, wrong: np.ndarray) -> str:
    """Only stray errors may be dropped. What is often negative is valid, and no price."""
    ranged = name == "close" and "low" in rows.fields
    negative = wrong & (rows[name] < 0) & ~(rows["low"] > 0 if ranged else np.False_)
    i = int((negative if negative.any() else wrong).argmax())
    value = "empty" if np.isnan(rows[name][i]) else f"{rows[name][i]:.10g}"
    if IN_POINTS in rows.fields and not np.isnan(rows[IN_POINTS][i]):
        advice = f"If it is back-adjusted, head it adj_close: {NEEDS}. Otherwise mend the row"
    elif negative.any():
        advice = f"If it is back-adjusted, set account.future: {NEEDS}. "
        if name == "close" and IN_POINTS not in rows.fields:
            advice += "If these are returns, set data.returns to percent or fraction. If a minus "
            advice += "marks a quote, as in CRSP, head the column PRC. "
        advice += "Otherwise mend the row"
    elif ranged and rows["low"][i] <= -rows[name][i] <= rows["high"][i]:
        advice = "If a minus marks a quote, as in CRSP, head it PRC. If not, see data.bad_prices"
    else:
        other = "" if name == "close" else f", or data.roles.{name} to null to ignore it"
        advice = f"Set data.bad_prices to drop to leave the bar out{other}"
    return (
        f"{rows.where(i)}{and_more(wrong)}: {name} is {value} for {_bar(rows, i)}, but prices must "
        f"be positive. {advice}"
    )


def _complete_suspended(rows: Rows) -> None:
    """Some exchanges give a bar with no trades the last close, and no other price."""
    names = [name for name in ("open", "high", "low") if name in rows.fields]
    idle = np.append(False, np.diff(rows["symbol"]) == 0)
    for name in (*names, "volume"):
        idle &= (rows[name] == 0) | np.isnan(rows[name])
    if not idle.any():
        return
    idle &= (rows["close"] == np.roll(rows["close"], 1)) & rows.whole_symbols(rows["volume"] > 0)
    filled = np.zeros(len(rows), bool)
    for name in names:
        blank = idle & rows.whole_symbols(rows[name] > 0)
        np.copyto(rows[name], rows["close"], where=blank)
        filled |= blank
    rows.note(filled, "suspended, with only the last close, so read as a bar at that price")


def _stand_in(rows: Rows, name: str, values: np.ndarray) -> np.ndarray:
    """Put `values` where the price `name` is missing, or only ever copies them. Returns where."""
    missing = np.isnan(rows[name])
    copied = rows[name] == values
    if copied.any():
        for own in rows.by_symbol():
            if copied[own].all():
                close = rows["close"][own]
                missing[own] = np.count_nonzero(close[1:] != close[:-1]) >= MOVES_TO_TELL
    np.copyto(rows[name], values, where=missing)
    _flag_missing(rows, name, missing)
    return missing


def _flag_missing(rows: Rows, name: str, missing: np.ndarray) -> None:
    if missing.any():
        rows.columns[f"has_{name}"] = np.where(missing, 0.0, rows.columns.get(f"has_{name}", 1.0))


def complete_volume(rows: Rows) -> None:
    volume = rows["volume"]
    unusable = ~((volume >= 0) & (volume < PRICE_RANGE[1]))
    if np.isnan(volume).all():
        rows.notes.append(f"{rows.files[0]}: no volume, so the volume feature is constant")
    else:
        rows.note(unusable, "volume is missing or negative, and counts as 0")
    volume[unusable] = 0


def outside_range(rows: Rows, settings: DataSettings) -> str | None:
    """Apply `data.outside_range`. If that is `error`, return the message for the first such bar."""
    opens, high, low, close = (rows[name] for name in PRICES)
    outside, problem = np.zeros(len(rows), bool), None
    for name in ("close", "open"):
        wrong = (rows[name] > high * (1 + ROUNDING)) | (rows[name] < low * (1 - ROUNDING))
        if wrong.any() and settings.outside_range == "error" and not problem:
            i, where = rows.first(wrong)
            problem = (
                f"{where}: the {name} {rows[name][i]:.10g} of {_bar(rows, i)} is outside its bar, "
                f"low {low[i]:.10g} to high {high[i]:.10g}. "
                "Set data.outside_range: close-only if only the closes are adjusted, as in "
                "FinRL's files; widen or drop if these are stray errors"
            ) + ". If each column is a symbol, set data.wide" * bool(wrong.all() and len(rows) > 1)
        outside |= wrong
    if settings.outside_range == "drop":
        rows.drop(outside, "having an open or close outside low..high")
    elif settings.outside_range == "close-only":
        # An adjusted close may land inside its bar by chance, so no bar of the symbol is trusted.
        flat = rows.whole_symbols(outside)
        rows.note(flat, "only the close is used, so orders fill at the next close")
        opens[flat] = high[flat] = low[flat] = close[flat]
        for name in ("open", "high", "low"):
            _flag_missing(rows, name, flat)
    elif settings.outside_range == "widen":
        rows.note(outside, "low..high was widened to hold the open and close")
    for name, extreme in (("high", np.maximum), ("low", np.minimum)):
        extreme(rows[name], extreme(rows["open"], rows["close"]), out=rows[name])
    return problem


def close_column_gaps(rows: Rows, settings: DataSettings) -> None:
    for name in rows.columns.keys() & {MUST_EXIT, settings.cost_columns.get("funding_column")}:
        # These two mark events, and so are empty on most bars.
        rows.columns[name] = np.where(np.isnan(rows.columns[name]), 0.0, rows.columns[name])
    for name in _required(rows, settings):
        gaps = ~(np.abs(rows.columns[name]) < PRICE_RANGE[1])
        if gaps.any():
            _close_gaps(rows, name, gaps, settings)
        if name in settings.flags and (odd := ~np.isin(rows.columns[name], (0, 1))).any():
            i = int(odd.argmax())
            raise UserError(f"{rows.where(i)}: {name} is {rows.columns[name][i]:g}; write 0 or 1")


def _close_gaps(rows: Rows, name: str, gaps: np.ndarray, settings: DataSettings) -> None:
    offsets = rows.offsets()
    latest = np.maximum.accumulate(np.where(gaps, -1, np.arange(len(rows))))
    leading = latest < np.repeat(offsets[:-1], np.diff(offsets))
    # Empty cells before the first value are an indicator warming up, and no gap.
    holes = gaps & ~(leading & rows.whole_symbols(~gaps) & (name not in settings.flags))
    if holes.any() and settings.column_gaps == "error":
        i, where = rows.first(holes)
        raise UserError(
            f"{where}: the column {name!r} is empty or infinite for {_bar(rows, i)}. Set "
            "data.column_gaps to fill (with the last value) or drop"
        )
    if settings.column_gaps == "fill":
        rows.note(gaps & ~leading, f"{name!r} was filled with its last value")
        rows.columns[name] = rows.columns[name][latest]
        gaps = leading
    rows.drop(gaps, f"having no value yet in {name!r}" if gaps is leading else f"lacking {name!r}")


def _required(rows: Rows, settings: DataSettings) -> list[str]:
    return [name for name in rows.columns if name in (*settings.needed_columns, *settings.flags)]


def _bar(rows: Rows, i: int) -> str:
    return f"{rows.symbol_at(i)} at {iso_time(rows['time'][i])}"
