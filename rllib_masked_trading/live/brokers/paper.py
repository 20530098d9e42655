"""Brokers that send nothing anywhere: `paper`, and the stand-in of a dry run."""

from collections.abc import Mapping
from dataclasses import replace

from rllib_masked_trading.live.brokers.interface import Broker, Setup, Status, Ticket


class Paper(Broker):
    """It only takes the tickets. When the next bar has closed, the step gives them the fills that
    a backtest would make, so the state's own book is its ledger."""

    real_money, keeps_batches = False, True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self._orders: dict[str, Status] = {}

    def send(self, ticket: Ticket) -> None:
        self._orders[ticket.client_id] = Status("open")

    def status(self, ticket: Ticket) -> Status | None:
        return self._orders.get(ticket.client_id)

    def cancel(self, ticket: Ticket) -> None:
        status = self.status(ticket) or Status("open")
        if status.state == "open":
            self._orders[ticket.client_id] = replace(status, state="cancelled")

    def positions(self) -> Mapping[str, float] | None:
        return None


class Rehearsal(Paper):
    """Keeps to itself what a dry run would send or cancel at another broker."""

    def __init__(self, setup: Setup, broker: Broker) -> None:
        super().__init__(setup)
        self._broker, self.has_stops = broker, broker.has_stops

    def status(self, ticket: Ticket) -> Status | None:
        return super().status(ticket) or self._broker.status(ticket)
