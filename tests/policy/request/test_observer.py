"""A policy computes the backtest's features from the bars and context of a request."""

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.request.inputs import InputError
from rllib_masked_trading.workflows.backtest import backtest
from tests.data.features import desk
from tests.data.features.markets import FOR_PRICES, NEW_YORK, days, panel, session_hours, walk
from tests.policies import random_policy

BARS = walk(session_hours(130))
INDEX = walk(days(200, "2022-12-01"), seed=3).drop(columns="symbol")
RATE = pd.DataFrame({"timestamp": INDEX["timestamp"], "close": INDEX["close"] - 100})
CONTEXT = {"index": INDEX, "rate": RATE}
FEATURES = [
    *FOR_PRICES,
    {"name": "rsi", "bars": 3, "interval": "1d"},
    {"name": "volume", "bars": 3, "interval": "1w"},
    {"name": "atr", "bars": 2, "of": "index"},
    {"name": "returns", "of": "index", "interval": "1w"},
    {"name": "change", "of": "rate"},
]
# B is halted for a week, C lists late and D delists.
PANEL = panel(days(120), "ABCD").drop([*range(200, 205), *range(240, 310), *range(460, 480)])
RANKED = ["returns", {"name": "momentum", "bars": 10, "rank": True}]
SCORE = {"function": f"{desk.__name__}:score", "lookback": 19}


@pytest.fixture(scope="module")
def rich():
    context = {"index": {"source": INDEX, "delay": "2h"}, "rate": RATE}
    data = {"source": BARS, "features": FEATURES, "context": context, "window": 9}
    return random_policy({"data": data, "rules": {"timezone": NEW_YORK}})


@pytest.fixture(scope="module")
def ranking():
    return random_policy({"data": {"source": PANEL, "features": RANKED, "window": 4}})


def observed(policy, bars, context=None):
    return policy.observer.observe_symbols(policy.observer.read_symbols(bars), context)


def least(policy, t):
    """Just what the policy says it needs, at the close of bar `t`."""
    about, close = policy.describe(), BARS["timestamp"][t] + pd.Timedelta("1h")
    context = {
        name: rows[rows["timestamp"] <= close].tail(need["lookback"])[need["columns"]]
        for (name, rows), need in zip(CONTEXT.items(), about["context"].values(), strict=True)
    }
    return BARS[t + 1 - about["lookback"] : t + 1][about["columns"]], context


def test_the_least_that_it_asks_for_gives_the_backtests_bits(rich, tmp_path):
    policy, dataset = rich
    policy.save(tmp_path)
    loaded = Policy.load(tmp_path)
    assert loaded.manifest == policy.manifest
    for t in range(dataset.periods["all"][0, 0], len(BARS), 13):
        bars, context = least(loaded, t)
        for given in (context, CONTEXT):  # rows that are not yet known are left alone
            (window,) = observed(loaded, {"A": bars}, given).values()
            assert window.features[-9:].tobytes() == dataset.features[t - 8 : t + 1].tobytes()


def test_it_decides_as_the_backtest_and_a_bad_context_harms_no_other_request(rich):
    policy, dataset = rich
    steps = run_policy(policy, dataset, "test").steps_frame()[:40]
    rows = BARS["timestamp"].searchsorted(steps["timestamp"])
    requests = [
        dict(zip(("bars", "context"), least(policy, t), strict=True), account=account)
        for t, account in zip(rows, steps["account"], strict=True)
    ]
    refused, *decisions = policy.act_many([requests[0] | {"context": {}}, *requests])
    assert refused.field == "context.index"
    assert [d.action for d in decisions] == list(steps["action"]) and steps["action"].nunique() > 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: None, r"context.index: is missing; send its last \d+ rows"),
        (lambda rows: rows[-12:], r"context.index: needs at least \d+ more earlier row"),
        (lambda rows: rows[:0], "context.index: .* got 0"),
        (lambda rows: INDEX[:130], "context.index: the context index does not cover the bar"),
        (lambda rows: rows.drop(columns="high"), r"context.index\[0\].high: is missing"),
        (lambda rows: rows[::-1], r"context.index\[1\].timestamp: .* oldest first"),
        (lambda rows: BARS, "context.index.timestamp: these rows are 1h apart, but the policy's"),
        (lambda rows: INDEX[::5], "context.index.timestamp: these rows are 7d apart"),
    ],
)
def test_a_context_that_would_give_other_features_is_refused(rich, change, message):
    bars, context = least(rich[0], 800)
    with pytest.raises(InputError, match=message):
        rich[0].act(bars, context=context | {"index": change(context["index"])})


def test_a_backtest_takes_another_file_for_a_context_and_keeps_its_delay(rich, tmp_path):
    policy, dataset = rich
    with pytest.raises(UserError, match=r"data.context.index.source was a DataFrame"):
        backtest(policy, data=BARS)
    INDEX.to_parquet(tmp_path / "index.parquet")
    sources = {"data.context.index": str(tmp_path / "index.parquet"), "data.context.rate": RATE}
    result = backtest(policy, data=BARS, overrides=sources)
    expected = run_policy(policy, dataset, "test").steps_frame()
    assert list(result.steps["action"]) == list(expected["action"])


def up_to(time, count=40):
    since = days(120)[max(days(120).get_loc(time) + 1 - count, 0)]
    return {s: own[own["timestamp"].between(since, time)] for s, own in PANEL.groupby("symbol")}


def batch(bars):
    return [{"symbol": symbol, "bars": rows} for symbol, rows in bars.items()]


def test_ranks_are_the_backtests_through_a_halt_a_listing_and_a_delisting(ranking):
    policy, dataset = ranking
    steps = run_policy(policy, dataset, "all").steps_frame()
    row_of = {key: i for i, key in enumerate(zip(PANEL["symbol"], PANEL["timestamp"], strict=True))}
    for time, now in list(steps.groupby("timestamp"))[50:]:
        bars, accounts = up_to(time), dict(zip(now["symbol"], now["account"], strict=True))
        requests = [each | {"account": accounts.get(each["symbol"])} for each in batch(bars)]
        decisions = dict(zip(bars, policy.act_many(requests), strict=True))
        seen = observed(policy, bars)
        for symbol, action in zip(now["symbol"], now["action"], strict=True):
            row = row_of[symbol, time]
            assert decisions[symbol].action == action
            expected = dataset.features[row - 3 : row + 1]
            assert seen[symbol].features[-4:].tobytes() == expected.tobytes()


def test_a_rank_is_refused_without_every_symbol(ranking):
    policy, bars = ranking[0], up_to(days(120)[95])
    with pytest.raises(InputError, match=r"every symbol must come in one request.*'B', 'C', 'D'"):
        policy.act(bars["A"], symbol="A")
    broken = bars | {"C": bars["C"].assign(close=-1)}
    first, _, third, _ = policy.act_many(batch(broken))
    assert "no valid bars of 'C'" in str(first) and third.field == "bars[0].close"
    first, *_ = policy.act_many(batch(bars | {"C": bars["C"][-5:]}))
    assert "needs earlier bars of 'C'" in str(first)
    late = up_to(days(120)[119])
    assert policy.act_many(batch(late)[:3]) == policy.act_many(batch(late))[:3]  # D is long gone


def test_a_halted_symbols_rank_is_refused_when_the_others_bars_start_too_late(ranking):
    bars = {s: rows.tail(ranking[0].lookback) for s, rows in up_to(days(120)[86]).items()}
    results = dict(zip(bars, ranking[0].act_many(batch(bars)), strict=True))
    assert "needs earlier bars of" in str(results.pop("B"))
    assert not any(isinstance(result, InputError) for result in results.values())


def test_other_symbols_altogether_are_ranked_among_themselves(ranking):
    bars = up_to(days(120)[95])
    renamed = {s.lower(): rows.drop(columns="symbol") for s, rows in bars.items()}
    scores = [[d.scores for d in ranking[0].act_many(batch(each))] for each in (bars, renamed)]
    assert scores[0] == scores[1]
    first, *_ = ranking[0].act_many(batch(renamed | {"c": "garbage"}))
    assert "another request was refused" in str(first)


def test_a_function_needs_permission_and_is_served_as_it_was_trained(tmp_path):
    fragile = {"function": f"{desk.__name__}:fragile", "lookback": 0}
    policy, dataset = random_policy({"data": {"source": BARS, "features": [SCORE, fragile]}})
    policy.save(tmp_path)
    with pytest.raises(UserError, match=r"desk:score as data.features.0.function"):
        Policy.load(tmp_path)
    policy = Policy.load(tmp_path, allow_imports=True)
    (window,) = observed(policy, {"A": BARS[-policy.lookback :]}).values()
    np.testing.assert_allclose(window.features[-8:], dataset.features[-8:], atol=1e-6)
    good, bad = policy.act_many([{"bars": BARS}, {"bars": BARS.assign(volume=0)}])
    assert good == policy.act(BARS) and "desk:fragile gives -inf" in str(bad)


def test_a_lookback_may_pass_two_thousand_bars():
    bars = walk(pd.date_range("2020", periods=4000, freq="h", tz="UTC"))
    features = [{"name": "momentum", "bars": 2500}]
    policy, dataset = random_policy({"data": {"source": bars, "features": features}})
    windows = observed(policy, {"A": bars})
    found = policy.observer.join(list(windows.values())).features
    assert found[-8:].tobytes() == dataset.features[-8:].tobytes()
