"""`compare`, and how often its paired test raises a false alarm."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from statsmodels.stats.multitest import multipletests

from benchmarks.comparisons import share_told_apart
from rllib_masked_trading import Experiment, UserError, backtest, load_bars
from rllib_masked_trading.cli import main
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.statistics import paired
from rllib_masked_trading.workflows.compare import compare
from tests.evaluation.markets import FREE

BARS = load_bars("synthetic:planted?bars=600&edge=0.6")
SIGNAL = BARS.set_index("timestamp")["signal"]


def traded(targets, bars=BARS, out=None, **sections):
    experiment = Experiment.parse({"data": {"source": bars}, "account": FREE} | sections)
    return backtest(experiment, targets=targets[targets.index.isin(bars["timestamp"])], out=out)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    traded(SIGNAL * 0 + 1, out=folder / "held")
    traded(SIGNAL, BARS[200:], folder / "timed", rules={"stop_loss": 0.5})
    return folder


def test_equally_good_policies_are_seldom_told_apart_and_a_better_one_is():
    assert 0.03 < share_told_apart(250, 1500) < 0.07
    assert share_told_apart(750, 100, skill=0.4) > 0.9


def test_the_interval_is_that_of_the_textbook_for_independent_normal_returns():
    """Jobson and Korkie's variance, as Memmel (2003) corrected it."""
    bars, a, b, rho = 200_000, 0.2, 0.6, 0.5
    draws = np.random.default_rng(0).multivariate_normal([a, b], [[1, rho], [rho, 1]], bars)
    first, second = (Curve(np.arange(bars), np.cumprod(1 + 1e-4 * own)) for own in draws.T)
    found, scale = paired.differences(first, second)["sharpe"], first.bars_per_year**0.5
    error = ((2 - 2 * rho + (a**2 + b**2 - 2 * a * b * rho**2) / 2) / bars) ** 0.5
    assert found.value == approx(second.sharpe - first.sharpe)
    assert np.ptp(found.interval) / scale == approx(2 * 1.96 * error, rel=0.04)


def test_holms_p_values():
    p = [0.04, 0.001, 0.03, 0.6, 0.7]
    assert paired.holm(p) == approx(multipletests(p, method="holm")[1])


def test_the_test_is_on_shared_bars_and_the_settings_that_differ_are_listed(runs):
    found = compare(runs / "held", runs / "timed")
    equity = [
        pd.read_parquet(runs / name / "steps.parquet")["equity"] for name in found.table.index
    ]
    held, timed = (own[-400:].pct_change().dropna().to_numpy() for own in equity)
    row, yearly = found.table.loc["timed"], 24 * 365.25
    lead = timed.mean() / timed.std(ddof=1) - held.mean() / held.std(ddof=1)
    assert row["shared_bars"] == 400 and row["sharpe_difference"] == approx(lead * yearly**0.5)
    assert row["mean_return_difference"] == approx((timed - held).mean() * yearly)
    assert found.summary["reason"] == "The Sharpe ratio of timed is higher than that of held."
    assert found.settings.to_dict("index") == {"rules.stop_loss": {"held": None, "timed": 0.5}}
    assert "cover different bars" in found.summary["warnings"][0]
    assert found.summary["reason"] in found._repr_html_()


def test_the_same_run_twice_and_a_flat_one_and_one_on_other_dates(runs):
    flat, early = traded(SIGNAL * 0), traded(SIGNAL, BARS[:100])
    found = compare(runs / "timed", runs / "timed", flat, early)
    assert list(found.table.index) == [f"{runs}/timed (1)", f"{runs}/timed (2)", "Run 3", "Run 4"]
    same, worse, untested = (test["sharpe"] for test in found.summary["tests"].values())
    assert (same["value"], same["p"], untested) == (0, 1, None) and worse["value"] < 0
    assert compare(flat, flat).summary["verdict"] == "No evidence of a difference."
    assert compare(runs / "timed", early).summary["verdict"] == "Not tested."


@pytest.mark.slow
def test_the_command_takes_runs_of_the_first_release(tmp_path, monkeypatch, capsys):
    """One has only its policy, and the other the files that its `train` wrote."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("warnings.formatwarning", None)  # `main` replaces it
    for name in ("bare", "[b]tested"):
        shutil.copytree(Path(__file__).parents[1] / "formats/v1", name)
    backtest("[b]tested", out="[b]tested/test")
    Path("[b]tested/test/about.json").unlink()
    summary, experiment = Path("[b]tested/test/summary.json"), Path("[b]tested/experiment.yaml")
    added = ("interest_rate", "delistings", "test_looks", "robustness", "ridge", "feature_use")
    old = {k: v for k, v in json.loads(summary.read_text()).items() if k not in added}
    summary.write_text(json.dumps(old))
    experiment.write_text(experiment.read_text().replace("fee_bps: 1.0", "fee_bps: 2.5"))
    looks = list(Path("[b]tested/looks").iterdir())

    monkeypatch.setattr(sys, "argv", ["masked-trading", "compare", "bare", "[b]tested"])
    with pytest.raises(SystemExit) as stop:
        main()
    text = capsys.readouterr().out
    assert stop.value.code == 0 and "Report: runs/comparison/report.html" in text
    assert "[b]tested" in text and "2.5 bps" in text and "No evidence of a difference." in text
    stored = json.loads(Path("runs/comparison/summary.json").read_text())
    assert stored["settings"] == {"account.fee_bps": {"bare": 1, "[b]tested": 2.5}}
    for _ in range(2):  # the first leaves its own summary.json beside the run's `test`
        compare("bare", "[b]tested", out="[b]tested", overwrite=True)
    assert list(Path("[b]tested/looks").iterdir()) == looks  # reading is no new look


def test_what_cannot_be_compared_is_refused_and_nothing_is_written_over(runs, tmp_path):
    held = runs / "held"
    damaged = shutil.copytree(held, tmp_path / "damaged")
    (damaged / "steps.parquet").write_text("cut")
    for others, words in [
        ([], "takes 2 to 20 runs"),
        ([tmp_path / "absent"], "absent is not a folder"),
        ([tmp_path], "holds no policy.json"),
        ([damaged], "cannot read the backtest"),
        ([[held]], "takes folders"),
    ]:
        with pytest.raises(UserError, match=words):
            compare(held, *others)
    with pytest.raises(UserError, match="holds an earlier result"):
        compare(held, held, out=runs / "timed")


def test_a_lead_that_comes_from_look_ahead_is_no_difference(runs):
    cheat = traded(np.sign(BARS.set_index("timestamp")["close"].diff().shift(-1)))
    for pair in ((runs / "held", cheat), (cheat, runs / "held")):
        summary = compare(*pair).summary
        assert not summary["differ"] and summary["verdict"] == "Not a fair test."
