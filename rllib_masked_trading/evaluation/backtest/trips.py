"""Round trips: a position from its opening to flat, or to a flip."""

import numpy as np


def trip_worths(
    owner: np.ndarray, rows: dict[str, np.ndarray], cash: np.ndarray, first_cash: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows of trades that end one, and what their symbol's `cash` and position were worth
    before it and after it."""
    quantity, position = rows["quantity"], rows["position"]
    before = position - quantity
    ends = np.flatnonzero((quantity != 0) & (before != 0) & (before * position <= 0))
    opening_fee = rows["fee"][ends] * np.abs(position[ends] / quantity[ends])  # a flip's share
    after = cash[ends] + position[ends] * rows["price"][ends] + opening_fee
    return (
        ends,
        np.where(np.diff(owner[ends], prepend=-1) != 0, first_cash, np.roll(after, 1)),
        after,
    )
