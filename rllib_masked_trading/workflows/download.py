"""`download`: a broker's history in a Parquet file, as `trade` later gets it from that broker."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_masked_trading.data.bars import ADJUSTED, DAY, MAX_BARS, duration
from rllib_masked_trading.data.clock import read_duration
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import check_version, explaining_a_full_disk, reading, write_file
from rllib_masked_trading.live.brokers.interface import Broker, Setup
from rllib_masked_trading.live.brokers.kinds import open_broker
from rllib_masked_trading.outputs import local_output
from rllib_masked_trading.workflows.trade.link import guarded

FORMAT_VERSION = 1
ABOUT = b"masked_trading_download"  # the key of its metadata
SAME_CLOSE = 0.005  # by which a vendor may correct a bar
LATE_START = timedelta(days=5)  # more than a long weekend


@dataclass(frozen=True)
class Downloaded:
    path: Path
    bars: int
    """In the file."""
    added: int
    notes: list[str]


def download(
    symbols: Sequence[str] = (),
    *,
    out: str | os.PathLike[str],
    broker: str | None = None,
    interval: str | None = None,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
) -> Downloaded:
    """Get the closed bars from `start` and before `end`, which are in UTC unless they say.

    If `out` is an earlier download, it is extended, and its own symbols, broker, interval and start
    need not be repeated. The file changes in one step, or not at all.
    """
    path, now = local_output(out).expanduser(), datetime.now(UTC)
    stored, about = _read(path)
    given = {"broker": broker, "interval": interval and duration(_length(interval))}
    for key, value in given.items():
        if value and about.setdefault(key, value) != value:
            raise UserError(f"{path} has the {key} {about[key]}; download {value} to another file")
    about.setdefault("interval", duration(DAY))
    spans = stored.groupby("symbol")["timestamp"].agg(["min", "max"])
    named = [symbols] if isinstance(symbols, str) else symbols
    wanted = list(dict.fromkeys([*spans.index, *named]))
    if not ("broker" in about and wanted and (start or "start" in about)):
        raise UserError("a new download needs its symbols, --broker and --start")
    first, last = _time(start or about["start"], "--start"), min(_time(end or now, "--end"), now)
    step = timedelta(microseconds=_length(about["interval"]))
    if first >= last:
        raise UserError("--start must be before --end, and in the past")
    if len(wanted) * ((last - first) / step) > 6 * MAX_BARS:  # shares trade a fifth of the time
        raise UserError(f"that is over {MAX_BARS:,} bars, the limit; start later, or take fewer")

    # A stored symbol's last bar is got again, since it shows how its history has been restated.
    requests: dict[tuple[datetime, datetime], list[str]] = defaultdict(list)
    for symbol in wanted:
        if symbol not in spans.index:
            requests[first, last].append(symbol)
            continue
        earliest, latest = (time.to_pydatetime() for time in spans.loc[symbol])
        if start and first < earliest:
            requests[first, earliest].append(symbol)
        requests[latest, max(last, latest + step)].append(symbol)
    source = guarded("open", open_broker, about["broker"], Setup(step))
    fresh = pd.concat([_get(source, names, *span) for span, names in requests.items()])
    fresh = fresh[fresh["timestamp"] + step <= now]
    if absent := sorted(set(wanted) - {*fresh["symbol"], *spans.index}):
        raise UserError(f"{about['broker']} has no bars of {', '.join(absent[:10])} in that time")

    bars = pd.concat([_restated(stored, fresh, path), fresh]) if len(stored) else fresh
    bars = bars.drop_duplicates(["symbol", "timestamp"], keep="last")
    bars = bars.sort_values(["symbol", "timestamp"], ignore_index=True)
    about["start"] = min(first, _time(about.get("start", first), "--start")).isoformat()
    _write(path, bars, about | {"format_version": FORMAT_VERSION})
    firsts = bars.groupby("symbol")["timestamp"].min()
    notes = [
        f"{symbol} begins on {time:%Y-%m-%d}, since the broker has nothing earlier"
        for symbol, time in firsts[firsts > first + step + LATE_START].items()
        if start or symbol not in spans.index
    ]
    return Downloaded(path, len(bars), len(bars) - len(stored), notes)


def _get(source: Broker, symbols: list[str], start: datetime, end: datetime) -> pd.DataFrame:
    frame = guarded("give bars", source.bars, symbols, start, end)
    return frame.assign(timestamp=pd.to_datetime(frame["timestamp"], utc=True).dt.as_unit("us"))


def _restated(stored: pd.DataFrame, fresh: pd.DataFrame, path: Path) -> pd.DataFrame:
    """With the adjusted closes on the scale that later splits and dividends have given them."""
    both = stored.groupby("symbol").tail(1).merge(fresh, on=["symbol", "timestamp"], how="left")
    grown = both["symbol"].isin(fresh["symbol"])
    if (wrong := grown & ~np.isclose(both["close_x"], both["close_y"], SAME_CLOSE, 0)).any():
        bar = both[wrong].iloc[0]
        now = "no such bar" if pd.isna(bar["close_y"]) else f"{bar['close_y']:g}"
        raise UserError(
            f"{path} has {bar['symbol']} at {bar['close_x']:g} on {bar['timestamp']}, and the "
            f"broker now has {now}, so the two would not join; download to a new file"
        )
    if ADJUSTED not in stored:
        return stored
    old, new = (both[f"{ADJUSTED}_{side}"] / both[f"close_{side}"] for side in "xy")
    factors = (new / old).fillna(1).set_axis(both["symbol"])
    return stored.assign(**{ADJUSTED: stored[ADJUSTED] * stored["symbol"].map(factors)})


def _read(path: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    if path.suffix != ".parquet" or path.is_dir():
        raise UserError(f"--out names a file that ends in .parquet, and not {path}")
    if not path.exists():
        return pd.DataFrame(columns=["timestamp", "symbol"]), {}
    try:
        with reading(path):
            table = pq.read_table(path)
        about = json.loads((table.schema.metadata or {})[ABOUT])
    except (pa.ArrowInvalid, KeyError):
        raise UserError(
            f"{path} already exists, and was not written by download. Choose another name"
        ) from None
    check_version(about["format_version"], str(path), FORMAT_VERSION)
    return table.to_pandas(), about


def _write(path: Path, bars: pd.DataFrame, about: dict[str, Any]) -> None:
    table, content = pa.Table.from_pandas(bars, preserve_index=False), pa.BufferOutputStream()
    pq.write_table(table.replace_schema_metadata({ABOUT: json.dumps(about)}), content)
    with explaining_a_full_disk(path.parent, "Free some disk space, and download again"):
        write_file(path, content.getvalue().to_pybytes())


def _length(interval: str) -> int:
    try:
        return read_duration(interval) or read_duration("")
    except ValueError:
        raise UserError(f"--interval is written like 5m, 1h or 1d, not {interval!r:.60}") from None


def _time(value: str | datetime, flag: str) -> datetime:
    try:
        time = datetime.fromisoformat(str(value))
    except ValueError:
        raise UserError(f"{flag} is written like 2024-01-31, not {value!r:.60}") from None
    return time if time.tzinfo else time.replace(tzinfo=UTC)
