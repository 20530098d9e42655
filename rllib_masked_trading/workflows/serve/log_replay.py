"""`masked-trading replay`: a decision log, asked again. It needs no Ray."""

import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import from_json

from rllib_masked_trading.data.reading.fills import read_fills
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.workflows.serve import answers
from rllib_masked_trading.workflows.serve.log import POLICIES, Record, read_log
from rllib_masked_trading.workflows.serve.settings import BATCH, BOOK
from rllib_masked_trading.workflows.serve.shortfall import FillComparison
from rllib_masked_trading.workflows.storage.folders import local_copy, local_path

Location = str | os.PathLike[str]
DECIDED = ("action", "action_mask", "order")
SCORED = ("scores", "state")  # another policy's would always differ
CLOSE = {"rel_tol": 1e-5, "abs_tol": 1e-6}  # another CPU adds in another order
SAME_QUANTITY = 0.02  # a live order is sized at the close, and a backtest's at the open
SHOWN = 5


@dataclass(frozen=True)
class Replay:
    """`print` gives its summary."""

    decisions: dict[str, int]  # by the fingerprint that answered
    differences: list[str]  # for each decision that came out otherwise
    refused: int  # requests, which are not asked again
    warned: int  # decisions with a warning
    lost: int  # requests that the server could not log
    unreadable: list[str]  # lines that were cut or damaged
    fills: pd.DataFrame  # of `shortfall.Row`
    bars: int  # whose fills were compared
    gaps: int  # after which no request came at the next close
    unmatched: int  # of the broker's fills

    def __str__(self) -> str:
        return "\n".join([*self._of_decisions(), *self._of_fills()])

    def _of_decisions(self) -> Iterator[str]:
        count, differ = sum(self.decisions.values()), len(self.differences)
        outcome = f"{differ:,} differ" if differ else "all are the same"
        yield f"Replayed {count:,} decision(s) of {len(self.decisions)} policy(ies): {outcome}."
        yield from (f"  {line}" for line in self.differences[:SHOWN])
        yield f"{self.warned:,} had a warning, and {self.refused:,} request(s) were refused."
        if self.lost:
            yield f"Warning: the server could not log {self.lost:,} request(s)."
        if self.unreadable:
            places = "; ".join(self.unreadable[:SHOWN])
            yield f"Warning: {len(self.unreadable):,} line(s) are truncated or damaged: {places}."

    def _of_fills(self) -> Iterator[str]:
        if not self.bars:
            yield "No fills to compare: that takes requests with an account at successive closes."
            return
        live, paper = self.fills["quantity"], self.fills["backtest_quantity"]
        same = np.isclose(live, paper, SAME_QUANTITY, 0)
        kinds = np.select(
            [same, live == 0, paper == 0, (live * paper > 0) & (live.abs() < paper.abs())],
            ["as the backtest", "not filled", "live only", "filled in part"],
            "of another size",
        )
        counts = ", ".join(f"{count:,} {kind}" for kind, count in Counter(kinds).most_common())
        yield f"Fills in {self.bars:,} bar(s): {counts or 'none'}."
        if len(costs := self.fills["cost_bps"].dropna()):
            worse = "worse" if costs.median() >= 0 else "better"
            yield f"The median live price, after fees, was {abs(costs.median()):.2f} bps {worse}."
        if len(short := self.fills["shortfall"].dropna()):
            yield f"Shortfall against the backtest's fills: {short.sum():,.2f} in cash."
        if self.gaps or self.unmatched:
            yield (
                f"Not compared: {self.gaps:,} gap(s) between requests, and {self.unmatched:,} of "
                "the broker's fills."
            )


def replay_log(
    log: Location,
    policy: Location | Policy | None = None,
    *,
    fills: Location | pd.DataFrame | None = None,
    allow_imports: bool = False,
) -> Replay:
    """Replay each logged request, and compare live fills with those of a backtest.

    `log` is the folder of `serve --log`, or one of its files. Each request goes to the policy that
    answered it, of which the log has a copy, or else to `policy`. `fills` is the broker's table of
    `timestamp`, `quantity` and `price`, and optionally `symbol`, `side` and `fee`. Without it, a
    fill is the change in an account, so a cash flow in that bar distorts its price.
    """
    path, unreadable, differences = local_path(os.fspath(log)), list[str](), list[str]()
    if not (policy is None or isinstance(policy, Policy)):
        policy = Policy.load(local_copy(os.fspath(policy)), allow_imports=allow_imports)
    known = {policy.fingerprint: policy} if policy else {}
    decisions, counts, comparison = Counter[str](), Counter[str](), None
    for record in read_log(path, unreadable):
        logged = answers.parts(record.route, record.answer)
        counts.update(lost=record.lost, refused=record.answer.get("refused", record.status != 200))
        if not logged:
            continue
        if record.fingerprint not in known:
            known[record.fingerprint] = _kept_policy(path, record, allow_imports)
        own = known[record.fingerprint]
        decisions[record.fingerprint] += len(logged)
        counts["warned"] += sum(bool(each.get("warnings")) for each in logged.values())
        differences += (found := list(_differences(policy or own, record)))
        if own.manifest.features and not (found and (policy or own) is own):  # else it is unsound
            if not comparison:
                zone = own.observer.reader.timezone
                comparison = FillComparison(None if fills is None else read_fills(fills, zone))
            comparison.add(own, record)
    if unreadable and not counts:
        raise UserError(f"{path} has no line of a decision log; give the folder of `serve --log`")
    comparison = comparison or FillComparison(None)
    return Replay(
        *(dict(decisions), differences, counts["refused"], counts["warned"], counts["lost"]),
        *(unreadable, comparison.table(), comparison.bars, comparison.gaps, comparison.unmatched),
    )


def _kept_policy(log: Path, record: Record, allow_imports: bool) -> Policy:
    folder = (log.parent if log.is_file() else log) / POLICIES / record.fingerprint
    policy = Policy.load(folder, allow_imports=allow_imports) if folder.is_dir() else None
    if not policy or policy.fingerprint != record.fingerprint:
        raise UserError(
            f"{record.place} was answered by policy {record.fingerprint}, which {folder} does not "
            "hold; copy its folder there"
        )
    return policy


def _differences(policy: Policy, record: Record) -> Iterator[str]:
    request = record.request
    if (seed := record.answer.get("seed")) is not None:  # which the server may have chosen
        request = request | {"seed": seed}
    try:
        made = answers.ANSWERS[record.route](policy.replaying(), request)
        answer = from_json(answers.as_json(made))
    except InputError as error:
        answer = {"detail": str(error)}
    again = answers.parts(record.route, answer)
    keys = DECIDED + SCORED * (policy.fingerprint == record.fingerprint)
    for part, was in answers.parts(record.route, record.answer).items():
        place = record.place + f", {part!r:.60}" * (record.route in (BATCH, BOOK))
        if not (now := again.get(part)):
            problem = answer["results"][part] if "results" in answer else answer
            yield f"{place}: now has no decision: {problem.get('detail', 'it is skipped')}"
            continue
        if was.get("state") and now.get("state"):  # that of format 1 has no stamp
            now["state"] = now["state"][: len(was["state"])]
        if key := next((k for k in keys if not _same(was.get(k), now.get(k))), None):
            yield f"{place}: {key} was {was.get(key)!r:.100}, and is now {now.get(key)!r:.100}"


def _same(was: Any, now: Any) -> bool:
    if isinstance(was, dict) and isinstance(now, dict):
        return all(_same(value, now.get(key)) for key, value in was.items())
    if isinstance(was, list) and isinstance(now, list):
        return len(was) == len(now) and all(map(_same, was, now))
    if isinstance(was, float) and isinstance(now, float):
        return math.isclose(was, now, **CLOSE)
    return was == now
