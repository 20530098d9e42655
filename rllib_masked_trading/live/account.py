"""The `account` of a decision, kept up to date from bars and from a broker's fills."""

from collections.abc import Iterable, Mapping
from typing import Any

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live import broker
from rllib_masked_trading.live.broker import CorporateAction, Difference
from rllib_masked_trading.live.broker import Fill as Fill
from rllib_masked_trading.live.last_bar import Clock, Progress
from rllib_masked_trading.live.partial_fills import Owed
from rllib_masked_trading.live.position import LiveName, Next, Paper, describe, read_tolerance
from rllib_masked_trading.market.execution import advance
from rllib_masked_trading.market.kernel import ledger
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request import inputs


class LiveAccount(LiveName):
    """One symbol's account, kept by the backtest's own ledger."""

    def __init__(
        self,
        policy: Policy | Mapping[str, Any],
        bar: Mapping[str, Any],
        state: Mapping[str, Any] | None = None,
        *,
        cash: float | None = None,
        symbol: str | None = None,
        earlier: Iterable[Mapping[str, Any]] = (),
        tolerance: float | None = None,
    ) -> None:
        """Start at the close of `bar`: flat with `cash` (the policy's, if unset), or from a
        `state` saved at that bar. `policy` may be the answer of `GET /v1/policy`.

        `symbol` (unset, the bar's) chooses among `account.by_symbol`. With `account.impact`,
        `paper_fills` agree with a backtest once it has seen `impact_bars` bars, `earlier` or later.
        An order that lacks at most `tolerance` × its level's quantity is complete. Unset, that is
        the state's, or 0.01.
        """
        about = describe(policy, state, cash)
        if "book" in about:
            raise UserError("this policy trades a book, whose names share one cash; use LiveBook")
        super().__init__(about, bar, cash, symbol, earlier)
        if state is not None:
            state = inputs.validated(inputs.ACCOUNT_SHAPE, state, "account")
            self.take_over(inputs.account_row(state, self._positions), Owed.of(state))
            self.catch_up(self.last)
        self.unfilled = self.unfilled._replace(tolerance=read_tolerance(tolerance, state))
        clock = Clock.of(about, self._symbol)
        self._progress = Progress.resume(clock, int(self.last.time), state or {}, "account")

    @property
    def state(self) -> dict[str, Any]:
        """The `account` to send with the bars. It is plain JSON: save it to survive a restart."""
        return super().state | self._progress.state

    def update(
        self,
        bar: Mapping[str, Any],
        fills: Iterable[Fill] = (),
        *,
        previous: Any = None,
        cash: float | None = None,
        split: float | None = None,
        dividend: float | None = None,
        cash_in_lieu: float | None = None,
    ) -> None:
        """Move to the close of the next `bar`, given the fills during it, in order.

        A bar that is not later than the last, or that skips one, is refused. `previous` is the
        timestamp of the bar before it in your feed, which shows that any gap is real.

        `cash` is the broker's balance at that close, if it should replace the computed one; the
        difference is profit or loss. An error leaves the account as it was.

        The other three are for a bar that opens after a split or without a dividend, and replace
        what its `adj_close` implies. `split` is the new shares for one old, and the bar and its
        fills are in those. `dividend` is for one old share. With `cash_in_lieu`, the broker's
        payment for a part of a share, only whole shares are kept.
        """
        step, fills = self.next(bar, CorporateAction(split, dividend, cash_in_lieu)), list(fills)
        progress = self._progress.to(int(step.bar.time), previous)
        broker.check_number("cash", cash)
        paper = self._on_paper(step, fills[0].target if fills else self.record.level)
        longs = self.record.quantity * self.last.close
        account, owed = self.after(step, self.last, fills, paper, longs, 1)
        account.cash = account.cash if cash is None else cash
        ledger.mark(account, step.bar.close)
        self.move_to(step, account, owed)
        self._progress = progress

    def paper_fills(
        self,
        bar: Mapping[str, Any],
        target: float,
        *,
        split: float | None = None,
        dividend: float | None = None,
    ) -> list[Fill]:
        """The fills that a backtest would make during the next `bar`, after deciding on `target`.

        A paper broker: it changes nothing until the fills are given to `update`. A hold fills what
        is `owed` if the rules allow; a mask function is not asked.
        """
        step = self.next(bar, CorporateAction(split, dividend))
        return self.as_fills(self._on_paper(step, target).fills, target, step.bar)

    def deposit(self, amount: float) -> None:
        """Add cash that is no profit. Call it before an `update` whose `cash` includes it."""
        broker.book_transfer([self.record], self.equity, amount, 1)
        self.settle(self.record, self.unfilled)

    def withdraw(self, amount: float) -> None:
        """Take out cash that is no loss. The position stays until the policy changes its level."""
        broker.book_transfer([self.record], self.equity, amount, -1)
        self.settle(self.record, self.unfilled)

    def reconcile(self, quantity: float, cash: float | None = None) -> Difference:
        """Take the broker's position, and its cash if given, as at the last close.

        Shares that differ count as traded at that close, and are `owed` back to the level. A
        position that the account did not know gets the nearest level on its side. Any cash that
        then differs is profit or loss.
        """
        broker.check_number("cash", cash)
        before, (account, owed) = self.state, self.agreeing(quantity)
        account.cash = account.cash if cash is None else cash
        ledger.mark(account, self.last.close)
        self.settle(account, owed)
        after = self.state
        return Difference(after["quantity"] - before["quantity"], after["cash"] - before["cash"])

    def _on_paper(self, step: Next, target: float) -> Paper:
        self.check_level(target)
        paper = Paper(target, self.ordering(self.last, target, step.terms), broker.no_fills())
        advance(paper.account, self.last, step.bar, target, step.terms, paper.fills)
        return paper
