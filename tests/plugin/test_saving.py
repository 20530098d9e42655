"""A saved policy acts as `Algorithm.evaluate()` does, on what the env itself shows."""

import copy
import subprocess
import sys

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.connectors.env_to_module import (
    FlattenObservations,
    MeanStdFilter,
    PrevActionsPrevRewards,
)
from ray.rllib.connectors.module_to_env import NormalizeAndClipActions
from ray.rllib.core.rl_module import MultiRLModuleSpec, RLModuleSpec

from rllib_masked_trading import (
    MaskedA2CConfig,
    MaskedDQNConfig,
    MaskedPPOConfig,
    MaskedPPOModule,
    Policy,
    RandomLegalModule,
    UserError,
    add_masking,
    record_episodes,
    save_policy,
)
from rllib_masked_trading.policy.export import export_onnx
from tests.masking.envs import StrictEnv
from tests.masking.games import Simultaneous
from tests.masking.rich import RichEnv
from tests.plugin import arrays
from tests.plugin.stock.configs import dqn, ppo, stock_ppo, stock_vtrace

pytestmark = pytest.mark.usefixtures("ray_cluster")

OFF_CENTRE = spaces.Box(99, 101, (3,))
UNSORTED = spaces.Dict([("z", OFF_CENTRE), ("a", spaces.Discrete(3))])


class Watched(gym.Wrapper):
    """Keeps what the env showed and was told, by episode, where the test can find it."""

    episodes = []  # noqa: RUF012

    def __init__(self, config):
        super().__init__(RichEnv(config) if "case" in config else StrictEnv(config, legal=3))

    def reset(self, **options):
        self.seen, info = copy.deepcopy(self.env.reset(**options))
        self.steps = []
        self.episodes.append(self.steps)
        return copy.deepcopy(self.seen), info

    def step(self, action):
        self.steps.append((self.seen, copy.deepcopy(action)))
        self.seen, *rest = copy.deepcopy(self.env.step(action))
        return copy.deepcopy(self.seen), *rest


class Doubled(MaskedPPOModule):
    def raw_logits(self, observations, state):
        return super().raw_logits(2 * observations, state)


class Biased(MaskedPPOModule):
    def _forward(self, batch, **kwargs):
        logits = super()._forward(batch)["action_dist_inputs"]
        return {"action_dist_inputs": logits + torch.arange(5.0)}


class Shifted(NormalizeAndClipActions):
    pass


def connected(config, *makers):
    return config.env_runners(env_to_module_connector=lambda env, _, __: [m() for m in makers])


def module(config, kind):
    return config.rl_module(rl_module_spec=RLModuleSpec(kind))


def array(kind, **env_config):
    return arrays.small(kind, Watched).environment(env_config=env_config)


def freeze_filters(algorithm):
    """An evaluation would go on updating them."""
    for pipeline in getattr(
        getattr(algorithm.eval_env_runner, "_env_to_module", None), "connectors", ()
    ):
        for connector in getattr(pipeline, "connectors", ()):
            connector._update_stats = False


@pytest.fixture
def build(tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path))
    built = []
    yield lambda config: built.append(config.build_algo()) or built[-1]
    for algorithm in built:
        algorithm.stop()


HEADS = {"head_fcnet_hiddens": [8], "head_fcnet_activation": "tanh"}
PERCEPTRONS = {
    "filtered": lambda: connected(ppo(Watched, inner=OFF_CENTRE), MeanStdFilter),
    "flattened": lambda: connected(
        ppo(Watched, inner=UNSORTED), FlattenObservations, MeanStdFilter
    ),
    "whole-numbers": lambda: connected(
        ppo(Watched, inner=spaces.Box(0, 99, (2, 4), np.int8)), MeanStdFilter
    ),
    "dueling": lambda: dqn(Watched, HEADS).training(dueling=True),
    "c51": lambda: dqn(Watched).training(num_atoms=5),
    "appo": lambda: add_masking(stock_vtrace(APPOConfig, Watched, case="dict")),
    "impala": lambda: add_masking(stock_vtrace(IMPALAConfig, Watched)),
    "array-ppo": lambda: array(MaskedPPOConfig, case="dict"),
    "array-dqn": lambda: array(MaskedDQNConfig, inner=spaces.Discrete(9)),
}
OTHERS = {
    "lstm": lambda: ppo(Watched, {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 4}),
    "cnn": lambda: ppo(Watched, {"conv_filters": [[4, 2, 1]]}, inner=spaces.Box(-1, 1, (3, 3, 2))),
    "swish-dqn": lambda: dqn(Watched, {"fcnet_activation": "swish"}),
    "own-module": lambda: module(ppo(Watched), Doubled),
    "array-gru": lambda: array(MaskedA2CConfig, case="pairs").training(network="gru"),
    "array-module": lambda: module(array(MaskedPPOConfig, case="pairs"), Doubled),
}


@pytest.mark.parametrize("name", PERCEPTRONS | OTHERS)
def test_the_policy_repeats_an_evaluation(name, build, tmp_path):
    config = (PERCEPTRONS | OTHERS)[name]()
    algorithm = build(
        config.evaluation(
            evaluation_interval=9, evaluation_duration=8, evaluation_config={"explore": False}
        )
    )
    if name not in ("appo", "impala"):  # whose threads take seconds to get going
        algorithm.train()
    freeze_filters(algorithm)
    random_state = torch.get_rng_state()
    save_policy(algorithm, tmp_path / "policy")
    assert torch.get_rng_state().equal(random_state)
    Watched.episodes.clear()
    algorithm.evaluate()

    if "module" in name:
        with pytest.raises(UserError, match="Doubled as its RLModule"):
            Policy.load(tmp_path / "policy")
    policy = Policy.load(tmp_path / "policy", allow_imports="module" in name)
    assert (policy.manifest.network.name == "mlp") == (name in PERCEPTRONS)
    columns, made = policy.interface.layout.to_columns, []
    for episode in Watched.episodes:
        state = None
        for seen, action in episode:
            choice = policy.act_on_observation(
                seen["observations"], seen["action_mask"], state=state
            )
            np.testing.assert_allclose(columns(choice.action), columns(action), rtol=1e-4)
            state = choice.state
            made.append((policy.interface.flat(seen["observations"]), choice))
    assert len(made) > 15

    if name in ("flattened", "whole-numbers"):
        export_onnx(policy, tmp_path / "policy.onnx")
        rows, choices = zip(*made, strict=True)
        inputs = {"observations": np.float32(rows), "action_mask": [c.action_mask for c in choices]}
        (scores,) = onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["scores"], inputs)
        np.testing.assert_allclose(scores, [choice.scores for choice in choices], atol=1e-3)
    if name == "lstm":
        with pytest.raises(UserError, match="MaskedPPOModule, which cannot be exported"):
            export_onnx(policy, tmp_path / "policy.onnx")


@pytest.mark.parametrize("local", [True, False])
def test_a_remote_runners_statistics_are_saved_and_need_no_ray(local, build, tmp_path):
    config = connected(stock_ppo(inner=OFF_CENTRE), MeanStdFilter)
    algorithm = build(
        add_masking(config.env_runners(num_env_runners=1, create_local_env_runner=local))
    )
    algorithm.train(), algorithm.train()
    save_policy(algorithm, tmp_path / "policy")
    tensors = Policy.load(tmp_path / "policy").tensors
    assert tensors["input.0.mean"] == pytest.approx([100] * 3, abs=0.3)
    assert tensors["input.0.deviation"] == pytest.approx([3**-0.5] * 3, abs=0.15)
    program = """import sys; from rllib_masked_trading import Policy
assert Policy.load(sys.argv[1]).act_on_observation([100] * 3, [0, 0, 1, 0, 0]).action == 2
assert not {"ray", "torch"} & sys.modules.keys()"""
    if local:
        subprocess.run([sys.executable, "-c", program, tmp_path / "policy"], check=True)


def test_each_of_several_modules_is_saved_with_its_own_agents_statistics(build, tmp_path):
    config = stock_ppo(Simultaneous, centre=50).multi_agent(
        policies={"shared", "bob", "random"},
        policy_mapping_fn=lambda agent, *_, **__: "bob" if agent == "bob" else "shared",
        policies_to_train=["shared", "bob"],
    )
    specs = MultiRLModuleSpec(rl_module_specs={"random": RLModuleSpec(RandomLegalModule)})
    specs.rl_module_specs["random"].observation_space = Simultaneous().observation_space("bob")
    specs.rl_module_specs["random"].action_space = spaces.Discrete(6)
    config = connected(config, lambda: MeanStdFilter(multi_agent=True))
    algorithm = build(add_masking(config.rl_module(rl_module_spec=specs)))
    algorithm.train()
    for module_id, cause in [
        (None, r"several modules; give one of \['bob', 'random', 'shared'\]"),
        ("ann", "no module 'ann'"),
        ("random", "RandomLegalModule, which is no masked network"),
        ("shared", r"agents \['ann', 'cat'\] differently"),
    ]:
        with pytest.raises(UserError, match=cause):
            save_policy(algorithm, tmp_path / "policy", module_id=module_id)
    assert not (tmp_path / "policy").exists()
    seen = Simultaneous({"centre": 50}).reset(seed=0)[0]
    for agent, given in {"bob": {}, "cat": {"agent_id": "cat"}}.items():
        module_id = config.policy_mapping_fn(agent)
        save_policy(algorithm, tmp_path / agent, module_id=module_id, **given)
        choice = Policy.load(tmp_path / agent).act_on_observation(seen[agent])
        scaled = algorithm.env_runner._env_to_module.connectors[0].connectors[0]._filters[agent]
        inner = scaled(seen[agent]["observation"], update=False)
        masked = {"observations": inner, "action_mask": seen[agent]["action_mask"]}
        batch = {"obs": {key: torch.tensor(value)[None] for key, value in masked.items()}}
        logits = algorithm.get_module(module_id).forward_inference(batch)["action_dist_inputs"]
        assert choice.scores == pytest.approx(logits.softmax(1)[0].tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", [BCConfig, MARWILConfig])
def test_an_offline_algorithm_is_saved(kind, build, tmp_path):
    env = StrictEnv()
    record_episodes(env, lambda o: o["action_mask"].argmax(), tmp_path / "steps.parquet", steps=20)
    config = kind().environment(
        observation_space=env.observation_space, action_space=env.action_space
    )
    config.offline_data(input_=[str(tmp_path / "steps.parquet")], dataset_num_iters_per_learner=1)
    algorithm = build(add_masking(config))
    save_policy(algorithm, tmp_path / "policy")
    policy, seen = Policy.load(tmp_path / "policy"), env.reset(seed=0)[0]
    assert policy.describe()["algorithm"] == kind.__name__.removesuffix("Config").lower()
    batch = {"obs": {key: torch.tensor(value)[None] for key, value in seen.items()}}
    learned = algorithm.learner_group._learner.module["default_policy"]
    expected = learned.forward_inference(batch)["action_dist_inputs"].softmax(1)[0]
    assert policy.act_on_observation(seen).scores == pytest.approx(expected.tolist(), abs=1e-5)


def local_class():
    class Nameless(MaskedPPOModule):
        pass

    return Nameless


REFUSED = {
    "PrevActionsPrevRewards cannot be saved": lambda: connected(
        ppo(), PrevActionsPrevRewards, FlattenObservations
    ),
    "Shifted cannot be saved.*changes actions": lambda: ppo().env_runners(
        module_to_env_connector=lambda *_: Shifted(normalize_actions=False, clip_actions=False)
    ),
    "Biased cannot be saved.*does more": lambda: module(ppo(), Biased),
    "Nameless cannot be saved.*top level": lambda: module(ppo(), local_class()),
    "model_config's hook cannot be saved": lambda: module(ppo(model={"hook": print}), Doubled),
    "no masked network": lambda: stock_ppo("CartPole-v1"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_a_policy_cannot_hold_is_refused_by_name(cause, build, tmp_path):
    with pytest.raises(UserError, match=cause):
        save_policy(build(REFUSED[cause]()), tmp_path / "policy")
    assert not (tmp_path / "policy").exists()
