"""Whether one series of prices runs ahead of another, as it does when their clocks differ.

If A's bar really ends after B's next has begun, the two share the news of those hours. So A's move
predicts B's next, and B's does not predict A's. Momentum, which they may well share, works both
ways and cancels in the difference.
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

FALSE_ALARMS = 0.005  # the chance of one, for each family of tests
BLATANT, SURE = 0.3, 5.0  # a share of the correlation, and standard errors
MIN_MOVES = 30
OUTLIER = 4.0  # mean absolute moves


class Moves(NamedTuple):
    """Log returns by step, of one series or of a column each. They are 0 where there is no bar."""

    seen: np.ndarray  # up to the step's close
    earned: np.ndarray  # after it, from the first price that an order could get


class Lead(NamedTuple):
    steps: int  # by which the leader is ahead
    correlation: float  # with that later move, less the correlation the other way round
    together: float  # the correlation within a step
    surprise: float  # standard errors

    @property
    def blatant(self) -> bool:
        """Whether the leader shows more of their common news first than it does in any real market.
        Industries and shares of the 1970s, with their stale prices, come to just under that."""
        least = abs(self.correlation) * (1 - 1 / self.surprise)
        return self.surprise > SURE and least > BLATANT * (least + abs(self.together))


def tamed(moves: Moves) -> Moves:
    """In units of each series' usual move, with no drift, and with no crash deciding alone."""
    size = np.abs(moves.seen).sum(0) / np.maximum(np.count_nonzero(moves.seen, axis=0), 1)
    size = np.maximum(size, 1e-12).astype(np.float32)

    def tame(values: np.ndarray) -> np.ndarray:
        values, known = np.clip(values / size, -OUTLIER, OUTLIER), values != 0
        values -= known * (values.sum(0) / np.maximum(known.sum(0), 1)).astype(np.float32)
        return values

    return Moves(tame(moves.seen), tame(moves.earned))


def find_lead(leader: Moves, follower: Moves, reach: int, tests: int) -> Lead | None:
    """A lead of up to `reach` steps that is beyond chance, as one of so many `tests`."""
    both = (leader.seen != 0) & (follower.seen != 0)
    if both.sum() < MIN_MOVES:
        return None
    a, b = leader.seen.astype(float), follower.seen.astype(float)
    scale = math.sqrt((a[both] @ a[both]) * (b[both] @ b[both]))
    reach = min(reach, len(a) // 4)
    later = _cross(a, b, reach + 1) / scale
    tries = [(1, a * follower.earned, b * leader.earned, tests)]
    if reach > 1:
        k = 2 + int(np.abs(later[2:-1]).argmax())
        tries.append((k, a[:-k] * b[k:], b[:-k] * a[k:], tests * reach))
    leads = []
    for steps, forward, backward, chances in tries:
        found, gain = forward.sum() / scale, forward - backward
        side = math.copysign(1, found)
        surprise = side * gain.sum() / (math.sqrt(gain @ gain) or 1)
        # A signal's change foretells too, but unlike a price's it is undone at other steps.
        others = later[0], later[steps - 1], later[steps + 1], backward.sum() / scale
        # Series that move together are more likely prices, so there chance does not count as that.
        chance = 2 / math.sqrt(both.sum()) if side * later[0] > abs(found) else 0
        lasts = min(side * other for other in others) > -abs(found) / 2 - chance
        if lasts and surprise > -NormalDist().inv_cdf(FALSE_ALARMS / chances):
            size = side * float(min(abs(found), abs(gain.sum()) / scale, 1))
            leads.append(Lead(steps, size, float(later[0]), float(surprise)))
    return max(leads, key=lambda lead: lead.surprise, default=None)


def _cross(a: np.ndarray, b: np.ndarray, most: int) -> np.ndarray:
    """The sums of a[t] × b[t + k], for k from 0 to `most`."""
    if most < 64:  # quicker one by one
        return np.array([a[: len(a) - k] @ b[k:] for k in range(most + 1)])
    size = 1 << (len(a) + most).bit_length()
    return np.fft.irfft(np.fft.rfft(a, size).conj() * np.fft.rfft(b, size))[: most + 1]
