"""The records that the kernel works on.

Records, unlike arrays, pass between compiled functions at no cost, on the CPU and in CUDA. Each
class here names the fields of one element of a NumPy record array, and is never instantiated.
"""

from collections.abc import Mapping
from functools import cache
from operator import itemgetter, setitem
from typing import Annotated

import numpy as np


class Account:
    """A name's position, and its book as seen from it. docs/rules.md explains each field.

    A book is a sequence of these, each with a copy of the book's cash, peak, drawdown and day.
    An account of its own is a book of one name.
    """

    cash: float
    quantity: float
    level: float
    entry_price: float
    bars_held: int
    bars_in_position: int
    best_price: float
    cooldown: int
    trades_today: int
    bought_today: float
    day_start_equity: float
    day_loss: float
    peak_equity: float
    max_drawdown: float
    exit_due: int  # indexes `exits.EXITS`
    others: float  # the value of the book's other positions. Derived, so never stored or shown


class Bar:
    """One cache line. `ends_today` and `can_order` describe the moment the bar ends, by the
    calendar alone: a mask may not know when the next bar really comes."""

    time: int
    open: float
    high: float
    low: float
    close: float
    volume: float
    day: Annotated[int, np.int32]
    ends_today: bool
    can_trade: bool  # it begins in trading hours, and is not suspended. No mask reads it
    can_order: bool
    can_buy: bool
    can_sell: bool
    can_short: bool
    has_open: bool
    has_high: bool
    has_low: bool
    delisted: bool  # before the next bar, if any. Not known at the close: no mask may read it
    absent: bool  # it stands in for a book's name that has no bar now: halted, at its mark
    leave: Annotated[int, np.uint8]  # bits of the rules that want it flat: see `rules.LEAVING`


class Terms:
    """Costs and rules. A rule that is off has the value that never binds: 0, or infinity.

    Quantities are in units of the price: a contract is `multiplier` of them. That includes the
    exchange `rate`, so a price stays in its own currency and quantity × price is the account's.
    """

    cash: float
    fee: float
    fee_fixed: float
    slippage: float
    tiered: float  # 0 if a fill costs only the three above
    fee_per_share: float
    fee_min: float
    fee_max: float
    fee_max_share: float  # of the filled value; off at 0
    buy_tax: float
    sell_tax: float
    spread: float  # in price
    impact: float  # on the price, as a share of it, of trading one unit
    multiplier: float
    own_multiplier: float  # with the next: in its own currency, at a rate of 1
    own_lot: float
    rate: float  # the account's money for one unit of that currency
    future: float  # 1 if a position spends no cash: see `carry`
    least_equity: float  # that no entry is affordable with
    accrues: float  # 0 if nothing but borrowing happens between bars: the next eight
    borrow_rate: float  # on negative cash
    short_rate: float
    funding: float  # at the next bar's open. Not known at the close: no mask may read it
    interest_rate: float
    split: float  # new shares for one old, at that open. As with `funding`, no mask may read it
    dividend: float  # for one old share, then; or a future's price less its next contract's
    rolls: float  # 1 if that bar is of another contract
    next_rate: float
    maintenance_margin: float
    delist_loss: float
    leverage: float  # the largest level
    level_weight: float  # of level 1, in an order at the last close; 0 with no volatility for it
    barred_low: int  # with the next, a bit for each level that is only other symbols'
    barred_high: int
    volatility: float
    drawdown_penalty: float
    risk_aversion: float
    has_limits: float  # 0 lets the mask and the fill skip the limits on new exposure
    # From here on, each is the rule of that name.
    min_hold_bars: float
    stop_loss: float
    take_profit: float
    trailing_stop: float
    lot_size: float
    min_order_value: float
    cooldown_bars: float
    long_only: float
    t_plus_one: float
    min_confidence: float
    observe_limits: float
    max_volume_share: float  # off at 0, since infinity times no volume has no value
    max_hold_bars: float
    max_leverage: float
    max_real_leverage: float  # unless set, `max_leverage` with its tolerance
    max_step: float
    max_trades_per_day: float
    daily_loss_limit: float
    max_drawdown: float
    limit_tolerance: float


class Rates:
    """What varies by symbol or by bar, from a bar's close to the next. Kept only if some does."""

    terms: int  # indexes the symbol's own, in which the rest then stand
    spread: float
    impact: float
    fee_per_share: float
    max_volume_share: float
    funding: float
    short_rate: float
    split: float
    dividend: float
    rolls: float
    rate: float
    next_rate: float
    level_weight: float
    adjustment: float  # the adjusted price over that of the tape


class Return:
    """A bar's, from the last close, with the latest before it: see `covariance`."""

    value: float
    variance: float  # their mean square
    count: Annotated[int, np.int32]
    slot: Annotated[int, np.int32]  # that it shares with other names' returns of its time


class Outlook:
    """What a guide expects of the position that an order at a bar's close would hold."""

    forecast: Annotated[float, np.float32]  # of its return
    variance: Annotated[float, np.float32]
    covariance: Annotated[float, np.float32]  # with a book; `variance` is then only its own part
    years: Annotated[float, np.float32]  # until the next order can fill
    state: Annotated[int, np.int32]  # indexes the guide's values
    scale: Annotated[float, np.float32]  # its returns, over those of the name that they hold for


class Level:
    value: float
    cleared: bool  # by `rules.allowed_positions`
    bit: Annotated[int, np.uint8]  # of `Terms.barred_*`


class Fills:
    """What one bar did to an account: at most one order and one exit. Quantities are signed."""

    order_quantity: float
    order_price: float
    order_fee: float
    exit_quantity: float
    exit_price: float
    exit_fee: float
    borrow_cost: float  # with the next two: all that it cost to carry the position into the bar
    funding: float
    roll: float
    interest: float
    dividend: float  # with the next two: what else `carry` did, before the bar's fills
    cash_in_lieu: float
    split_quantity: float
    pending: bool  # it is still being sized: `order_*` hold the quantity to go to, and its cost
    unfilled: bool  # the order that was chosen at the last close
    reduce_only: bool  # that order was an exit at the last close
    rebalance: bool  # set by the caller: a target that is the present level is an order too
    cut: Annotated[int, np.int8]  # indexes `cuts.CUTS`: the limit that sized `order_*`, if any
    exit: Annotated[int, np.int8]  # indexes `exits.EXITS`
    cause: Annotated[int, np.int8]  # of `unfilled`; indexes `blocking.CAUSES`, then `cuts.CUTS`


class Limits:
    """Across the names of a book, each the rule of that name. One that is off is infinite."""

    max_names: float
    max_gross: float
    max_net: float
    max_position: float
    max_turnover: float
    min_cash: float
    max_variance: float  # of one bar's return, by `max_volatility`
    volatility_bars: int
    has_limits: bool


class Claim:
    """The room that one name takes in its book.

    Its weight is `value` / equity + `level`: shares have a value, and an order that is yet to be
    sized has a weight. So the weights are right whatever equity the bar's costs leave.
    """

    value: float
    level: float
    traded_value: float
    traded_level: float
    cost: float
    margin: float  # the share of its size that it needs of the equity
    paid: float  # the share of it that is paid in cash: 1, or 0 for a future
    rank: float  # the highest chooses first
    lot: int  # decides between equal ranks
    group: int
    row: int  # of its last return that is known
    grows: bool
    # The rest is for `cuts.plan_cuts`.
    can_shrink: bool
    quantity: float
    cut: int


class Session:
    """A name's latest bar, for the orders of others that fill before it ends."""

    length: int
    ends: int
    running: bool  # at the present open
    gain: float  # from its last known price to its close
    # At that price:
    value: float
    worth: float  # the value, less what the bar's fills had spent
    day: int
    max_drawdown: float
    day_loss: float


class Total:
    """A book's claims, summed."""

    equity: float  # before their costs
    cost: float
    gross_value: float
    gross_level: float
    net_value: float
    net_level: float
    paid_value: float
    paid_level: float
    margin_value: float
    margin_level: float
    traded_value: float
    traded_level: float
    # Of `covariance`'s two parts, which for claims are the values and the levels.
    variance_first: float
    variance_second: float
    covariance: float
    largest: float  # no claim's value is larger in size
    oversized: int  # claims whose level is over `max_position`
    names: int
    growing: int


class Episode:
    row: int
    last: int  # the episode's last row
    end: int  # its span's last row
    random: int  # the generator of the next start


class Span:
    """Rows of one symbol that an episode may use."""

    first: int
    last: int
    before: int  # the starts in earlier spans


class Record(np.void):  # type: ignore[misc]
    """An element of any of their arrays, in plain Python. Its fields are attributes, as in
    `np.record`, whose own take ten times as long."""

    __slots__ = ()


def _field(name: str) -> property:
    return property(itemgetter(name), lambda record, value: setitem(record, name, value))


def _dtype(record: type) -> np.dtype:
    kinds = {float: np.float64, int: np.int64, bool: np.bool_}
    fields = record.__annotations__.items()
    layout = [(name, kinds.get(kind) or kind.__metadata__[0]) for name, kind in fields]
    for name, _ in layout:
        setattr(Record, name, _field(name))
    return np.dtype((Record, np.dtype(layout, align=True)))


ACCOUNT, BAR, TERMS, LEVEL, FILLS, EPISODE, SPAN = map(
    _dtype, (Account, Bar, Terms, Level, Fills, Episode, Span)
)
LIMITS, CLAIM, TOTAL, RATES, SESSION = map(_dtype, (Limits, Claim, Total, Rates, Session))
OUTLOOK, RETURN = _dtype(Outlook), _dtype(Return)
ACCOUNT_FIELDS = tuple(Account.__annotations__)[:-1]  # those that users see

WORD = 63  # the bits in each of `Terms.barred_*`
SPARE = 2 * WORD - 1  # the `bit` of a level that is none of the account's, and so never barred
TOUCH = 1e-13  # what is this near to a limit has reached it: 12 × 0.95 is 11.399999999999999


@cache
def no_rates() -> np.ndarray:
    return read_only(np.zeros(0, RATES))


@cache
def no_returns() -> np.ndarray:
    return read_only(np.zeros(0, RETURN))


def read_only(array: np.ndarray) -> np.ndarray:
    """Ray's shared copies are read-only, and a second type of array would compile a loop again."""
    view = array.view()
    view.setflags(write=False)
    return view


def fields_of(array: np.ndarray) -> dict[str, np.ndarray]:
    return {name: array[name] for name in array.dtype.names or ()}


def filled(array: np.ndarray, fields: Mapping[str, np.ndarray]) -> np.ndarray:
    for name in fields.keys() & set(array.dtype.names or ()):
        array[name] = fields[name]
    return array
