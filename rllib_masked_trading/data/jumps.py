"""Jumps, overnight or within a bar, that look like splits for which nothing was adjusted."""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars, iso_time, within_symbol

USUAL = (2, 3, 4, 5, 6, 7, 8, 10, 12, 15, 20, 25, 30, 40, 50, 100, 200, 500, 1000)
# Prices often move this far on news, so most of these count only if the volume follows.
RARE = (5 / 4, 4 / 3, 3 / 2, 5 / 3, 5 / 2)
RATIOS = np.array([*RARE, *USUAL])
GAP = 1.22  # the least ratio from a close to the next open that may be a split
BODY = 1.4  # and from an open to its close
LARGE = 8  # from here up, any ratio is likelier a split or a change of units than a real move
NEWS_UP_TO = 3.5  # the largest ratio that heavy trading explains
NEARBY = 30  # bars on each side that show what is usual
STANDS_OUT = 5  # times the move that nine in ten of those stay within


class Jump(NamedTuple):
    row: int  # the first bar that closes at the new price
    symbol: str
    day: str  # in UTC
    before: float
    after: float
    within: bool = False  # that bar still opens at the old price

    @classmethod
    def at(cls, bars: Bars, row: int, *, within: bool = False) -> "Jump":
        prices = bars.close[row - 1], bars.open[row], bars.close[row]
        before, after = map(float, prices[1:] if within else prices[:2])
        return cls(row, bars.symbol_at(row), iso_time(bars.time[row])[:10], before, after, within)

    @property
    def name(self) -> str:
        """Its key in `data.jumps`."""
        return f"{self.symbol} {self.day}"

    @property
    def size(self) -> float:
        return max(self.before / self.after, self.after / self.before)

    @property
    def nearest(self) -> float:
        """The size of the likeliest split."""
        ratio = float(RATIOS[np.abs(np.log(RATIOS / self.size)).argmin()])
        unlisted = self.size >= LARGE and abs(np.log(ratio / self.size)) > 0.07
        return float(f"{round(self.size):.2g}") if unlisted else ratio

    @property
    def rest(self) -> float:
        """The price's own move, as a log, if it was that split."""
        return abs(np.log(self.size / self.nearest))

    @property
    def ratio(self) -> float:
        """New shares for one old, in that split."""
        return self.nearest if self.before > self.after else 1 / self.nearest

    def __str__(self) -> str:
        old = next(count for count in (1, 2, 3, 4) if self.nearest * count % 1 < 1e-9)
        terms = [f"{self.nearest * old:g}", str(old)][:: 1 if self.ratio > 1 else -1]
        return f"from {self.before:.6g} to {self.after:.6g}, like a {'-for-'.join(terms)} split"


def find_jumps(bars: Bars, version: int = 3) -> list[Jump]:
    """Those that fit a split, and that the bars around them give no other reason for."""
    far = _apart(bars.close[:-1], bars.open[1:], GAP) & within_symbol(bars.offsets)
    jumps = (Jump.at(bars, row) for row in (np.flatnonzero(far) + 1).tolist())
    return [jump for jump in jumps if _is_like_a_split(bars, jump, version)]


def moves_within(bars: Bars) -> list[Jump]:
    """The bars that open near the last close and close far from it. So does a week with a split in
    it, and a split's day in a file whose open copies the last close."""
    far = _apart(bars.open[1:], bars.close[1:], BODY) & within_symbol(bars.offsets)
    rows = np.flatnonzero(far) + 1
    rows = rows[~_apart(bars.close[rows - 1], bars.open[rows], GAP)]
    return [Jump.at(bars, row, within=True) for row in rows.tolist()]


def is_clear(bars: Bars, jump: Jump) -> bool:
    """The stricter test, for where a real move is likelier: a usual ratio of 2 or more, far beyond
    the moves around it, and on a bar that is otherwise ordinary."""
    if jump.nearest not in USUAL or not (around := _standing_out(bars, jump)):
        return False
    before, after, usual = around
    others, row, size = np.append(before[1:], after), jump.row, np.log(jump.size)
    if len(others) < NEARBY // 3 or jump.rest > min(max(2.5 * usual, 0.07), size / 7):
        return False
    width = np.log(bars.high[row] / bars.low[row]) - size * jump.within
    if width > max(4 * np.median(np.log(bars.high[others] / bars.low[others])), 0.1):
        return False
    # A split takes the volume from one level to another, and news makes a peak above both.
    earlier = np.median(bars.volume[before])
    level = max(earlier, np.median(bars.volume[after]) if len(after) else earlier * jump.ratio)
    return bool(bars.volume[row] <= (2 if jump.size < NEWS_UP_TO else 4) * level)


def _apart(one: np.ndarray, other: np.ndarray, ratio: float) -> np.ndarray:
    change = one / other
    return (change > ratio) | (change < 1 / ratio)


def _standing_out(bars: Bars, jump: Jump) -> tuple[np.ndarray, np.ndarray, float] | None:
    """The rows near it on each side, and their usual move; or None, if it is not far beyond it."""
    own, row = bars.rows(int(np.searchsorted(bars.offsets, jump.row, "right")) - 1), jump.row
    before = np.arange(max(own.start, row - NEARBY), row)
    after = np.arange(row + 1, min(own.stop, row + NEARBY))
    others = np.append(before[1:], after)
    moves = np.abs(np.log(bars.open[others] / bars.close[others if jump.within else others - 1]))
    usual = float(np.quantile(moves, 0.9, method="lower")) if len(moves) else 0.0
    closes = bars.close[max(row - 8 * NEARBY, own.start) : min(row + 8 * NEARBY, own.stop)]
    if np.log(jump.size) < STANDS_OUT * usual or _is_a_tick_or_two(closes, jump):
        return None
    return before, after, usual


def _is_a_tick_or_two(closes: np.ndarray, jump: Jump) -> bool:
    """A price of 0.02 cannot move by less than half, and nor can one that was scaled from it."""
    moves = np.abs(np.diff(closes))
    moves = moves[moves > 0]
    if len(moves) > 4 and abs(jump.after - jump.before) < 2.5 * np.median(moves):
        return True
    tick = 10.0 ** min(np.floor(np.log10(min(jump.before, jump.after)) + 1e-9), 0)
    ticks = np.array([jump.before, jump.after]) / tick
    return bool(np.allclose(ticks, ticks.round(), rtol=1e-6) and np.ptp(ticks) < 2.5)


def _is_like_a_split(bars: Bars, jump: Jump, version: int) -> bool:
    if not (around := _standing_out(bars, jump)):
        return False
    if jump.size >= LARGE:
        return True
    before, after, usual = around
    volumes = bars.volume[before], bars.volume[after]
    # News leaves the volume higher. A reverse split may bring a peak too, and then leaves it lower.
    fewer = version > 2 and jump.ratio < 1 and _volume_follows(*volumes, jump.ratio)
    if jump.size < NEWS_UP_TO and not fewer and _is_news(bars, jump, before, 4):
        return False
    if jump.nearest in USUAL:
        return bool(jump.rest < np.clip(2.5 * usual, 0.07, 0.12))
    if jump.ratio == 3 / 2:
        return bool(jump.rest < 0.045)
    calm = jump.rest < 0.02 and not _is_news(bars, jump, before, 1)
    return bool(calm) and jump.ratio > 1 and _volume_follows(*volumes, jump.ratio)


def _is_news(bars: Bars, jump: Jump, before: np.ndarray, times: float) -> bool:
    """A crash or a takeover brings heavy trading and a wide bar. A split's day is ordinary."""
    row = jump.row
    width = np.log(bars.high[row] / bars.low[row])
    usual_width = np.median(np.log(bars.high[before] / bars.low[before]))
    if not (usual_volume := np.median(bars.volume[before]) * max(jump.ratio, 1)):
        return bool(width > max(times * usual_width, 0.1))
    return bool(bars.volume[row] > times * (1 if width > 2 * usual_width else 2) * usual_volume)


def _volume_follows(before: np.ndarray, after: np.ndarray, ratio: float) -> bool:
    if min(len(before), len(after)) < NEARBY // 3 or not np.median(before) * np.median(after):
        return False
    return bool(0.5 < np.log(np.median(after) / np.median(before)) / np.log(ratio) < 2)
