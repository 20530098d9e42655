"""The `account` of a decision, kept up to date from bars and from a broker's fills."""

from collections.abc import Iterable, Mapping
from typing import Any

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.book import KeptBook, describe
from rllib_masked_trading.live.entries import Difference
from rllib_masked_trading.market.orders import Fill
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request import holdings, inputs


class LiveAccount:
    """One symbol's account, tracked with the same ledger as the backtest."""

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
        With `target_volatility`, it must have seen `volatility_bars` before it can book an order.
        An order that lacks at most `tolerance` × its level's quantity is complete. Unset, that is
        the state's, or 0.01.
        """
        if "book" in (about := describe(policy)):
            raise UserError(
                "this policy trades a book, whose names share one pool of cash; use LiveBook"
            )
        name = self._name = str(symbol or "")
        if state is not None:
            state = holdings.as_book(
                inputs.validated(holdings.ACCOUNT_SHAPE, state, "account"), name
            )
        self._book = KeptBook(about, {name: [*earlier, bar]}, state, cash=cash, tolerance=tolerance)
        self._position = self._book[name]

    @property
    def state(self) -> dict[str, Any]:
        """The `account` to send with the bars. It is plain JSON: save it to survive a restart."""
        return self._book.funds | self._position.state

    @property
    def equity(self) -> float:
        return self._book.equity

    @property
    def owed(self) -> float:
        """The unfilled quantity of a partly filled order: positive to buy, negative to sell."""
        return self._position.owed

    @property
    def stop_price(self) -> float | None:
        """Where the stop order belongs during the next bar."""
        return self._position.stop_price

    @property
    def target_price(self) -> float | None:
        """Where the take-profit order belongs during the next bar."""
        return self._position.target_price

    @property
    def exit_at_close(self) -> bool:
        """Whether `max_hold_bars` ends the present position at the next bar's close."""
        return self._position.exit_at_close

    @property
    def exit_due(self) -> str | None:
        """The pending forced exit: one that `flat_during` or `must_exit` requires, or that a halt,
        closed hours or T+1 delayed. Execute it as soon as possible.
        """
        return self._position.exit_due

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

        `split`, `dividend` and `cash_in_lieu` are for the first bar of an ex-date, and replace what
        its `adj_close` implies. `split` is the new shares for one old, and the bar and its fills
        are in those. `dividend` is for one old share. With `cash_in_lieu`, the broker's payment for
        a part of a share, only whole shares are kept.
        """
        name, fills = self._name, list(fills)
        own = [fill for fill in fills if not fill.roll]
        self._book.update(
            {name: bar},
            {name: own[0].target} if own else {},
            {name: fills},
            previous=previous,
            cash=cash,
            split={name: split},
            dividend={name: dividend},
            cash_in_lieu={name: cash_in_lieu},
        )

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
        name = self._name
        actions = {"split": {name: split}, "dividend": {name: dividend}}
        return self._book.paper_fills({name: bar}, {name: target}, **actions).get(name, [])

    def deposit(self, amount: float) -> None:
        """Add cash, which does not count as profit. Call it before an `update` whose `cash`
        includes it.
        """
        self._book.deposit(amount)

    def withdraw(self, amount: float) -> None:
        """Take out cash, which does not count as a loss. The position stays until the policy
        changes its level.
        """
        self._book.withdraw(amount)

    def reconcile(self, quantity: float, cash: float | None = None) -> Difference:
        """Adopt the broker's position, and its cash if given, as at the last close.

        Shares that differ count as traded at that close, and are `owed` back to the level. A
        position that the account did not know gets the nearest level on its side. Any cash that
        then differs is profit or loss.
        """
        found = self._book.reconcile({self._name: quantity}, cash)
        return Difference(found.quantity.get(self._name, 0.0), found.cash)
