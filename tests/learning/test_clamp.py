import pytest
import torch
from pytest import approx

from rllib_masked_trading import Experiment, UserError
from rllib_masked_trading.learning.reward_clamp import RewardClamp
from rllib_masked_trading.market.settings import RewardSettings
from tests.learning.helpers import logged_collector, make_trainer, run


def after(*steps, alpha=0.1, moving=False):
    clamp = RewardClamp(alpha, moving, torch.device("cpu"))
    return clamp, clamp(torch.tensor(steps).float()).tolist()


def test_the_first_observation_sets_an_average_and_later_ones_weigh_at_least_0_4():
    assert after([2, 1, -5])[0].averages.tolist() == [2, 5]
    assert after([2, -5], [4, -10])[0].averages.tolist() == approx([2.8, 7])
    assert after([2, -5], [4, -10], alpha=0.5)[0].averages.tolist() == approx([3, 7.5])


def test_a_dry_spell_leaves_an_average_alone():
    assert after([2, -5], [0, -5], [-1, -5], [0, 0])[0].averages.tolist() == [2, 5]


@pytest.mark.parametrize(
    ("step", "clamped"),
    [
        ([0, -9], [0, -3]),  # no win yet
        ([2, -4], [1, -2.2]),
        ([1, -9], [1, -3]),
        ([9, -2], [1, -1]),
    ],
)
def test_the_loss_bound_is_1_1_times_the_ratio_of_averages_within_1_to_3(step, clamped):
    assert after(step)[1][0] == approx(clamped)


def test_the_margin_answers_the_share_of_wins_that_were_clipped():
    clamp, _ = after([2, 0.5, -1, 0])  # one of two wins: 0.95 × 0.05 + 0.05 × 0.5
    assert (clamp.clip_rate.item(), clamp.margin.item()) == approx((0.0725, 1.5))
    assert after([2])[0].margin.item() == approx(1.8)
    assert after([2], [-1], [0])[0].margin.item() == approx(1.8)
    assert after(*[[2]] * 9)[0].margin.item() == 5
    # 0.05 × 0.95^n first falls below 0.05 / 1.5 at n = 8.
    assert [after(*[[0.5]] * n)[0].margin.item() for n in (7, 8, 20)] == approx([1.5, 1.25, 1])


def test_a_moving_win_bound_scales_the_loss_bound():
    assert after([2, -4], moving=True)[0].bounds.tolist() == approx([3, 6.6])
    assert after([0.2, -0.4], moving=True)[0].bounds.tolist() == approx([1, 2.2])


def test_the_support_follows_the_bounds_slowly():
    clamp, _ = after([2, -4], [2, -4])
    assert clamp.atoms(2, scale=10).tolist() == approx([-10 * (2.2 - 1.2 * 0.999**2), 10])


def test_it_never_reads_from_the_device():
    clamp = RewardClamp(0.4, True, torch.device("meta"))
    assert clamp(torch.empty(4, 8, device="meta")).shape == (4, 8)
    assert clamp.atoms(5, 2).is_meta


def test_the_learner_sees_clamped_rewards_and_logs_the_bounds():
    trainer = make_trainer(plan={"reward": RewardSettings(clamp=True)}, name="dqn")
    (metrics,) = run(trainer, logged_collector(trainer.network)[0], 30)
    assert trainer.replay.columns.reward[:30].tolist() == [1] * 30
    assert (metrics["clamp_win_bound"], metrics["clamp_loss_bound"]) == (1, 3)


def test_a_moving_support_with_a_moving_win_bound_is_refused():
    algorithm = {"name": "dqn", "atoms": 51, "moving_support": True}
    reward = {"clamp": True, "clamp_moving_win_bound": True}
    with pytest.raises(UserError, match="feed each other"):
        Experiment.load({"data": {"source": "x.csv"}, "algorithm": algorithm, "reward": reward})
