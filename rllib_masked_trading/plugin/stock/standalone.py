"""A module that is loaded by itself does the work of the connectors that it was trained behind."""

import os
from pathlib import PurePosixPath
from typing import Any

import torch
from gymnasium import spaces
from pyarrow import fs
from ray.rllib.connectors.env_to_module import EnvToModulePipeline
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR
from torch import Tensor

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.masking.flatten import flatten
from rllib_masked_trading.plugin.stock.preparation import Preparation, preparation_for_any_agent

BEHIND_CONNECTORS = "behind_connectors"  # in a module's model_config
PREPARED = "prepared"  # a column of a batch that has been through the connectors
_OWNERS = ("env_runner", "", "eval_env_runner")  # of the connectors, in an Algorithm's checkpoint
_OTHERWISE = (
    "To load the bare network, and prepare its observations yourself, call "
    "from_checkpoint(path, connectors=False)."
)


def stored_preparation(
    module: Any, path: str | os.PathLike[str], filesystem: fs.FileSystem | None
) -> Preparation | None:
    """What the checkpoint that holds the module's folder says must be done to an observation."""
    name, pipeline = type(module).__name__, _stored_pipeline(os.fspath(path), filesystem)
    if pipeline is None:
        if module.model_config.get(BEHIND_CONNECTORS):
            raise UserError(
                f"This {name} was trained behind an env_to_module_connector, whose state is not in "
                "the module's folder. Load it from inside the Algorithm's checkpoint, or use "
                f"save_policy. {_OTHERWISE}"
            )
        return None
    try:
        return preparation_for_any_agent(pipeline, module.inner_space)
    except UserError as error:
        raise UserError(
            f"This {name} cannot act by itself as it was trained, since {error}. {_OTHERWISE}"
        ) from None


def prepared(preparation: Preparation, observations: Any, space: spaces.Space) -> Tensor:
    """From the env's observations, with any leading dimensions, to those of `space`."""
    rows = flatten(preparation.space, observations)
    for i, step in enumerate(preparation.steps):
        arrays = {
            name.rpartition(".")[2]: torch.tensor(array, device=rows.device)
            for name, array in preparation.tensors.items()
            if name.startswith(f"input.{i}.")
        }
        if step.kind == "reorder":
            rows = rows[..., arrays["order"]]
        else:
            limit = step.clip or torch.inf
            rows = ((rows - arrays["mean"]) / arrays["deviation"]).clip(-limit, limit)
            rows = rows.to(getattr(torch, step.dtype))
    return rows.float().unflatten(-1, space.shape)


def _stored_pipeline(path: str, filesystem: fs.FileSystem | None) -> EnvToModulePipeline | None:
    if filesystem is None:
        filesystem, path = fs.FileSystem.from_uri(path)
    parts = PurePosixPath(path).parts
    if parts[-4:-1] != ("learner_group", "learner", "rl_module"):
        return None
    for owner in _OWNERS:
        folder = str(PurePosixPath(*parts[:-4], owner, COMPONENT_ENV_TO_MODULE_CONNECTOR))
        if filesystem.get_file_info(folder).type == fs.FileType.Directory:
            return EnvToModulePipeline.from_checkpoint(folder, filesystem)
    return None
