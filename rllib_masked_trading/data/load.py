"""From a source to checked bars."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import FLAGS, PRICES, Bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.data.synthetic import synthetic_bars
from rllib_masked_trading.errors import UserError


def read_bars(settings: DataSettings) -> Bars:
    source = settings.source
    if isinstance(source, str):
        if source.startswith("synthetic:"):
            return synthetic_bars(source)
        if source.startswith("sample:"):
            name = source.removeprefix("sample:")
            source = str(Path(find_spec("arch").origin).parent / "data" / name / f"{name}.csv.gz")
        if not Path(source).is_file():
            raise UserError(f"no such file: {source}")
        source = pd.read_parquet(source) if source.endswith(".parquet") else pd.read_csv(source)
    frame = source.rename(columns=str.lower).rename(columns={"date": "timestamp"})
    frame["timestamp"] = pd.to_datetime(frame["timestamp"], utc=True).dt.as_unit("us")
    frame = frame.assign(symbol=frame.get("symbol", "bars"), volume=frame.get("volume", 0.0))
    frame = frame.sort_values(["symbol", "timestamp"])
    sizes = frame.groupby("symbol").size()
    kept = [*settings.feature_columns, *(flag for flag in FLAGS if flag in frame)]
    return Bars(
        tuple(sizes.index),
        np.concatenate([[0], sizes.cumsum()]),
        np.array(frame["timestamp"].astype("int64")),
        *(np.array(frame[name], float) for name in (*PRICES, "volume")),
        columns={name: np.array(frame[name], float) for name in kept},
    )


def load_bars(source: Any, **data_settings: Any) -> pd.DataFrame:
    bars = read_bars(DataSettings.parse({"source": source, **data_settings}))
    frame = pd.DataFrame(
        {
            "timestamp": pd.to_datetime(bars.time, unit="us", utc=True),
            "symbol": np.repeat(bars.symbols, np.diff(bars.offsets)),
            **{name: getattr(bars, name) for name in (*PRICES, "volume")},
            **bars.columns,
        }
    )
    frame.attrs["notes"] = list(bars.notes)
    return frame
