"""The `account` of a decision, kept up to date from bars and from a broker's fills."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market import ledger
from rllib_masked_trading.market.execution import advance
from rllib_masked_trading.market.records import Account, Fills
from rllib_masked_trading.policy import inputs
from rllib_masked_trading.policy.live_name import Fill as Fill
from rllib_masked_trading.policy.live_name import LiveName, Next, check_cash, describe, no_fills
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.reconcile import reconcile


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
    ) -> None:
        """Start at the close of `bar`: flat with `cash` (the policy's, if unset), or from a
        `state` saved at that bar. `policy` may be the answer of `GET /v1/policy`.

        `symbol` (unset, the bar's) chooses among `account.by_symbol`. With `account.impact`,
        `paper_fills` agree with a backtest once it has seen `impact_bars` bars, `earlier` or later.
        """
        about = describe(policy, state, cash)
        if "book" in about:
            raise UserError("this policy trades a book, whose names share one cash; use LiveBook")
        super().__init__(about, bar, cash, symbol, earlier)
        if state is not None:
            state = inputs.validated(inputs.ACCOUNT_SHAPE, state, "account")
            self.take_over(inputs.account_row(state, self._positions))
            accounts = np.array([self.record])
            reconcile(accounts, np.array([self.last]), np.arange(2))
            self.record = accounts[0]

    def update(
        self, bar: Mapping[str, Any], fills: Iterable[Fill] = (), *, cash: float | None = None
    ) -> None:
        """Move to the close of the next `bar`, given the fills during it, in order.

        `cash` is the broker's balance at that close, if it should replace the computed one, as
        after a dividend. An error leaves the account as it was.
        """
        step, fills = self.next(bar), list(fills)
        check_cash(cash)
        paper, _ = self._on_paper(step, fills[0].target if fills else self.record.level)
        account = self.after(
            step, self.last, fills, paper, self.record.quantity * self.last.close, 1
        )
        account.cash = account.cash if cash is None else cash
        ledger.mark(account, step.bar.close)
        self.move_to(step, account)

    def paper_fills(self, bar: Mapping[str, Any], target: float) -> list[Fill]:
        """The fills that a backtest would make during the next `bar`, after deciding on `target`.

        A paper broker: it changes nothing until the fills are given to `update`.
        """
        step = self.next(bar)
        return self.as_fills(self._on_paper(step, target)[1], target, step.bar)

    def _on_paper(self, step: Next, target: float) -> tuple[Account, Fills]:
        self.check_level(target)
        account, made = self.record.copy(), no_fills()
        advance(account, self.last, step.bar, target, step.terms, made)
        return account, made
