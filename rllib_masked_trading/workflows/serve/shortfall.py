"""Live fills beside those that a backtest would have made from the same account and decision.

Two logged requests that are one bar apart give all that this takes: the account and the decision
at one close, the bar that followed, and the account at its close.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from rllib_masked_trading.data.corporate_actions import NOISE, SMALLEST_SPLIT, find_actions
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.book import KeptBook
from rllib_masked_trading.market.orders import Fill
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request import names, snapshot
from rllib_masked_trading.policy.request.bar_window import WindowReader
from rllib_masked_trading.policy.request.cells import read_times
from rllib_masked_trading.workflows.serve import answers
from rllib_masked_trading.workflows.serve.log import Record
from rllib_masked_trading.workflows.serve.settings import ACT, BATCH, BOOK

Bar = dict[str, Any]


class Row(NamedTuple):
    """One name in one bar in which either side traded. Quantities are net, and negative for a
    sale. Prices are after fees."""

    timestamp: int
    symbol: str
    target: float
    quantity: float
    backtest_quantity: float
    price: float
    backtest_price: float
    cost_bps: float  # how much worse the live price was, if both traded the same way
    shortfall: float  # how much more the backtest had at the bar's close (Perold, 1988)


class _Close(NamedTuple):
    """What one decision saw and said. An account of its own is a book of one name."""

    policy: Policy
    bars: dict[str, list[Bar]]
    times: dict[str, np.ndarray]
    held: dict[str, Any]  # the request's `book`, or its `account` as one
    targets: dict[str, float]

    @property
    def now(self) -> int:
        return max(int(time[-1]) for time in self.times.values())

    def quantity(self, symbol: str) -> float:
        return self.held["names"].get(symbol, {}).get("quantity", 0.0)


class FillComparison:
    """`add` each record that was answered, oldest first. It takes one account for each symbol."""

    def __init__(self, reported: pd.DataFrame | None) -> None:
        """`reported` is as `read_fills` gives it. Without it, fills are read from the accounts."""
        self._reported = reported
        self._matched = np.zeros(0 if reported is None else len(reported), bool)
        self._latest: dict[str | None, _Close] = {}
        self._symbols: set[str] = set()  # of the requests; "" for one that names none
        self._named: set[str] = set() if reported is None else set(reported["symbol"])
        self._rows: dict[tuple[int, str], Row] = {}
        self.bars = self.gaps = 0  # that were compared, and that could not be

    def add(self, policy: Policy, record: Record) -> None:
        for key, close in _closes(policy, record):
            self._check_symbols(close.bars)
            before, self._latest[key] = self._latest.get(key), close
            if not before or close.now <= before.now:  # a request that was asked again
                continue
            try:
                rows = list(self._compare(before, close))
            except UserError:
                self.gaps += 1
            else:
                self.bars += 1
                self._rows |= {(row.timestamp, row.symbol): row for row in rows}

    @property
    def unmatched(self) -> int:
        """Reported fills that fall in no bar that was compared."""
        return int((~self._matched).sum())

    def table(self) -> pd.DataFrame:
        table = pd.DataFrame([self._rows[key] for key in sorted(self._rows)], columns=Row._fields)
        table = table.astype(dict.fromkeys(Row._fields[2:], float))
        return table.assign(timestamp=pd.to_datetime(table["timestamp"], unit="us", utc=True))

    def _check_symbols(self, symbols: Iterable[str]) -> None:
        """So that no fill counts for another symbol, or for two."""
        self._symbols.update(symbols)
        if "" in self._named and len(self._symbols) > 1:
            raise UserError("the log has several symbols, so each of --fills needs its `symbol`")
        if "" in self._symbols and len(self._named) > 1:
            raise UserError("the logged requests name no symbol, so --fills must have only one")

    def _compare(self, before: _Close, after: _Close) -> Iterator[Row]:
        now, policy = after.now, before.policy
        if any(((before.now < time) & (time < now)).any() for time in after.times.values()):
            raise UserError("a bar between them has no decision")
        bars = {s: own[-1] for s, own in after.bars.items() if after.times[s][-1] == now}
        windows = policy.observer.read_symbols({s: after.bars[s] for s in bars})
        sizes = {s: snapshot.multiplier(policy, s, window) for s, window in windows.items()}
        shares = [symbol for symbol in bars if not windows[symbol].is_future]
        split, dividend = _restatements(before, after, shares)
        paper = _paper_fills(before, bars, split, dividend)
        moved = {s: after.quantity(s) - before.quantity(s) * split.get(s, 1) for s in bars}
        moved = {s: q * (abs(q) > NOISE * abs(after.quantity(s))) for s, q in moved.items()}
        if policy.rules.lot_size:  # part of a share is paid out in cash
            moved |= {s: 0.0 for s in split if abs(moved[s]) < min(policy.rules.lot_size, 1)}
        paid = before.held["cash"] - after.held["cash"]
        paid += sum(before.quantity(s) * sizes[s] * d for s, d in dividend.items())
        if policy.manifest.account.uses("future"):  # whose points move the cash too
            paid = np.nan
        for symbol, bar in bars.items():
            size = sizes[symbol]
            theirs = _net(paper.get(symbol, ()), size)
            if self._reported is not None:
                ours = _net(self._fills_in(policy, symbol, now), size)
            else:  # the cash that left is this name's only if no other traded
                alone = sum(map(bool, moved.values())) == 1
                ours = moved[symbol], paid if alone and moved[symbol] else np.nan
            if not (ours[0] or theirs[0] or theirs[1] or np.nan_to_num(ours[1])):
                continue
            price, its_price = (cash / (q * size) if q else np.nan for q, cash in (ours, theirs))
            alike = ours[0] * theirs[0] > 0 and len({f.quantity > 0 for f in paper[symbol]}) == 1
            cost = 1e4 * np.sign(ours[0]) * (price / its_price - 1) if alike else np.nan
            short = (theirs[0] - ours[0]) * size * float(bar["close"]) - theirs[1] + ours[1]
            short = np.nan if self._reported is None else short  # a withdrawal would count in it
            target = before.targets.get(symbol, np.nan)
            yield Row(now, symbol, target, ours[0], theirs[0], price, its_price, cost, short)

    def _fills_in(self, policy: Policy, symbol: str, begins: int) -> list[Fill]:
        assert self._reported is not None and policy.manifest.data
        spacings = policy.manifest.data.spacings
        own = (spacing.interval for spacing in spacings if symbol in spacing.symbols)
        ends = begins + next(own, policy.manifest.data.interval)
        fills = self._reported.iloc[slice(*self._reported["time"].searchsorted([begins, ends]))]
        fills = fills[fills["symbol"].isin(["", symbol])] if symbol else fills
        self._matched[fills.index] = True
        return [Fill(q, p, 0, fee) for q, p, fee in fills[["quantity", "price", "fee"]].to_numpy()]


def _net(fills: Sequence[Fill], multiplier: float) -> tuple[float, float]:
    """The quantity that they bought, and the cash that they cost."""
    paid = sum(fill.quantity * multiplier * fill.price + fill.fee for fill in fills)
    return sum(fill.quantity for fill in fills), paid


def _restatements(
    before: _Close, after: _Close, symbols: Iterable[str]
) -> tuple[dict[str, float], dict[str, float]]:
    """The splits and the dividends for which the feed has changed the close that it sent before,
    and at traded prices those that the later request's adjusted closes show."""
    splits, dividends, own = {}, {}, before.policy.observer.reader
    reader = WindowReader(2, own.timezone, outside_range=own.outside_range, traded=True)
    for symbol in before.bars.keys() & symbols:
        sent = before.bars[symbol][-1]
        pair = [sent, *after.bars[symbol]][-2:]
        was, now = float(sent["close"]), float(pair[0]["close"])
        split = was / now if max(was / now, now / was) >= SMALLEST_SPLIT else 1.0
        if own.traded:
            more, paid = (float(each[0]) for each in find_actions(reader.join([reader.read(pair)])))
            split, dividend = split * more, paid * split
        else:
            dividend = was - now if split == 1 and was - now > NOISE * was else 0.0
        if split != 1:
            splits[symbol] = split
        if dividend > 0:
            dividends[symbol] = dividend
    return splits, dividends


def _paper_fills(
    close: _Close, bars: dict[str, Bar], split: dict[str, float], dividend: dict[str, float]
) -> dict[str, list[Fill]]:
    policy = close.policy
    windows = policy.observer.read_symbols(close.bars)
    book = snapshot.complete(policy, "book", close.held, False, windows).state
    kept = KeptBook(policy, close.bars, book)
    fills = kept.paper_fills(bars, close.targets, split=split, dividend=dividend)
    return {symbol: [fill for fill in own if not fill.roll] for symbol, own in fills.items()}


def _closes(policy: Policy, record: Record) -> Iterator[tuple[str | None, _Close]]:
    """By symbol, or by None for a book. A request with no account stands for no live one."""
    request, decisions = record.request, answers.parts(record.route, record.answer)
    if record.route == BOOK and request.get("book"):
        targets = {symbol: made["target"] for symbol, made in decisions.items()}
        sent = names.by_symbol(request["bars"])
        yield None, _close(policy, sent, snapshot.read_book(request["book"]), targets)
    elif record.route in (ACT, BATCH):
        for place, made in decisions.items():
            own = request["requests"][place] if record.route == BATCH else request
            if own.get("account"):
                symbol = made["symbol"] or str(_rows(own["bars"])[-1].get("symbol") or "")
                held = snapshot.read_account(own["account"], symbol)
                yield symbol, _close(policy, {symbol: own["bars"]}, held, {symbol: made["target"]})


def _close(
    policy: Policy, sent: Mapping[str, Any], held: dict[str, Any], targets: dict[str, float]
) -> _Close:
    bars = {symbol: rows for symbol, own in sent.items() if (rows := _rows(own))}
    zone = policy.observer.reader.timezone
    times = {s: read_times([bar["timestamp"] for bar in own], zone) for s, own in bars.items()}
    return _Close(policy, bars, times, held, targets)


def _rows(bars: Any) -> list[Bar]:
    """Of a list of bars, or of named columns."""
    if isinstance(bars, list):
        return bars
    count = len(bars["timestamp"])
    columns = {
        name: cells if isinstance(cells, list) and len(cells) == count else [cells] * count
        for name, cells in bars.items()
    }
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
