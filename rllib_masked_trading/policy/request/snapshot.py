"""A broker's snapshot, `{"cash": ..., "quantity": ...}`, made into a whole account or book.

A field that a rule reads must be given. One that the policy only observes is assumed, if the
decision does not rest on it. What its level lacks counts as owed, unless prices can explain that.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, NotRequired, Required, get_args, get_origin

import numpy as np
from pydantic import Field, TypeAdapter, with_config
from typing_extensions import TypedDict

from rllib_masked_trading.market.kernel import exits
from rllib_masked_trading.market.partial_fills import TOLERANCE, nearest_level
from rllib_masked_trading.market.rates import own_terms
from rllib_masked_trading.market.rules.hooks import Hook
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.market.settings.book import MAX_NAMES
from rllib_masked_trading.market.sizing import level_weights
from rllib_masked_trading.policy.request import holdings, inputs
from rllib_masked_trading.policy.request.bar_window import Window
from rllib_masked_trading.policy.request.holdings import SHARED
from rllib_masked_trading.policy.request.inputs import InputError, Symbol, Where
from rllib_masked_trading.policy.request.loaded import LoadedPolicy

READ_BY = {
    "min_hold_bars": ("bars_held",),
    "stop_loss": ("entry_price",),
    "take_profit": ("entry_price",),
    "trailing_stop": ("best_price",),
    "max_hold_bars": ("bars_in_position",),
    "cooldown_bars": ("cooldown",),
    "max_drawdown": ("peak_equity", "max_drawdown"),
    "max_trades_per_day": ("trades_today",),
    "daily_loss_limit": ("day_start_equity", "day_loss"),
    "t_plus_one": ("bought_today",),
}
DAILY = ("max_trades_per_day", "daily_loss_limit", "t_plus_one")  # no daily bar's order meets them
WHEN_OPEN = ("entry_price", "best_price", "bars_held", "bars_in_position", "bought_today")
OWN = (*WHEN_OPEN, "cooldown", "trades_today")
HISTORY = ("entry_price", "bars_in_position")
OBSERVED = ("level", *HISTORY)
_FUNDS = frozenset(SHARED)
DRIFT = 2  # the factor by which a price may have moved since a position was sized


def _loosened(whole: Any, required: Collection[str], **changed: Any) -> Any:
    """That TypedDict, of which just these fields are required."""
    fields = {}
    for name, kind in (whole.__annotations__ | changed).items():
        bare = get_args(kind)[0] if get_origin(kind) is NotRequired else kind
        fields[name] = (Required if name in required else NotRequired)[bare]
    made = TypedDict(whole.__name__, fields)  # type: ignore[misc]
    made.__doc__ = (
        "The full state, or a broker's snapshot plus the fields that the policy's rules read."
    )
    return with_config(whole.__pydantic_config__)(made)


_Position = _loosened(holdings.Position, ["quantity"])
ACCOUNT = TypeAdapter(_loosened(holdings.Account, ["cash", "quantity"]))
_Names = Annotated[dict[Symbol, _Position], Field(max_length=MAX_NAMES)]  # type: ignore[valid-type]
BOOK = TypeAdapter(_loosened(holdings.BookState, ["cash", "names"], names=_Names))


class Guess(NamedTuple):
    """How one name's part of a snapshot was completed."""

    assumed: dict[str, float]
    warnings: list[str]
    dust: float  # a quantity too small for any level, which counted as cash
    level: float
    quantity: float
    tolerance: float
    unknown: dict[str, str]  # where each assumed field belongs that may change the decision


class Whole(NamedTuple):
    state: dict[str, Any]  # a whole `book`
    guesses: dict[str | None, Guess]  # by symbol; none if it was whole already
    lacking: dict[str, str]  # where in the request each field that is unknown belongs


def omitted(policy: LoadedPolicy, symbols: Iterable[str | None]) -> Whole:
    """A new flat book, whose decisions say that they are for one."""
    cash = policy.manifest.account.cash
    guesses = {s: Guess({"cash": cash, "quantity": 0}, [], 0, 0, 0, 0, {}) for s in symbols}
    return Whole(holdings.flat_book(cash), guesses, {})


def read_account(given: object, symbol: str | None) -> dict[str, Any]:
    """As a book of that one name."""
    return holdings.as_book(inputs.validated(ACCOUNT, given, "account"), symbol)


def read_book(given: object) -> dict[str, Any]:
    """Its positions may also be plain quantities, and may stand under `quantity`."""
    if isinstance(given, Mapping):
        book = dict(given)
        if "quantity" in book and "names" not in book:
            book["names"] = book.pop("quantity")
        if isinstance(book.get("names"), Mapping):
            each = book["names"].items()
            book["names"] = {s: p if isinstance(p, Mapping) else {"quantity": p} for s, p in each}
        given = book
    return inputs.validated(BOOK, given, "book")


def needed(rules: RuleSettings, intraday: bool) -> dict[str, str]:
    """The fields that a snapshot must add, each with a rule that reads it."""
    on = [rule for rule in READ_BY if getattr(rules, rule) and (intraday or rule not in DAILY)]
    if rules.min_hold_bars == 1:  # one close has always passed
        on.remove("min_hold_bars")
    return {field: rule for rule in on for field in READ_BY[rule]}


def multiplier(policy: LoadedPolicy, symbol: str | None, window: Window) -> float:
    """The account's money for a point of its price, at the last close."""
    own = own_terms(policy.manifest.account, [symbol])[0]
    return float(policy.terms["multiplier"][own]) * window.fx_rate


def complete(
    policy: LoadedPolicy,
    where: Where,
    given: dict[str, Any],
    intraday: bool,
    windows: Mapping[Any, Window],
) -> Whole:
    """What `read_account` or `read_book` gave, with the `windows` of the names in it."""
    names, fields = given["names"], holdings.Position.__required_keys__
    if given.keys() >= _FUNDS and all(own.keys() >= fields for own in names.values()):
        return Whole(given, {}, {})
    held = {symbol: names.get(symbol, {"quantity": 0.0}) for symbol in windows}
    shares = {symbol: window for symbol, window in windows.items() if not window.is_future}
    value = sum(held[s]["quantity"] * multiplier(policy, s, w) * w.close for s, w in shares.items())
    made = _Completion(policy, given, value, where, intraday)
    whole, units = Whole({"names": {}}, {}, made.lacking), _level_weights(policy, windows)
    sees_peak = where == "book" and "peak_equity" not in given  # only a book's names observe it
    observed = {"peak_equity": made.shared()["peak_equity"]} if sees_peak else {}
    for symbol, own in held.items():
        at = holdings.position_field(where, symbol)
        state, guess = made.position(own, symbol, windows[symbol], units.get(symbol, 1.0), at)
        whole.state["names"][symbol] = state
        peak = {field: f"book.{field}" for field in observed if state["quantity"]}
        assumed, unknown = guess.assumed | observed, guess.unknown | peak
        whole.guesses[symbol] = guess._replace(assumed=assumed, unknown=unknown)
    return whole._replace(state=given | made.shared() | whole.state | {"cash": made.cash})


def _level_weights(policy: LoadedPolicy, windows: Mapping[Any, Window]) -> dict[Any, float]:
    """Of each name that has a volatility to size by."""
    if not policy.manifest.account.is_sized:
        return {}
    bars = policy.observer.reader.join([*windows.values()])
    weights = level_weights(bars, policy.manifest.account, [*windows])[bars.offsets[1:] - 1]
    return {name: weight for name, weight in zip(windows, weights.tolist(), strict=True) if weight}


class _Completion:
    def __init__(
        self, policy: LoadedPolicy, given: dict[str, Any], value: float, where: str, intraday: bool
    ) -> None:
        self._policy, self._given, self._where = policy, given, where
        self._needed = needed(policy.rules, intraday)
        self._tolerance = given.get("tolerance", TOLERANCE)
        self._equity = given["cash"] + value
        self.cash, self.lacking = given["cash"], dict[str, str]()
        if not 0 < self._equity < inputs.HUGE:
            raise InputError(
                f"{where}.cash",
                f"gives an equity of {self._equity:g} at the last close, which must be positive. "
                "Cash includes the proceeds of short sales",
            )

    def shared(self) -> dict[str, Any]:
        self._check(self._given, SHARED, self._where)
        marks = holdings.flat_book(self._equity)
        return {field: self._given.get(field, marks[field]) for field in SHARED}

    def position(
        self, given: dict[str, Any], symbol: Any, window: Window, unit: float, where: str
    ) -> tuple[dict[str, Any], Guess]:
        """`unit` is the weight of level 1."""
        policy, quantity, dust = self._policy, given["quantity"], 0.0
        size, close = multiplier(policy, symbol, window), window.close
        positions = policy.manifest.account.positions_of(symbol)
        weight = quantity * size * close / self._equity
        least = unit * min(abs(level) for level in positions if level)
        if quantity and abs(weight) <= self._tolerance * least and not given.get("level"):
            self.cash += 0 if window.is_future else quantity * size * close
            given = {k: v for k, v in given.items() if k not in (*WHEN_OPEN, "exit_due", "owed")}
            quantity, dust = 0.0, quantity
        known = () if quantity > 0 else ("bought_today",) if quantity else WHEN_OPEN
        self._check(given, [field for field in OWN if field not in known], where)
        own = dict.fromkeys((*OWN, "level"), 0) | given | {"quantity": quantity}
        if quantity:
            own |= self._opened(given, positions, weight, unit, close, where)
        assumed = {f: own[f] for f in OBSERVED if f not in given and (quantity or dust)}
        warnings = [
            f"once a position is open, rules.{rule} will need {where}.{field}"
            for field, rule in self._needed.items()
            if field not in given and field in known and not quantity
        ]
        if own.get("exit_due") and "exit_due" not in given:
            warnings.append(f"the position is past rules.{exits.EXITS[own['exit_due']]}; close it")
        elif policy.rules.max_step and abs(own["level"] * unit - weight) > least / 2:
            warnings.append(
                f"rules.max_step counts from level {own['level']:g}, though the position is "
                f"{weight:.2g} of equity, so the order may be larger than a step"
            )
        # An exit that is due is ordered whatever the policy would say.
        chooses = quantity and not own.get("exit_due")
        unknown = {field: f"{where}.{field}" for field in HISTORY if field in assumed and chooses}
        return own, Guess(assumed, warnings, dust, own["level"], quantity, self._tolerance, unknown)

    def _opened(
        self,
        given: dict[str, Any],
        positions: Sequence[float],
        weight: float,
        unit: float,
        close: float,
        where: str,
    ) -> dict[str, Any]:
        """As if at the last close, unless the day's counts say that it is older."""
        policy, quantity = self._policy, given["quantity"]
        with inputs.blaming(f"{where}.quantity", "{}; close it, or leave it out"):
            level = given.get("level", nearest_level(positions, policy.rules, weight, unit))
        older = given.get("bought_today", quantity) < quantity or given.get("trades_today") == 0
        age = max(policy.lookback + 1 if older else 1, given.get("bars_held", 0))
        age = given.get("bars_in_position", age)
        entry = given.get("entry_price", close)
        own = {"level": level, "entry_price": entry, "best_price": entry}
        own |= {"bars_in_position": age, "bars_held": age} | given
        rest = quantity * (level * unit / weight - 1)
        locked = own["bars_held"] < policy.rules.min_hold_bars and rest * quantity < 0
        if due := own.get("exit_due") or _overdue(policy.rules, own, close):
            return own | {"exit_due": due}
        side, gain = np.sign(quantity), policy.rules.take_profit
        taken = gain and rest * side > 0 and exits.reaches(close, entry * (1 + side * gain), side)
        # A sized position was ordered at another volatility, and a hold keeps its shares.
        may_drift = policy.manifest.account.is_sized or _may_be_drift(level, weight)
        drifted = "tolerance" not in self._given and may_drift
        return {"owed": 0.0 if locked or taken or drifted else rest} | own

    def _check(self, given: dict[str, Any], fields: Collection[str], where: str) -> None:
        missing = [field for field in fields if field not in given]
        self.lacking |= {field: f"{where}.{field}" for field in missing}
        if wanted := [field for field in missing if field in self._needed]:
            others = f", and {', '.join(wanted[1:])}" * (len(wanted) > 1)
            raise InputError(
                f"{where}.{wanted[0]}",
                f"is missing, and rules.{self._needed[wanted[0]]} needs it; add it{others}, or "
                f"keep the state with a Live{self._where.title()}",
            )


def _may_be_drift(level: float, weight: float) -> bool:
    """Whether a move of its price can have taken a position from `level` to this weight."""
    growth = weight * (1 - level) / (level * (1 - weight)) if level and weight != 1 else 0
    return 1 / DRIFT <= growth <= DRIFT


def _overdue(rules: RuleSettings, position: Mapping[str, Any], close: float) -> int:
    """The exit that should have closed it by now, if any."""
    side = np.sign(position["quantity"])
    stops = (
        (exits.STOP_LOSS, rules.stop_loss, position["entry_price"]),
        (exits.TRAILING_STOP, rules.trailing_stop, position["best_price"]),
    )
    for kind, share, mark in stops:
        if share and exits.reaches(close, mark * (1 - side * share), -side):
            return kind
    late = rules.max_hold_bars and position["bars_in_position"] >= rules.max_hold_bars
    return exits.MAX_HOLD if late else exits.NO_EXIT


def guarded(function: Hook | None, lacking: Mapping[str, str]) -> Hook | None:
    """The user's mask function, which raises an `InputError` if it reads what a snapshot lacks."""
    if not (function and lacking):
        return function
    return lambda account, bar, positions: function(_Known(account, lacking), bar, positions)


class _Known(Mapping[str, np.ndarray]):
    def __init__(self, fields: Mapping[str, np.ndarray], lacking: Mapping[str, str]) -> None:
        self._fields, self._lacking = fields, lacking

    def __getitem__(self, name: str) -> np.ndarray:
        if name in self._lacking:
            raise InputError(self._lacking[name], "is missing, and rules.mask_function reads it")
        return self._fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)
