"""A broker's fills, as given to `replay --fills` or by a desk."""

import os
import re

import numpy as np
import pandas as pd

from rllib_masked_trading.data.reading.columns.headings import headed
from rllib_masked_trading.data.reading.extraction import read_symbols
from rllib_masked_trading.data.reading.formats.cells import Column, decimal_mark, numbers
from rllib_masked_trading.data.reading.formats.opening import only_table
from rllib_masked_trading.data.reading.formats.tables import frame_table
from rllib_masked_trading.data.reading.records import read_records
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

OWN = {
    "quantity": ("quantity", "qty", "shares", "filledqty"),
    "price": ("price", "fillprice", "tradeprice"),
    "fee": ("fee", "fees", "commission"),
    "side": ("side", "buysell", "action"),
    "order": ("clientid", "clientorderid", "clordid"),
    "fill_id": ("fillid", "execid", "executionid", "tradeid"),
}
SIDES = {
    **dict.fromkeys(("buy", "b", "bot", "bought", "buytocover"), 1),
    **dict.fromkeys(("sell", "s", "sld", "sold", "sellshort"), -1),
}


def read_fills(
    source: str | os.PathLike[str] | pd.DataFrame, timezone: str, *, by_order: bool = False
) -> pd.DataFrame:
    """Oldest first: `time` in microseconds, `symbol` (empty if the file has none), `quantity`
    (negative for a sale), `price` and `fee`. `timezone` is that of times that carry none.
    `by_order`, each also has the client id of its `order`, any `fill_id` of its own, and its
    `side`: 1, -1, or 0 if neither a column nor a minus says."""
    settings = DataSettings.parse({"source": source, "timezone": timezone})
    framed = isinstance(source, pd.DataFrame)
    table = frame_table(source) if framed else only_table(settings, "--fills")
    own = {role: at[0] for role, known in OWN.items() if (at := headed(table.names, known))}
    of, times = read_records(table, settings, ["quantity", "price"], own, "symbol, side and fee")
    if by_order and "order" not in of:
        raise UserError(f"{table.name} needs a column client_id, for the order of each fill")
    if not len(times):
        return pd.DataFrame(columns=["time", "symbol", "quantity", "price", "fee", "order"])
    mark = decimal_mark([of["price"], of["quantity"]])
    quantity, price = numbers(of["quantity"], mark), numbers(of["price"], mark)
    of["quantity"].refuse(~np.isfinite(quantity), "is not a number")
    price = np.where(quantity == 0, 0, price)  # a rejected order has none
    priced = np.isfinite(price) & ((price > 0) | (quantity == 0))
    of["price"].refuse(~priced, "is not a positive number")
    fills = pd.DataFrame({"time": times})
    symbols, which = read_symbols(of["symbol"]) if "symbol" in of else ([""], 0)
    fills["symbol"] = np.array(symbols)[which]
    fills["quantity"] = abs(quantity) * _signs(of["side"]) if "side" in of else quantity
    fills["price"] = price
    if by_order:
        for role in ("order", "fill_id"):
            fills[role] = of[role].map(str) if role in of else ""
        fills["side"] = np.sign(fills["quantity"]).clip(upper=int("side" in of))
    fee = np.nan_to_num(numbers(of["fee"], mark)) if "fee" in of else np.zeros(len(fills))
    fills["fee"] = -fee if (fee <= 0).all() else fee  # some brokers write it as a debit
    return fills.sort_values("time", kind="stable", ignore_index=True)


def _signs(side: Column) -> np.ndarray:
    signs = side.map(lambda word: SIDES.get(re.sub("[ _]", "", word.casefold()), 0))
    side.refuse(signs == 0, "is neither buy nor sell")
    return signs
