"""What was understood of a source."""

from typing import Any

import numpy as np
from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from rllib_masked_trading.data.bars import (
    DAY,
    PRICE_FLAGS,
    Bars,
    bar_interval,
    duration,
    iso_time,
    symbol_intervals,
)
from rllib_masked_trading.data.dataset import check_periods, split_times
from rllib_masked_trading.data.dataset.planning import checked_bars, plan_features
from rllib_masked_trading.data.futures import continuous
from rllib_masked_trading.data.reading.context import with_series
from rllib_masked_trading.data.reading.load import Reading, read_source
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

SHOWN_SYMBOLS = 30

Facts = dict[str, Any]  # what `inspect --json` prints, or a part of it


def inspect(settings: DataSettings, reading: Reading | None = None) -> Facts:
    """A JSON-ready account of the source. `problems` would stop training; they are also notes."""
    reading = reading or read_source(settings, every_column=True)
    bars = reading.bars
    problems = [reading.problem] if reading.problem else []
    features, lookback = {}, None
    try:
        bars = with_series(continuous(bars), reading.clocks, settings)
        spec = plan_features(settings, bars)
        bars, lookback = checked_bars(spec, bars), spec.lookback
        for label, raw in zip(spec.labels, spec.raw(bars), strict=True):
            if len(known := raw[~np.isnan(raw)]):
                features[label] = _feature(known)
        check_periods(settings, bars, split_times(settings, bars), spec.lookbacks(bars))
    except UserError as error:
        problems.append(str(error))
    interval, intervals = bar_interval(bars), symbol_intervals(bars).tolist()
    return {
        "source": settings.source_name,
        "roles": reading.roles,
        "columns": [name for name in bars.columns if name not in PRICE_FLAGS],
        "interval": duration(interval) if len(bars) > len(bars.symbols) else None,
        "intervals": [duration(own) for own in sorted(set(intervals))],
        "symbols": {
            symbol: _symbol(bars, bars.rows(i), reading.closes[i], intervals[i])
            for i, symbol in enumerate(bars.symbols)
        },
        "features": features,  # by label
        "lookback": lookback,  # bars that one decision needs
        "jumps": {jump.name: str(jump) for jump in reading.jumps},  # for `data.jumps` to settle
        "problems": problems,
        "notes": [*problems, *bars.notes],
    }


def _feature(values: np.ndarray) -> Facts:
    """Unscaled, over all the bars for which it is known."""
    return {
        "bars": len(values),
        "mean": float(values.mean()),
        "deviation": float(values.std()),
        "least": float(values.min()),
        "most": float(values.max()),
    }


def _symbol(bars: Bars, rows: slice, closes: np.ndarray, interval: int) -> Facts:
    time = bars.time[rows]
    steps = np.diff(time)
    # Between daily bars a long weekend is no gap. Between shorter ones, a night is.
    gaps = steps > (4.5 * DAY if interval == DAY else 1.5 * interval)
    longest = int(steps.argmax()) if gaps.any() else None
    first, last = closes.tolist()
    return {
        "bars": len(time),
        "first": iso_time(time[0]),
        "last": iso_time(time[-1]),
        "first_close": first,
        "last_close": last,
        "gaps": int(gaps.sum()),
        "longest_gap": None
        if longest is None
        else {"after": iso_time(time[longest]), "length": duration(int(steps[longest]))},
    }


def render(summary: Facts) -> Group:
    """`inspect`'s result for a terminal."""
    symbols = summary["symbols"]
    total = sum(symbol["bars"] for symbol in symbols.values())
    roles = ", ".join(
        role if role == heading.lower() else f"{role} from {heading or 'the index'}"
        for role, heading in summary["roles"].items()
    )
    facts = Table.grid(padding=(0, 2))
    for label, value in (
        ("Source", summary["source"]),
        ("Bars", f"{total:,} of {len(symbols):,} symbol{'s' * (len(symbols) > 1)}"),
        ("Interval", summary["interval"] and ", ".join(summary["intervals"])),
        ("Read", roles),
        ("Other columns", ", ".join(summary["columns"])),
        ("Lookback", f"{summary['lookback']:,} bars" if summary["lookback"] else ""),
    ):
        if value:
            facts.add_row(Text(label, "bold"), _literal(value))
    parts: list[RenderableType] = [facts, "", _symbols_table(symbols)]
    if summary["features"]:
        parts += ["", _features_table(summary["features"])]
    lines = [
        _literal(f"Cannot train: {note}", "red")
        if note in summary["problems"]
        else _literal(f"Note: {note}", "yellow" if "warning:" in note else "")
        for note in summary["notes"]
    ]
    if len(symbols) > SHOWN_SYMBOLS:
        lines.insert(0, Text(f"and {len(symbols) - SHOWN_SYMBOLS:,} more; --json lists them all"))
    return Group(*parts, *([""] if lines else []), *lines)


def _symbols_table(symbols: dict[str, Facts]) -> Table:
    table = _table("Symbol", "Bars", "First (UTC)", "Last", "Closes", "Gaps")
    for name, facts in list(symbols.items())[:SHOWN_SYMBOLS]:
        times, gap = (_short(facts["first"]), _short(facts["last"])), facts["longest_gap"]
        closes = f"{facts['first_close']:.7g} to {facts['last_close']:.7g}"
        gaps = f"{facts['gaps']:,}, up to {gap['length']}" if gap else "none"
        table.add_row(_literal(name), f"{facts['bars']:,}", *times, closes, gaps)
    return table


def _features_table(features: dict[str, Facts]) -> Table:
    table = _table("Feature", "Known for", "Mean", "Deviation", "Least", "Most")
    for label, facts in features.items():
        figures = (facts["mean"], facts["deviation"], facts["least"], facts["most"])
        table.add_row(_literal(label), f"{facts['bars']:,} bars", *(f"{x:.3g}" for x in figures))
    return table


def _table(*headings: str) -> Table:
    return Table(*(Column(each, overflow="fold") for each in headings), box=None, pad_edge=False)


def _short(time: str) -> str:
    return time.removesuffix("+00:00").removesuffix("T00:00:00").replace("T", " ")


def _literal(text: str, style: str = "") -> Text:
    """A file's text is neither Rich markup nor terminal codes."""
    return Text("".join(c if c.isprintable() else repr(c)[1:-1] for c in text), style)
