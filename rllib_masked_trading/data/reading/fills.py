"""A broker's fills, as given to `replay --fills` or by a desk."""

import os
import re

import numpy as np
import pandas as pd

from rllib_masked_trading.data.reading.cleaning.rows import read_symbols, rows_with_values
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.formats.cells import Column, decimal_mark, numbers
from rllib_masked_trading.data.reading.formats.opening import open_tables
from rllib_masked_trading.data.reading.formats.sources import find_files
from rllib_masked_trading.data.reading.formats.tables import Table, frame_table
from rllib_masked_trading.data.reading.times.stamps import table_times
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
    settings = DataSettings(source="fills", timezone=timezone)
    table = frame_table(source) if isinstance(source, pd.DataFrame) else _open(source, settings)
    names = dict(enumerate(table.header))
    own = {role: at[0] for role, known in OWN.items() if (at := headings.headed(names, known))}
    names = {position: name for position, name in names.items() if position not in own.values()}
    roles = headings.find_roles(table.name, names, dict.fromkeys(headings.VALUES)) | own
    if not {"timestamp", "quantity", "price"} <= roles.keys():
        raise UserError(
            f"{table.name} needs the header timestamp,quantity,price (and optionally symbol, side "
            f"and fee), but has {headings.listing(table.header)}"
        )
    if by_order and "order" not in roles:
        raise UserError(f"{table.name} needs a column client_id, for the order of each fill")
    columns = table.read([*roles.values(), *headings.time_columns(names)])
    kept = rows_with_values([columns[roles["timestamp"]]], [columns[roles["quantity"]]], [])
    if not kept.any():
        return pd.DataFrame(columns=["time", "symbol", "quantity", "price", "fee", "order"])
    columns = {position: column.only(kept) for position, column in columns.items()}
    of = {role: columns[position] for role, position in roles.items()}
    mark = decimal_mark([of["price"], of["quantity"]])
    quantity, price = numbers(of["quantity"], mark), numbers(of["price"], mark)
    of["quantity"].refuse(~np.isfinite(quantity), "is not a number")
    price = np.where(quantity == 0, 0, price)  # a rejected order has none
    priced = np.isfinite(price) & ((price > 0) | (quantity == 0))
    of["price"].refuse(~priced, "is not a positive number")
    times, _ = table_times(table, names, roles, columns, settings, [])
    fills = pd.DataFrame({"time": times})
    symbols, which = read_symbols(of["symbol"]) if "symbol" in of else ([""], 0)
    fills["symbol"] = np.array(symbols)[which]
    fills["quantity"] = abs(quantity) * _signs(of["side"]) if "side" in of else quantity
    fills["price"] = price
    if by_order:
        for role in ("order", "fill_id"):
            ids, which = of[role].distinct() if role in of else ([""], 0)
            fills[role] = np.array(ids)[which]
        fills["side"] = np.sign(fills["quantity"]).clip(upper=int("side" in of))
    fee = np.nan_to_num(numbers(of["fee"], mark)) if "fee" in of else np.zeros(len(fills))
    fills["fee"] = -fee if (fee <= 0).all() else fee  # some brokers write it as a debit
    return fills.sort_values("time", kind="stable", ignore_index=True)


def _open(source: str | os.PathLike[str], settings: DataSettings) -> Table:
    files, _ = find_files(os.fspath(source))
    tables = open_tables(files[0], settings, [])
    if len(files) > 1 or len(tables) > 1:
        raise UserError(f"--fills takes one file of one sheet, and {source} has several")
    return tables[0]


def _signs(side: Column) -> np.ndarray:
    words, which = side.distinct()
    signs = np.array([SIDES.get(re.sub("[ _]", "", word.casefold()), 0) for word in words])[which]
    side.refuse(signs == 0, "is neither buy nor sell")
    return signs
