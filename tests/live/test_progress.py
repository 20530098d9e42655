"""A kept account or book takes each bar once and in order, and no split for a loss."""

import json

import pandas as pd
import pytest

from rllib_masked_trading import Fill, LiveAccount, LiveBook, UserError
from tests.data.features.markets import days, walk
from tests.policies import random_policy
from tests.serving import as_json, fixed_policy, hourly

BARS = hourly(100, 100, 110, 120, 60)
BUY = [Fill(10, 100, target=0.5)]


class Kept:
    """An account, or a book of that one name."""

    def __init__(self, in_book, **sections):
        self.in_book = in_book
        self.policy = fixed_policy([0] * 5, **sections, **({"book": {}} if in_book else {}))
        self.start(BARS[0])

    def named(self, value):
        return {"A": value} if self.in_book else value

    def start(self, bar, state=None):
        kind = LiveBook if self.in_book else LiveAccount
        self.live = kind(self.policy, self.named(bar), json.loads(json.dumps(state)))

    def update(self, bar, fills=(), **keywords):
        self.live.update(self.named(bar), *[{}] * self.in_book, self.named(fills), **keywords)

    def act(self, bars):
        act = self.policy.act_book if self.in_book else self.policy.act
        return act(self.named(bars), self.live.state)


@pytest.fixture(params=[False, True], ids=["account", "book"])
def kept(request):
    return Kept(request.param, rules={"trailing_stop": 0.1})


def test_a_rerun_cannot_book_the_same_fills_again(kept):
    kept.update(BARS[1], BUY)
    saved = kept.live.state
    for bar, message in ((BARS[0], "booked already"), (BARS[2], "each later bar first")):
        with pytest.raises(UserError, match=message):
            kept.start(bar, saved)
    kept.start(BARS[1], saved)
    with pytest.raises(UserError, match="is not after"):
        kept.update(BARS[1], BUY)
    assert kept.live.state == saved


def test_a_skipped_bar_is_refused_unless_the_feed_had_none(kept):
    for previous in (None, BARS[1]["timestamp"]):
        with pytest.raises(UserError, match=r"would skip a bar|follows that of"):
            kept.update(BARS[2], previous=previous)
    kept.update(BARS[2], previous=BARS[0]["timestamp"])
    assert kept.live.state["last_bar"] == BARS[2]["timestamp"]


def test_a_decision_needs_the_state_of_its_last_bar(kept):
    kept.update(BARS[1], BUY)
    assert kept.act(BARS[:2]).timestamp == BARS[1]["timestamp"]
    with pytest.raises(UserError, match=r"last_bar: .* each later bar first"):
        kept.act(BARS[:3])


def test_weekends_pass_and_a_gap_that_may_be_a_holiday_is_checked_by_the_next_request():
    times = days(300)
    policy = random_policy({"data": {"source": walk(times.delete(50)), "window": 2}})[0]
    bars = as_json(walk(times + pd.Timedelta(weeks=70)))
    account = LiveAccount(policy, bars[100])
    for bar in (*bars[101:110], bars[111]):
        account.update(bar)
    assert policy.act([*bars[:110], bars[111]], account.state)
    with pytest.raises(UserError, match=f"skipped the bar of {bars[110]['timestamp'][:10]}"):
        policy.act(bars[:112], account.state)


def test_a_state_of_format_1_opens_and_its_best_price_catches_up(kept):
    kept.update(BARS[1], BUY)
    later = ("format_version", "last_bar", "present")
    kept.start(BARS[3], {key: own for key, own in kept.live.state.items() if key not in later})
    assert (kept.live["A"] if kept.in_book else kept.live).stop_price == pytest.approx(108)


@pytest.mark.parametrize(("split", "gain"), [(2, 200), (1, -400)])
def test_a_jump_like_a_split_must_be_called_one_or_real(kept, split, gain):
    for bar, fills in zip(BARS[1:4], (BUY, (), ()), strict=True):
        kept.update(bar, fills)
    with pytest.raises(UserError, match=r"like a 2-for-1 split.* give `split` as 2"):
        kept.update(BARS[4])
    kept.update(BARS[4], split=kept.named(split))
    assert kept.live.equity == pytest.approx(100_000 + gain, abs=0.1)
