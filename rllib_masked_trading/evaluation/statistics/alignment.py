"""Whether a symbol sees other symbols, or a context, sooner than they can have been known."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import DAY, Bars, symbol_intervals, within_symbol
from rllib_masked_trading.data.features.context import Join
from rllib_masked_trading.data.lead_lag import MIN_MOVES, Lead, Moves, find_lead, tamed

MAX_STEPS, MAX_CELLS = 200_000, 10_000_000  # the latest of a period are tested
MIN_REACH, MAX_REACH = 8, DAY  # in steps, and in time: as far as two zones can be apart
FACTORS = 4  # by which the symbols are divided into groups
CLEAREST = 10  # of the symbols that lead or follow all the others, so many are followed up
PARTNERS = 500  # among which each symbol's closest is sought
CLOCKS = 6  # of one interval: the commonest are each set against those that end later
FOLLOWS = 3.0  # standard errors, from which levels are taken to follow a lead


class Early(NamedTuple):
    """Something that was seen too early."""

    lead: Lead
    blatant: bool
    leaders: list[str]  # none for a context
    followers: dict[str, float]  # and what the levels of each stood to gain from it


@dataclass(frozen=True)
class Panel:
    """Symbols side by side, as `[steps, symbols]`."""

    names: np.ndarray
    rows: np.ndarray  # [steps]: a row of the bars at each
    moves: Moves
    levels: np.ndarray  # chosen at each close
    reach: int
    staggered: bool = False  # the bars of a step start at different times, so a lead is natural

    @cached_property
    def tame(self) -> Moves:
        return tamed(self.moves)

    @cached_property
    def total(self) -> Moves:
        return Moves(*(values.sum(1, dtype=float) for values in self.tame))

    def group(self, members: np.ndarray) -> Moves:
        if 2 * len(members) <= len(self.names):
            return Moves(*(values[:, members].sum(1, dtype=float) for values in self.tame))
        rest = self.group(self.others(members))
        return Moves(
            *((whole - part).round(9) for whole, part in zip(self.total, rest, strict=True))
        )

    def others(self, members: np.ndarray) -> np.ndarray:
        return np.delete(np.arange(len(self.names)), members)

    def gains(self, lead: Lead, leader: Moves, followers: np.ndarray) -> dict[str, float]:
        """The levels, times the returns that the lead lets one expect. All are 0 where that is
        within chance, since the lucky ones among many symbols would add up."""
        a, b = (seen / (seen.std() or 1) for seen in (leader.seen, self.group(followers).seen))
        news = (a - lead.together * b) * lead.correlation / max(1 - lead.together**2, 1e-3)
        betas = b @ self.moves.seen[:, followers] / len(b)
        levels = self.levels[lead.steps - 1 :, followers]
        news = news[: len(levels)]
        by_step = news * (levels @ betas)
        gains = betas * (news @ levels) * (by_step.sum() > FOLLOWS * np.linalg.norm(by_step))
        return dict(zip(self.names[followers].tolist(), gains.tolist(), strict=True))


def bar_moves(bars: Bars) -> Moves:
    """By row. An order fills at the next open, or without one at the next close."""
    same = within_symbol(bars.offsets)
    inside = np.log(bars.close / bars.open) * bars.columns.get("has_open", 1)
    return Moves(np.append(0, np.diff(np.log(bars.close)) * same), np.append(inside[1:] * same, 0))


def timing_profit(bars: Bars, rows: np.ndarray, levels: np.ndarray) -> float:
    """What the levels at these rows earned beyond the mean move, each from its fill to the next.

    Σ level × (r − mean r) over `[n]` rows, of log returns r. `levels` is `[bars]`.
    """
    seen, earned = bar_moves(bars)
    gaps = np.append(seen[1:] - earned[:-1], 0)
    held = earned[rows] + gaps[rows + 1]
    return float(levels[rows] @ (held - held.mean()))


def panels(bars: Bars, periods: np.ndarray, levels: np.ndarray, staggered: bool) -> Iterator[Panel]:
    """One for each interval and time of day at which bars start. `levels` is by row.

    With `staggered`, also one in which each such bar stands beside all that start during it. No
    policy sees their closes in time, but a column or a target that was joined by date does.
    """
    clocks: dict[int, dict[int, int]] = defaultdict(dict)  # by interval, each symbol's start
    for symbol, interval in enumerate(symbol_intervals(bars).tolist()):
        first, last = periods[symbol]
        if last - first >= MIN_MOVES:
            times = np.sort(bars.time[first : last + 1] % min(interval, DAY))
            clocks[interval][symbol] = int(times[len(times) // 2])
    build = partial(_panel, bars, periods, (*bar_moves(bars), levels))
    for interval, starts in clocks.items():
        counts = Counter(starts.values())
        for clock in counts:
            yield build(interval, {k: at for k, at in starts.items() if at == clock}, clock)
        if staggered and len(counts) > 1:
            yield from (build(interval, starts, clock) for clock, _ in counts.most_common(CLOCKS))


def _panel(
    bars: Bars,
    periods: np.ndarray,
    by_row: tuple[np.ndarray, ...],
    interval: int,
    starts: dict[int, int],
    clock: int,
) -> Panel:
    """Of the symbols in `starts`, in steps that begin at the time of day `clock`."""
    symbols, unit = list(starts), min(interval, DAY)
    spans = [np.arange(first, last + 1) for first, last in periods[symbols]]
    rows, owner = np.concatenate(spans), np.repeat(range(len(spans)), [*map(len, spans)])
    origins = clock + (np.array([*starts.values()]) - clock) % unit
    # To the nearest, since daylight saving moves a start.
    _, at, step = np.unique((bars.time[rows] - origins[owner] + unit // 2) // unit, True, True)
    skipped = max(len(at) - min(MAX_STEPS, MAX_CELLS // len(symbols)), 0)
    kept = step >= skipped
    tables = np.zeros((3, len(symbols), len(at) - skipped), np.float32)
    for table, values in zip(tables, by_row, strict=True):
        table[owner[kept], step[kept] - skipped] = values[rows[kept]]
    seen, earned, chosen = tables.transpose(0, 2, 1)
    names, reach = np.take(bars.symbols, symbols), max(MAX_REACH // interval, MIN_REACH)
    staggered = bool(np.ptp(origins))
    return Panel(names, rows[at[skipped:]], Moves(seen, earned), chosen, reach, staggered)


def early_symbols(panel: Panel) -> Iterator[Early]:
    """Each symbol is set against all the others and against its closest partner, and so are the
    groups that move together. That takes time in proportion to their number."""
    if len(panel.names) < 2:
        return
    each, seen = np.arange(len(panel.names))[:, None], panel.tame.seen
    with_the_rest = heapq.nlargest(
        CLEAREST,
        _leads(panel, ((own, panel.others(own)) for own in each), len(each)),
        key=lambda found: found[0].surprise,
    )
    leads = [
        *_leads(panel, ((group, panel.others(group)) for group in _groups(seen)), FACTORS),
        *with_the_rest,
        *_leads(panel, zip(each, _partners(seen)[:, None], strict=True), len(each)),
    ]
    # Once there is a lead, all that share in it are sought. That flatters it, so it is not blatant.
    ahead = _upper(panel.total.earned @ seen - panel.total.seen @ panel.tame.earned)
    widest = _leads(panel, [(ahead, panel.others(ahead))] if leads else [], 1)
    for i, (lead, leaders, followers) in enumerate([*leads, *widest]):
        gains = panel.gains(lead, panel.group(leaders), followers)
        blatant = lead.blatant and i < len(leads) and not panel.staggered
        yield Early(lead, blatant, panel.names[leaders].tolist(), gains)


def _leads(
    panel: Panel, pairs: Iterable[tuple[np.ndarray, np.ndarray]], count: int
) -> Iterator[tuple[Lead, np.ndarray, np.ndarray]]:
    """Either way between each of `count` pairs of groups, with the leaders and the followers."""
    for pair in pairs:
        sides = [(members, panel.group(members)) for members in pair]
        for (leaders, ahead), (followers, behind) in (sides, sides[::-1]):
            if lead := find_lead(ahead, behind, panel.reach, 2 * count):
                yield lead, leaders, followers


def _groups(seen: np.ndarray) -> Iterator[np.ndarray]:
    """Symbols that share a clock move more alike, so a principal component divides them from the
    rest. It reads moves within a step only, and so cannot pick a lead out of noise."""
    axes = np.random.default_rng(0).normal(size=(seen.shape[1], 2 * FACTORS)).astype(np.float32)
    for _ in range(8):
        axes = np.linalg.qr(seen.T @ (seen @ axes))[0]
    axes = axes @ np.linalg.svd(seen @ axes, full_matrices=False)[2].T
    return map(_upper, axes.T[: min(FACTORS, len(axes) - 1)])


def _upper(values: np.ndarray) -> np.ndarray:
    """Those in the upper half of the range, however few they are."""
    return np.flatnonzero(values > (values.min() + values.max()) / 2)


def _partners(seen: np.ndarray) -> np.ndarray:
    count = seen.shape[1]
    some = np.sort(np.random.default_rng(0).permutation(count)[:PARTNERS])
    alike = np.abs(seen.T @ seen[:, some]) / (np.linalg.norm(seen[:, some], axis=0) + 1e-9)
    alike[some, np.arange(len(some))] = -1
    return some[alike.argmax(1)]


def early_context(panel: Panel, joined: Join) -> Iterator[Early]:
    """At the closes at which it has news. Where its rows are shorter or longer than the bars, a
    small shift shows best between the last move before such a close and the first after it."""
    known, close = joined.rows[panel.rows], joined.context.bars.close
    news = 1 + np.flatnonzero((np.diff(known) > 0) & (known[:-1] >= 0))
    if len(news) <= MIN_MOVES:
        return
    value, row = np.log(close) if close.min() > 0 else close, known[news]
    whole, change = np.diff(value[row], prepend=value[row[0]]), np.diff(value, append=value[-1])
    seen, earned = panel.moves
    between = np.diff(np.cumsum(seen, 0, dtype=float)[news], axis=0).astype(np.float32)
    gaps = seen[news[:-1] + 1] - earned[news[:-1]]
    spans = Moves(np.pad(between, ((1, 0), (0, 0))), np.pad(between - gaps, ((0, 1), (0, 0))))
    views = (
        (Moves(whole, np.append(whole[1:], 0)), spans, panel.reach, True),
        (Moves(change[row - 1], change[row]), Moves(seen[news], earned[news]), 1, False),
    )
    everyone = np.arange(len(panel.names))
    for context, moves, reach, like_for_like in views:
        ahead = tamed(context)
        view = Panel(panel.names, panel.rows[news], moves, panel.levels[news], reach)
        for groups in ([everyone], everyone[:, None] if len(everyone) > 1 else []):
            for group in groups:
                if lead := find_lead(ahead, view.group(group), reach, len(groups)):
                    gains = view.gains(lead, ahead, group)
                    yield Early(lead, like_for_like and lead.blatant, [], gains)
