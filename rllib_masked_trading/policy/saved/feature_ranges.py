"""The range that each feature had in training, and warnings when a live one leaves it.

Ranges are of unscaled values. Scaled ones are clipped, so a crash, or a feed in the wrong unit,
would look like the worst bar of training.
"""

from collections.abc import Sequence

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import Bars, iso_time
from rllib_masked_trading.data.dataset import Dataset
from rllib_masked_trading.data.features.spec import CLIP, FeatureSpec

Range = tuple[float, float]


def find_ranges(dataset: Dataset) -> tuple[Range, ...]:
    """The lowest and highest value of each feature in any window of the training period."""
    seen, period = np.zeros(len(dataset.bars), bool), dataset.periods["train"]
    for first, last in period[period[:, 0] >= 0]:
        seen[first + 1 - dataset.spec.window : last + 1] = True
    ranges = []
    for raw in dataset.spec.raw(dataset.bars):
        values = raw[seen & np.isfinite(raw)]
        if not len(values):
            return ()
        ranges.append((float(values.min()), float(values.max())))
    return tuple(ranges)


def widest(first: Sequence[Range], second: Sequence[Range]) -> tuple[Range, ...]:
    """Of a policy that was trained on both. Unknown, if either is."""
    return tuple((min(a[0], b[0]), max(a[1], b[1])) for a, b in zip(first, second, strict=False))


class RangeWatch:
    """With no `ranges`, as in an older policy, it never warns."""

    def __init__(self, spec: FeatureSpec, ranges: Sequence[Range]) -> None:
        self._spec, self._ranges = spec, ranges if len(ranges) == spec.width else ()
        if self._ranges:
            scaled = ((np.array(ranges).T - spec.mean) / spec.scale).astype(np.float32)
            inside = np.nextafter(np.float32(CLIP), 0)  # a clipped value may be anywhere beyond
            self._low, self._high = np.maximum(scaled[0], -inside), np.minimum(scaled[1], inside)

    def warnings(self, bars: Bars, features: np.ndarray) -> list[list[str]]:
        """For each symbol, a line for each feature that is out of range in its last window.

        `features` is what the spec computes of `bars`, and spares most requests a second pass.
        """
        found: list[list[str]] = [[] for _ in bars.symbols]
        if not self._ranges:
            return found
        spec = self._spec
        sizes = spec.window, spec.lookback
        suspect = _outside(features, bars.offsets, *sizes, self._low, self._high)
        if suspect is None:
            return found
        rows = bars.offsets[1:, None] + np.arange(-spec.window, 0)  # [symbols, window]
        for i, (label, raw) in enumerate(zip(spec.labels, spec.raw(bars), strict=True)):
            low, high = self._ranges[i]
            for k in np.flatnonzero(suspect[:, i]):
                beyond = np.nan_to_num(np.maximum(low - raw[rows[k]], raw[rows[k]] - high))
                if beyond.max() > 0:
                    row = rows[k, beyond.argmax()]
                    found[k].append(
                        f"{label} is {raw[row]:.6g} at {iso_time(bars.time[row])}, outside the "
                        f"range seen in training, {low:.6g} to {high:.6g}"
                    )
        return found


@compiled
def _outside(
    features: np.ndarray,
    offsets: np.ndarray,
    window: int,
    lookback: int,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray | None:
    """bool `[symbols, width]`, over each symbol's last window; or None, if all are inside."""
    outside, some = np.zeros((len(offsets) - 1, len(low)), np.bool_), False
    for k in range(len(outside)):
        end = offsets[k + 1]
        for row in range(end - window * (end - offsets[k] >= lookback), end):
            for i in range(len(low)):
                if features[row, i] < low[i] or features[row, i] > high[i]:
                    outside[k, i] = some = True
    return outside if some else None
