"""Each private part of Ray that we use is still as we assume, and no other module uses one."""

import ast
import importlib
import inspect
import logging
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import pytest
import ray
import torch
from ray import serve, tune
from ray._common import deprecation
from ray._private import node, ray_constants, services, utils
from ray._private.runtime_env import packaging
from ray._raylet import AuthenticationTokenLoader
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.bc import BCConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical
from ray.rllib.core.rl_module import RLModule, RLModuleSpec
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

import rllib_masked_trading
from rllib_masked_trading import MaskedDQNModule, add_masking
from rllib_masked_trading.plugin import ray_private
from rllib_masked_trading.plugin.distributed.rendezvous import session_folder
from rllib_masked_trading.workflows.cluster import environment
from tests.masking.envs import StrictEnv
from tests.plugin.arrays import built
from tests.plugin.stock.configs import stock_ppo
from tests.processes import descendants, read_each, wait_for

PACKAGE = Path(rllib_masked_trading.__file__).parent
PRIVATE = re.compile(r"_[a-zA-Z]\w*")
# RLlib's documentation tells users to override these.
DOCUMENTED = {"_forward", "_forward_inference", "_forward_exploration", "_forward_train"}
NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}


def private_names(tree):
    """The private attributes and methods that a module defines, and those that it uses."""
    defined, used = set(), set()
    for part in ast.walk(tree):
        match part:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                defined.add(name)
            case ast.Attribute(ast.Name("self"), name, ast.Store()) | ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name) | ast.keyword(arg=str(name)):
                used.add(name)
    return ({name for name in names if PRIVATE.fullmatch(name)} for names in (defined, used))


def private_uses(sources):
    """What the modules, given by name, take from Ray's private parts or from `unittest.mock`."""
    trees = {name: ast.parse(source) for name, source in sources.items()}
    ours = {name for tree in trees.values() for name in next(private_names(tree))}
    settings = {name for name in vars(AlgorithmConfig()) if name.startswith("_")}
    settings |= ray_private.lean_init_options(None).keys()
    found = set()
    for module, tree in trees.items():
        if module == ray_private.__name__:
            continue
        defined, used = private_names(tree)
        texts = {part.value for part in ast.walk(tree) if isinstance(part, ast.Constant)}
        paths = {text for text in texts if isinstance(text, str)}
        for part in ast.walk(tree):
            if isinstance(part, ast.Import | ast.ImportFrom):
                start = f"{part.module}." if isinstance(part, ast.ImportFrom) else ""
                paths |= {start + alias.name for alias in part.names}
        hidden = r"unittest\b|ray(\.\w+)*\.(_|generated\b|autoscaler\.v2)"
        names = {path for path in paths if re.match(hidden, path)} | (texts & settings)
        if any(path.startswith(("ray.", "rllib_masked_trading.plugin.")) for path in paths):
            names |= used - ours - NAMED_TUPLES
            names |= (defined | used) & (inherited(module) | settings) - DOCUMENTED
        found |= {(module, name) for name in names}
    return found


def inherited(module):
    """The private members that a module's classes get from Ray's."""
    members = vars(importlib.import_module(module)).values()
    classes = [each for each in members if isinstance(each, type) and each.__module__ == module]
    bases = {base for each in classes for base in each.__mro__ if base.__module__[:4] == "ray."}
    text = "".join(Path(inspect.getfile(base)).read_text() for base in bases)
    return set(re.findall(rf"(?:self\.|    def )({PRIVATE.pattern})", text))


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


@pytest.fixture(scope="module")
def sources():
    files = (path for path in PACKAGE.rglob("*.py") if path.name != "__main__.py")
    return {module_name(path): path.read_text() for path in files}


def test_no_other_module_uses_a_private_part_of_ray_or_a_mock(sources):
    assert private_uses(sources) == set()
    assert "unittest" not in sources[ray_private.__name__]


def test_that_check_finds_each_kind_of_use(sources):
    module = "rllib_masked_trading.plugin.rllib.algorithms"
    planted = """
from unittest import mock
from ray.tune.registry import _global_registry
ray._private.worker
ray.init(_temp_dir="ray._common")
getattr(config, "_model_config")
self._iteration = 0
def _setup_logdir(self): ...
"""
    assert {name for _, name in private_uses({module: sources[module] + planted})} >= {
        *("unittest.mock", "ray.tune.registry._global_registry", "_private", "_temp_dir"),
        *("ray._common", "_model_config", "_iteration", "_setup_logdir"),
    }


def test_each_part_has_a_test_here_and_a_use(sources):
    others = "".join(text for name, text in sources.items() if name != ray_private.__name__)
    tests = Path(__file__).read_text()
    definitions = r"^(?:def |class )?([a-zA-Z]\w*)(?:\(| = )"
    for name in re.findall(definitions, sources[ray_private.__name__], re.MULTILINE):
        if name not in ("Demand", "Given"):  # types
            assert f"ray_private.{name}" in tests and re.search(rf"\b{name}\b", others), name


def test_importing_it_does_not_import_ray():
    code = f"import sys, {ray_private.__name__}; assert not {{'ray', 'torch'}} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ray_reads_its_environment_again():
    loader = AuthenticationTokenLoader.instance()
    for flag, token in (("0", "first"), ("1", "second")):
        with environment({ray_private.MULTI_NODE: flag, "RAY_AUTH_TOKEN": token}):
            ray_private.reload_environment()
            assert (services.get_node_ip_address() == "127.0.0.1") or flag == "1"
            assert ray_constants.ENABLE_RAY_CLUSTER is (flag == "1")
            assert token in str(loader.get_token_for_http_header())
    ray_private.reload_environment()
    assert ray_private.MULTI_NODE in inspect.getsource(ray_constants)


def test_the_cpu_count():
    assert 1 <= ray_private.cpu_count() <= os.cpu_count()


def test_ray_starts_its_processes_through_the_class_that_we_replace():
    original, commands = services.ConsolePopen, []

    def popen(command, **options):
        commands.append((command, "env" in options))
        return original(command, **options)

    with ray_private.launching_with(popen):
        services.start_ray_process(["true"], "test", fate_share=False).process.wait()
    assert commands == [(["true"], True)] and services.ConsolePopen is original


def test_replaced_services_are_put_back():
    before = (dict(vars(node.Node)), utils.get_dashboard_dependency_error)
    with ray_private.without_idle_services(logs=False, metrics=False):
        assert node.Node.start_monitor is not before[0]["start_monitor"]
    assert (dict(vars(node.Node)), utils.get_dashboard_dependency_error) == before


def test_a_private_ray_has_no_idle_process(ray_cluster):
    commands = " ".join(read_each(descendants(os.getpid()), lambda p: " ".join(p.cmdline())))
    assert "raylet" in commands
    assert not re.search(r"ray::IDLE|dashboard\.py|/monitor\.py|log_monitor\.py", commands)
    assert "--minimal" in commands  # the agent
    source = inspect.getsource(ray.init)
    assert all(f'"{option}"' in source for option in ray_private.lean_init_options(None))


def test_deprecations_come_from_the_logger_that_we_silence():
    deprecation.logger.setLevel(logging.WARNING)
    ray_private.silence_deprecations()
    assert not deprecation.logger.isEnabledFor(logging.WARNING)


def test_the_names_of_packages_and_of_the_log_folder(ray_cluster):
    assert ray_private.PACKAGE_PREFIX == packaging.RAY_PKG_PREFIX
    assert (session_folder() / "logs" / "raylet.out").is_file()


def test_an_upload_is_taken_once(ray_cluster):
    packaging.upload_package_to_gcs("gcs://note.zip", b"no zip file")
    assert [ray_private.take_upload("gcs://note.zip") for _ in "12"] == [b"no zip file", None]


def test_a_group_that_waits_for_nodes_shows_in_the_demand(ray_cluster):
    assert not ray_private.first_autoscalers_node_types()
    group = ray.util.placement_group([{"CPU": 1000}])
    try:
        wait_for(lambda: group.id.hex() in "".join(ray_private.autoscaler_demand().pending), 60)
        assert ray_private.autoscaler_demand().version > 0
    finally:
        ray.util.remove_placement_group(group)


def test_notices_of_dead_workers_go_through_the_function_that_we_replace(capsys):
    from ray._private import worker

    assert "print_to_stdstream" in worker.listen_error_messages.__code__.co_names
    with ray_private.without_notices():
        worker.print_to_stdstream({"lines": ["died"], "pid": "raylet", "is_err": False}, False)
    assert not capsys.readouterr().out


def test_serve_forgets_its_client():
    serve.context._set_global_client("a client")
    ray_private.disconnect_serve()
    assert serve.context._global_client is None


class Plain(tune.Trainable):
    def save_checkpoint(self, checkpoint_dir):
        Path(checkpoint_dir, "state").touch()


def test_a_trainables_result_and_folders(ray_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path / "logs"))
    trainable = type("Tidy", (ray_private.NoLogFolder, Plain), {})()
    assert trainable.logdir == tempfile.gettempdir()
    assert not (tmp_path / "logs").exists()
    theirs = trainable.save(str(tmp_path))
    ours = ray_private.training_result(theirs.checkpoint, theirs.metrics)
    assert type(ours) is type(theirs) and vars(ours) == vars(theirs)

    from ray.train._internal.storage import StorageContext

    storage = StorageContext(str(tmp_path), "sweep", trial_dir_name="trial")
    monkeypatch.setenv("RAY_CHDIR_TO_TRIAL_DIR", "0")
    assert ray_private.trial_folder(Plain(storage=storage)) == str(tmp_path / "sweep/trial")


def test_rllib_pins_runners_to_bundles_through_the_call_that_we_replace():
    assert "self._pg_offset + worker_index" in inspect.getsource(EnvRunnerGroup)
    assert "self._remote(" in inspect.getsource(ray.actor.ActorClass.remote)
    theirs = ray.actor.ActorClass._remote
    with ray_private.in_bundles_by_turn():
        assert ray.actor.ActorClass._remote is not theirs
    assert ray.actor.ActorClass._remote is theirs


def test_a_config_keeps_what_it_was_given_under_these_names():
    names = {*ray_private.HONOURED_SETTINGS, *ray_private.BOOKKEEPING}
    assert names <= vars(AlgorithmConfig()).keys()
    assert not any(ray_private.given(PPOConfig()))
    spec = RLModuleSpec()
    config = (
        PPOConfig()
        .rl_module(rl_module_spec=spec, model_config={"use_lstm": True})
        .training(train_batch_size_per_learner=7)
        .env_runners(env_to_module_connector=min, module_to_env_connector=max)
        .learners(learner_connector=sum)
    )
    assert ray_private.given(config) == (spec, {"use_lstm": True}, 7, min, max, sum)


def test_runners_get_the_config_itself(ray_cluster):
    assert "config=self._remote_config_obj_ref" in inspect.getsource(EnvRunnerGroup.add_workers)
    config = PPOConfig().environment("CartPole-v1").env_runners(num_env_runners=0)
    with ray_private.config_by_value():
        group = EnvRunnerGroup(config=config)
        assert group._remote_config_obj_ref is config
    assert isinstance(group._remote_config_obj_ref, ray.ObjectRef)


def test_a_registered_env_is_found(ray_cluster):
    tune.register_env("strict", StrictEnv)
    assert ray_private.registered_env("strict") is StrictEnv
    assert ray_private.registered_env("CartPole-v1") is None


def test_the_stock_runner_calls_our_hooks(ray_cluster):
    class Runner(ray_private.EnvCalls, SingleAgentEnvRunner):
        def _first_env_seed(self, seed):
            return seed + 100

        def _amend_actions(self, actions):
            actions[...] = 1

    runner = Runner(config=PPOConfig().environment("CartPole-v1").debugging(seed=5))
    assert runner._runner_seed == 5
    for _ in range(2):
        (episode,) = runner.sample(num_timesteps=4, random_actions=True)
        assert list(episode.get_actions()) == [1] * 4
        assert list(episode.get_observations(0)) == list(gym.make("CartPole-v1").reset(seed=105)[0])
        runner._reset_before_next_sample()


def test_a_filters_buffer_outlasts_a_new_state():
    connector = MeanStdFilter()
    connector.input_observation_space = gym.spaces.Box(0, 9, (1,))
    fresh = connector.get_state()
    (inner,) = ray_private.filters_by_agent(connector).values()
    inner([3.0]), connector.set_state(fresh), inner([5.0])
    assert (inner.buffer.mean, inner.running_stats.mean) == (4, 5)


def test_the_parts_of_bcs_module():
    spec = BCConfig().rl_module_spec
    spec.observation_space, spec.action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    assert tuple(name for name, _ in spec.build().named_children()) == ray_private.BC_PARTS


class Asks(MaskedDQNModule):
    def set_state(self, state):
        self.is_alone = ray_private.is_loading_a_module()


def test_a_module_can_tell_that_it_is_loaded_by_itself(tmp_path):
    env = StrictEnv()
    module = Asks(observation_space=env.observation_space, action_space=env.action_space)
    module.restore_from_path(module.save_to_path(tmp_path))
    assert (module.is_alone, RLModule.from_checkpoint(tmp_path).is_alone) == (False, True)


def test_rllibs_distribution_holds_torchs():
    inner = ray_private.torch_distribution(TorchCategorical(logits=torch.zeros(2)))
    assert inner.probs.tolist() == [0.5, 0.5]


def test_dqns_target_networks_and_its_dueling_sum():
    env = StrictEnv()
    module = MaskedDQNModule(observation_space=env.observation_space, action_space=env.action_space)
    module.make_target_networks()
    names = ray_private.DQN_TARGETS.items()
    pairs = [(getattr(module, online), getattr(module, target)) for online, target in names]
    assert pairs == module.get_target_network_pairs()
    head = {"af": lambda _: torch.tensor([[1, -torch.inf, 3]]), "vf": lambda _: torch.tensor(10)}
    outputs = ray_private.q_outputs(module, {"obs": torch.zeros(1, 3)}, module.encoder, head)
    assert outputs["qf_preds"].tolist() == [[9, -torch.inf, 11]]


@pytest.mark.parametrize("local", [True, False])
def test_the_drivers_connectors_are_found_with_a_local_runner_or_without(local, ray_cluster):
    config = stock_ppo().env_runners(
        num_env_runners=int(not local),
        create_local_env_runner=local,
        env_to_module_connector=lambda *_, **__: MeanStdFilter(),
    )
    with built(add_masking(config)) as algorithm:
        inward, outward = ray_private.connector_pipelines(algorithm)
    assert "running_stats" in repr(inward.get_state())  # the filter's
    assert isinstance(outward, ConnectorPipelineV2)
