"""The state folder: one SQLite file with the book, every order and every close; and its lock."""

import errno
import fcntl
import json
import os
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

from rllib_masked_trading.errors import NoRoomError, UserError
from rllib_masked_trading.files import check_version
from rllib_masked_trading.workflows.trade.settings import NotYetError

FORMAT_VERSION = 1
FILE = "state.sqlite"
# An order's states before the broker's own. One that is `sending` may or may not have arrived.
PLANNED, SENDING, OPEN, SKIPPED = "planned", "sending", "open", "skipped"

_SCHEMA = f"""
BEGIN;
CREATE TABLE head (id INTEGER PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE orders (
    client_id TEXT NOT NULL UNIQUE, bar INTEGER, symbol TEXT, quantity REAL, target REAL,
    reason TEXT, recorded INTEGER, value REAL, reduces INTEGER, batch INTEGER, stop_price REAL,
    contract TEXT, state TEXT, filled REAL, price REAL, fee REAL, time INTEGER, note TEXT,
    booked INTEGER
);
CREATE INDEX unbooked ON orders (booked);
CREATE INDEX by_bar ON orders (bar);
CREATE TABLE closes (
    bar INTEGER PRIMARY KEY, policy TEXT, equity REAL, backtest_equity REAL, deposit REAL,
    prices REAL, fees REAL, decisions REAL, warnings TEXT
);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


@dataclass
class Head:
    """All that the next step starts from. Times are in microseconds."""

    id: str  # from which client ids are made
    broker: str
    real_money: bool
    interval: int
    timezone: str  # of times that carry none
    cash: float  # paid in
    bar: int = 0  # the last that was booked
    day: int = 0  # when that bar's day began, for the cap on turnover
    equity: float = 0.0
    caps: tuple[float, float] = (0.0, 0.0)  # the default ones: of an order, and of a day
    policy: str = ""  # the fingerprint of the one that decided last
    symbols: list[str] | None = None  # if the user chose them
    flat: bool = False  # since --flatten
    portfolio: dict[str, Any] = field(default_factory=dict)
    backtest: dict[str, Any] | None = None  # None for as long as it is the same as `portfolio`
    ordered: dict[str, float] = field(default_factory=dict)  # the levels that the orders are for
    apart: list[str] = field(default_factory=list)  # names that the backtest had at other levels
    names: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `Bookkeeper._note`


@dataclass(eq=False)
class Entry:
    """An order, and what came of it. Quantities are signed."""

    client_id: str
    bar: int  # at whose close it was made
    symbol: str
    quantity: float
    target: float
    reason: str
    recorded: int
    value: float = 0.0  # at that close
    reduces: bool = False
    batch: int = 0
    stop_price: float | None = None
    contract: str | None = None
    state: str = PLANNED
    filled: float = 0.0
    price: float = 0.0
    fee: float = 0.0
    time: int | None = None  # of its last fill
    note: str = ""
    booked: int | None = None  # the bar with which it entered the book, once it had ended

    @property
    def has_ended(self) -> bool:
        return self.state not in (PLANNED, SENDING, OPEN)

    @property
    def committed(self) -> float:
        """The value that it has traded, or may yet."""
        return self.value if self.state == OPEN else self.value * self.filled / self.quantity


@dataclass
class Close:
    """A bar that was booked. The last three amounts are parts of what it gained on the backtest."""

    bar: int
    policy: str
    equity: float
    backtest_equity: float
    deposit: float = 0.0
    prices: float = 0.0
    fees: float = 0.0
    decisions: float = 0.0
    warnings: str = ""  # of the decision at this close, a line each


class Journal:
    """A write is on the disk when it returns, unless it is inside `together`."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._sql = connection

    @contextmanager
    def together(self) -> Iterator[None]:
        """All of its writes, or none."""
        if self._sql.in_transaction:
            yield
            return
        self._sql.execute("BEGIN")
        with self._sql:
            yield

    def head(self) -> Head | None:
        row = self._sql.execute("SELECT json FROM head").fetchone()
        return row and Head(**json.loads(row[0]))

    def save_head(self, head: Head) -> None:
        self._sql.execute("REPLACE INTO head VALUES (1, ?)", [json.dumps(asdict(head))])

    def entries(self, where: str = "1", *values: object) -> list[Entry]:
        """Oldest first."""
        rows = self._sql.execute(f"SELECT * FROM orders WHERE {where} ORDER BY rowid", values)
        return [Entry(*row) for row in rows]

    def count(self, bar: int) -> int:
        return self._sql.execute("SELECT count(*) FROM orders WHERE bar = ?", [bar]).fetchone()[0]

    def add(self, row: Entry | Close) -> None:
        table, marks = "orders" if isinstance(row, Entry) else "closes", "?" * len(fields(row))
        self._sql.execute(f"INSERT INTO {table} VALUES ({', '.join(marks)})", astuple(row))

    def change(self, entry: Entry, **values: object) -> None:
        if values := {key: value for key, value in values.items() if getattr(entry, key) != value}:
            columns = ", ".join(f"{key} = ?" for key in values)
            given = [*values.values(), entry.client_id]
            self._sql.execute(f"UPDATE orders SET {columns} WHERE client_id = ?", given)
            vars(entry).update(values)

    def closes(self) -> list[Close]:
        return [Close(*row) for row in self._sql.execute("SELECT * FROM closes ORDER BY bar")]


@contextmanager
def open_journal(folder: Path, patience: float = 0.0) -> Iterator[Journal]:
    """For this process alone. It waits `patience` seconds for another to finish."""
    with _locked(folder, patience), _explained(folder), _connect(folder / FILE) as connection:
        yield _checked(connection, folder)


@contextmanager
def copy_of_journal(folder: Path) -> Iterator[Journal]:
    """In memory, so that nothing that is written to it lasts."""
    with _explained(folder), _connect(":memory:") as connection:
        if (folder / FILE).exists():
            with _connect(folder / FILE) as stored:
                stored.backup(connection)
        yield _checked(connection, folder)


def _connect(path: Path | str) -> closing[sqlite3.Connection]:
    connection = sqlite3.connect(path, isolation_level=None, timeout=30)
    connection.execute("PRAGMA synchronous = EXTRA")  # a commit then outlives a power cut
    return closing(connection)


def _checked(connection: sqlite3.Connection, folder: Path) -> Journal:
    (version,) = connection.execute("PRAGMA user_version").fetchone()
    if version:
        check_version(version, str(folder / FILE), FORMAT_VERSION)
    else:
        connection.executescript(_SCHEMA)
    return Journal(connection)


@contextmanager
def _locked(folder: Path, patience: float) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (FileExistsError, NotADirectoryError):
        raise UserError(f"--state must be a folder, and {folder} is or lies in a file") from None
    handle, deadline = os.open(folder, os.O_RDONLY), time.monotonic() + patience
    try:
        while True:
            with suppress(BlockingIOError):  # the kernel drops the lock however the process ends
                fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise NotYetError(f"another call is trading {folder}, so this one did nothing")
            time.sleep(0.2)
        yield
    finally:
        os.close(handle)


@contextmanager
def _explained(folder: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.OperationalError as error:
        raise NoRoomError(
            errno.EIO,
            f"cannot use {folder / FILE}: {error}. Check its disk for free space; the next call "
            "then checks with the broker and continues",
        ) from None
    except sqlite3.DatabaseError as error:
        raise UserError(
            f"{folder / FILE} is damaged ({error}). Cancel its orders at the broker, and start "
            "another --state with --accept-positions"
        ) from None
