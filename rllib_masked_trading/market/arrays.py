"""What compiled loops are given: the arrays that they read, and those that they change."""

from typing import NamedTuple

import numpy as np

from rllib_masked_trading.compiled import inlined
from rllib_masked_trading.market.kernel.records import Terms, no_returns

ACCOUNT_FEATURES = 3
LIMIT_FEATURES = 11  # with `rules.observe_limits`; docs/rules.md lists them
BOOK_FEATURES = 7  # docs/book.md lists them


class MarketArrays(NamedTuple):
    """What the kernel reads of a `Market`, which has an attribute of each name."""

    tape: np.ndarray  # BAR [bars]
    features: np.ndarray  # float32 [bars, width]
    spans: np.ndarray  # SPAN [symbols]
    levels: np.ndarray  # LEVEL [actions]
    terms: np.ndarray  # TERMS: of any symbol, then of each that has its own
    rates: np.ndarray  # RATES [bars], or [0]
    returns: np.ndarray  # RETURN [bars], for a lone name whose risk is penalised; or [0]
    episode_length: int
    horizon: int
    outlook: np.ndarray  # OUTLOOK [bars], or [0] with no guide
    values: np.ndarray  # [states, 2, actions]: see `guide.values`
    guide_scale: float


class Universe(NamedTuple):
    """What a book's kernel reads, beside the `MarketArrays`."""

    times: np.ndarray  # int64 [T]: each at which a name has a bar
    names: np.ndarray  # SPAN [K]: each name's rows of the tape
    group: np.ndarray  # uint8 [bars], indexing `caps`; empty without groups
    caps: np.ndarray  # [G]
    limits: np.ndarray  # LIMITS [1]
    wait: int  # from the start of a name's last bar until it is delisted
    session: int = 0  # how long a bar lasts, if one can be open while another's order fills
    returns: np.ndarray = no_returns()  # RETURN [bars], if its risk is limited or penalised
    slots: int = 0  # that they take


class Book(NamedTuple):
    """What the kernel changes. For many books, each array has one more axis, in front.

    A lone name uses only the first five, `equity`, `own` (which is its `blocked`) and the last two.
    """

    episode: np.ndarray  # EPISODE [1], with rows of `Universe.times`, or else of the tape
    accounts: np.ndarray  # ACCOUNT [K]
    rows: np.ndarray  # [K]: each name's latest bar, or the row before its first
    targets: np.ndarray  # [K]: the level that each last chose, which stands until its next bar
    fills: np.ndarray  # FILLS [K]
    sessions: np.ndarray  # SESSION [K]; or [1], where no bars overlap
    # The rest follows from those.
    bars: np.ndarray  # BAR [K], with a stand-in for each name that has none now
    lasts: np.ndarray  # BAR [K], of the step before
    equity: np.ndarray  # [2]: at the last close, and at this one
    own: np.ndarray  # [K, A]: the bits of a name's own rules that block each action
    blocked: np.ndarray  # [K, A]: those, and the limits as they stood at its turn
    turns: np.ndarray  # [K]: the names, in the order of their ranks
    claims: np.ndarray  # CLAIM [K]
    tried: np.ndarray  # CLAIM [K]: for each thread, what it is trying in place of a name's claim
    total: np.ndarray  # TOTAL [1 + K]: of the claims, and then for each thread with what it tries
    groups: np.ndarray  # [G, 2]
    past: np.ndarray  # [slots, 2]: see `covariance`
    moments: np.ndarray  # [width, 2]: the names' sum of each feature, and of its square
    terms: np.ndarray  # TERMS [K], as of each name's latest bar; or [1], where they never vary
    levels: np.ndarray  # LEVEL [1, A]: the market's; or [K, A], if it has spare ones to write in


@inlined
def account_features(terms: Terms) -> int:
    return ACCOUNT_FEATURES + (LIMIT_FEATURES if terms.observe_limits > 0 else 0)


@inlined
def book_features(width: int) -> int:
    """How many values a name sees beyond those of an account of its own."""
    return BOOK_FEATURES + 2 * width


def observation_size(window: int, width: int, terms: np.ndarray, in_book: bool) -> int:
    return window * width + account_features(terms[0]) + (book_features(width) if in_book else 0)
