"""`trade`: one step for cron, or one after each close. It starts no Ray."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import explaining_a_full_disk
from rllib_masked_trading.live.brokers.interface import Broker
from rllib_masked_trading.outputs import local_output
from rllib_masked_trading.workflows.trade.deciders import PolicySource
from rllib_masked_trading.workflows.trade.journal import copy_of_journal, open_journal
from rllib_masked_trading.workflows.trade.result import Traded
from rllib_masked_trading.workflows.trade.settings import NotYetError, TradeSettings
from rllib_masked_trading.workflows.trade.step import Step

FLATTEN_PATIENCE = 120  # seconds that it waits for a step that is under way
FIRST_RETRY, LAST_RETRY = 1.0, 60.0  # seconds after a refusal, doubling
LONGEST_SLEEP = 900.0  # between steps, which also look at the stops and the positions
_ONCE = {"resume": False, "accept_positions": False}


def trade(
    policy: PolicySource,
    *,
    broker: str | Broker,
    state: str | os.PathLike[str],
    **settings: Any,
) -> Traded:
    """Record the bars and fills since the last call, decide, and send the orders.

    `policy` is a run, a policy folder, a `Policy` or the address of a `serve`. `broker` is a name
    as `--broker` takes it, or a `Broker`. `state` is a folder. The other keywords are the
    command's flags, such as `bars`, `now` and `dry_run`. A refusal is a `UserError`.
    """
    return _step(policy, broker, _folder(state), TradeSettings.parse(settings))


def follow(
    policy: PolicySource,
    *,
    broker: str | Broker,
    state: str | os.PathLike[str],
    **settings: Any,
) -> Iterator[Traded | UserError | OSError]:
    """As `trade`, after each close and for ever. It yields each step, and each refusal, after
    which it tries again. Only a first step that can never pass is raised."""
    folder, parsed = _folder(state), TradeSettings.parse(settings)
    if parsed.dry_run or parsed.flatten:
        raise UserError("--follow cannot go with --dry-run or --flatten")
    began, retry, passed = time.monotonic(), FIRST_RETRY, False
    while True:
        try:
            done = _step(policy, broker, folder, parsed, round((time.monotonic() - began) * 1e6))
        except (UserError, OSError) as error:
            if not (passed or isinstance(error, NotYetError)):
                raise
            yield error
            time.sleep(retry)
            retry = min(2 * retry, LAST_RETRY)
            continue
        # What the user allowed was for what they had seen, and not for whatever comes later.
        parsed, retry, passed = parsed.model_copy(update=_ONCE), FIRST_RETRY, True
        yield done
        time.sleep(min(max(done.seconds_left, FIRST_RETRY), LONGEST_SLEEP))


def _folder(state: str | os.PathLike[str]) -> Path:
    return local_output(state).expanduser()


def _step(
    policy: PolicySource,
    broker: str | Broker,
    folder: Path,
    settings: TradeSettings,
    elapsed: int = 0,
) -> Traded:
    patience = FLATTEN_PATIENCE * settings.flatten
    opened = copy_of_journal(folder) if settings.dry_run else open_journal(folder, patience)
    advice = "Free some disk space; the next call then checks with the broker and continues"
    with explaining_a_full_disk(folder, advice), opened as journal:
        return Step(policy, broker, folder, settings).run(journal, elapsed)
