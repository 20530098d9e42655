from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy, run_relay
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.market.kernel.records import ACCOUNT_FIELDS
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.market.sim.cpu import Books
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.scorers.scoring import score_batch
from tests.evaluation.markets import FREE, frame, trade
from tests.policies import random_policy

DATA = {"source": "synthetic:planted?bars=1500"}
RULES = {"min_hold_bars": 3, "stop_loss": 0.004, "cooldown_bars": 2, "max_step": 1}
HOOK = {"mask_function": "tests.evaluation.markets:only_with_the_signal"}


@pytest.mark.parametrize(
    ("rules", "network"),
    [
        (RULES, {}),
        (RULES | {"observe_limits": True}, {}),
        (RULES | HOOK, {"algorithm": "dqn", "dueling": True, "atoms": 5, "forecaster": True}),
    ],
)
def test_a_backtest_is_the_training_simulator_played_greedily(rules, network):
    sections = {"data": DATA, "rules": rules}
    policy, dataset = random_policy(sections, **network)
    log = run_policy(policy, dataset, "test").log

    market = Market.build(MarketSettings.parse(sections), dataset, "test", episode_length=0)
    simulator, step = Books(market, 1, np.random.SeedSequence(0)), market.new_step(1)
    simulator.restart(np.ones(1, bool), step)
    for i in range(len(log.row)):
        actions, _, values = score_batch(policy.scorer, step.observation, step.mask)
        assert simulator.state.accounts[0, 0] == log.account[i]
        assert step.mask[0].tolist() == log.mask[i].tolist()
        assert (actions[0], values[0].argmax()) == (log.action[i], log.preferred[i])
        if i + 1 < len(log.row):
            simulator.step(actions, step.mask.copy(), step)
    assert step.truncated[0]
    assert len(set(log.action)) > 2 and log.blocked.any()


def test_the_mask_function_sees_each_symbol_on_its_own_calendar():
    rng = np.random.default_rng(0)
    parts = [
        frame(100 + rng.normal(size=n).cumsum(), name, signal=rng.choice([-1.0, 1.0], n))
        for name, n in (("A", 90), ("B", 200))
    ]
    data = {"source": pd.concat(parts), "columns": ["signal"]}
    policy, dataset = random_policy({"data": data, "rules": HOOK})
    log = run_policy(policy, dataset, "all").log
    flat = log.account["level"] == 0
    signal = dataset.bars.columns["signal"][log.row]
    assert flat[log.first].all()
    assert (log.mask[flat, 0] == (signal[flat] < 0)).all()
    assert (log.mask[flat, 4] == (signal[flat] > 0)).all()


class InPython:
    """Scores as `scorer` does, from outside compiled code, and counts each account's bars."""

    state_size = 1

    def __init__(self, scorer):
        self.scorer, self.temperature, self.state = scorer, scorer.temperature, None

    def values(self, observations, masks, state):
        self.state = state if self.state is None else self.state
        state += 1
        return self.scorer.values(observations, masks, state)


def test_a_scorer_in_python_gives_the_compiled_loops_log_and_carries_each_symbols_state():
    rng = np.random.default_rng(0)
    parts = [frame(100 + rng.normal(size=n).cumsum(), name) for name, n in (("A", 90), ("B", 200))]
    rules = RULES | {"min_confidence": 0.3, "observe_limits": True}
    policy, dataset = random_policy({"data": {"source": pd.concat(parts)}, "rules": rules})
    fused = run_policy(policy, dataset, "all").log
    policy.scorer = InPython(policy.scorer)
    stepped = run_policy(policy, dataset, "all").log
    assert all(np.array_equal(a, b) for a, b in zip(fused, stepped, strict=True))
    assert fused.gated.any() and fused.blocked.any()
    assert sorted(policy.scorer.state[:, 0]) == [90 - 27, 200 - 27]


def test_later_bars_change_no_earlier_step():
    policy, dataset = random_policy({"data": DATA, "rules": RULES})
    cut, bars = dataset.periods["test"][0, 0] + 100, dataset.bars
    factor = np.where(np.arange(len(bars)) > cut, 1.05, 1)
    prices = {name: getattr(bars, name) * factor for name in ("open", "high", "low", "close")}
    changed = prepare(DataSettings(**DATA), replace(bars, **prices), spec=dataset.spec)
    before, after = (run_policy(policy, d, "test").steps_frame() for d in (dataset, changed))
    pd.testing.assert_frame_equal(before[:101], after[:101])
    assert not before[101:].equals(after[101:])


def test_the_gate_turns_unsure_entries_into_holds_and_spares_exits():
    policy, dataset = random_policy({"data": DATA, "rules": {"min_confidence": 0.45}})
    result = run_policy(policy, dataset, "all")
    steps, level = result.steps_frame(), result.log.account["level"]
    gated = steps[steps["gated"]]
    assert (gated["target"] == level[steps["gated"]]).all()
    adds = (gated["preferred"].abs() > gated["target"].abs()) | (
        gated["preferred"] * gated["target"] < 0
    )
    assert adds.all()
    assert analyse(result).summary["gated"] == len(gated) > 0


def test_steps_have_the_documented_columns():
    steps = trade(frame([100, 110, 121]), [1, None, 0]).steps_frame()
    assert steps["timestamp"][0] == pd.Timestamp("2024-01-01", tz="UTC")
    assert steps["equity"].tolist() == pytest.approx([100_000, 110_000, 121_000])
    assert steps["target"].tolist() == [1, 1, 0]  # the last bar's decision is never filled
    assert steps["action"].tolist() == [4, 4, 2]
    assert tuple(steps["account"][1]) == ACCOUNT_FIELDS
    assert steps["account"][1]["quantity"] == pytest.approx(1000)
    assert steps["action_mask"][0].tolist() == [True] * 5


def test_a_blocked_target_is_not_traded_then_or_later():
    result = trade(frame([100] * 6), [1, 0, None, None, None, None], rules={"min_hold_bars": 3})
    steps, summary = result.steps_frame(), analyse(result).summary
    assert steps["target"].tolist() == [1] * 6
    assert (steps["preferred"][1], list(steps["blocked_by"][1])) == (0, ["min_hold_bars"])
    assert (summary["blocked"], summary["trades"], summary["illegal_actions"]) == (1, 1, 0)
    assert summary["blocked_by"] == {"min_hold_bars": 1}


def test_after_a_stop_bars_without_a_row_stay_flat():
    result = trade(frame([100, 100, 90, 120, 130]), [1] + [None] * 4, rules={"stop_loss": 0.05})
    assert result.steps_frame()["target"].tolist() == [1, 1, 0, 0, 0]
    assert result.curve.equity[2:] == pytest.approx(95_000)
    assert result.trades_frame()["reason"].tolist() == ["order", "stop_loss"]


def test_a_ruined_account_stays_flat_with_its_debt():
    closes = [100, 100, 250, 50, 400]
    result = trade(frame(closes, open=closes), [-1, None, 1, 1, 1])
    assert result.curve.equity.tolist() == pytest.approx([1e5, 1e5, -5e4, -5e4, -5e4])
    assert result.returns.tolist() == [0, -1, 0, 0]
    assert result.trades_frame()["reason"].tolist() == ["order", "ruin"]
    assert all(np.isfinite(result.score(m)) for m in ("sharpe", "sortino", "total_return"))
    assert any("Ruin" in warning for warning in analyse(result).summary["warnings"])


def test_symbols_share_the_cash_and_keep_their_own_calendars():
    source = pd.concat(
        [frame([10, 11, 12], "A", freq="2D"), frame([100, 50], "B", start="2024-01-02", freq="2D")]
    )
    result = trade(source, [1] * 5)
    # Days 1 to 5. A has bars on 1, 3 and 5, and B on 2 and 4.
    assert result.curve.equity.tolist() == pytest.approx([1e5, 1e5, 105_000, 80_000, 85_000])
    symbols = analyse(result).summary["symbols"]
    assert [symbols[name]["total_return"] for name in "AB"] == pytest.approx([0.2, -0.5])


def test_an_order_that_meets_a_halt_is_listed_as_unfilled():
    result = trade(frame([100, 100, 100], can_buy=[1, 0, 1]), [1, None, None])
    (row,) = result.trades_frame().to_dict("records")
    assert (row["filled"], row["side"], row["target"], row["quantity"]) == (False, "buy", 1, 0)
    summary = analyse(result).summary
    assert (summary["trades"], summary["unfilled"]) == (0, 1)


def test_round_trips_carry_their_own_costs_through_a_flip():
    result = trade(frame([100, 110, 99, 99]), [1, -1, 0, None], FREE | {"fee_bps": 100})
    bought = 100_000 / 101
    after_long = bought * 110 * 0.99
    sold = after_long / 111.1  # so that after its 1% fee it is short all its equity
    after_short = after_long + sold * (110 * 0.99 - 99 * 1.01)
    trades = result.trades_frame()
    assert trades["position"].tolist() == pytest.approx([bought, -sold, 0])
    assert trades["profit"][1:].tolist() == pytest.approx(
        [after_long - 100_000, after_short - after_long]
    )
    assert result.curve.equity[-1] == pytest.approx(after_short)


def test_only_bars_outside_training_and_validation_are_held_out():
    policy, dataset = random_policy({"data": DATA})
    held_out = {split: run_policy(policy, dataset, split).held_out for split in dataset.periods}
    assert held_out == {"train": False, "validation": False, "test": True, "all": False}
    with pytest.raises(UserError, match="sharpe, sortino, total_return"):
        run_policy(policy, dataset, "test").score("profit")


def test_a_blanked_column_is_seen_at_its_training_mean():
    policy, dataset = random_policy({"data": DATA})
    whole = run_policy(policy, dataset, "test")
    mean = np.full(len(dataset.bars), dataset.spec.mean[-1])
    bars = replace(dataset.bars, columns={"signal": mean})
    expected = run_policy(policy, prepare(DataSettings(**DATA), bars, spec=dataset.spec), "test")
    blanked = whole.again(without="signal")
    assert blanked.log.action.tolist() == expected.log.action.tolist() != whole.log.action.tolist()


def test_a_relay_hands_one_account_from_policy_to_policy():
    first, dataset = random_policy({"data": DATA, "rules": HOOK})
    start, end = dataset.spans["test"]
    periods = dataset.spans | {"test": ((start + end) // 2, end)}
    later = first.manifest.model_copy(
        update={"data": first.manifest.data.model_copy(update={"periods": periods})}
    )
    alone = run_policy(first, dataset, "test").log

    def relay(tensors):
        policies = [first, Policy(later, tensors)]
        return run_relay(policies, dataset.bars, dataset.periods["test"]).log

    assert (relay(first.tensors).account == alone.account).all()
    other = relay(random_policy({"data": DATA}, seed=1)[0].tensors)
    handover = np.searchsorted(dataset.bars.time[alone.row], periods["test"][0])
    assert (other.account[: handover + 1] == alone.account[: handover + 1]).all()
    assert (other.action[handover:] != alone.action[handover:]).any()
