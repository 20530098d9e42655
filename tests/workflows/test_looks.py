"""However often a run is backtested, luck seldom passes as an edge, and a strong edge does."""

import json
import shutil

import numpy as np
import pytest

from rllib_masked_trading import Policy, backtest
from rllib_masked_trading.evaluation.statistics import evidence
from rllib_masked_trading.evaluation.statistics.summary import analyse
from rllib_masked_trading.workflows.storage.folders import output_folder
from tests.evaluation.markets import trade
from tests.s3 import s3_server
from tests.workflows.helpers import walk


def look(source, **options):
    return backtest(source, **options).summary["test_looks"]


def planted(edge, bars=1000):
    return trade(f"synthetic:planted?bars={bars}&edge={edge}", lambda own: own.columns["signal"])


def test_all_the_looks_together_have_under_one_chance_in_twenty():
    assert evidence.level(None) == evidence.level(1) == 0.025
    assert sum(map(evidence.level, range(1, 100_000))) < 0.042


def test_a_weak_edge_passes_only_the_first_look_and_a_strong_one_the_fiftieth():
    weak = planted(0.08)
    first, later = (analyse(weak, look=number).summary for number in (1, 10))
    assert first["edge"] and not later["edge"]
    assert "look 10" in later["reason"] and later["p_needed"] == 0.00025
    assert analyse(planted(0.3), look=50).summary["edge"]


def test_a_p_value_beyond_the_resamples_is_no_smaller_than_the_textbooks():
    returns = np.random.default_rng(0).normal(size=1000)
    returns = (returns - returns.mean()) / returns.std() + 4.753 / 1000**0.5  # one in a million
    assert 1e-6 < evidence.bootstrap(returns, returns, 1).p_profit < 1e-4


def test_each_new_result_on_unseen_dates_is_a_look(run):
    assert look(run) == 1
    assert look(run, split="validation") is None
    assert look(run, overrides={"rules.stop_loss": 0.01}) == 2
    assert look(run / "policy", split="all") == 3
    assert look(run, data=walk(seed=1), split="test") == 4  # other bars of the same days
    assert look(Policy.load(run), data=walk(start="2030-01-01")) == 5
    assert "stop_loss is 0.01" in (run / "looks" / "0002.json").read_text()
    assert [look(run), look(run, overrides={"rules.stop_loss": 0.01})] == [1, 2]


def test_a_stored_report_is_a_look_and_so_is_a_record_of_the_first_format(run):
    backtest(run, out=run / "test")
    backtest(run, split="all")
    (run / "looks/0001.json").unlink()
    second = json.loads((run / "looks/0002.json").read_text()) | {"format_version": 1}
    del second["prices"]
    (run / "looks/0002.json").write_text(json.dumps(second))
    assert [look(run, data=walk(seed=1)), look(run, split="all"), look(run)] == [3, 2, 1]


@pytest.mark.parametrize(
    ("marker", "places"),
    [
        ("sweep.json", ["best/policy", "trials/0001/policy"]),
        ("walk_forward.json", ["policy", "policies/fold-1-seed-0"]),
    ],
)
def test_policies_that_one_could_pick_from_share_their_looks(run, tmp_path, marker, places):
    for place in places:
        shutil.copytree(run / "policy", tmp_path / "many" / place)
    (tmp_path / "many" / marker).touch()
    (tmp_path / "many" / places[0]).with_name("experiment.yaml").touch()
    assert look(tmp_path / "many" / places[1], split="all") == 1
    assert look(tmp_path / "many") == 2


def test_a_policy_outside_a_run_counts_in_its_own_folder(run, tmp_path):
    alone = (run / "policy").rename(tmp_path / "alone")
    assert [look(alone), look(alone, split="all")] == [1, 2]
    assert list(tmp_path.rglob("looks")) == [alone / "looks"]
    policy = Policy.load(alone)
    shutil.rmtree(alone)
    assert look(policy) is None


def test_looks_at_a_sweep_on_s3_are_counted_there(run, monkeypatch):
    with s3_server(monkeypatch) as s3:
        uri = s3.uri("bucket/looked at")
        with output_folder(uri, resume=False) as folder:
            Policy.load(run).save(folder.path / "best" / "policy")
        assert [look(uri), look(s3.uri("bucket/looked at/best/policy"), split="all")] == [1, 2]
        s3.before_request = lambda method, path: method == "PUT"
        assert [look(uri), look(uri, data=walk(seed=1))] == [1, 3]
        assert s3.files("bucket/looked at/best/looks") == ["0001.json", "0002.json"]
