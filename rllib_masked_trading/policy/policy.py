"""A trained policy, with everything that it needs to decide."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from rllib_masked_trading.data.bars import DAY, FX_RATE
from rllib_masked_trading.data.clock import whole_step
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import IF_TRUSTED
from rllib_masked_trading.networks.settings import network_name
from rllib_masked_trading.policy.decide import acting
from rllib_masked_trading.policy.decide.decision import BookDecision, Choice, Decision
from rllib_masked_trading.policy.decide.observations import EnvInterface
from rllib_masked_trading.policy.request import snapshot
from rllib_masked_trading.policy.request.freshness import Freshness
from rllib_masked_trading.policy.request.inputs import OBSERVATION_REQUEST, InputError, validated
from rllib_masked_trading.policy.request.loaded import NO_BARS, LoadedPolicy
from rllib_masked_trading.policy.saved import store
from rllib_masked_trading.policy.saved.manifest import Manifest
from rllib_masked_trading.policy.saved.timetable import Timetable

if TYPE_CHECKING:
    import pandas as pd

GivenBars: TypeAlias = "pd.DataFrame | Sequence[Mapping[str, object]] | Mapping[str, object]"


class Policy(LoadedPolicy):
    """A saved policy, which decides exactly as in its backtest. It needs no Ray. Only `set` and a
    user's network need torch.

    It keeps no state: a recurrent network's goes out with each answer, for the caller to send back.
    """

    def __init__(self, manifest: Manifest, tensors: store.Tensors) -> None:
        super().__init__(manifest, tensors)
        self.interface = EnvInterface(manifest, tensors, self.scorer)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        allow_imports: bool = False,
        closed_bars: bool = True,
        max_bar_age: str | None = None,
        session_close: str | None = None,
    ) -> Self:
        """Open a policy folder, or the policy of a run or a sweep.

        One with a function or a network class of the user's runs that code, so it needs
        `allow_imports`. Unless `closed_bars` is off, it refuses a last bar that has not closed by
        this machine's clock, and with a `max_bar_age` such as "5m", one that closed longer ago.
        `session_close`, such as "16:00" in `rules.timezone`, is when a daily bar closes.
        """
        freshness = Freshness.parse(
            {"closed_bars": closed_bars, "max_bar_age": max_bar_age, "session_close": session_close}
        )
        folder = store.find_policy(Path(path))
        manifest, tensors = store.read_policy(folder)
        if manifest.imports and not allow_imports:
            named = " and ".join(f"{path} as {key}" for key, path in manifest.imports.items())
            raise UserError(
                f"this policy names {named}, and loading it would run that code; {IF_TRUSTED}"
            )
        policy = cls(manifest, tensors)
        policy.freshness, policy.location = freshness, folder.resolve()
        return policy

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Another policy in `folder` is replaced only with `overwrite`, and a run's own never."""
        store.save_copy(folder, self.manifest, self.tensors, overwrite)

    def replaying(self) -> Self:
        """A copy for requests that a server has answered. They were checked then, by its clock and
        its settings, so this one refuses none for its bar's time or for what it lacks.
        """
        policy = copy.copy(self)
        policy.freshness, policy.checks_requests = Freshness(closed_bars=False), False
        return policy

    def describe(self) -> dict[str, Any]:
        """What a client needs to know, ready for JSON. `LiveAccount` can be built from it."""
        manifest = self.manifest
        network = manifest.network.model_dump(include={"algorithm", "observation_size", "actions"})
        if manifest.network.name != "mlp":
            name = network_name(manifest.network.name)
            network |= {"network": name, "state_size": self.scorer.state_size}
        description = {"fingerprint": self.fingerprint, **network}
        if manifest.network.seeds:
            description["seeds"] = list(manifest.network.seeds)
        if manifest.env:
            spaces = manifest.env.model_dump(mode="json", include={"observation", "mask", "action"})
            description |= {f"{name}_space": space for name, space in spaces.items()}
        if not (manifest.features and manifest.data):
            return description
        if manifest.book:
            description["book"] = manifest.book.model_dump(mode="json")
        if spacings := manifest.data.spacings:
            seconds = {name: s.interval / 1e6 for s in spacings for name in s.symbols}
            description["symbol_intervals"] = seconds
        if names := manifest.data.timetables.names:
            description["universe"] = [name for name, (_, last) in names.items() if last is None]
        if columns := manifest.data.futures_columns:
            description["futures_columns"] = {name: list(own) for name, own in columns.items()}
        unbroken = not (spacings or manifest.data.odd_runs[1])  # all that an older policy knows
        stand_in = Timetable(step=whole_step(manifest.data.interval)) if unbroken else None
        if timetable := manifest.data.timetables.bars or stand_in:
            description["timetable"] = timetable.model_dump(mode="json")
        if calendar := self.observer.reader.calendar:
            description["calendar"] = calendar
        rates = dict.fromkeys(manifest.account.fx, FX_RATE)  # where a client puts them
        reader, intraday = self.observer.reader, manifest.data.known_spacings[0].interval < DAY
        return description | {
            "lookback": self.lookback,
            "columns": self.columns,
            "optional_columns": reader.optional_columns,
            **self.observer.describe(),
            "interval_seconds": manifest.data.interval / 1e6,
            "timezone": reader.timezone,
            "outside_range": reader.outside_range,
            "real_jumps": manifest.data.settings.get("jumps") == "real",
            "symbols_with_volume": list(manifest.data.timetables.with_volume),
            "snapshot_fields": ["cash", "quantity", *snapshot.needed(manifest.rules, intraday)],
            "positions": list(self.positions),
            "account": manifest.account.model_dump(mode="json") | {"fx": rates},
            "rules": manifest.rules.model_dump(mode="json"),
        }

    def act(
        self,
        bars: GivenBars,
        account: Mapping[str, Any] | None = None,
        *,
        action_mask: ArrayLike | None = None,
        symbol: str | None = None,
        interval_seconds: float | None = None,
        state: ArrayLike | None = None,
        context: Mapping[str, GivenBars] | None = None,
        complete_context: Sequence[str] | None = None,
    ) -> Decision:
        """Decide at the close of the last bar, or raise an `InputError` that names the field.

        `bars` are one symbol's, oldest first and at least `lookback`: a DataFrame as `load_bars`
        gives, a list of dicts or a dict of columns. `account` is as in steps.parquet, or a broker's
        snapshot: `cash`, `quantity` and any field that a rule reads. Omitted, it is a new flat one.
        `action_mask` can forbid more actions, and never allows one. A policy that knows several bar
        intervals takes this one from `interval_seconds` or the `symbol`. `state` is that of this
        symbol's last decision, which a recurrent policy needs unless the account is new; "new"
        starts it afresh. `context` has the latest rows of each series of `data.context`, in the
        same forms. A context that lacks a row that should exist by now is rejected, unless it is
        named in `complete_context`.
        """
        request: dict[str, object] = {
            "bars": bars,
            "account": account,
            "action_mask": action_mask,
            "symbol": symbol,
            "interval_seconds": interval_seconds,
            "state": state,
            "context": context,
            "complete_context": complete_context,
        }
        (result,) = acting.act_many(self, [request])
        if isinstance(result, InputError):
            raise result
        return result

    def act_many(
        self,
        requests: Iterable[Mapping[str, object]],
        *,
        sample: bool = False,
        seed: int | None = None,
    ) -> list[Any]:
        """Decide for many symbols in one pass. Each request is a dict of `act`'s arguments. A bad
        one gets an error in its place and does not affect the others, unless a feature is a rank.

        An env's policy takes the arguments of `act_on_observation` instead, and can `sample`.
        """
        if not self.manifest.features:
            rng = _generator(sample, seed)
            return [self._choice(request, rng) for request in requests]
        if sample:
            raise InputError("sample", "is for an env's policy; a trading decision is greedy")
        return acting.act_many(self, requests)

    def act_book(
        self,
        bars: "Mapping[str, GivenBars] | GivenBars",
        book: Mapping[str, Any] | None = None,
        *,
        action_mask: Mapping[str, ArrayLike] | None = None,
        state: Mapping[str, ArrayLike] | str | None = None,
        context: Mapping[str, GivenBars] | None = None,
        complete_context: Sequence[str] | None = None,
        universe: Collection[str] | None = None,
    ) -> BookDecision:
        """Decide for all of a book's names, or raise an `InputError` that names the field.

        `bars` maps each symbol to its bars as `act` takes them, or is one table with a `symbol`
        column. `book` is as `LiveBook.state` gives it, or a broker's snapshot:
        `{"cash": ..., "quantity": {symbol: ...}}`. Omitted, it is a new flat one.
        A request that lacks a name of the policy's or of the book's is refused, unless `universe`
        lists the names that the book now has. `action_mask` and `state` are by symbol, and a
        name's mask must leave it a legal hold or exit. The rest is as in `act`.
        """
        request = {"bars": bars, "book": book, "state": state, "context": context}
        stated = {"complete_context": complete_context, "universe": universe}
        return acting.act_book(self, request | stated | {"action_mask": action_mask})

    def act_on_observation(
        self, observation: Any, action_mask: Any = None, *, state: ArrayLike | None = None
    ) -> Choice:
        """The greedy legal action. No account rule or gate applies.

        The observation and the mask are as the env gives them, and the observation may also be
        flat already. One that holds its own mask needs no other.
        """
        return self.interface.choose(observation, action_mask, state, self.fingerprint)

    def act_on_observations(
        self,
        observations: Any,
        masks: Any = None,
        sample: bool = False,
        seed: int | np.random.Generator | None = None,
        *,
        state: np.ndarray | None = None,
    ) -> Any:
        """An array with a legal action for each: the greedy one, or one sampled from its `scores`.

        Give batches as a vector env does, or lists with an entry for each env. Dict and Tuple
        actions come as a vector env takes them. A recurrent policy updates `state` in place: give
        it float32 zeros, `[rows, describe()["state_size"]]`, when the episodes start.
        """
        return self.interface.choose_many(observations, masks, state, _generator(sample, seed))

    def _choice(self, request: object, rng: np.random.Generator | None) -> Choice | InputError:
        try:
            if isinstance(request, Mapping) and "bars" in request:
                raise InputError("bars", NO_BARS)
            given = validated(OBSERVATION_REQUEST, request)
            mask, state = given.get("action_mask"), given.get("state")
            return self.interface.choose(given["observation"], mask, state, self.fingerprint, rng)
        except InputError as error:
            return error


def _generator(sample: bool, seed: Any) -> np.random.Generator | None:
    try:
        return np.random.default_rng(seed) if sample else None
    except (TypeError, ValueError):
        raise InputError("seed", "must be a whole number, 0 or more") from None
