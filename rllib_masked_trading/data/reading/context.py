"""Reading the series of `data.context` and `account.fx`: bars, or one value a row, of any sign."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import (
    DAY,
    FX_RATE,
    PRICE_FLAGS,
    Bars,
    Context,
    Timing,
    bar_interval,
    iso_time,
)
from rllib_masked_trading.data.clock import read_duration, wall_clock, whole_step
from rllib_masked_trading.data.features.context import join
from rllib_masked_trading.data.features.entries import read_features
from rllib_masked_trading.data.reading.cleaning import adjustment, clocks, validation
from rllib_masked_trading.data.reading.cleaning.rows import Rows
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.formats.opening import source_tables
from rllib_masked_trading.data.reading.merging import brief, sorted_rows
from rllib_masked_trading.data.reading.times.stamps import DATES, Clock
from rllib_masked_trading.data.settings import CONTEXT_LAYOUT, DataSettings
from rllib_masked_trading.data.synthetic.markets import synthetic_bars
from rllib_masked_trading.errors import UserError

HOLIDAYS = 5 * DAY  # a weekend between two of them
MONTH = 28 * DAY
_OWN_CLOCK = {"timezone", "delay", "stamped"}


def with_series(bars: Bars, their_clocks: Sequence[Clock], settings: DataSettings) -> Bars:
    """With its contexts, and with the column FX_RATE if there are exchange rates."""
    notes, costs, contexts = list(bars.notes), dict(bars.costs), {}
    if settings.fx:
        each = [settings.currencies.get(symbol, settings.currencies[""]) for symbol in bars.symbols]
        costs[FX_RATE] = np.ones(len(bars))  # for a symbol in the account's own money
        as_contexts = settings.model_copy(update={"context": settings.fx})
        for name in filter(each.__contains__, settings.fx):
            rows = bars.by_row([own == name for own in each])
            try:
                rate = _checked(name, bars, their_clocks, as_contexts)
                costs[FX_RATE][rows] = _known_rates(name, rate, bars, rows)
            except UserError as error:
                raise UserError(_as_rate(str(error))) from None
            notes += [_as_rate(_as_context(name, note)) for note in rate.bars.notes]
    used = {feature.of for feature in read_features(settings.features)}
    for name in settings.context:
        contexts[name] = _checked(name, bars, their_clocks, settings)
        notes += [_as_context(name, note) for note in contexts[name].bars.notes]
        if name not in used:
            notes.append(f"data.context: no feature is `of` {name}, so the policy does not see it")
    return replace(bars, context=contexts, costs=costs, notes=tuple(notes))


def _as_context(name: str, message: str) -> str:
    """The reader names keys of `data`, and this series has its own."""
    keys = rf"(?<![\w/.])data\.(?=({'|'.join(CONTEXT_LAYOUT)}|stamped)\b)"
    return re.sub(keys, lambda _: f"data.context.{name}.", message)


def _as_rate(message: str) -> str:
    return message.replace("data.context.", "account.fx.").replace("the context ", "account.fx.")


def _known_rates(name: str, rate: Context, bars: Bars, rows: np.ndarray) -> np.ndarray:
    """For each of those `rows`, the last that was known when the bar closed."""
    for row in np.flatnonzero(rate.bars.close <= 0)[:1]:
        raise UserError(f"the context {name}: {rate.where(row)} is no positive rate")
    joined = join(name, replace(bars, context={name: rate}), whole_step(bar_interval(bars)))
    if (early := rows & (joined.rows < 0)).any():
        raise UserError(
            f"the context {name} has no rate yet at {iso_time(bars.time[early].max())}: it starts "
            f"with {rate.where(0)}. Add earlier rows, or leave those bars out with data.start"
        )
    joined = joined._replace(rows=np.where(rows, joined.rows, -1))
    joined.check_age(0)
    joined.check_short_bars()
    return joined.of(rate.bars.close)[rows]


def _checked(name: str, bars: Bars, theirs: Sequence[Clock], settings: DataSettings) -> Context:
    """The context of that name, if its clocks agree with those of the bars."""
    called, compared = f"the context {name}", settings.reader_version > 1
    try:
        context, own = _read(name, settings, bar_interval(bars) < DAY)
        if compared and (problem := clocks.zoneless(own, theirs)):
            raise UserError(problem)
    except UserError as error:
        raise UserError(f"{called}: {_as_context(name, str(error))}") from None
    if compared:
        clocks.check_beside(called, context.timing.step, own, bars, theirs, settings.timezone)
    return context


def _read(name: str, settings: DataSettings, intraday: bool) -> tuple[Context, list[Clock]]:
    reading, given = settings.context_reading(name), settings.context[name]
    files: list[str] = []
    own = [Clock(reading.source_name)]
    if reading.source_name.startswith("synthetic:"):
        bars, places = synthetic_bars(reading.source, reading.reader_version), None
    else:
        rows = _rows(reading)
        own = rows.clocks
        bars = replace(rows.bars(), notes=brief(rows.notes))
        files, places = rows.files, np.stack([rows["file"], rows["row"]], axis=1)
    if len(bars.symbols) > 1:
        raise UserError(
            f"{reading.source_name} has {headings.listing(bars.symbols)}, and a context is one "
            "series; choose it with data.symbols"
        )
    if len(bars) < 2:
        raise UserError(f"{reading.source_name} has one row, and so no interval; it needs more")
    step = whole_step(bar_interval(bars))
    delay = read_duration(given.get("delay", 0))
    dated = all(clock.zone == DATES for clock in own) and not given.keys() & _OWN_CLOCK
    if intraday and dated and settings.reader_version > 1:
        # At midnight in Tokyo, New York's day has hardly begun. By midnight in UTC it has closed.
        delay = max(int((wall_clock(bars.time, settings.timezone) - bars.time).max()), 0)
    unsaid = settings.reader_version > 1 and not given.keys() & {"delay", "stamped"}
    if unsaid and step >= MONTH and not np.any(bars.columns.get("has_open", 1)):
        raise UserError(
            "a figure for a month or more is often published weeks after that has ended. Set "
            f"data.context.{name}.delay to that wait, such as 20d, or to 0 if there is none"
        )
    timing = Timing(
        step=step,
        delay=delay,
        max_age=read_duration(given["max_age"]) if "max_age" in given else step + HOLIDAYS,
        stamped_at_end=given.get("stamped") == "end",
    )
    flags = {flag: bars.columns[flag] for flag in PRICE_FLAGS if flag in bars.columns}
    return Context(replace(bars, columns=flags), timing, tuple(files), places), own


def _rows(settings: DataSettings) -> Rows:
    rows, roles = sorted_rows(_naming_its_one_value(settings), every_column=False)
    if problem := clocks.mismatch(rows.clocks, settings):
        raise UserError(problem)
    notes = len(rows.notes)
    if rows.fields.keys() & {"open", "high", "low", "adj_close"} or settings.bad_prices == "drop":
        validation.complete_prices(rows, settings)
        if problem := validation.outside_range(rows, settings):
            raise UserError(problem)
    else:
        _complete_values(rows)
    if not len(rows):
        raise UserError(f"{settings.source_name} has no rows left: {rows.notes[-1]}")
    validation.complete_volume(rows)
    # What is said of fills and of the volume feature concerns bars that are traded.
    rows.notes[notes:] = [note for note in rows.notes[notes:] if "dropped" in note]
    if (rows["close"] > 0).all():
        seek = bool(settings.jumps) or _is_a_price(rows, roles["close"])
        jumps = adjustment.adjust(rows, settings, seek_jumps=seek).unsettled
        if problem := adjustment.refusal(settings.source_name, jumps):
            raise UserError(problem)
    return rows


def _is_a_price(rows: Rows, heading: str) -> bool:
    """A rate may well double. It has no open, and another heading or the same value for long."""
    if np.any(rows.columns.get("has_open", 1)):
        return True
    moves = np.count_nonzero(np.diff(rows["close"])) > len(rows) / 2
    return bool(moves) and headings.role_in_any_language(heading) == "close"


def _complete_values(rows: Rows) -> None:
    if (wrong := ~(np.abs(rows["close"]) < validation.PRICE_RANGE[1])).any():
        row = int(wrong.argmax())
        raise UserError(f"{rows.where(row)}: {rows['close'][row]:g} is not a usable value")
    for name in ("open", "high", "low"):
        rows.fields[name], rows.columns[f"has_{name}"] = rows["close"].copy(), np.zeros(len(rows))
    rows.fields.setdefault("volume", np.zeros(len(rows)))


def _naming_its_one_value(settings: DataSettings) -> DataSettings:
    """Beside its times, a rate's table has one column, under any heading."""
    for table, _ in source_tables(settings, []):
        names = {i: name for i, name in table.names.items() if name}
        if len(names) == 2 and not table.header.tickers and not any(settings.roles.values()):
            time = next(iter(headings.time_columns(names)), min(names))
            (value,) = (name for i, name in names.items() if i != time)
            roles = {"timestamp": names[time], "close": value, "volume": None}
            return settings.model_copy(update={"roles": roles})
        break
    return settings
