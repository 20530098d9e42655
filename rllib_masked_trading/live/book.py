"""The `book` of a decision, kept up to date from bars and from a broker's fills."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, get_args

import numpy as np

from rllib_masked_trading.data.bars import DAY, MEMBERSHIP, iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live import broker
from rllib_masked_trading.live.broker import CorporateAction, Difference, Fill
from rllib_masked_trading.live.last_bar import Clock, Progress, interval_of
from rllib_masked_trading.live.partial_fills import Owed
from rllib_masked_trading.live.position import LiveName, Next, Paper, describe, read_tolerance
from rllib_masked_trading.market.book_settings import BookSettings
from rllib_masked_trading.market.execution import advance_book
from rllib_masked_trading.market.kernel import ledger, records
from rllib_masked_trading.market.kernel.records import Account, Bar, Fills
from rllib_masked_trading.market.kernel.sessions import new_sessions
from rllib_masked_trading.market.rules.blocking import UNIVERSE
from rllib_masked_trading.market.rules.limits import Room
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.market.sim.timeline import stand_in
from rllib_masked_trading.market.universe import group_caps, make_limits
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request import book_inputs, inputs
from rllib_masked_trading.policy.request.book_inputs import SHARED, Known
from rllib_masked_trading.policy.request.completeness import check_booked

Closed = Mapping[str, Mapping[str, Any]]  # one bar for each symbol
BySymbol = Mapping[str, float] | None


class _Standing(NamedTuple):
    """What a book keeps of a name, beside its account."""

    name: LiveName
    bar: Any  # a BAR record at the book's latest close: a stand-in, if it had none
    group: str | None
    session: Any  # a SESSION record
    target: float  # of an order that waits, or else its level
    is_exit: bool = False


class _Paper(NamedTuple):
    """The next close as a backtest would reach it, with an entry for each name."""

    before: dict[str, _Standing]  # with new names, and with the orders
    steps: list[Next]
    groups: list[str | None]
    accounts: list[Account]
    fills: list[Fills]
    sessions: np.ndarray


class LiveBook:
    """A book, kept by the backtest's own ledger."""

    def __init__(
        self,
        policy: Policy | Mapping[str, Any],
        bars: Mapping[str, Any],
        state: Mapping[str, Any] | None = None,
        *,
        cash: float | None = None,
        tolerance: float | None = None,
    ) -> None:
        """Start at the latest close among `bars`, each symbol's last: flat with `cash` (the
        policy's, if unset), or from a `state` saved then. `policy` may be `GET /v1/policy`'s.

        With `account.impact`, give each symbol a list of its last `impact_bars` bars and one more.
        `tolerance` is as in `LiveAccount`.
        """
        lists = {s: list(own) if isinstance(own, Sequence) else [own] for s, own in bars.items()}
        bars = {symbol: own[-1] for symbol, own in lists.items() if own}
        self._about = dict(describe(policy, state, cash))
        if (book := self._about.pop("book", None)) is None:
            raise UserError("this policy trades no book; keep each symbol in a LiveAccount")
        given = {} if cash is None else {"cash": cash}
        self._account = AccountSettings.parse({**self._about["account"], **given})
        self._book = BookSettings.parse(book)
        state = state or book_inputs.flat_book(self._account.cash) | {"new": True}
        state = inputs.validated(book_inputs.BOOK_SHAPE, state, "book")
        self._tolerance = read_tolerance(tolerance, state)
        book_inputs.check_held(state, bars, {})
        symbols = sorted(_some(bars))
        held = book_inputs.read_holdings(state, symbols, self._account.positions)
        self._interval = interval_of(self._about, None)
        self._names = {symbol: self._join(symbol, *lists[symbol]) for symbol in symbols}
        now = max((each.bar for each in self._names.values()), key=lambda bar: bar.time)
        self._progress = Progress.resume(Clock.of(self._about), int(now.time), state, "book")
        times = {symbol: np.array([each.bar.time]) for symbol, each in self._names.items()}
        check_booked(times, state, int(now.time))
        self._is_new = state.get("new", False)
        for symbol, account, target, is_exit, owed in zip(symbols, *held, strict=True):
            standing = self._names[symbol]
            standing.name.take_over(account, owed._replace(tolerance=self._tolerance))
            if known := state.get("sessions", {}).get(symbol):
                session, last = standing.session, standing.name.last
                session.ends, session.day = last.time + session.length, last.day
                for field, value in known.items():
                    session[field] = value
            if standing.bar.time < now.time:
                stand_in(standing.bar, now)
            self._names[symbol] = standing._replace(target=float(target), is_exit=bool(is_exit))
        accounts = [each.name.record for each in self._names.values()]
        ledger.pool(accounts, state["cash"], [each.bar for each in self._names.values()], True)
        for each in self._names.values():
            each.name.catch_up(each.bar)
        accounts = [each.name.record for each in self._names.values()]
        ledger.mark_book(accounts, [each.bar for each in self._names.values()])

    @property
    def state(self) -> dict[str, Any]:
        """The `book` to send with the bars. It is plain JSON: save it to survive a restart."""
        names, shared = {}, (*SHARED, "tolerance")
        for symbol, standing in self._names.items():
            whole = standing.name.state
            own: dict[str, Any] = {key: whole[key] for key in whole if key not in shared}
            if standing.target != own["level"]:
                own |= {"waiting": standing.target, "waiting_is_exit": standing.is_exit}
            if any(value for key, value in own.items() if key != "bars_held"):
                names[symbol] = own
        present = sorted(symbol for symbol, own in self._names.items() if not own.bar.absent)
        state = {key: whole[key] for key in shared if key in whole} | self._progress.state
        rare = {"new": self._is_new, "sessions": self._open_sessions()}
        return state | {"names": names, "present": present} | {k: v for k, v in rare.items() if v}

    @property
    def equity(self) -> float:
        return next(iter(self._names.values())).name.equity

    def __getitem__(self, symbol: str) -> LiveName:
        """To read a name's `stop_price`, `target_price`, `exit_at_close`, `exit_due`, `owed`."""
        return self._names[symbol].name

    def paper_fills(
        self,
        bars: Closed,
        targets: Mapping[str, float],
        *,
        split: BySymbol = None,
        dividend: BySymbol = None,
    ) -> dict[str, list[Fill]]:
        """The fills that a backtest would make at the next time, whose bars these are, after
        deciding on `targets`. It changes nothing until they are given to `update`."""
        paper = self._on_paper(bars, targets, split, dividend, None)
        each = zip(paper.before.items(), paper.steps, paper.fills, strict=True)
        fills = {s: was.name.as_fills(made, was.target, step.bar) for (s, was), step, made in each}
        return {symbol: own for symbol, own in fills.items() if own}

    def update(
        self,
        bars: Closed,
        targets: Mapping[str, float],
        fills: Mapping[str, Iterable[Fill]] | None = None,
        *,
        previous: Any = None,
        cash: float | None = None,
        split: BySymbol = None,
        dividend: BySymbol = None,
        cash_in_lieu: BySymbol = None,
    ) -> None:
        """Move to the close of `bars`: those of the next time, for each name that has one.

        `targets` are the last decision's, since an order waits while its name has no bar. The rest
        is as in `LiveAccount.update`, by symbol but for `cash` and `previous`, which is the last
        time before these at which any name had a bar. An error leaves the book as it was.
        """
        paper, fills = self._on_paper(bars, targets, split, dividend, cash_in_lieu), fills or {}
        progress = self._progress.to(int(paper.steps[0].bar.time), previous)
        _check_known(fills, paper.before, "fills")
        broker.check_number("cash", cash)
        before, closes = list(paper.before.values()), [step.bar for step in paper.steps]
        longs = sum(max(was.name.record.quantity * was.bar.close, 0) for was in before)
        made = map(Paper, (was.target for was in before), paper.accounts, paper.fills)
        booked = [
            was.name.after(step, was.bar, list(fills.get(symbol, ())), own, longs, len(before))
            for (symbol, was), step, own in zip(
                paper.before.items(), paper.steps, made, strict=True
            )
        ]
        accounts, owing = zip(*booked, strict=True)
        solvent = _mark(accounts, before[0].name.record.cash, cash, closes) > 0
        for k, (symbol, was) in enumerate(paper.before.items()):
            was.name.move_to(paper.steps[k], accounts[k], owing[k])
            waits = closes[k].absent and solvent and not was.bar.delisted
            target, is_exit = was.target if waits else accounts[k].level, paper.fills[k].reduce_only
            now = was.name, closes[k], paper.groups[k], paper.sessions[k]
            self._names[symbol] = _Standing(*now, float(target), bool(is_exit))
        self._progress, self._is_new = progress, False

    def deposit(self, amount: float) -> None:
        """As `LiveAccount.deposit`."""
        self._transfer(amount, 1)

    def withdraw(self, amount: float) -> None:
        """As `LiveAccount.withdraw`."""
        self._transfer(amount, -1)

    def reconcile(self, quantities: Mapping[str, float], cash: float | None = None) -> Difference:
        """As `LiveAccount.reconcile`, with all the broker's positions: one left out is flat."""
        _check_known({s: q for s, q in quantities.items() if q}, self._names, "quantities")
        broker.check_number("cash", cash)
        before = {symbol: self[symbol].state for symbol in self._names}
        accounts, owing = zip(
            *(self[s].agreeing(quantities.get(s, 0)) for s in before), strict=True
        )
        opening = next(iter(before.values()))["cash"]
        _mark(accounts, opening, cash, [each.bar for each in self._names.values()])
        for (symbol, was), account, owed in zip(self._names.items(), accounts, owing, strict=True):
            if was.target == was.name.record.level:  # no order waits
                self._names[symbol] = was._replace(target=float(account.level))
            was.name.settle(account, owed)
        moved = {s: self[s].state["quantity"] - was["quantity"] for s, was in before.items()}
        return Difference({s: q for s, q in moved.items() if q}, float(accounts[0].cash - opening))

    def _open_sessions(self) -> dict[str, dict[str, float]]:
        """None where all bars begin together, since each then ends before the next order."""
        now, each = self._progress.time, self._names.items()
        if not any((now - own.name.last.time) % self._interval for _, own in each):
            return {}
        running = {symbol: own.session for symbol, own in each if own.session.ends > now}
        return {s: {f: float(own[f]) for f in get_args(Known)} for s, own in running.items()}

    def _transfer(self, amount: float, sign: int) -> None:
        names = [each.name for each in self._names.values()]
        broker.book_transfer([name.record for name in names], self.equity, amount, sign)
        for name in names:
            name.settle(name.record, name.unfilled)

    def _join(self, symbol: str, *bars: Mapping[str, Any]) -> _Standing:
        name = LiveName(self._about, bars[-1], symbol=symbol, earlier=bars[:-1])
        name.unfilled = Owed(tolerance=self._tolerance)
        session = new_sessions(1, self._interval)[0]
        return _Standing(name, *self._marked(symbol, name.last.copy(), bars[-1]), session, 0.0)

    def _marked(self, symbol: str, record: Bar, bar: Mapping[str, Any]) -> tuple[Bar, str | None]:
        """With its membership, and its group."""
        member = book_inputs.is_member(symbol, [bar], MEMBERSHIP in self._about["columns"])
        record.leave |= UNIVERSE * (not member)
        capped = self._book.max_group is not None
        return record, book_inputs.group_of(symbol, [bar], self._book) if capped else None

    def _on_paper(self, bars: Closed, targets: Mapping[str, float], *actions: BySymbol) -> _Paper:
        _check_known(targets, self._names, "targets")
        first = next(iter(self._names.values()))
        given = _by_name(_some(bars), actions)
        steps = {s: self[s].next(bars[s], given[s]) for s in bars if s in self._names}
        before = dict(self._names)
        for symbol in bars.keys() - steps.keys():
            new = before[symbol] = self._join(symbol, bars[symbol])
            steps[symbol] = new.name.staying(new.bar.copy())
            stand_in(new.bar, first.bar)
            new.name.record.others = self.equity - first.name.record.cash
            for field in SHARED:
                new.name.record[field] = first.name.record[field]
        times = sorted({int(step.bar.time) for step in steps.values()})
        if len(times) > 1 or times[0] <= first.bar.time:
            raise UserError(
                f"give the bars of one time, after {iso_time(first.bar.time)}; these are of "
                f"{' and '.join(map(iso_time, times[:2]))}"
            )
        sessions = np.array([was.session for was in before.values()], records.SESSION)
        paper, now = _Paper({}, [], [], [], [], sessions), next(iter(steps.values())).bar
        wait = self._about["interval_seconds"] * 1e6 + self._account.delist_after_days * DAY
        for symbol, was in before.items():
            last, group = was.bar.copy(), was.group
            lacking = first.bar.time if symbol in steps else now.time  # until then it had no bar
            last.delisted = lacking >= was.name.last.time + wait
            if step := steps.get(symbol):
                group = self._marked(symbol, step.bar, bars[symbol])[1]
            else:
                step = was.name.staying(was.name.last.copy())
                stand_in(step.bar, now)
            target = was.target if last.absent else targets.get(symbol, was.target)
            was.name.check_level(target)
            paper.before[symbol] = was._replace(bar=last, target=target)
            paper.steps.append(step)
            paper.groups.append(group)
            paper.accounts.append(was.name.ordering(last, target, step.terms))
            paper.fills.append(broker.no_fills())
            paper.fills[-1].reduce_only = was.is_exit
        _, lasts, _, _, levels, _ = zip(*paper.before.values(), strict=True)
        closes, terms, *_ = zip(*paper.steps, strict=True)
        advance_book(paper.accounts, lasts, closes, levels, terms, paper.fills, self._room(paper))
        return paper

    def _room(self, paper: _Paper) -> Room:
        groups = sorted(set(filter(None, paper.groups)))
        claims, caps = np.zeros(len(paper.groups), records.CLAIM), group_caps(self._book, groups)
        claims["group"] = [1 + groups.index(group) if group else 0 for group in paper.groups]
        limits, total = make_limits(self._book, self._account), np.zeros(1, records.TOTAL)
        return Room(limits, caps, claims, total, np.zeros((len(caps), 2)), paper.sessions)


def _mark(
    accounts: Sequence[Account], opening: float, cash: float | None, closes: Sequence[Bar]
) -> float:
    """Pool what each name did to the `opening` cash, unless the broker's `cash` replaces that."""
    if cash is not None:
        for account in accounts:
            account.cash = opening = float(cash)
    ledger.pool(accounts, opening, closes, True)
    return ledger.mark_book(accounts, closes)


def _by_name(bars: Closed, actions: Sequence[BySymbol]) -> dict[str, CorporateAction]:
    for keyword, given in zip(CorporateAction._fields, actions, strict=True):
        if not isinstance(given, Mapping | None):
            raise UserError(f"give a book's {keyword} by name, as {{symbol: number}}")
        if absent := (given or {}).keys() - bars.keys():
            raise UserError(f"{keyword} names {min(absent)!r}; give it with that name's next bar")
    return {s: CorporateAction._make((given or {}).get(s) for given in actions) for s in bars}


def _some(bars: Closed) -> Closed:
    if not bars or not all(isinstance(bar, Mapping) for bar in bars.values()):
        raise UserError("give one closed bar for each symbol that has one, as {symbol: bar}")
    return bars


def _check_known(given: Mapping[str, Any], known: Mapping[str, Any], what: str) -> None:
    if unknown := given.keys() - known.keys():
        raise UserError(f"{what} name {min(unknown)!r}, of which the book has seen no bar")
