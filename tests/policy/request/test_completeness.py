"""A request that lacks something that its backtest had gets the backtest's answer, or a refusal."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import LiveBook
from rllib_masked_trading.policy.request.inputs import InputError
from tests.data.features.markets import days, walk
from tests.live import books as book
from tests.market.panels import panel
from tests.policies import random_policy
from tests.serving import backtest_requests, long_account

HOURS = pd.date_range("2024-01-01", periods=400, freq="h", tz="UTC")


def with_context(times, index_times):
    bars, index = walk(times), walk(index_times, seed=3).drop(columns="symbol")
    features = ["returns", {"name": "returns", "of": "index"}]
    data = {"source": bars, "context": {"index": index}, "features": features, "window": 2}
    return random_policy({"data": data})[0], bars, index


@pytest.mark.parametrize("shift", ["0D", "364D"], ids=["in its data", "later"])
@pytest.mark.parametrize("times", [HOURS, days(300)], ids=["hourly", "daily"])
def test_a_context_that_lacks_a_row_that_is_due_is_refused(times, shift):
    policy, *frames = with_context(times, times)
    bars, index = (f.assign(timestamp=f["timestamp"] + pd.Timedelta(shift)) for f in frames)
    for end in range(100, 106):
        sent = bars[:end]
        assert policy.act(sent, context={"index": index[:end]}).timestamp
        for lacking in (index[: end - 1], index[: end - 2]):
            with pytest.raises(InputError, match=r"context.index: lacks the row after"):
                policy.act(sent, context={"index": lacking})
        assert policy.act(sent, context={"index": index[: end - 1]}, complete_context=["index"])


def test_a_context_is_not_due_at_night_or_on_the_holidays_of_its_data():
    hours = pd.date_range("2024-01-01", periods=24 * 60, freq="h", tz="UTC")
    is_open = (hours.day_of_week < 5) & (hours.hour >= 14) & (hours.hour < 21)
    policy, bars, index = with_context(hours, hours[is_open & (hours.day_of_year != 50)])
    for end in range(24 * 46, 24 * 52, 3):
        known = {"index": index[index["timestamp"] <= hours[end]]}
        assert policy.act(bars[: end + 1], context=known) == policy.act(
            bars[: end + 1], context={"index": index}
        )


def test_a_recurrent_policy_needs_the_state_of_the_bar_before():
    bars = walk(HOURS)
    sections = {"data": {"source": bars, "window": 2}, "account": {"positions": [-1, 0, 1]}}
    policy = book.recurrent(random_policy(sections)[0])
    first = policy.act(bars[:100])
    second = policy.act(bars[:101], long_account(), state=np.float32(first.state))
    assert second.timestamp == HOURS[100].isoformat()
    assert second.state != policy.act(bars[:101], long_account(), state="new").state
    for end, state, message in (
        (101, None, "state: is missing"),
        (100, first.state, "has seen the bar of .* already"),
        (102, first.state, "has not seen the bar of 2024-01-05T04"),
    ):
        with pytest.raises(InputError, match=message):
            policy.act(bars[:end], long_account(), state=state)


def test_a_book_that_lacks_a_flat_name_is_refused_unless_its_universe_has_changed():
    bars = panel(A=[10, 11] * 10, B=[5, 4] * 10, C=[7, 8] * 10)
    policy, others = book.made(bars, book={}, features=["returns"])[0], bars[bars["symbol"] != "C"]
    live = LiveBook(policy, {bar["symbol"]: bar for bar in book.records(bars)})
    for state in (None, live.state, {"cash": 1000, "quantity": {}}):
        with pytest.raises(InputError, match=r"bars.C: is missing, and each name's decision"):
            policy.act_book(others, state)
    assert list(policy.act_book(others, universe=["A", "B"]).decisions) == ["A", "B"]


def test_a_snapshot_gets_the_backtests_target_or_is_asked_for_its_history():
    bars = walk(HOURS)
    policy, dataset = random_policy({"data": {"source": bars}})
    steps, requests = backtest_requests(policy, dataset, bars)
    bare = [r | {"account": {k: r["account"][k] for k in ("cash", "quantity")}} for r in requests]
    answered = 0
    for made, target in zip(policy.act_many(bare), steps["target"], strict=True):
        if isinstance(made, InputError):
            assert made.field == "account.entry_price"
        else:
            assert made.target == target
            answered += 1
    assert 0 < answered < len(steps)
