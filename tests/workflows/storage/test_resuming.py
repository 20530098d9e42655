import json
from pathlib import Path

import pytest
import yaml

from rllib_masked_trading import Experiment, UserError
from rllib_masked_trading.market.settings import RuleSettings
from rllib_masked_trading.workflows.storage import checkpoints, resuming

V1 = Path(__file__).parents[2] / "formats" / "v1"
SOURCE = {"data": {"source": "bars.csv"}}


def header(overrides):
    experiment = Experiment.load(SOURCE, overrides)
    return json.loads(json.dumps({"experiment": experiment.model_dump(mode="json")}))


def resumed(stored, overrides=None):
    return resuming.resumed_experiment(stored, Experiment.load(SOURCE, overrides)).flat()


def test_an_unset_key_of_any_section_keeps_the_checkpoints_value():
    earlier = {
        **{"data.window": 3, "data.split.test": 0.3, "data.separator": ";", "account.fee_bps": 7},
        **{"rules.stop_loss": 0.1, "reward.clamp": True, "algorithm.name": "dqn"},
        **{"algorithm.forecaster.enabled": True, "run.steps": 999, "walk_forward.folds": 2},
    }
    assert resumed(header(earlier)) == Experiment.load(SOURCE, earlier).flat()


def test_a_key_that_is_set_wins_or_is_refused_even_at_its_default():
    stored = header({"run.steps": 999, "algorithm.name": "dqn", "algorithm.gamma": 0.5})
    longer = resumed(stored, {"run.steps": 1_000_000})
    assert (longer["run.steps"], longer["algorithm.epsilon_steps"]) == (1_000_000, 249)
    with pytest.raises(UserError, match=r"resume: algorithm.gamma was 0.5 and is now 0.9\. "):
        resumed(stored, {"algorithm.gamma": 0.9})
    with pytest.raises(UserError, match=r"resume: algorithm.name was dqn and is now ppo\. "):
        resumed(stored, {"algorithm.name": "ppo"})


@pytest.mark.parametrize("key", ["rules.mask_function", "reward.function"])
def test_a_checkpoint_cannot_choose_what_code_runs(key):
    with pytest.raises(UserError, match=f"{key} was theirs:run and is now None"):
        resumed(header({key: "theirs:run"}))


def test_another_file_is_not_read_with_the_old_ones_layout():
    stored = header({"data.roles": {"close": "Px"}, "data.window": 3, "data.adjust": False})
    moved = resumed(stored, {"data.source": "bars.parquet"})
    assert (moved["data.roles"], moved["data.window"], moved["data.adjust"]) == ({}, 3, False)


def test_a_version_1_checkpoint_gives_every_setting_to_an_experiment_that_has_none():
    stored = checkpoints.read_header(checkpoints.list_checkpoints(V1)[-1])
    now = resumed(stored, {"data.source": "sample:sp500"})
    then = Experiment.load(V1 / "experiment.yaml").flat(given_only=True)
    assert {key: now[key] for key in then} == then and then["algorithm.epsilon_steps"] == 100_000


def test_a_key_that_a_checkpoint_lacks_gets_the_value_of_that_time(monkeypatch):
    stored = header({})
    del stored["experiment"]["rules"]["cooldown_bars"]
    monkeypatch.setitem(RuleSettings.ADDED, "cooldown_bars", 5)
    assert resumed(stored)["rules.cooldown_bars"] == 5


def test_each_key_since_version_1_has_its_value_of_that_time():
    """A new key goes in its section's ADDED, so that old runs resume as they were."""
    old = Experiment.parse(yaml.safe_load((V1 / "experiment.yaml").read_text()))
    added = old.flat().keys() - old.flat(given_only=True).keys()
    assert not added - Experiment.added_keys().keys(), "add these to their sections' ADDED"


def test_the_same_synthetic_market_resumes_whatever_the_cpu_made_of_its_last_bits():
    source = {"data.source": "synthetic:planted?seed=1"}
    stored = header(source) | {"data_fingerprint": "there"}
    resuming.check_fingerprint(stored, Experiment.load(SOURCE, source), "here", "the data")
    for other in ({"data.source": "synthetic:planted"}, source | {"data.end": "2001-01-01"}):
        with pytest.raises(UserError, match="has changed"):
            resuming.check_fingerprint(stored, Experiment.load(SOURCE, other), "here", "the data")
