"""Dealing out the saved states of some learners to another number of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rllib_masked_trading.learning.dqn.feature_store import with_one_table
from rllib_masked_trading.learning.dqn.transitions import NO_ROW

State = dict[str, Any]


def dealt(states: Sequence[State], count: int, capacity: int) -> list[State]:
    """A state for each of `count` learners, whose replay buffers hold `capacity` rows in all.

    No two may draw the same random numbers, so each keeps the generators that it has: see `filled`.
    """
    each = -(-capacity // count)
    if len(states) == count and all(_fits(state.get("replay"), each) for state in states):
        return list(states)
    shared = {key: value for key, value in states[0].items() if key != "random"}
    if "replay" not in shared:
        return [shared] * count
    if "transitions" in shared:  # format 1's last few steps, which belong to no buffer yet
        shared["transitions"] = {}
    replays = _dealt_replay([state["replay"] for state in states], count, each)
    return [shared | {"replay": replay} for replay in replays]


def filled(state: State, own: State) -> State:
    """`state` with the random states that `dealt` left out, from a learner's `own`."""
    if "replay" in state:
        state = state | {"replay": {"random": own["replay"]["random"]} | state["replay"]}
    return {"random": own["random"]} | state


def _fits(replay: State | None, capacity: int) -> bool:
    """It may not, if it was saved while a worker was missing."""
    if not (replay and replay["columns"]):
        return True
    return len(replay["columns"]["action"]) == min(replay["added"], capacity)


def _dealt_replay(replays: Sequence[State], count: int, capacity: int) -> list[State]:
    """Each new buffer gets a run of rows from each old one, so that episodes stay linked."""
    held = [replay for replay in replays if replay["columns"]]
    if not held:
        return [{key: value for key, value in replays[0].items() if key != "random"}] * count
    held = with_one_table(held)
    lengths = [len(replay["columns"]["action"]) for replay in held]
    starts = np.cumsum([0, *lengths])
    oldest_first = [
        start + np.roll(np.arange(length), -(replay["added"] % length))
        for replay, start, length in zip(held, starts, lengths, strict=False)
    ]
    runs = [np.array_split(rows, count) for rows in oldest_first]
    links = np.full(starts[-1], NO_ROW)
    for replay, start in zip(held, starts, strict=False):
        onward = replay.get("next", links[:0])
        links[start : start + len(onward)] = np.where(onward == NO_ROW, NO_ROW, onward + start)
    columns = _joined([replay["columns"] for replay in held], list(held[0]["columns"]))
    priorities = held[0]["priorities"] and _joined(
        [replay["priorities"] for replay in held], ["masses", "values", "fresh"]
    )

    def replay_of(rank: int) -> State:
        # Taking the runs in rotation spreads the longer ones over the learners.
        rows = np.concatenate([run[(rank + i) % count] for i, run in enumerate(runs)])[-capacity:]
        moved_to = np.full(len(links) + 1, NO_ROW, np.int32)  # the last is for NO_ROW itself
        moved_to[rows] = np.arange(len(rows))
        own = {name: column[rows] for name, column in (priorities or {}).items()}
        return {key: value for key, value in held[0].items() if key != "random"} | {
            "added": len(rows),
            "columns": {name: column[rows] for name, column in columns.items()},
            "next": moved_to[links[rows]],
            "open": {},
            "priorities": priorities and held[0]["priorities"] | own,
        }

    return [replay_of(rank) for rank in range(count)]


def _joined(tables: Sequence[State], names: Sequence[str]) -> dict[str, np.ndarray]:
    return {name: np.concatenate([table[name] for table in tables]) for name in names}
