"""A trained policy, with everything that it needs to decide."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from rllib_masked_trading.data.bars import FLAGS
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market import hooks, records
from rllib_masked_trading.market.kernel import ACCOUNT_FEATURES
from rllib_masked_trading.market.ledger import reset_account
from rllib_masked_trading.market.rules import CLIENT, MASK_FUNCTION, rule_names
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.policy import decision, inputs, store
from rllib_masked_trading.policy.decision import Choice, Decision
from rllib_masked_trading.policy.inputs import InputError
from rllib_masked_trading.policy.manifest import Manifest
from rllib_masked_trading.policy.scoring import score_batch
from rllib_masked_trading.policy.window import FIELDS, Window, WindowReader


class _Question(NamedTuple):
    symbol: str | None
    window: Window
    account: tuple
    allowed: np.ndarray | None


class Policy:
    """Decides as its backtest does, to the last bit, without torch or Ray. It keeps no state."""

    def __init__(self, manifest: Manifest, tensors: store.Tensors) -> None:
        """Imports the manifest's mask function: for a manifest from a file, use `load`."""
        self.manifest = manifest
        self.tensors = tensors
        self.scorer = store.make_scorer(manifest, tensors)
        account, rules, features = manifest.account, manifest.rules, manifest.features
        if features:
            sizes = features.window * features.width + ACCOUNT_FEATURES, len(account.positions)
            if not manifest.data or sizes != (
                manifest.network.observation_size,
                manifest.network.actions,
            ):
                raise UserError("policy.json is damaged: its features or positions misfit it")
        self._window_reader = WindowReader.of(manifest) if features else None
        volatility = manifest.data.volatility if manifest.data else 1.0
        self.terms = records.make_terms(account, rules, volatility)
        self.levels = records.make_levels(account, rules)
        self.mask_function = None
        if rules.mask_function:
            self.mask_function = hooks.import_function(rules.mask_function, "rules.mask_function")

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, allow_imports: bool = False) -> Self:
        """Open a policy folder, or the policy of a run or a sweep.

        A policy with a `rules.mask_function` runs that code, so it needs `allow_imports`.
        """
        manifest, tensors = store.read_policy(store.find_policy(Path(path)))
        if manifest.rules.mask_function and not allow_imports:
            raise UserError(
                f"this policy's rules include the function {manifest.rules.mask_function}, and "
                "loading it would run that code; if you trust it, pass allow_imports=True "
                "(--allow-imports on the command line)"
            )
        return cls(manifest, tensors)

    def save(self, folder: str | os.PathLike[str]) -> None:
        store.write_policy(Path(folder), self.manifest, self.tensors)

    @cached_property
    def fingerprint(self) -> str:
        """Changes when the weights or any setting do."""
        content = self.manifest.model_dump_json().encode() + store.checksum(self.tensors)
        return hashlib.sha256(content).hexdigest()[:16]

    @property
    def lookback(self) -> int:
        """How many of the latest bars a decision needs."""
        return self._reader.lookback

    @property
    def columns(self) -> list[str]:
        """What each of those bars must have."""
        return self._reader.columns

    @property
    def positions(self) -> tuple[float, ...]:
        """Action i asks for level `positions[i]`."""
        return self.manifest.account.positions

    @property
    def rules(self) -> RuleSettings:
        return self.manifest.rules

    def describe(self) -> dict[str, Any]:
        """What a client needs to know, ready for JSON. `LiveAccount` can be built from it."""
        manifest = self.manifest
        network = manifest.network.model_dump(include={"algorithm", "observation_size", "actions"})
        description = {"fingerprint": self.fingerprint, **network}
        if not (manifest.features and manifest.data):
            return description
        return description | {
            "lookback": self.lookback,
            "columns": self.columns,
            "optional_columns": [name for name in (*FIELDS, *FLAGS) if name not in self.columns],
            "interval_seconds": manifest.data.interval / 1e6,
            "timezone": self._reader.timezone,
            "outside_range": self._reader.outside_range,
            "positions": list(self.positions),
            "account": manifest.account.model_dump(mode="json"),
            "rules": manifest.rules.model_dump(mode="json"),
        }

    def act(
        self, bars: Any, account: Mapping[str, Any] | None = None, *, action_mask: Any = None
    ) -> Decision:
        """Decide at the close of the last bar, or raise an `InputError` that names the field.

        `bars` are one symbol's, oldest first and at least `lookback`: a DataFrame as `load_bars`
        gives, a list of dicts or a dict of columns. `account` is as in steps.parquet; omitted, it
        is a new flat one. `action_mask` can forbid more actions, and never allows one.
        """
        (result,) = self.act_many([{"bars": bars, "account": account, "action_mask": action_mask}])
        if isinstance(result, InputError):
            raise result
        return result

    def act_many(self, requests: Iterable[Any]) -> list[Decision | InputError]:
        """Decide for many symbols in one pass. Each request is a dict of `act`'s arguments, and
        may name its `symbol`. A bad one gets an error in its place and harms no other."""
        read = [self._read(request) for request in requests]
        questions = [item for item in read if isinstance(item, _Question)]
        answers = iter(self._answer(questions) if questions else ())
        return [item if isinstance(item, InputError) else next(answers) for item in read]

    def act_on_observation(self, observation: Any, action_mask: Any) -> Choice:
        """The greedy legal action for a ready observation. No account rule or gate applies."""
        network = self.manifest.network
        ready = inputs.read_observation(observation, network.observation_size)
        mask = inputs.read_mask(action_mask, network.actions)
        actions, scores, values = score_batch(self.scorer, ready[None], mask[None])
        if not np.isfinite(values).all():
            raise InputError("observation", "is so large that the network overflows; scale it")
        return Choice(*self._choice(actions.item(), mask.tolist(), scores[0].tolist(), values[0]))

    @property
    def _reader(self) -> WindowReader:
        if not self._window_reader:
            raise InputError(
                "bars",
                "this policy was not trained on bars; give it a ready observation and mask, "
                "through act_on_observation or POST /v1/observation",
            )
        return self._window_reader

    @cached_property
    def _new_account(self) -> tuple:
        account = np.zeros(1, records.ACCOUNT)[0]
        reset_account(account, self.manifest.account.cash)
        return account.item()

    def _read(self, request: Any) -> _Question | InputError:
        try:
            request = inputs.validated(inputs.REQUEST, request)
            account, mask = request.get("account"), request.get("action_mask")
            return _Question(
                request.get("symbol"),
                self._reader.read(request["bars"]),
                inputs.account_row(account, self.positions) if account else self._new_account,
                None if mask is None else inputs.read_mask(mask, len(self.levels)),
            )
        except InputError as error:
            return error

    def _answer(self, questions: list[_Question]) -> list[Decision | InputError]:
        manifest = self.manifest
        assert manifest.features and manifest.data
        bars = self._reader.join([question.window for question in questions])
        rows = bars.offsets[1:] - 1
        tape = records.make_tape(bars, manifest.rules, manifest.data.interval)
        accounts = np.array([question.account for question in questions], records.ACCOUNT)

        bits = decision.rule_bits(accounts, tape, rows, self.levels, self.terms)
        if self.mask_function:
            arguments = hooks.hook_arguments(accounts, tape, bars.columns, rows)
            try:
                vetoes = hooks.vetoes(self.mask_function, *arguments, self.levels["value"])
            except Exception as error:  # the user's code: find out whose input it fails on
                if len(questions) > 1:
                    return [self._answer([question])[0] for question in questions]
                failure = InputError("rules.mask_function", f"failed on this input: {error!r:.300}")
                failure.__cause__ = error
                return [failure]
            bits |= MASK_FUNCTION * vetoes
        for i, question in enumerate(questions):
            if question.allowed is not None:
                bits[i] |= CLIENT * ~question.allowed

        world = (tape, manifest.features.compute(bars), rows, self.levels, self.terms)
        scratch = np.empty(manifest.network.observation_size, np.float32)
        threshold = float(manifest.rules.min_confidence)
        results = decision.decide(self.scorer, threshold, accounts, bits == 0, world, scratch)
        columns = (array.tolist() for array in (bits, *results))
        return [self._decision(*row) for row in zip(questions, *columns, strict=True)]

    def _decision(
        self,
        question: _Question,
        bits: list[int],
        action: int,
        gate: int,
        scores: list[float],
        values: list[float],
        order: list[float],
    ) -> Decision | InputError:
        positions = self.positions
        if all(bits):
            rules = sorted({name for row in bits if not row & CLIENT for name in rule_names(row)})
            return InputError(
                "action_mask",
                f"every action that it allows is blocked, by {', '.join(rules)}; allow the "
                "present level, which is always legal",
            )
        return Decision(
            *self._choice(action, [not row for row in bits], scores, values),
            target=float(positions[action]),
            gate=decision.GATES[gate],  # type: ignore[arg-type]
            blocked=[decision.blocked(i, float(positions[i]), b) for i, b in enumerate(bits) if b],
            order=decision.order(*order),
            symbol=question.symbol,
        )

    def _choice(
        self, action: int, mask: list[bool], scores: list[float], values: Iterable[float]
    ) -> tuple[int, list[bool], list[float], float, list[float] | None, str]:
        q_values = list(map(float, values)) if self.manifest.network.algorithm == "dqn" else None
        return action, mask, scores, max(scores), q_values, self.fingerprint
