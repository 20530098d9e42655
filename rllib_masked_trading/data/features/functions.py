"""A user's function of one symbol's bars, and the checks that it reads only what it may."""

from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.data.bars import PRICES, Bars, iso_time
from rllib_masked_trading.data.features.entries import Feature, FeatureError
from rllib_masked_trading.imports import import_function

# pandas' rolling sums carry their rounding from the first row: over years of hourly bars, a z-score
# drifts by 1e-6. Calls on short pieces keep nearly every value within the tolerance of a server's.
PIECE = 1024  # bars, beside the lookback
TOLERANCE = 1e-9  # of a value, or of its deviation
ROUNDING, DRIFT = 1e-6, 1e-4  # the most that any value may be off: in a piece, in the whole
HUGE = 1e100
SYMBOLS = 3  # that are checked
LONG_CUTS, SHORT_CUTS = 4, 32  # from a symbol's first bar, and from one lookback before the cut


class UsersFunction:
    def __init__(self, feature: Feature, bars: Bars, columns: Sequence[str]) -> None:
        self._feature, self._bars = feature, bars
        self._columns = [name for name in columns if name in bars.columns]
        self._function = import_function(feature.name, "data.features")

    def values(self) -> np.ndarray:
        """float64 [bars]. Each symbol's warm-up rows mean nothing."""
        bars, history = self._bars, self._feature.history
        result = np.zeros(len(bars))
        for symbol in np.flatnonzero(np.diff(bars.offsets) > history).tolist():
            rows = bars.rows(symbol)
            result[rows] = self._in_pieces(rows)
            wrong = ~(np.abs(result[rows][history:]) < HUGE)
            if wrong.any():
                row = rows.start + history + int(wrong.argmax())
                raise self._refusal(
                    f"gives {result[row]} for {self._bar(row)}, after its lookback of {history}. "
                    "If it reads further back than that, raise its lookback; else make it return "
                    "a number there, as with fillna"
                )
        return result

    def check(self) -> None:
        """Cut the data at several places, and refuse a function whose values then change."""
        lengths = np.diff(self._bars.offsets)
        for symbol in np.argsort(-lengths, kind="stable")[:SYMBOLS]:
            if lengths[symbol] > self._feature.history + 1:
                self._check_symbol(self._bars.rows(symbol))

    def _check_symbol(self, rows: slice) -> None:
        first, history = rows.start, self._feature.history
        whole = self._call(first, rows.stop)
        finite = whole[np.abs(whole) < HUGE]
        scale = float(finite.std()) if len(finite) else 0.0

        def differs(found: np.ndarray, expected: np.ndarray, by: float) -> np.ndarray:
            return ~np.isclose(found, expected, by, by * scale, equal_nan=True)

        def refuse_look_ahead(last: int) -> None:
            found = self._call(first, first + last + 1)
            if (wrong := differs(found, whole[: last + 1], TOLERANCE)).any():
                t = int(np.flatnonzero(wrong)[-1])
                raise self._refusal(
                    f"looks ahead: for {self._bar(first + t)} it gives {whole[t]:.12g}, but "
                    f"{found[t]:.12g} without the bars after "
                    f"{iso_time(self._bars.time[first + last])}. A centred window, shift(-1) or "
                    "scaling by the whole sample does that; use only this bar and earlier ones"
                )

        for last in np.linspace(history, len(whole) - 2, LONG_CUTS + 1)[1:]:
            refuse_look_ahead(int(last))
        cuts = _telling_rows(whole, history)
        alone = np.array([self._call(first + t - history, first + t + 1)[-1] for t in cuts])
        used = self._in_pieces(rows)[cuts]
        wrong = differs(alone, used, ROUNDING) | differs(alone, whole[cuts], DRIFT)
        if (off := differs(alone, used, TOLERANCE)).mean() > 0.5:  # rounding is seldom so large
            wrong |= off
        if wrong.any():
            for i in np.flatnonzero(wrong)[:LONG_CUTS]:
                refuse_look_ahead(cuts[i])
            t, found = cuts[wrong.argmax()], alone[wrong.argmax()]
            raise self._refusal(
                f"reads further back than its lookback of {history}: for {self._bar(first + t)} "
                f"it gives {whole[t]:.12g}, but {found:.12g} from that bar and the {history} "
                "before it. Raise its lookback. A running total, or an average with unlimited "
                "memory, must be limited to a window"
            )

    def _in_pieces(self, rows: slice) -> np.ndarray:
        """Of one symbol, which has more bars than the lookback."""
        history = self._feature.history
        size = max(PIECE, 2 * history)
        pieces = [
            self._call(start - history, min(start + size, rows.stop))[history:]
            for start in range(rows.start + history, rows.stop, size)
        ]
        return np.concatenate([np.full(history, np.nan), *pieces])

    def _call(self, start: int, stop: int) -> np.ndarray:
        import pandas as pd  # here, so that runners, which are handed features, start without it

        bars, rows = self._bars, slice(start, stop)
        arrays = {name: getattr(bars, name)[rows] for name in (*PRICES, "volume")}
        arrays |= {name: bars.columns[name][rows] for name in self._columns}
        time = pd.DatetimeIndex(bars.time[rows].view("M8[us]"), tz="UTC")
        frame = pd.DataFrame({"timestamp": time, **arrays}, copy=True)  # it may write to it
        try:
            with np.errstate(all="ignore"):
                returned = self._function(frame, **self._feature.parameters)
            values = np.array(returned, np.float64)
        except Exception as error:
            raise self._refusal(
                f"failed on the {len(frame):,} bars up to {self._bar(stop - 1)}: {error!r:.300}. "
                f"It gets a DataFrame of {', '.join(['timestamp', *arrays])}, and returns a number "
                "for each row"
            ) from error
        if values.shape not in ((len(frame),), (len(frame), 1)):
            raise self._refusal(
                f"returned {'None' if returned is None else f'shape {values.shape}'} for "
                f"{len(frame):,} bars; it must return one number for each, NaN while it warms up"
            )
        return values.ravel()

    def _bar(self, row: int) -> str:
        return f"{self._bars.symbol_at(row) or 'the bar'} at {iso_time(self._bars.time[row])}"

    def _refusal(self, problem: str) -> FeatureError:
        return FeatureError(f"the feature {self._feature.name} {problem}", self._feature.of)


def _telling_rows(values: np.ndarray, history: int) -> list[int]:
    """Some anywhere, and some either side of a change: a rare signal shows itself only there."""
    random, rows = np.random.default_rng(0), np.arange(history, len(values))
    changes = rows[1:][values[history + 1 :] != values[history:-1]]
    chosen = [random.choice(rows, SHORT_CUTS // 2), rows[-1:]]
    if len(changes):
        chosen += [random.choice(changes, SHORT_CUTS // 4) - back for back in (0, 1)]
    return np.unique(np.concatenate(chosen)).tolist()
