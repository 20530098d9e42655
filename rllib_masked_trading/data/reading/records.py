"""A small table that has a time in each row, as targets and fills do."""

from collections.abc import Mapping, Sequence

import numpy as np

from rllib_masked_trading.data.reading.cleaning.selection import with_values
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.formats.cells import Column
from rllib_masked_trading.data.reading.formats.tables import Table
from rllib_masked_trading.data.reading.times.stamps import table_times
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError


def read_records(
    table: Table, settings: DataSettings, needed: Sequence[str], own: Mapping[str, int], others: str
) -> tuple[dict[str, Column], np.ndarray]:
    """Each role's column, and the times, of the rows that have the first of the `needed` roles.
    `own` are roles that the caller has found, and `others` names the optional ones."""
    names = headings.without(table.names, own)
    roles = headings.find_roles(table.name, names, dict.fromkeys(headings.VALUES)) | dict(own)
    if not {"timestamp", *needed} <= roles.keys():
        raise UserError(
            f"{table.name} needs the header timestamp,{','.join(needed)} (and optionally "
            f"{others}), but has {headings.listing(table.names.values())}"
        )
    columns = table.read([*roles.values(), *headings.time_columns(names)])
    labels = [columns[roles[role]] for role in ("timestamp", "symbol") if role in roles]
    kept = with_values(labels, [columns[roles[needed[0]]]], [])
    columns = {position: column.only(kept) for position, column in columns.items()}
    times = np.zeros(0, np.int64)
    if kept.any():
        times, _ = table_times(table, names, roles, columns, settings)
    return {role: columns[position] for role, position in roles.items()}, times
