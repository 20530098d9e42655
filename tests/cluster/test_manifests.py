"""The files in cluster/ that need Kubernetes, Docker or AWS to run are checked, not run."""

import json
import os
import re
import shlex
import tomllib
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml
from packaging.requirements import Requirement

from rllib_masked_trading.cli import app
from rllib_masked_trading.experiment import Experiment
from rllib_masked_trading.plugin.distributed.capacity import fits
from rllib_masked_trading.settings import parse_overrides

ROOT = Path(__file__).parents[2]
# KubeRay's schemas as JSON, one file for each kind.
SCHEMAS = Path(os.environ.get("KUBERAY_SCHEMAS", ROOT.parent / "shared/kuberay"))
DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text()
IMAGES = {f"masked-trading:{stage}" for stage in re.findall(r"FROM base AS (\w+)", DOCKERFILE)}


def load(name):
    return yaml.safe_load((ROOT / "cluster" / name).read_text())


@pytest.mark.skipif(not SCHEMAS.is_dir(), reason="set KUBERAY_SCHEMAS to a folder of schemas")
@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_kuberay_manifests_match_their_schemas(name):
    manifest = load(name)
    schema = json.loads((SCHEMAS / f"{manifest['kind']}.json").read_text())
    # `jsonschema.validate` would first spend seconds on checking the schema itself.
    validator = jsonschema.validators.validator_for(schema)(schema)
    validator.validate(manifest)
    manifest["spec"]["misspelt"] = 1
    assert not validator.is_valid(manifest)


@pytest.mark.parametrize("name", ["raycluster.yaml", "rayjob.yaml"])
def test_kuberay_clusters_need_a_token_and_grow_gpu_nodes_from_none(name):
    spec = load(name)["spec"]
    spec = spec.get("rayClusterSpec", spec)
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    assert spec["enableInTreeAutoscaling"]
    (gpu,) = (group for group in spec["workerGroupSpecs"] if group["groupName"] == "gpu")
    assert gpu["minReplicas"] == 0 < gpu["maxReplicas"]
    for group in (spec["headGroupSpec"], *spec["workerGroupSpecs"]):
        (container,) = group["template"]["spec"]["containers"]
        assert container["image"] in IMAGES
        assert ("nvidia.com/gpu" in container["resources"]["limits"]) == (group is gpu)
        assert container["image"].endswith(":gpu") == (group is gpu)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # Ray's own
def test_the_ray_up_file_matches_rays_schema_and_its_commands_parse():
    import ray
    from ray.scripts.scripts import cli

    config = load("ray-up.yaml")
    schema = Path(ray.__file__).parent / "autoscaler/ray-schema.json"
    jsonschema.validate(config, json.loads(schema.read_text()))
    assert config["auth_mode"] == "token"
    node_types = config["available_node_types"]
    assert config["head_node_type"] in node_types
    assert {config["docker"]["image"], node_types["gpu"]["docker"]["worker_image"]} == IMAGES
    for line in config["head_start_ray_commands"] + config["worker_start_ray_commands"]:
        _, command, *arguments = shlex.split(line)
        cli.commands[command].make_context(command, arguments)  # parses, and runs nothing


def test_the_rayjob_trains_a_valid_experiment_that_its_gpu_nodes_can_hold():
    spec = load("rayjob.yaml")["spec"]
    program, name, *arguments = shlex.split(spec["entrypoint"])
    assert (program, name) == ("masked-trading", "train")
    given = typer.main.get_command(app).commands[name].make_context(name, arguments).params
    assert given["resume"] and given["out"].startswith("s3://")
    experiment = Experiment.load(given["experiment"], parse_overrides(given["assignments"]))
    (group,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    node = {"CPU": int(limits["cpu"]), "GPU": int(limits["nvidia.com/gpu"])}
    bundles = [{k: v for k, v in bundle.items() if v} for bundle in experiment.run.bundles()]
    assert fits(bundles, [node] * group["maxReplicas"])
    assert not fits(bundles, [node])


def test_the_dockerfile_copies_files_and_installs_extras_that_exist():
    allowed = (ROOT / "cluster/Dockerfile.dockerignore").read_text().split()
    copied = {
        name for line in re.findall(r"^COPY (.*) ", DOCKERFILE, re.M) for name in line.split()
    }
    assert {"pyproject.toml", "rllib_masked_trading"} <= copied
    for name in copied:
        assert (ROOT / name).exists()
        assert f"!{name}" in allowed
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert {project["readme"]} <= copied
    (extra,) = re.findall(r"source\[(\w+)\]", DOCKERFILE)
    assert extra in project["optional-dependencies"]
    assert f"python:{project['requires-python'].removeprefix('>=')}-" in DOCKERFILE


def test_a_gpu_container_sees_its_gpu_and_the_gpu_extra_imports():
    image = DOCKERFILE.partition("AS gpu")[2].partition("FROM")[0]
    assert "NVIDIA_VISIBLE_DEVICES=all" in image
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in image
    node = load("ray-up.yaml")["available_node_types"]["gpu"]
    assert "--gpus all" in node["docker"]["worker_run_options"] and node["node_config"]["ImageId"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extra = {each.name: each for each in map(Requirement, project["optional-dependencies"]["gpu"])}
    assert version("numpy") in extra["numpy"].specifier
    assert "2.5.0" not in extra["numpy"].specifier  # it lacks `row_stack`, which numba-cuda calls
