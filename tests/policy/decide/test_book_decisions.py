"""What a policy decides for a book, in its backtest and in the Gymnasium envs."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest

from rllib_masked_trading import Experiment, TradingEnv, TradingVectorEnv, check_masked_env
from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading.load import load_bars
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import IllegalActionError, UserError
from rllib_masked_trading.evaluation.backtest.run import run_policy
from rllib_masked_trading.market import universe
from rllib_masked_trading.market.settings.book import MAX_NAMES
from rllib_masked_trading.policy.scorers.scoring import Ensemble
from tests.audit.book_auditor import audit_book
from tests.market.panels import asking, panel, random_account, random_panel, trade
from tests.policies import random_policy

LEVELS = [-0.25, 0, 0.25]
BOOK = {"max_names": 3, "max_net": 0.55, "max_gross": 0.8, "max_turnover": 0.8}
DATA = {"features": ["returns", "range"], "window": 2}


def no_shorts_in_a_poor_book(account, bar, positions):
    return ~((account["equity"] < 1e6)[:, None] & (positions < 0))


@pytest.fixture(scope="module")
def bars():
    return random_panel(np.random.default_rng(3), 9, 200)


@pytest.fixture(scope="module")
def account():
    return random_account(np.random.default_rng(0), LEVELS)


def policy_for(bars, account, book=BOOK, **rules):
    sections = {
        "data": {"source": bars, "jumps": "real", **DATA},
        "account": account,
        "rules": rules,
        "book": book,
    }
    return random_policy(sections, seed=2)[0]


def backtest_of(policy, bars):
    data = DataSettings(source=bars, jumps="real", **DATA).for_book()
    return run_policy(policy, prepare(data, spec=policy.manifest.features), "all")


def test_a_policys_trades_pass_the_audit_and_no_mask_is_broken(bars, account):
    result = backtest_of(policy_for(bars, account, min_hold_bars=2), bars)
    steps, trades = result.steps_frame(), result.trades_frame()
    seen = bars.merge(steps[["timestamp", "symbol"]])
    found = audit_book(seen, account, {"min_hold_bars": 2}, BOOK, trades)
    assert found.violations == []
    assert found.fills["order"] > 100
    assert all(mask[a] for mask, a in zip(steps["action_mask"], steps["action"], strict=True))
    assert {"max_names", "max_net"} <= set(steps["blocked_by"].explode())
    assert result.log.book.profit.sum() == pytest.approx(result.curve.equity[-1] - 1e6)


def test_renaming_and_reordering_the_symbols_changes_no_decision(bars, account):
    policy = policy_for(bars, account)
    names = dict(zip(bars["symbol"].unique(), "ZAYBXCWDV", strict=True))
    renamed = bars.assign(symbol=bars["symbol"].map(names)).sample(frac=1, random_state=0)
    for blind in (False, True):
        if blind:  # every name is then tied with every other
            policy.scorer.weights[: 4 * 16] = 0
        steps, others = (backtest_of(policy, one).steps_frame() for one in (bars, renamed))
        both = steps.assign(symbol=steps["symbol"].map(names)).merge(
            others, on=["timestamp", "symbol"]
        )
        assert len(both) == len(steps)
        assert both["action_x"].tolist() == both["action_y"].tolist()
        assert both["target_x"].ne(0).sum() > 100


def test_changing_later_bars_changes_no_earlier_decision(bars, account):
    policy, cut = policy_for(bars, account), bars["timestamp"].quantile(0.4)
    early, whole = (
        backtest_of(policy, b).steps_frame() for b in (bars[bars["timestamp"] <= cut], bars)
    )
    whole = whole[whole["timestamp"] <= cut].reset_index(drop=True)
    pd.testing.assert_frame_equal(early, whole)


def test_a_policy_of_20_names_runs_on_50():
    source = "synthetic:panel?bars=120&symbols="
    policy = policy_for(load_bars(f"{source}20"), {"positions": LEVELS})
    result = backtest_of(policy, load_bars(f"{source}50"))
    assert result.trades_frame()["symbol"].nunique() > 20
    assert result.log.book.closes["names"].max() == 3


def test_the_gate_and_a_mask_function_see_the_book(bars, account):
    function = f"{__name__}:no_shorts_in_a_poor_book"
    policy = policy_for(bars, account, mask_function=function, min_confidence=0.5)
    steps = backtest_of(policy, bars).steps_frame()
    level = steps["account"].str["level"]
    opens_short = (steps["target"] < 0) & (level >= 0)
    assert (steps["equity"][opens_short] >= 1e6).all()
    assert "mask_function" in set(steps["blocked_by"].explode())
    gated = steps[steps["gated"]]
    assert len(gated) > 10
    assert ((gated["target"] == level[gated.index]) | (gated["target"] == 0)).all()


def test_a_scorer_in_python_gives_the_compiled_loops_steps(bars, account):
    policy = policy_for(bars, account, min_confidence=0.5, min_hold_bars=2)
    fused = backtest_of(policy, bars).steps_frame()
    policy.scorer = Ensemble([policy.scorer])
    pd.testing.assert_frame_equal(backtest_of(policy, bars).steps_frame(), fused, check_exact=True)
    assert fused["gated"].any() and fused["target"].ne(0).sum() > 100


def test_a_gated_name_holds_though_an_exit_is_worth_as_much(bars, account):
    """Every value is 0, but for a long's while the name is flat."""
    policy = policy_for(bars, account, book={}, min_confidence=0.5)
    policy.scorer = SimpleNamespace(
        state_size=0,
        temperature=1.0,
        values=lambda seen, masks, state: (seen[:, 4:5] == 0) * np.array([0.0, 0, 9]),
    )
    steps = backtest_of(policy, bars).steps_frame()
    gated = steps[steps["gated"] & (steps["account"].str["level"] > 0)]
    assert len(gated) > 100 and (gated["target"] > 0).all()


def test_membership_forbids_entries_and_closes_what_is_held():
    bars = panel(A=[10] * 7, B=[5] * 7)
    bars["in_universe"] = [1, 1, 0, 0, 1, 1, 1] + [1] * 7
    bars["can_sell"] = [1, 1, 0, 1, 1, 1, 1] + [1] * 7
    traded = trade(asking(bars, A=[0.5] * 7), {}, rules={"min_hold_bars": 5})
    # It cannot be sold at the third close, and so goes after the fourth.
    assert traded.steps["target"][:7].tolist() == [0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5]
    assert list(traded.steps["blocked_by"][3]) == ["in_universe"]
    assert len(trade(asking(bars, A=[0.5] * 7), None).trades) == 1  # it is for books alone


def test_groups_come_from_a_sector_column_as_of_each_bar():
    bars = panel(A=[10] * 5, B=[5] * 5)
    bars["Sector"] = ["Energy"] * 8 + ["Utilities"] * 2
    steps = trade(asking(bars, A=[0.5], B=[None] + [0.5] * 4), {"max_group": 0.6}).steps
    assert steps["target"][5:].tolist() == [0, 0, 0, 0.5, 0.5]
    assert list(steps["blocked_by"][6]) == ["max_group"]


def env_sections(bars, account):
    return {"data": {"source": bars, "jumps": "real", **DATA}, "account": account, "book": BOOK}


def test_the_env_gives_each_name_a_turn_and_its_rewards_sum_to_the_log_return(bars, account):
    env = gym.make("MaskedTrading-v0", **env_sections(bars, account), episode_length=40)
    check_masked_env(env)
    _, info = env.reset(seed=0)
    rng, total, names, refused, done = np.random.default_rng(0), 0, set(), set(), False
    while not done:
        names.add(env.unwrapped.market.symbols[info["name"]])
        for action in np.flatnonzero(info["action_mask"] == 0):
            refused.update(env.unwrapped.blocked_by(action))
            with pytest.raises(IllegalActionError, match=r"blocked by [a-z]"):
                env.step(action)
        _, reward, *ends, info = env.step(rng.choice(np.flatnonzero(info["action_mask"])))
        total, done = total + reward, any(ends)
    assert total == pytest.approx(np.log(info["equity"] / 1e6))
    assert len(names) > 5
    assert {"max_names", "max_net"} <= refused


def test_the_vector_env_plays_each_book_as_a_lone_env_does(bars, account):
    sections = env_sections(bars, account) | {"episode_length": 5}
    vector, lone = TradingVectorEnv(sections, 3), TradingEnv(sections)
    (many, _), (one, _) = vector.reset(seed=1), lone.reset(seed=1)
    ends = 0
    for _ in range(150):
        np.testing.assert_array_equal(many["observations"][0], one["observations"])
        actions = many["action_mask"].argmax(1)
        many, rewards, *_ = vector.step(actions)
        one, reward, _, truncated, _ = lone.step(actions[0])
        assert rewards[0] == reward
        if truncated:
            (many, *_), (one, _), ends = (
                vector.step(many["action_mask"].argmax(1)),
                lone.reset(),
                ends + 1,
            )
    assert ends > 2


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"book": {"max_group": 0.5}}, "book.max_group needs groups"),
        ({"book": {"max_group": 0.5, "groups": {"A": "x"}}}, "B is in no group"),
        (
            {"book": {"max_group": {"y": 0.5}, "groups": {"A": "x", "B": "x", "C": "y"}}},
            "the group 'y', which has no members in these bars; their groups are x",
        ),
        ({"book": {"max_gross": 0.1}}, "book.max_gross is 0.1 and the smallest level 0.5"),
        ({"book": {"max_net": 0.1}}, "book.max_net is 0.1 and the smallest level 0.5"),
        (
            {"book": {"max_group": {"x": 0.1}, "groups": {"A": "x", "B": "x"}}},
            "book.max_group is 0.1 and the smallest level 0.5",
        ),
        ({"book": {"min_cash": 5000}}, "book.min_cash is 5000.*a fraction of equity"),
        ({"book": {"max_name": 5}}, "did you mean 'max_names'"),
        ({"book": {}, "rules": {"max_leverage": 2}}, "book.max_gross limits the leverage"),
        ({"book": {}, "algorithm": {"name": "dqn"}}, "DQN cannot train a book"),
    ],
)
def test_a_book_that_cannot_work_is_refused_with_the_cause(sections, message):
    data = {"source": panel(A=[1, 2] * 20, B=[3, 4] * 20), "features": [], "window": 1}
    with pytest.raises(UserError, match=message):
        TradingEnv(Experiment.load({"data": data, **sections}))


def test_targets_that_nothing_can_meet_and_a_bare_heading_are_refused(tmp_path):
    with pytest.raises(UserError, match=r"book.max_gross is 0.05"):
        trade(asking(panel(A=[1, 1]), A=[0.5]), {"max_gross": 0.05})
    (tmp_path / "e.yaml").write_text("data: {source: x}\nbook:\n  # max_names: 5\n")
    with pytest.raises(UserError, match="`book:` has nothing under it"):
        Experiment.load(tmp_path / "e.yaml")


def test_mixed_intervals_and_too_many_names_are_refused(monkeypatch):
    bars = asking(panel(A=[1] * 12, B=[2, None, None] * 4))
    with pytest.raises(UserError, match="those of A are 1d apart and those of B 3d"):
        trade(bars, {})
    assert MAX_NAMES == 5000
    monkeypatch.setattr(universe, "MAX_NAMES", 1)
    with pytest.raises(UserError, match="at most 1 names, and these bars have 2"):
        trade(bars, {})
