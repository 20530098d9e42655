"""cluster/rayservice.yaml needs Kubernetes, so it is checked here, not run."""

import importlib
import json
import os
from importlib.metadata import version
from pathlib import Path

import jsonschema
import pytest
import yaml

from rllib_masked_trading.workflows.serve.intake import PROXY_VARIABLES
from rllib_masked_trading.workflows.serve.settings import (
    TIMEOUT_SECONDS,
    TOKEN_VARIABLE,
    ServeSettings,
)

ROOT = Path(__file__).parents[3]
SCHEMAS = Path(os.environ.get("KUBERAY_SCHEMAS", ROOT.parent / "shared/kuberay"))
SERVICE = yaml.safe_load((ROOT / "cluster/rayservice.yaml").read_text())
CONFIGS = {
    "127.0.0.1": (ROOT / "cluster/serve.yaml").read_text(),
    "0.0.0.0": SERVICE["spec"]["serveConfigV2"],
}


@pytest.mark.parametrize("host", CONFIGS)
def test_serve_configs_match_rays_schema_and_the_builder(host):
    from ray.serve.schema import ServeDeploySchema

    values = yaml.safe_load(CONFIGS[host])
    config = ServeDeploySchema.model_validate(values)
    assert set(values) <= set(ServeDeploySchema.model_fields)  # Ray ignores a misspelt key
    assert (config.http_options.host, config.http_options.port) == (host, 8000)
    assert config.http_options.request_timeout_s == TIMEOUT_SECONDS
    assert config.controller_options.runtime_env == {"env_vars": PROXY_VARIABLES}
    (application,) = config.applications
    module, name = application.import_path.split(":")
    assert callable(getattr(importlib.import_module(module), name))
    assert not ServeSettings.parse(application.args).allow_anonymous


@pytest.mark.skipif(not SCHEMAS.is_dir(), reason="set KUBERAY_SCHEMAS to a folder of schemas")
def test_the_rayservice_matches_kuberays_schema():
    schema = json.loads((SCHEMAS / "RayService.json").read_text())
    validator = jsonschema.validators.validator_for(schema)(schema)  # checking it takes seconds
    validator.validate(SERVICE)
    with pytest.raises(jsonschema.ValidationError):
        validator.validate(SERVICE | {"spec": SERVICE["spec"] | {"misspelt": 1}})


def test_every_node_of_the_rayservice_has_the_clients_token_and_a_swap_has_room():
    cluster = SERVICE["spec"]["rayClusterConfig"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    (workers,) = cluster["workerGroupSpecs"]
    for group in (cluster["headGroupSpec"], workers):
        (container,) = group["template"]["spec"]["containers"]
        (variable,) = container["env"]
        assert variable["name"] == TOKEN_VARIABLE and "secretKeyRef" in variable["valueFrom"]
    most = yaml.safe_load(CONFIGS["0.0.0.0"])["applications"][0]["args"]["max_replicas"]
    assert workers["maxReplicas"] * int(container["resources"]["limits"]["cpu"]) >= 2 * most
