"""Every joint action of small books, listed, against limits worked out apart from the package."""

import copy
import itertools
import math
from collections import Counter

import numpy as np
import pytest

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.market.envs import build_market
from rllib_masked_trading.market.sim import joint_mask
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.market.sim.giving_way import give_way
from rllib_masked_trading.market.sim.timeline import book_at, room_of, unpack
from tests.audit.book_auditor import grows
from tests.audit.book_limits import limits_broken
from tests.market.panels import FREE, panel, random_limits

LEVELS = [-0.25, 0, 0.25, 0.5]
NAMES = "ABC"
CASH = 100_000
SEED = np.random.SeedSequence(0)


def small_book(rng, costs):
    """One that holds random levels, has drifted, and has a halted name at times. The prices of
    the next bar are those of this close."""
    bars = panel(**{name: [100, 100, *[rng.choice([80, 100, 100, 125])] * 2] for name in NAMES})
    halted = (bars["symbol"] == "A") & (bars.index % 4 == 2) & (rng.random() < 0.3)
    bars["can_buy"] = bars["can_sell"] = 1 * ~halted
    limits = {**random_limits(rng, NAMES), **random_limits(rng, NAMES)}
    data = {
        "source": bars,
        "jumps": "real",
        "features": [],
        "window": 1,
        "split": {"validation": 0, "test": 0},
    }
    sections = {"data": data, "account": {"positions": LEVELS} | costs, "episode_length": 0}
    free, bound = (Books(build_market(sections, book=book), 1, SEED) for book in ({}, limits))
    free.start(free.all)
    free.state.targets[0] = rng.choice(LEVELS, len(NAMES))
    free.move(free.all)
    free.move(free.all)
    bound.set_state(free.get_state())
    return bound, limits, bool(halted.any())


@compiled(allocates=False)
def take_turns_in(order, arguments, wanted, actions):
    market, universe, books = unpack(arguments)
    book = book_at(books, 0)
    room = room_of(book, universe)
    for place in range(len(order)):
        book.claims[order[place]].rank = -place
    joint_mask.line_up(book, market, room)
    joint_mask.take_turns(book, market, room, wanted, 0, actions)
    give_way(book, market, room, actions, True)


def play(books, order, joint):
    """The masks that the names meet if they ask for `joint` in that order; None if one may not."""
    wanted, actions = np.eye(len(LEVELS))[list(joint)], np.zeros(len(NAMES), np.int64)
    take_turns_in(np.array(order), books.arguments, wanted, actions)
    assert (books.state.blocked[0] == 0).any(1).all()
    return books.state.blocked[0] == 0 if tuple(actions) == joint else None


def judge(books, limits, halted, joint):
    """With no costs: whether it is legal, and how many names grow."""
    accounts, closes = books.state.accounts[0], books.state.bars[0]["close"]
    held = accounts["quantity"] * closes
    equity = accounts["cash"][0] + held.sum()
    asked = np.array(LEVELS)[list(joint)]
    after = np.where(asked == accounts["level"], held, asked * equity)
    growing = sum(grows(a, b) for a, b in zip(held.round(6), after.round(6), strict=True))
    values, traded = dict(zip(NAMES, after, strict=True)), np.abs(after - held).sum()
    broken = limits_broken(values, equity, traded, limits, limits.get("groups", {}))
    return not (growing and broken) and not (halted and asked[0] != accounts["level"][0]), growing


@pytest.mark.slow
def test_drawn_joint_actions_are_legal_their_chances_sum_to_1_and_legal_ones_can_be_drawn():
    rng, seen = np.random.default_rng(0), Counter()
    joints = list(itertools.product(range(len(LEVELS)), repeat=len(NAMES)))
    for _ in range(40):
        books, limits, halted = small_book(rng, FREE)
        weights, drawable = np.exp(rng.normal(size=(len(NAMES), len(LEVELS)))), set()
        for order in itertools.permutations(range(len(NAMES))):
            masks = {j: mask for j in joints if (mask := play(books, order, j)) is not None}
            chances = (
                math.prod(weights[k, a] / (weights[k] @ mask[k]) for k, a in enumerate(joint))
                for joint, mask in masks.items()
            )
            assert sum(chances) == pytest.approx(1, abs=1e-12)
            assert all(mask[halted:, LEVELS.index(0)].all() for mask in masks.values())  # exits
            drawable |= masks.keys()
        for joint in joints:
            legal, growing = judge(books, limits, halted, joint)
            seen[legal, joint in drawable] += 1
            if legal and joint not in drawable:  # docs/book.md says which
                assert growing > 1
                assert limits.keys() & {"max_net", "min_cash", "max_turnover"}
    assert seen[False, True] == 0
    assert min(seen[True, True], seen[False, False]) > 500 > 10 * seen[True, False]


def test_with_costs_whatever_is_drawn_fills_whole_if_prices_stand_still():
    rng, orders = np.random.default_rng(1), 0
    for _ in range(30):
        books, _, _ = small_book(rng, {"fee_bps": 10, "fee_fixed": 5, "borrow_rate": 0})
        before = copy.deepcopy(books.get_state())
        for _ in range(40):
            books.set_state(before)
            books.choose(rng.random((len(NAMES), len(LEVELS))), False, np.zeros(3, np.int64))
            books.move(books.all)
            fills = books.state.fills[0]
            assert not fills["unfilled"].any()
            orders += np.count_nonzero(fills["order_quantity"])
    assert orders > 1000


def greedy(held, values, **limits):
    """The levels that a book of flat prices ends with, from `held`, at these network values."""
    levels, names = [-0.2, 0, 0.2], len(held)
    bars = panel(**{f"N{k}": [10 + k] * 4 for k in range(names)})
    data = {
        "source": bars,
        "jumps": "real",
        "features": [],
        "window": 1,
        "split": {"validation": 0, "test": 0},
    }
    sections = {"data": data, "account": {"positions": levels} | FREE, "episode_length": 0}
    free, books = (Books(build_market(sections, book=book), 1, SEED) for book in ({}, limits))
    free.start(free.all)
    free.state.targets[0] = held
    free.move(free.all)
    books.set_state(free.get_state())
    actions = np.zeros(names, np.int64)
    books.choose(np.array([[-v, 0, v] for v in values], float), True, actions)
    return [levels[action] for action in actions]


def test_a_stronger_name_takes_the_place_of_the_weakest():
    assert greedy([0.2, 0.2, 0, 0], [1, 3, 2, 0.5], max_names=2) == [0, 0.2, 0.2, 0]


def test_a_name_waits_for_the_hedge_that_makes_room_for_it():
    assert greedy([0] * 4, [4, 3, 2, -1], max_net=0.2) == [0.2, 0.2, 0, -0.2]


def test_under_a_turnover_limit_the_strongest_newcomer_replaces_the_weakest_alone():
    held, values = [0.2, 0.2, 0.2, 0, 0], [3, 1, 2, 9, 8]
    assert greedy(held, values, max_names=3, max_turnover=0.4) == [0.2, 0, 0.2, 0.2, 0]
