"""Round trips: a position from its opening to flat, or to a flip."""

import numpy as np
import pandas as pd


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


def round_trips(
    fills: pd.DataFrame, splits: np.ndarray | None = None
) -> tuple[pd.DataFrame, np.ndarray]:
    """From the filled rows of trades.parquet, a row for each round trip that ended; and for each
    fill, the one that it ends or else is part of, or -1 for a position that is still open.

    `first` and `last` count fills. `entry` and `exit` are mean prices, `size` is the most that was
    held, and `costs` are those of the fills: a flip's are divided by quantity. Given each
    fill's `splits_so_far`, sizes and prices are in the shares that the trip ended with.
    """
    position, quantity, price = (fills[k].to_numpy() for k in ("position", "quantity", "price"))
    splits = np.ones(len(fills)) if splits is None else splits
    position, quantity, price = position / splits, quantity / splits, price * splits
    ends = fills["profit"].notna().to_numpy()
    last = np.flatnonzero(ends)
    closes = np.cumsum(ends) - ends + (fills["symbol"] != fills["symbol"].shift()).cumsum().values
    opens, numbers = closes + ends, closes[last]
    grown = np.maximum(np.abs(position) - np.abs(position - quantity), 0)
    opened = np.where(ends, np.abs(position), grown)
    closed = np.maximum(np.abs(quantity) - opened, 0)
    unit_cost = fills.filter(["fee", "slippage", "spread", "impact"]).sum(axis=1) / np.abs(quantity)

    def total(trip: np.ndarray, values: np.ndarray) -> np.ndarray:
        return np.bincount(trip, values, 1)[numbers]

    holding = np.flatnonzero(position)
    first = holding[np.searchsorted(opens[holding], numbers)]
    trips = pd.DataFrame(
        {
            "first": first,
            "last": last,
            "long": position[first] > 0,
            "size": pd.Series(np.abs(position)).groupby(opens).max()[numbers].to_numpy(),
            "entry": total(opens, opened * price) / total(opens, opened),
            "exit": total(closes, closed * price) / total(closes, closed),
            "costs": total(opens, opened * unit_cost) + total(closes, closed * unit_cost),
            **{key: fills[key].to_numpy()[last] for key in ("profit", "return", "reason")},
        }
    )
    trips["size"] *= splits[last]
    trips[["entry", "exit"]] /= splits[last, None]
    return trips, pd.Index(numbers).get_indexer(closes)


def splits_so_far(fills: pd.DataFrame, actions: pd.DataFrame) -> np.ndarray:
    """At each fill, how many shares its symbol's first has become, by corporate_actions.parquet."""
    shares, rows = np.ones(len(fills)), fills.groupby("symbol").indices
    for symbol, own in actions[actions["split"] != 1].groupby("symbol"):
        if (at := rows.get(symbol)) is not None:
            count = own["timestamp"].searchsorted(fills["timestamp"].iloc[at], "right")
            shares[at] = np.append(1, own["split"].cumprod())[count]
    return shares
