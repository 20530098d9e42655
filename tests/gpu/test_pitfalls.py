"""What a GPU needs of code that also runs without one."""

import os
from datetime import timedelta

import torch
from torch import nn

from rllib_masked_trading import Experiment
from rllib_masked_trading.networks import devices
from rllib_masked_trading.plugin.distributed import nccl
from tests.learning.helpers import logged_collector, make_trainer, run


def test_a_recurrent_network_learns_on_after_its_weights_were_packed(monkeypatch):
    def pack(cell):  # as cuDNN does at each `.to`, even to the device that it is on
        for parameter in cell.parameters():
            parameter.data = parameter.data.clone()

    monkeypatch.setattr(devices, "compiles", lambda tensor: False)
    trainer = make_trainer(network="gru")
    monkeypatch.setattr(nn.RNNBase, "flatten_parameters", pack)
    network = trainer.network.to("cpu")
    before = [parameter.detach().clone() for parameter in network.actor.parameters()]
    run(trainer, logged_collector(network)[0], 30)
    assert not any(map(torch.equal, before, network.actor.parameters()))


def test_many_envs_leave_as_many_updates_between_checkpoints():
    def updates(envs):
        experiment = Experiment.load("sp500", {"run.envs": envs, "run.steps": 100_000_000})
        return experiment.run.checkpoint_every / (envs * experiment.algorithm.rollout_length)

    assert updates(16_384) == updates(256) > 10


def test_a_lost_member_does_not_end_the_others(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(nccl, "with_shared_store", lambda *_: dict(os.environ))
    seen = nccl.nccl_group(None, 0, 2, torch.device("cpu"), "127.0.0.1", timedelta(seconds=1))
    assert seen["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
