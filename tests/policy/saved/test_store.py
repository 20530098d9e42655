"""Saving and loading a policy's folder."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.saved import store
from tests.serving import (
    exchange_bars,
    fixed_policy,
    hourly,
    other_env_policy,
    strict_policy,
    whole_bars,
)


@pytest.fixture
def folder(tmp_path):
    fixed_policy([0, 0, 0, 1, 0]).save(tmp_path / "policy")
    return tmp_path / "policy"


def edit_manifest(folder, change):
    values = json.loads((folder / "policy.json").read_text())
    change(values)
    (folder / "policy.json").write_text(json.dumps(values))


@pytest.mark.parametrize("where", ["", "policy", "best/policy"])
def test_a_loaded_policy_decides_as_the_saved_one(tmp_path, where):
    bars = exchange_bars(200)
    policy, _ = strict_policy(bars, algorithm="dqn", dueling=True, atoms=5, forecaster=True)
    policy.save(tmp_path / where)
    loaded = Policy.load(tmp_path, allow_imports=True)
    assert loaded.act(bars) == policy.act(bars)  # the fingerprint too
    assert {file.name for file in (tmp_path / where).iterdir()} == {store.MANIFEST, store.WEIGHTS}


def test_a_policy_of_another_env_is_saved_and_loaded(tmp_path):
    other_env_policy().save(tmp_path)
    assert Policy.load(tmp_path).act_on_observation([1, 2, 3], [1, 1, 0]).action == 1


def test_the_fingerprint_follows_weights_and_rules():
    policies = [
        fixed_policy([0, 0, 0, 1, 0]),
        fixed_policy([0, 0, 0, 1, 1e-9]),
        fixed_policy([0, 0, 0, 1, 0], rules={"min_hold_bars": 1}),
        fixed_policy([0, 0, 0, 1, 0]),
    ]
    prints = [policy.fingerprint for policy in policies]
    assert len(set(prints)) == 3 and prints[0] == prints[3]


def test_a_policy_of_the_first_format_keeps_its_fingerprint_when_read_and_saved(tmp_path):
    policy = Policy.load(Path(__file__).parents[2] / "formats/v1")
    policy.save(tmp_path)
    assert json.loads((tmp_path / store.MANIFEST).read_text())["format_version"] == 2
    assert policy.fingerprint == Policy.load(tmp_path).fingerprint == "8a25e20ae80fcf22"
    edit_manifest(tmp_path, lambda values: values["account"].update(maintenance_margin=0.1))
    assert Policy.load(tmp_path).fingerprint != policy.fingerprint


def test_a_mask_function_is_neither_imported_nor_dropped_unless_allowed(folder, monkeypatch):
    (folder / "desk_rules.py").write_text(
        "def flat(account, bar, levels): return levels[None] == 0"
    )
    monkeypatch.syspath_prepend(folder)
    edit_manifest(folder, lambda values: values["rules"].update(mask_function="desk_rules:flat"))
    with pytest.raises(UserError, match=r"desk_rules:flat.*allow_imports"):
        Policy.load(folder)
    assert "desk_rules" not in sys.modules
    assert Policy.load(folder, allow_imports=True).act(whole_bars(1, 1)).target == 0
    del sys.modules["desk_rules"]


def test_a_mask_function_that_cannot_be_found_is_an_error(folder):
    edit_manifest(folder, lambda values: values["rules"].update(mask_function="gone_rules:flat"))
    with pytest.raises(UserError, match="cannot import gone_rules:flat"):
        Policy.load(folder, allow_imports=True)


def test_a_reward_function_is_never_imported(folder):
    edit_manifest(folder, lambda values: values["reward"].update(function="gone_rules:reward"))
    assert Policy.load(folder).act(hourly(1, 1)).target == 0.5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values.update(format_version=99, novelty=1), "version 99.*upgrade"),
        (lambda values: values.pop("format_version"), "damaged"),
        (lambda values: values.pop("data"), "damaged"),
        (lambda values: values["rules"].update(stop_los=0.1), "damaged.*stop_los"),
        (lambda values: values["features"].update(window=3), "damaged"),
        (lambda values: values["account"].update(positions=[0, 1]), "damaged"),
        (lambda values: values["network"].update(dueling=True), "do not fit"),
        (lambda values: values["data"]["settings"].update(timezone="Mars/Olympus"), "damaged"),
    ],
)
def test_an_edited_or_newer_manifest_is_refused(folder, change, message):
    edit_manifest(folder, change)
    with pytest.raises(UserError, match=message):
        Policy.load(folder)


DAMAGE = {
    "empty": lambda content: b"",
    "cut short": lambda content: content[:-9],
    "one bit flipped": lambda content: content[:-1] + bytes([content[-1] ^ 1]),
    "a list": lambda content: b"[]",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", [store.MANIFEST, store.WEIGHTS])
def test_a_damaged_file_is_named(folder, name, damage):
    (folder / name).write_bytes(DAMAGE[damage]((folder / name).read_bytes()))
    with pytest.raises(UserError, match=f"{name} is damaged"):
        Policy.load(folder)


@pytest.mark.parametrize("name", [store.MANIFEST, store.WEIGHTS])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(UserError, match=name):
        Policy.load(folder)


def test_weights_that_are_not_finite_are_refused(folder):
    manifest, tensors = store.read_policy(folder)
    store.write_policy(folder, manifest, tensors | {"policy.2.bias": np.full(5, np.nan, "f4")})
    with pytest.raises(UserError, match="not finite"):
        Policy.load(folder)
