"""A caller's own mask in a book."""

import pytest

from rllib_masked_trading.policy.request.inputs import InputError
from tests.live.books import LEVELS, made
from tests.market.panels import panel

NO_LONG = [level <= 0 for level in LEVELS]
ONLY_LONG = [level > 0 for level in LEVELS]


@pytest.fixture(scope="module")
def eager():
    """Three names that all want to be long, in a book with room for two."""
    bars = panel(A=[10, 11, 9, 10] * 3, B=[5, 4, 6, 5] * 3, C=[7, 7, 8, 9] * 3)
    policy, _ = made(bars, {"positions": LEVELS}, {"max_names": 2}, ["returns"])
    policy.scorer.weights[-2:] = 25, 50  # the biases of the flat and the long level
    return policy, bars


def test_a_masked_name_leaves_its_room_to_another(eager):
    policy, bars = eager
    first, _ = [symbol for symbol, target in policy.act_book(bars).targets.items() if target]
    answer = policy.act_book(bars, action_mask={first: NO_LONG})
    assert answer.targets == dict.fromkeys("ABC", LEVELS[-1]) | {first: 0}
    assert "client" in answer.decisions[first].blocked[-1].rules
    assert all(first not in batch for batch in answer.batches)


def test_a_mask_that_forbids_the_hold_closes_the_position(eager):
    policy, bars = eager
    held = {"quantity": 2500, "entry_price": 10, "bars_in_position": 3}
    book = {"cash": 75_000, "peak_equity": 100_000, "names": {"A": held}}
    for masked, signed in (("B", 0), ("A", -2500)):
        answer = policy.act_book(bars, book, action_mask={masked: NO_LONG})
        assert answer.decisions["A"].order.signed == signed


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        (dict.fromkeys("ABC", ONLY_LONG), "action_mask.A: .* no room for; allow the present level"),
        ({"a": NO_LONG}, "action_mask: names .*a.*, whose bars were not sent"),
        ({"B": [True]}, "action_mask.B: "),
        (NO_LONG, "action_mask: .* dictionary"),
    ],
)
def test_a_mask_that_cannot_be_kept_is_refused(eager, masks, message):
    policy, bars = eager
    with pytest.raises(InputError, match=message):
        policy.act_book(bars, action_mask=masks)
