import numpy as np
import pytest

from rllib_masked_trading.evaluation.statistics.selection import importance
from rllib_masked_trading.evaluation.statistics.verdict import judge_sweep


def test_importance_finds_a_peak_and_a_choice_and_nothing_in_noise():
    rng = np.random.default_rng(0)
    points = [{"idle": rng.random(), "kind": i % 3, "peak": rng.random()} for i in range(60)]
    scores = [-abs(p["peak"] - 0.5) + 0.15 * (p["kind"] == 1) for p in points]
    found = importance(points, scores, ["kind"])
    assert list(found) == ["peak", "kind", "idle"]
    assert found["peak"] > 0.5 and found["kind"] > 0.1 and found["idle"] < 0.05
    assert max(importance(points, rng.normal(size=60), ["kind"]).values()) < 0.1
    assert set(importance(points[:3], scores[:3], ["kind"]).values()) == {None}


@pytest.mark.parametrize(
    ("edge", "deflated", "luck"), [(False, 0.5, True), (False, 0.99, True), (True, 0.99, False)]
)
def test_only_the_test_period_clears_a_winner_of_luck(edge, deflated, luck):
    figures = {"trials": 9, "tries": 90, "validation_sharpe": 2, "luck_sharpe": 1}
    found = judge_sweep(
        {"edge": edge, "reason": "", "verdict": ""}, figures | {"deflated_sharpe": deflated}
    )
    assert found["luck"] == ("luck" in found["verdict"]) == luck
