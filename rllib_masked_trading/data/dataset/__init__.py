"""Bars with their features, cut into periods that no episode crosses."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain

import numpy as np

from rllib_masked_trading.data.bars import (
    FLAG_DEFAULTS,
    PRICE_FLAGS,
    PRICES,
    Bars,
    bar_interval,
    iso_time,
)
from rllib_masked_trading.data.dataset.planning import checked_bars, plan_features
from rllib_masked_trading.data.features.spec import FeatureSpec
from rllib_masked_trading.data.periods import PERIODS, Span, decision_rows
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

MIN_VOLATILITY = 1e-6  # rewards are divided by it, and a test file's prices may never move


@dataclass(frozen=True)
class Dataset:
    """Everything that a simulator reads. Windows are gathered from `features` on demand."""

    bars: Bars
    spec: FeatureSpec
    features: np.ndarray  # float32 [bars, width]
    # For "train", "validation", "test" and "all", int64 [symbols, 2]: the first row that can
    # decide and the last row, or (-1, -1) when the symbol has fewer than two such rows.
    periods: dict[str, np.ndarray]
    spans: dict[str, Span]  # the three periods as times; `prepare(periods=...)` takes them back
    volatility: float  # standard deviation of close-to-close log returns in training
    interval: int  # of all the bars together, in microseconds
    bars_fingerprint: str
    trading_fingerprints: dict[str, str]

    @property
    def fingerprint(self) -> str:
        """Of all in the data that moves a result. A resumed run must find it unchanged."""
        return "-".join([self.bars_fingerprint, *self.trading_fingerprints.values()])


def prepare(
    settings: DataSettings,
    bars: Bars | None = None,
    *,
    spec: FeatureSpec | None = None,
    periods: Mapping[str, Span] | None = None,
) -> Dataset:
    """Read the source unless `bars` is given, and fit scaling on the training period unless `spec`
    is given. `periods` replaces `settings.split`."""
    if bars is None:
        # Imported here so that serving and runners, which are handed bars, start without pandas.
        from rllib_masked_trading.data.reading.load import read_bars

        bars = read_bars(
            settings.model_copy(update={"columns": spec.columns}) if spec else settings
        )
    end = int(bars.time.max()) + 1
    given = split_times(settings, bars) if periods is None else periods
    spans = {name: given.get(name, (end, end)) for name in PERIODS}
    spans = {name: (int(start), int(stop)) for name, (start, stop) in spans.items()}
    chosen = spec or plan_features(settings, bars)
    bars = checked_bars(chosen, bars)
    lookbacks = chosen.lookbacks(bars)
    rows = {
        name: decision_rows(bars, span, lookbacks)
        for name, span in {**spans, "all": (int(bars.time.min()), end)}.items()
    }
    if spec is None:
        lasting = [name for name in PERIODS if name == "train" or spans[name][0] < spans[name][1]]
        check_periods(settings, bars, spans, lookbacks, None if periods is None else lasting)
        chosen, features = chosen.fit(bars, _selected(rows["train"], len(bars)))
    else:
        features = spec.compute(bars)
    return Dataset(
        bars=bars,
        spec=chosen,
        features=features,
        periods=rows,
        spans=spans,
        volatility=_volatility(bars, rows["train" if rows["train"].max() >= 0 else "all"]),
        interval=bar_interval(bars),
        bars_fingerprint=fingerprint(bars),
        trading_fingerprints=trading_fingerprints(bars) if settings.reader_version > 1 else {},
    )


def fingerprint(bars: Bars) -> str:
    """A hash of the times, prices, columns and context. Not of symbols: they follow file names."""
    parts = [getattr(bars, name) for name in ("offsets", "time", *PRICES, "volume")]
    names = sorted(bars.columns.keys() - PRICE_FLAGS)  # those follow from the prices
    parts += [bars.columns[name] for name in names]
    if bars.sector is not None:
        parts += [repr(bars.sectors), bars.sector]
    if bars.futures is not None:
        parts += [bars.futures.symbols, bars.futures.adj_close, bars.rolls]
    for name, (series, timing, *_) in sorted(bars.context.items()):
        parts.append(f"{name} {fingerprint(series)} {timing.wait - timing.step}")
    return _digest(parts)[:16]


def trading_fingerprints(bars: Bars) -> dict[str, str]:
    """A hash of each thing that moves fills and costs and is not in `fingerprint`, by its name in
    a message. They stand apart because a policy at other costs is still on its own bars."""
    flags = {name: bars.columns[name] for name in FLAG_DEFAULTS if name in bars.columns}
    parts = {
        "prices as traded": {"close": bars.traded.get("close", bars.close)},
        **({} if bars.splits is None else {"splits": {"splits": bars.splits}}),
        "0/1 columns": flags,
        **{f"values of {name!r}": {name: bars.costs[name]} for name in sorted(bars.costs)},
    }
    return {what: _digest(chain(*arrays.items()))[:8] for what, arrays in parts.items()}


def _digest(parts: Iterable[str | np.ndarray]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part.encode() if isinstance(part, str) else np.ascontiguousarray(part).data)
    return digest.hexdigest()


def _selected(period: np.ndarray, length: int) -> np.ndarray:
    rows = np.zeros(length, bool)
    for first, last in period[period[:, 0] >= 0]:
        rows[first : last + 1] = True
    return rows


def _volatility(bars: Bars, period: np.ndarray) -> float:
    returns = [np.diff(np.log(bars.close[a : b + 1])) for a, b in period if a >= 0]
    return max(float(np.concatenate(returns).std()) if returns else 0.0, MIN_VOLATILITY)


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
