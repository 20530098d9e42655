"""Chronological periods, cut at the same times for every symbol."""

from collections.abc import Iterable, Mapping

import numpy as np

from rllib_masked_trading.data.bars import Bars, iso_time
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

PERIODS = ("train", "validation", "test")

Span = tuple[int, int]  # start and end in microseconds, half-open


def split_times(settings: DataSettings, bars: Bars) -> dict[str, Span]:
    """The three periods that `settings.split` asks for."""
    start, end = int(bars.time.min()), int(bars.time.max()) + 1
    cuts = [end]
    for cut in (settings.split.test, settings.split.validation):
        if isinstance(cut, float):
            cuts.append(cuts[-1] - round(cut * (end - start)))
        else:
            cuts.append(settings.microseconds(cut))
    _, test, validation = cuts
    if validation > test:
        raise UserError(
            f"data.split.validation starts at {iso_time(validation)}, after the test period "
            f"({iso_time(test)}); give it an earlier date"
        )
    return {"train": (start, validation), "validation": (validation, test), "test": (test, end)}


def decision_rows(bars: Bars, span: Span, lookback: int | np.ndarray) -> np.ndarray:
    """int64 [symbols, 2]: the first row in `span` that can decide and the last row in it, or
    (-1, -1). Observations may look back before the span; no fill or reward lies after it."""
    result = np.full((len(bars.symbols), 2), -1, np.int64)
    for symbol, needed in enumerate(np.broadcast_to(lookback, len(bars.symbols))):
        rows = bars.rows(symbol)
        first, stop = np.searchsorted(bars.time[rows], span)
        first = max(first, needed - 1)
        if stop - first >= 2:
            result[symbol] = rows.start + first, rows.start + stop - 1
    return result


def check_periods(
    settings: DataSettings,
    bars: Bars,
    spans: Mapping[str, Span],
    lookbacks: np.ndarray,
    required: Iterable[str] | None = None,
) -> None:
    """Refuse a required period without a step in it. By default, all with a share are required."""
    if required is None:
        required = [name for name in PERIODS if getattr(settings.split, name, None) != 0]
    for name in required:
        if decision_rows(bars, spans[name], lookbacks).max() < 0:
            start, end = spans[name]
            inside = int(((bars.time >= start) & (bars.time < end)).sum())
            raise UserError(
                f"{settings.source_name}: too few bars for the split. The {name} period holds "
                f"{inside:,} of the {len(bars):,} rows, which run from {iso_time(bars.time.min())} "
                f"to {iso_time(bars.time.max())}. A period needs 2 bars of one symbol, after the "
                f"first {lookbacks.min() - 1} that the features and window look back on. Use more "
                "data, move data.split, or shorten data.window and data.features"
            )
