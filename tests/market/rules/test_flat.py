"""`flat_during` and `must_exit`."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import Experiment, UserError
from tests.market.helpers import (
    FLAT,
    HALF,
    LONG,
    SHORT,
    WEEKEND,
    Game,
    frame,
    weeks,
)
from tests.market.panels import trade

FRIDAY = "2024-01-05"


def fills(bars, rules, book=None):
    """(reason, local time) of each."""
    trades = trade(bars, book, rules=rules).trades.query("filled")
    local = trades["timestamp"].dt.tz_convert(rules.get("timezone", "UTC"))
    return list(zip(trades["reason"], local.dt.strftime("%a %H"), strict=True))


@pytest.mark.parametrize("book", [None, {}])
def test_every_weekend_is_flat_on_the_exchanges_clock_whatever_the_least_hold(book):
    rules = WEEKEND | {"timezone": "America/New_York", "min_hold_bars": 1000}
    made = fills(weeks(46, rules["timezone"]), rules, book)
    assert made == [("order", "Mon 01"), *[("flat_during", "Fri 18"), ("order", "Sun 23")] * 46]


@pytest.mark.parametrize(
    ("missing", "rules", "leaves"),
    [
        ([19], {}, "Fri 18"),
        ([18], {}, "Fri 19"),
        ([15, 16, 17, 18], {}, "Fri 19"),  # no close was late, but this open is
        ([], {"flat_spare_bars": 0}, "Fri 19"),
        ([18, 19], {}, "Sun 22"),  # too late, and still due
        ([17, 18, 19], {"flat_spare_bars": 3}, "Fri 16"),
        (range(13, 20), {"flat_during": [[f"{FRIDAY} 13:00", "2024-01-07 22:00"]]}, "Fri 11"),
        (range(16, 20), {"trading_hours": ["01:00", "16:00"]}, "Fri 14"),
    ],
)
def test_missing_bars_and_early_closes(missing, rules, leaves):
    bars = weeks(1)
    gone = [pd.Timestamp(f"{FRIDAY} {hour}:00", tz="UTC") for hour in missing]
    assert fills(bars[~bars["timestamp"].isin(gone)], WEEKEND | rules)[1] == ("flat_during", leaves)


def test_the_mask_does_not_know_which_bars_will_come():
    bars = weeks(1)
    whole = trade(bars, None, rules=WEEKEND).steps
    for end in range(110, 117):
        masks = trade(bars[:end], None, rules=WEEKEND).steps["action_mask"]
        np.testing.assert_array_equal(np.stack(masks), np.stack(whole["action_mask"][:end]))


def test_only_the_exit_is_legal_and_then_no_entry_is():
    all_but_flat = {action: ["must_exit"] for action in (0, 1, 3, 4)}
    game = Game(frame([100] * 6, must_exit=[0, 1, 1, 0, 0, 0]), rules={"min_hold_bars": 9})
    assert game.play(HALF).blocked == all_but_flat
    assert game.fills.unfilled  # the entry met the flag at its fill
    game = Game(frame([100] * 6, must_exit=[0, 0, 1, 1, None, 0]), rules={"min_hold_bars": 9})
    assert set(game.play(HALF, HALF).blocked) == {0, 1, 3, 4}
    assert game.blocked[HALF] == ["must_exit"]
    assert game.play(FLAT).blocked == all_but_flat
    assert game.play(FLAT).blocked == {}


def test_in_a_halt_the_hold_is_legal_and_the_exit_stays_due():
    bars = frame([100] * 7, must_exit=[0, 0, 1, 0, 0, 0, 0], can_sell=[1, 1, 0, 0, 1, 1, 1])
    game = Game(bars).play(LONG, LONG)
    assert set(game.blocked) == {0, 1, 2, 3}
    assert game.play(LONG).account.quantity == 1000
    assert game.play(LONG).account.quantity == 0


def test_t_plus_one_blocks_the_purchases_of_the_last_day_and_not_its_short_sales():
    bars = frame([100] * 30, start="2024-01-04 20:00", freq="h")
    game = Game(bars, rules=WEEKEND | {"t_plus_one": True})
    assert game.play(FLAT, FLAT).blocked == {}
    assert game.play(FLAT).blocked == {HALF: ["flat_during"], LONG: ["flat_during"]}
    assert game.play(SHORT).account.quantity == -1000


def test_a_mask_function_that_forbids_holding_is_told_where_to_look():
    game = Game(
        frame([100, 100, 105, 105]),
        rules={"mask_function": "tests.market.helpers:no_position_when_dear"},
    )
    game.play(LONG)
    with pytest.warns(UserWarning, match="flat_during or a must_exit column"):
        assert LONG not in game.play(LONG).blocked


@pytest.mark.parametrize(
    ("window", "message"),
    [
        (["Fry 20:00", "Sun 22:00"], "not 'Fry 20:00'"),
        (["Fri 20:00", "22:00"], "give both"),
        (["Fri 25:00", "Sun 22:00"], "HH:MM"),
        (["2024-02-01 00:00", "2024-01-01 00:00"], "must end after it starts"),
    ],
)
def test_a_bad_window_is_refused(window, message):
    with pytest.raises(UserError, match=rf"rules\.flat_during: .*{message}"):
        Experiment.parse({"data": {"source": "sample:sp500"}, "rules": {"flat_during": [window]}})


def test_a_window_that_could_never_be_kept_or_left_is_refused():
    with pytest.raises(UserError, match="no bar begins in the last 5h before Fri 20:00"):
        fills(weeks(6, closes=16), WEEKEND)
    with pytest.raises(UserError, match="leaves no time to hold a position"):
        Game(frame([100] * 9), rules={"flat_during": [["16:00", "09:30"]]})
