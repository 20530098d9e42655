"""The `book` of a decision, kept up to date from bars and from a broker's fills."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from rllib_masked_trading.data.bars import DAY, iso_time
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live import entries
from rllib_masked_trading.live.clock import Clock, Progress
from rllib_masked_trading.live.entries import CorporateAction, Difference
from rllib_masked_trading.live.position import Move, Position
from rllib_masked_trading.live.series import Series
from rllib_masked_trading.market.execution import advance_book
from rllib_masked_trading.market.kernel import ledger, records
from rllib_masked_trading.market.kernel.records import Account, Bar
from rllib_masked_trading.market.orders import Fill
from rllib_masked_trading.market.partial_fills import TOLERANCE
from rllib_masked_trading.market.risk import History, book_returns
from rllib_masked_trading.market.rules.limits import Room
from rllib_masked_trading.market.settings import AccountSettings
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.market.sim.timeline import stand_in
from rllib_masked_trading.market.universe import group_caps, make_limits
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request import holdings, inputs
from rllib_masked_trading.policy.request.holdings import SHARED, Known
from rllib_masked_trading.policy.request.names import check_booked

Closed = Mapping[str, Mapping[str, Any]]  # one bar for each symbol
BySymbol = Mapping[str, float | None] | None


def describe(policy: Policy | Mapping[str, Any]) -> Mapping[str, Any]:
    about = policy.describe() if isinstance(policy, Policy) else policy
    if "account" not in about:
        raise UserError("give a trading Policy, or the JSON of its server's GET /v1/policy")
    return about


class KeptBook:
    """Positions that share one cash, kept by the backtest's own ledger. For a policy that trades
    each symbol alone it has one name, which is "" if only the bars say which."""

    _needs_book = False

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

        With `account.impact`, `target_volatility` or `book.max_volatility`, give each symbol a list
        of its last `lookback` bars. `tolerance` is as in `LiveAccount`.
        """
        about = self._about = describe(policy)
        if self._needs_book and "book" not in about:
            raise UserError("this policy trades no book; keep each symbol in a LiveAccount")
        if state is not None and cash is not None:
            raise UserError("give `state` or `cash`, not both: a state has its own cash")
        given = {} if cash is None else {"cash": cash}
        self._account = AccountSettings.parse({**about["account"], **given})
        self._limits = BookSettings.parse(about["book"]) if "book" in about else None
        where: inputs.Where = "book" if self._limits else "account"
        state = state or holdings.flat_book(self._account.cash) | {"new": True}
        state = inputs.validated(holdings.BOOK_SHAPE, state, where)
        self._tolerance, self._is_new = _read_tolerance(tolerance, state), state.get("new", False)

        lists = {s: list(own) if isinstance(own, Sequence) else [own] for s, own in bars.items()}
        bars = {symbol: own[-1] for symbol, own in lists.items() if own}
        holdings.check_held(state, bars, {})
        self._names = {symbol: self._join(symbol, lists[symbol]) for symbol in sorted(_some(bars))}
        self._resume(state, where)

    def _resume(self, state: Mapping[str, Any], where: inputs.Where) -> None:
        held = holdings.read_holdings(state, self._names, self._account, where)
        now = max((each.bar for each in self._positions), key=lambda bar: bar.time)
        clock = Clock.of(self._about, self._positions[0].symbol)
        self._progress = Progress.resume(clock, int(now.time), state, where)
        times = {symbol: np.array([each.bar.time]) for symbol, each in self._names.items()}
        check_booked(times, state, int(now.time))
        rows = np.array([name.account for name in held], records.ACCOUNT)
        for (symbol, position), account in zip(self._names.items(), rows, strict=True):
            session = state.get("sessions", {}).get(symbol)
            position.resume(account, state["names"].get(symbol), session, now)
        closes = [position.bar for position in self._positions]
        self._pool(self._accounts, closes, self._positions, state["cash"])
        for position in self._positions:
            position.catch_up()
        ledger.mark_book(self._accounts, closes)

    @property
    def state(self) -> dict[str, Any]:
        """The `book` to send with the bars. It is plain JSON: save it to survive a restart."""
        names = {symbol: position.state for symbol, position in self._names.items()}
        names = {s: own for s, own in names.items() if any((own | {"bars_held": 0}).values())}
        present = sorted(symbol for symbol, own in self._names.items() if not own.bar.absent)
        rare = {"new": self._is_new, "sessions": self._open_sessions()}
        whole = self.funds | {"names": names, "present": present}
        return whole | {key: value for key, value in rare.items() if value}

    @property
    def funds(self) -> dict[str, Any]:
        """The fields of `state` that all names share."""
        account = self._positions[-1].account
        tolerance = {} if self._tolerance == TOLERANCE else {"tolerance": self._tolerance}
        shared = {key: account[key].item() for key in SHARED} | {"cash": self._financing()[0]}
        return shared | tolerance | self._progress.state

    @property
    def equity(self) -> float:
        return self._positions[0].equity

    @property
    def symbols(self) -> list[str]:
        """The names of which it has seen a bar."""
        return list(self._names)

    @property
    def quantities(self) -> dict[str, float]:
        return {symbol: position.quantity for symbol, position in self._names.items()}

    def __getitem__(self, symbol: str) -> Position:
        """To read a name's `stop_price`, `target_price`, `exit_at_close`, `exit_due`, `owed`."""
        return self._names[symbol]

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
        moves = self._on_paper(bars, targets, split, dividend, None)
        return {s: fills for s, move in moves.items() if (fills := move.position.paper_fills(move))}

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
        moves, fills = self._on_paper(bars, targets, split, dividend, cash_in_lieu), fills or {}
        closes = [move.next.bar for move in moves.values()]
        progress = self._progress.to(int(closes[0].time), previous)
        _check_known(fills, moves, "fills")
        funds, positions = self._financing(), [move.position for move in moves.values()]
        booked = [
            move.position.after_fills(move, list(fills.get(symbol, ())), funds, len(moves))
            for symbol, move in moves.items()
        ]
        accounts = [each.account for each in booked]
        self._pool(accounts, closes, positions, cash)
        solvent = ledger.mark_book(accounts, closes) > 0
        for (symbol, move), own in zip(moves.items(), booked, strict=True):
            move.position.advance(move, own, solvent)
            self._names[symbol] = move.position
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
        before, opening = self.quantities, self.funds["cash"]
        found = [own.at_quantity(quantities.get(s, 0)) for s, own in self._names.items()]
        accounts, closes = [own.account for own in found], [own.bar for own in self._positions]
        self._pool(accounts, closes, self._positions, cash)
        ledger.mark_book(accounts, closes)
        for position, booked in zip(self._positions, found, strict=True):
            position.settle(*booked)
        moved = {s: q - before[s] for s, q in self.quantities.items() if q != before[s]}
        return Difference(moved, self.funds["cash"] - opening)

    @property
    def _positions(self) -> list[Position]:
        return list(self._names.values())

    @property
    def _accounts(self) -> list[Account]:
        return [position.account for position in self._positions]

    def _join(self, symbol: str, bars: Sequence[Mapping[str, Any]]) -> Position:
        return Position(
            Series(self._about, self._account, self._limits, symbol, bars), self._tolerance
        )

    def _open_sessions(self) -> dict[str, dict[str, float]]:
        """None where all bars begin together, since each then ends before the next order."""
        now, interval = self._progress.time, self._progress.clock.interval
        if not any((now - each.series.bar.time) % interval for each in self._positions):
            return {}
        running = {s: own.session for s, own in self._names.items() if own.session.ends > now}
        return {s: {f: float(own[f]) for f in get_args(Known)} for s, own in running.items()}

    def _transfer(self, amount: float, sign: int) -> None:
        entries.book_transfer(self._accounts, self.equity, amount, sign)
        for position in self._positions:
            position.settle(position.account, position.owed_order, position.contract)

    def _financing(self) -> tuple[float, float]:
        each = ((own.account, own.bar, own.terms) for own in self._positions)
        cash, longs = ledger.financing(*zip(*each, strict=True))
        return float(cash), longs

    def _pool(
        self, accounts: list[Account], closes: list[Bar], of: list[Position], cash: float | None
    ) -> None:
        """Add up what each name did to the cash, unless the broker's `cash` replaces that."""
        entries.check_number("cash", cash)
        opening = self._positions[0].account.cash
        if cash is not None:  # the ledger takes the futures' value out of it, and a broker does not
            each = zip(accounts, closes, of, strict=True)
            opening = float(cash) - sum(a.quantity * b.close * p.terms.future for a, b, p in each)
            for account in accounts:
                account.cash = opening
        ledger.pool(accounts, opening, closes, True)

    def _on_paper(
        self, bars: Closed, targets: Mapping[str, float], *actions: BySymbol
    ) -> dict[str, Move]:
        """The next close as a backtest would reach it, with any name that is new."""
        _check_known(targets, self._names, "targets")
        first, names, given = self._positions[0], dict(self._names), _by_name(_some(bars), actions)
        nexts = {
            s: names[s].series.read_next(bars[s], given[s], names[s].account.quantity != 0)
            for s in bars
            if s in names
        }
        for symbol in sorted(bars.keys() - nexts.keys()):
            names[symbol] = self._join(symbol, [bars[symbol]])
            nexts[symbol] = names[symbol].enter(first)
        times = sorted({int(each.bar.time) for each in nexts.values()})
        if len(times) > 1 or times[0] <= first.bar.time:
            raise UserError(
                f"give the bars of one time, after {iso_time(first.bar.time)}; these are of "
                f"{' and '.join(map(iso_time, times[:2]))}"
            )
        now, moves = next(iter(nexts.values())).bar, {}
        wait = self._progress.clock.interval + self._account.delist_after_days * DAY
        sessions = np.array([position.session for position in names.values()], records.SESSION)
        for (symbol, position), session in zip(names.items(), sessions, strict=True):
            last = position.bar.copy()
            silent_until = last.time if symbol in nexts else now.time
            last.delisted = silent_until >= position.series.bar.time + wait
            if (step := nexts.get(symbol)) is None:
                step = position.series.staying()
                stand_in(step.bar, now)
            target = position.target if last.absent else targets.get(symbol, position.target)
            moves[symbol] = position.order(last, step, target, session)
        _, lasts, steps, levels, accounts, fills, _, terms = zip(*moves.values(), strict=True)
        closes, _, groups, *_ = zip(*steps, strict=True)
        room = self._room(names, groups, sessions)
        advance_book(accounts, lasts, closes, levels, terms, fills, room)
        return moves

    def _room(
        self, names: Mapping[str, Position], own_groups: Sequence[str | None], sessions: np.ndarray
    ) -> Room | None:
        if self._limits is None:
            return None
        groups = sorted(set(filter(None, own_groups)))
        claims, caps = np.zeros(len(own_groups), records.CLAIM), group_caps(self._limits, groups)
        claims["group"] = [1 + groups.index(group) if group else 0 for group in own_groups]
        limits, total = make_limits(self._limits, self._account), np.zeros(1, records.TOTAL)
        room = Room(limits, caps, claims, total, np.zeros((len(caps), 2)), sessions)
        if not self._limits.max_volatility:
            return room
        for position in names.values():
            if position.account.quantity:
                position.series.check_sized()
        each = [position.series.history for position in names.values()]
        times, closes = np.hstack([b.time for b in each]), np.hstack([b.worth for b in each])
        offsets = np.cumsum([0, *map(len, each)])
        history = History(list(names), offsets, times, closes)
        claims["row"], (returns, slots) = offsets[1:] - 1, book_returns(history, self._account)
        return room._replace(returns=returns, past=np.zeros((slots, 2)))


class LiveBook(KeptBook):
    """A live portfolio, tracked with the same ledger as the backtest."""

    _needs_book = True


def _read_tolerance(given: float | None, state: Mapping[str, Any]) -> float:
    entries.check_number("tolerance", given)
    if given is not None and not 0 <= given < 1:
        raise UserError(
            f"tolerance is a fraction of a level's quantity, from 0 to under 1: {given}"
        )
    return float(state.get("tolerance", TOLERANCE) if given is None else given)


def _by_name(bars: Closed, actions: Sequence[BySymbol]) -> dict[str, CorporateAction]:
    for keyword, given in zip(CorporateAction._fields, actions, strict=True):
        if not isinstance(given, Mapping | None):
            raise UserError(f"give a book's {keyword} by name, as {{symbol: number}}")
        if absent := (given or {}).keys() - bars.keys():
            raise UserError(f"{keyword} names {min(absent)!r}; give it with that name's next bar")
    return {s: CorporateAction._make((given or {}).get(s) for given in actions) for s in bars}


def _some(bars: Closed) -> Closed:
    if not bars or not all(hasattr(bar, "keys") for bar in bars.values()):
        raise UserError("give one closed bar for each symbol that has one, as {symbol: bar}")
    return bars


def _check_known(given: Mapping[str, Any], known: Mapping[str, Any], what: str) -> None:
    if unknown := given.keys() - known.keys():
        raise UserError(f"{what} name {min(unknown)!r}, of which the book has seen no bar")
