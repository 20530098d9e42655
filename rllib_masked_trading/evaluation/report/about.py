"""about.json: what a backtest is about. The top of its page shows it, and `compare` reads it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading import __version__
from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.data.bars import duration, iso_time
from rllib_masked_trading.data.dataset import fingerprint
from rllib_masked_trading.data.periods import PERIODS, Span
from rllib_masked_trading.evaluation.backtest.run import Backtest, data_of
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.networks.settings import network_name
from rllib_masked_trading.settings import Flat

FORMAT_VERSION = 1


class Origin(NamedTuple):
    """What only the command knows of a backtest."""

    name: str = ""  # of the run
    settings: Flat | None = None  # of its experiment, with `data` as it was read this time
    targets: str | None = None  # where they came from
    winner: str | None = None  # the path of a sweep's best experiment
    scheduler: str | None = None  # a sweep's
    imports: bool = False  # whether the experiment names the user's own code


UNKNOWN = Origin()


def describe(backtest: Backtest, origin: Origin) -> Summary:
    """With several policies in turn, the fingerprint is that of the last."""
    scenario, policy = backtest.scenario, backtest.policies[-1] if backtest.policies else None
    settings: Flat = {}
    if policy:
        network = policy.manifest.network
        settings = {
            "data.source": data_of(policy).settings["source"],
            "algorithm.name": network.algorithm,
            "algorithm.network": network_name(network.name),
        }
    settings |= origin.settings or {}
    for name in ("account", "rules", "book"):
        if section := getattr(scenario, name):
            settings |= {f"{name}.{key}": value for key, value in section.flat().items()}
    about = {
        "format_version": FORMAT_VERSION,
        "name": origin.name,
        "version": __version__,
        "fingerprint": policy and policy.fingerprint,
        "members": list(policy.manifest.network.seeds) if policy else [],
        "ancestors": list(policy.manifest.ancestors) if policy else [],
        "targets": origin.targets,
        "interval": duration(int(np.median(scenario.intervals))),
        "periods": _periods(backtest) if policy else {},
        "settings": with_book_key(settings),
    }
    return without_credentials(about)


def with_book_key(settings: Mapping[str, Any]) -> Flat:
    """`book` says whether there is one, so that one with no limits differs from none."""
    return {**settings, "book": any(key.startswith("book.") for key in settings)}


def _periods(backtest: Backtest) -> dict[str, list[str]]:
    """The first and last bar of each; on other bars, the times at which they were cut."""
    first, last = data_of(backtest.policies[0]), data_of(backtest.policies[-1])
    bars = backtest.scenario.bars
    periods: dict[str, list[str]] = {}
    own = fingerprint(bars) == last.fingerprint
    for name in PERIODS:
        start, end = first.periods[name][0], last.periods[name][1]
        if start < end:
            periods[name] = ends_within(bars.time if own else bars.time[:0], (start, end))
    return periods


def ends_within(times: np.ndarray, span: Span) -> list[str]:
    """The first and the last of the times in a span, or its own ends if it has none."""
    inside = times[(times >= span[0]) & (times < span[1])]
    ends = (inside.min(), inside.max()) if len(inside) else (span[0], span[1] - 1)
    return [iso_time(time) for time in ends]
