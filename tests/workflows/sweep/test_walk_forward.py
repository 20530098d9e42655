"""Walk-forward on a real Ray. Each run pays for new actors, so tests share one."""

import io
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from rich.console import Console

from rllib_masked_trading.data.dataset import prepare
from rllib_masked_trading.data.reading.load import load_bars, read_bars
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.report.console import render
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.workflows.backtest import backtest
from rllib_masked_trading.workflows.sweep.outcomes import Outcome
from rllib_masked_trading.workflows.sweep.trial import Job, Trial
from rllib_masked_trading.workflows.sweep.walk_forward import walk_forward
from rllib_masked_trading.workflows.tasks.market import MarketTask
from rllib_masked_trading.workflows.train.command import train
from tests.browser import PHONE, chromium, facts, fits, opened
from tests.evaluation.markets import SMALL, SOURCE
from tests.evaluation.report.helpers import Page

pytestmark = pytest.mark.usefixtures("two_cpus")

KEYS = {
    "walk_forward": {"folds": 3, "mode": "rolling"},
    "algorithm.forecaster": {"enabled": True, "horizon": 5},
    "reward.guide": False,  # with one, every seed finds the same policy
}
HOOK = """
import os
import pandas as pd

def fail_late(reward, account, bar):
    late = pd.Timestamp(bar["timestamp"].max()) > pd.Timestamp("2000-02-25")  # past fold 1
    if late and not os.path.exists("{mended}"):
        raise ValueError("too late")
    return reward
"""


@pytest.fixture(scope="module")
def walked(tmp_path_factory):
    return walk_forward(SMALL, KEYS, tmp_path_factory.mktemp("walk"))


def stored(result, fold, seed):
    return Policy.load(result.path / "policies" / f"fold-{fold}-seed-{seed}")


def test_the_folds_join_into_the_median_seeds_curve(walked):
    summary, walk = walked.summary, walked.summary["walk_forward"]
    assert summary["edge"] and summary["held_out"] and summary["illegal_actions"] == 0
    equity = pd.read_parquet(walked.path / "equity.parquet").set_index("timestamp")
    assert equity.index.tolist() == load_bars(SOURCE)["timestamp"][1500:].tolist()
    totals = (equity.iloc[-1] / 100_000 - 1).tolist()
    assert totals == pytest.approx([seed["total_return"] for seed in walk["seeds"]])
    assert len(set(totals)) > 1 and summary["total_return"] == pytest.approx(np.median(totals))
    by_fold = np.array([fold["seed_returns"] for fold in walk["folds"]])
    assert np.prod(1 + by_fold, axis=0) - 1 == pytest.approx(totals)


def test_each_fold_has_its_own_scaling_and_a_gap(walked):
    signal = load_bars(SOURCE).set_index("timestamp")["signal"]

    def between(start, end):
        return signal[(signal.index >= start) & (signal.index < end)]

    for fold in walked.summary["walk_forward"]["folds"]:
        mean = stored(walked, fold["fold"], 0).manifest.features.mean
        assert mean == pytest.approx([between(*fold["train"]).mean()])
        assert len(between(fold["train"][1], fold["validation"][0])) == 5
        assert len(between(fold["validation"][1], fold["test"][0])) == 5
        assert len(between(fold["train"][0], fold["test"][0])) == pytest.approx(1500, abs=1)


def test_a_folds_policy_is_the_same_whatever_comes_after_its_validation(walked):
    policy = stored(walked, fold=2, seed=1)
    periods = policy.manifest.data.periods
    experiment = Experiment.load(SMALL, KEYS | {"run.seed": 1})
    bars = read_bars(experiment.data)
    twist = np.where(bars.time < periods["validation"][1], 1, 3)
    prices = {name: getattr(bars, name) * twist for name in ("open", "high", "low", "close")}
    bars = replace(bars, **prices, columns={"signal": bars.columns["signal"] * (2 - twist)})

    outcome = Outcome(0, {})
    trial = Trial(
        Job(experiment, periods=periods), MarketTask(experiment, prepare(experiment.data, bars))
    )
    while outcome.status == "running":
        trial.advance(outcome)
    trial.close()
    np.testing.assert_equal(dict(outcome.policy[1]), dict(policy.tensors))
    assert any((stored(walked, 2, 0).tensors[k] != v).any() for k, v in policy.tensors.items())


def test_the_first_fold_trades_as_its_policy_does_alone(walked):
    alone = backtest(stored(walked, 1, walked.summary["walk_forward"]["median_seed"])).steps
    joined = pd.read_parquet(walked.path / "steps.parquet")
    assert len(alone) == 500 and alone.equals(joined[:500])


def test_the_page_and_the_console_show_the_spread(walked):
    page, console = Page(walked.report), Console(file=io.StringIO(), width=200)
    assert {"Seeds", "Folds", "Validation score"} <= set(page.texts)
    assert "median of 3 seeds" in page.texts[1]
    assert [line["name"] for line in page.charts[0]["data"]].count("Other seeds") == 2
    console.print(render(walked.summary))
    assert "3 folds. Total return of each seed" in console.file.getvalue()


def test_the_chart_marks_each_fold_where_it_starts(walked):
    times, bars = walked.equity.index, load_bars(SOURCE)["timestamp"]
    with chromium() as browser, opened(browser, walked.report, viewport=PHONE) as page:
        assert fits(page, 390) and facts(page)["Seed"].endswith("the median of 3")
        assert not {"Training", "Validation", "Test"} & facts(page).keys()
        chart = page.locator(".chart").first
        area = chart.locator(".nsewdrag").bounding_box()
        for fold in walked.summary["walk_forward"]["folds"]:
            label = chart.get_by_text(f"Fold {fold['fold']}").bounding_box()
            share = (pd.Timestamp(fold["test"][0]) - times[0]) / (times[-1] - times[0])
            for name, (start, end) in ((name, fold[name]) for name in fold["bars"]):
                own = bars[(bars >= start) & (bars < end)].iloc[[0, -1]]
                assert list(map(pd.Timestamp, fold["bars"][name])) == own.tolist()
                assert f"to {own.iloc[1]:%Y-%m-%d}" in page.inner_text("section:has(.folds)")
            assert 0 <= label["x"] - area["x"] - share * area["width"] < 5


def test_train_does_not_take_its_folder_for_a_run_to_resume(walked):
    with pytest.raises(UserError, match="has no checkpoint to resume from"):
        train(SMALL, walked.path, resume=True)


def test_the_policy_that_is_left_has_seen_the_last_bar_and_decides_on_it(walked):
    policy, bars = Policy.load(walked.path), load_bars(SOURCE)
    assert policy.act(bars[-policy.lookback :]).action in range(5)
    latest = {"data.start": str(bars["timestamp"].iloc[-40])}
    assert not backtest(walked.path, data=SOURCE, overrides=latest).summary["held_out"]
    assert walk_forward(SMALL, out=walked.path, resume=True).summary == walked.summary


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"walk_forward.folds": 2}, "walk_forward.folds was 3 and is now 2"),
        ({"walk_forward.warm_start": True}, "walk_forward.warm_start was False"),
        ({"data.source": f"{SOURCE}&seed=7"}, "has changed since this run began"),
    ],
)
def test_a_resume_with_other_folds_or_bars_is_refused(walked, keys, words):
    with pytest.raises(UserError, match=words):
        walk_forward(SMALL, keys, walked.path, resume=True)


def test_a_failed_fold_gives_no_report_and_a_resume_goes_on_from_the_others(tmp_path, monkeypatch):
    (tmp_path / "fold_hooks.py").write_text(HOOK.format(mended=tmp_path / "mended"))
    monkeypatch.chdir(tmp_path)
    folds = {"folds": 2, "seeds": 1, "warm_start": True, "mode": "rolling"}
    keys = {"walk_forward": folds, "reward.function": "fold_hooks:fail_late"}
    keys |= {"run.seeds": 2, "run.steps": 512, "run.validations": 1}
    with pytest.raises(UserError, match=r"fold 2, seed 0 failed: .*too late"):
        walk_forward(SMALL, keys, "out")
    assert [path.name for path in tmp_path.glob("out/policies/*")] == ["fold-1-seed-0"]
    assert not (tmp_path / "out" / "report.html").exists()

    (tmp_path / "mended").touch()
    written = (tmp_path / "out/folds/0000/trial.json").stat().st_mtime_ns
    result = walk_forward(SMALL, keys, "out", resume=True)
    assert (tmp_path / "out/folds/0000/trial.json").stat().st_mtime_ns == written
    places = ("policies/fold-1-seed-0", "policies/fold-2-seed-0", "policy")
    first, second, last = (Policy.load(result.path / p, allow_imports=True) for p in places)
    assert last.manifest.ancestors == (first.fingerprint, second.fingerprint)
    assert last.manifest.features == first.manifest.features and last.manifest.network.seeds == (
        0,
        1,
    )
    assert last.manifest.data.seen[0][0] == first.manifest.data.periods["train"][0]
    assert result.summary["held_out"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"walk_forward.gap": 2000}, "too few bars to walk forward"),
        ({"walk_forward.mode": "sliding"}, "rolling"),
        ({"run.runners": 2}, "one fold needs"),
    ],
)
def test_what_cannot_run_is_refused_and_writes_nothing(tmp_path, keys, words):
    with pytest.raises(UserError, match=words):
        walk_forward(SMALL, keys, tmp_path / "out")
    assert not (tmp_path / "out").exists()
