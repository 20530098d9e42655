"""`files`: orders go to a desk as CSV, and its fills come back the same way."""

import csv
import io
import math
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

import pandas as pd

from rllib_masked_trading.data.reading.fills import read_fills
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import read_file, write_file
from rllib_masked_trading.live.brokers.interface import Broker, Setup, Status, Ticket

ORDERS, FILLS, POSITIONS = "orders.csv", "fills.csv", "positions.csv"
COLUMNS = ("client_id", "action", "timestamp", "symbol", "contract", "side", "quantity", "batch")
WHOLE = 1 - 1e-9  # of an order, since its quantity is written to 12 digits


class Files(Broker):
    """An order stays open until its fills add up to it, or a fill of 0 says that no more will come.
    So a desk that is late with its file delays the next order, and never gets this one twice."""

    real_money, keeps_batches = False, True

    def __init__(self, setup: Setup, folder: str | None = None) -> None:
        super().__init__(setup)
        self._folder = Path(folder).expanduser() if folder else setup.folder or Path()

    def send(self, ticket: Ticket) -> None:
        self._write("new", ticket)

    def cancel(self, ticket: Ticket) -> None:
        if (ticket.client_id, "cancel") not in self._orders:
            self._write("cancel", ticket)

    def status(self, ticket: Ticket) -> Status | None:
        if (ticket.client_id, "new") not in self._orders:
            return None
        if (rows := self._fills.get(ticket.client_id)) is None:
            return Status("open")
        sizes, side = rows["quantity"].abs(), math.copysign(1, ticket.quantity)
        filled, fee = float(sizes.sum()), float(rows["fee"].sum())
        price = float(sizes @ rows["price"]) / filled if filled else 0.0
        time = pd.Timestamp(rows["time"].max(), unit="us", tz="UTC").to_pydatetime()
        if filled >= WHOLE * abs(ticket.quantity):
            exact = filled * WHOLE <= abs(ticket.quantity)
            return Status("filled", ticket.quantity if exact else side * filled, price, fee, time)
        return Status("open" if sizes.all() else "cancelled", side * filled, price, fee, time)

    def positions(self) -> Mapping[str, float] | None:
        path = self._folder / POSITIONS
        _ = self._fills  # a wrong one must show even when no order is open
        return _read_positions(path) if path.exists() else None

    @cached_property
    def _orders(self) -> dict[tuple[str, str], dict[str, str]]:
        path = self._folder / ORDERS
        text = read_file(path).decode("utf-8-sig", "replace") if path.exists() else ""
        rows = csv.DictReader(io.StringIO(text))
        if text and tuple(rows.fieldnames or ()) != COLUMNS:
            raise UserError(f"{path} is not as `trade` wrote it; the desk must only read it")
        return {(row["client_id"], row["action"]): row for row in rows}

    @cached_property
    def _fills(self) -> dict[str, pd.DataFrame]:
        path = self._folder / FILLS
        if not (path.exists() and path.stat().st_size):
            return {}
        fills = dict(list(read_fills(path, self.setup.timezone, by_order=True).groupby("order")))
        for client_id, rows in fills.items():
            if not (order := self._orders.get((client_id, "new"))):
                raise UserError(f"{path} has a fill for {client_id!r}, which is not in {ORDERS}")
            if problem := _misfit(rows, order["side"], float(order["quantity"])):
                raise UserError(
                    f"{path} has a fill for {client_id} {problem}. Mend it; if it is real, put the "
                    f"position in {POSITIONS} and pass --accept-positions"
                )
            if _repeats(rows[rows["quantity"] != 0]):
                raise UserError(
                    f"{path} has the same fill for {client_id} twice. Remove the copy; if both "
                    "are real, give each its own id in a column fill_id"
                )
        return fills

    def _write(self, action: str, ticket: Ticket) -> None:
        """The whole file anew, so that a desk never reads half a row."""
        names = map(_as_text, (ticket.symbol, ticket.contract or ""))
        size = "buy" if ticket.quantity > 0 else "sell", f"{abs(ticket.quantity):.12g}"
        cells = ticket.client_id, action, ticket.recorded.isoformat(), *names, *size, ticket.batch
        row, text = dict(zip(COLUMNS, map(str, cells), strict=True)), io.StringIO()
        writer = csv.DictWriter(text, COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows([*self._orders.values(), row])
        write_file(self._folder / ORDERS, text.getvalue().encode())
        self._orders[ticket.client_id, action] = row


def _misfit(fills: pd.DataFrame, side: str, quantity: float) -> str | None:
    """Why these cannot all be the fills of one order. A desk may round it up to a whole share."""
    sizes, times = fills["quantity"].abs(), fills["time"]
    if (fills["side"] == (-1 if side == "buy" else 1))[sizes > 0].any():
        return f"on the other side of that order to {side}"
    is_whole = sizes.cumsum() >= WHOLE * quantity
    late = (times > times[is_whole | (sizes == 0)].min()) | is_whole.shift(fill_value=False)
    if late[sizes > 0].any():
        return "after that order had ended"
    if WHOLE * sizes.sum() > math.ceil(quantity):
        return f"that brings it to {sizes.sum():.10g}, where {quantity:.10g} were ordered"
    return None


def _repeats(fills: pd.DataFrame) -> bool:
    """Whether two share an id, or nothing tells them apart."""
    ids = fills["fill_id"]
    return fills.duplicated().any() or ids[ids != ""].duplicated().any()


def _read_positions(path: Path) -> dict[str, float]:
    try:
        options = {"sep": None, "engine": "python", "dtype": str, "keep_default_na": False}
        table = pd.read_csv(path, encoding="utf-8-sig", **options)
        table = table.rename(columns=lambda name: name.strip().lower())
        quantities = pd.to_numeric(table["quantity"].str.strip())
        return quantities.groupby(table["symbol"].str.strip()).sum(skipna=False).to_dict()
    except (KeyError, ValueError, csv.Error) as error:
        raise UserError(
            f"{path} needs the header symbol,quantity, and plain numbers such as -12.5 ({error})"
        ) from None


def _as_text(cell: str) -> str:
    """A spreadsheet would run one that begins like a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
