"""What a backtest records."""

from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel import records
from rllib_masked_trading.policy.decide.step import HELD

_SUMS = ("equity", "cash", "gross", "net", "borrowing", "funding", "interest")
CLOSE = np.dtype((np.record, [*((name, "f8") for name in _SUMS), ("names", "i8")]))


class Log(NamedTuple):
    """An entry for each bar that is traded, grouped by symbol and oldest first."""

    row: np.ndarray  # of the bars
    first: np.ndarray  # whether it is its symbol's first entry
    fills: np.ndarray  # what the bar did to the account
    account: np.ndarray  # at the bar's close, as the decision saw it
    equity: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    preferred: np.ndarray  # the action that was wanted, had there been no mask
    blocked: np.ndarray  # the bits of the rules that block `preferred`
    gated: np.ndarray  # whether the confidence gate made the action a hold
    book: "BookLog | None" = None


class Lapse(NamedTuple):
    """What befell a book's name while it had no bar: a delisting, or the book's ruin."""

    entry: int  # its latest
    step: int
    fills: Any  # a FILLS record


class BookLog(NamedTuple):
    """What a name earns or pays while it has no bar counts at its next entry, or else its last."""

    closes: np.ndarray  # CLOSE [steps]; gross and net are weights, and the rest are in cash
    profit: np.ndarray  # [entries], in cash and after costs
    lapses: list[Lapse]
    carried: dict[str, Any]  # the book's state, for the next policy of a walk-forward


def new_log(periods: np.ndarray, actions: int, book_steps: int = 0) -> Log:
    first, last = periods[periods[:, 0] >= 0].T
    lengths = last - first + 1
    starts, count = np.cumsum(lengths) - lengths, int(lengths.sum())
    log = Log(
        row=np.arange(count) + np.repeat(first - starts, lengths),
        first=np.zeros(count, bool),
        fills=np.zeros(count, records.FILLS),
        account=np.zeros(count, records.ACCOUNT),
        equity=np.zeros(count),
        mask=np.zeros((count, actions), bool),
        action=np.zeros(count, np.int64),
        preferred=np.zeros(count, np.int64),
        blocked=np.zeros(count, np.int64),
        gated=np.zeros(count, bool),
        book=BookLog(np.zeros(book_steps, CLOSE), np.zeros(count), [], {}) if book_steps else None,
    )
    log.first[starts] = True
    return log


def paid_out(fills: np.ndarray) -> np.ndarray:
    """The cash that dividends and splits brought before each bar."""
    return fills["dividend"] + fills["cash_in_lieu"]


@inlined
def note_decision(
    log: Log, i: int, action: int, gate: int, values: np.ndarray, blocked: np.ndarray
) -> None:
    preferred = 0
    for other in range(len(values)):  # of equals, the first that is legal
        tied = values[other] == values[preferred] and blocked[preferred] and not blocked[other]
        if tied or values[other] > values[preferred]:
            preferred = other
    log.action[i], log.gated[i] = action, gate == HELD
    log.preferred[i], log.blocked[i] = preferred, blocked[preferred]
