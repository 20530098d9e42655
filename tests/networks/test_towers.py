import copy
from itertools import pairwise

import numpy as np
import pytest
import safetensors.numpy
import torch
from gymnasium.spaces import Box
from torch import nn

from examples.network import Plain
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.learning.settings import AlgorithmSettings
from rllib_masked_trading.networks.network import Network
from rllib_masked_trading.networks.perceptron import Perceptron
from rllib_masked_trading.networks.settings import WindowShape
from rllib_masked_trading.networks.tower import Inputs, ModuleTower
from tests.networks.custom import Fancy
from tests.networks.windows import SPACE, built


@pytest.mark.parametrize("sizes", [(5, 3), (5, 8, 7, 3)])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_the_perceptron_equals_a_module_under_autograd(sizes, activation):
    torch.manual_seed(0)
    linear = [nn.Linear(*pair) for pair in pairwise(sizes)]
    general = ModuleTower(nn.Sequential(*[m for each in linear for m in (each, activation())][:-1]))
    fast = Perceptron(sizes, activation is nn.Tanh, 1, torch.Generator())
    gradients = torch.full((2, fast.count), 9.0)
    for tower, gradient in zip((general, fast), gradients, strict=True):
        tower.attach(tower.initial(), gradient)
    for mine, theirs in zip(fast.tensors().values(), general.tensors().values(), strict=True):
        mine.copy_(theirs)

    inputs, d_output = Inputs(torch.randn(20, 5)), torch.randn(3, 20)
    with torch.no_grad():
        torch.testing.assert_close(fast.forward(inputs).output, general.forward(inputs).output)
        torch.testing.assert_close(fast.record(inputs), general.record(inputs))
        fast.backward(d_output), general.backward(d_output)
    torch.testing.assert_close(fast.layers(gradients[1]), general.layers(gradients[0]))


@pytest.mark.parametrize("network", ["mlp", "gru", "lstm", "conv", "attention", Plain, Fancy])
def test_a_seed_fixes_the_weights_and_a_copy_and_saved_tensors_score_alike(network):
    before = torch.get_rng_state()
    first, same, other = (built(network, seed=seed) for seed in (1, 1, 2))
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first.weights, same.weights) and not torch.equal(
        first.weights, other.weights
    )

    x, twin = torch.randn(6, 11), copy.deepcopy(first)
    scores = first(x).output
    other.load_tensors(first.tensors())
    assert torch.equal(other(x).output, scores) and torch.equal(twin(x).output, scores)
    twin.weights.data.mul_(2)
    assert torch.equal(first(x).output, scores) and not torch.equal(twin(x).output, scores)


@pytest.mark.parametrize("network", ["gru", "lstm"])
def test_a_sequence_at_once_equals_its_steps_one_by_one(network):
    net, x, state, steps = built(network), torch.randn(5, 2, 11), None, []
    for row in x:
        scores, state = net(row, state=state)
        steps.append(scores)
    torch.testing.assert_close(tuple(net(x)), (torch.stack(steps), state))
    assert not torch.allclose(steps[-1], net(x[-1]).output)


def test_conv_slides_one_causal_filter_along_the_bars():
    encoder = built("conv", network_options={"channels": 5, "kernel": 2}).actor.module.encoder
    x, (layer,) = torch.randn(6, 11), encoder.filters
    bars = nn.functional.pad(x[:, :8].view(6, 4, 2).mT, (1, 0))
    expected = nn.functional.conv1d(bars, layer.weight.view(5, 2, 2).mT, layer.bias).relu()
    torch.testing.assert_close(encoder(x), torch.cat([expected.mT.flatten(1), x[:, 8:]], 1))


@pytest.mark.parametrize("shape", [(1,), (7,), (5, 3), (4, 4, 2)])
@pytest.mark.parametrize("network", ["gru", "conv", "attention", Plain])
def test_any_box_will_do_and_each_of_its_values_counts(network, shape):
    net = built(network, Box(0, 1, shape))
    net.weights.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    x = torch.rand(50, int(np.prod(shape)), requires_grad=True)
    net(x).output.square().sum().backward()
    assert x.grad.abs().sum(0).all()


def wrong(forward):
    return type("Wrong", (Plain,), {"forward": lambda self, x: forward(self.layers(x))})


class NoOutputs(nn.Module):
    def __init__(self, observation_space):
        super().__init__()


class NoLinear(nn.Module):
    def __init__(self, observation_space, outputs):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(*observation_space.shape, outputs))

    def forward(self, observations):
        return observations @ self.weight


class Reservoir(Plain):
    def __init__(self, observation_space, outputs):
        super().__init__(observation_space, outputs)
        self.mixing = torch.randn(11, 11)

    def forward(self, observations):
        return self.layers(observations @ self.mixing)


class Annotated(Plain):
    def get_extra_state(self):
        return {"version": 2}


@pytest.mark.parametrize(
    ("network", "settings", "message"),
    [
        (Reservoir, {}, "Reservoir depends on random values outside its state_dict"),
        (Annotated, {}, "Annotated must have only tensors"),
        (wrong(lambda y: y.relu().add_(y)), {}, "Wrong fails when learning"),
        (NoOutputs, {}, r"NoOutputs cannot be built as Class\(observation_space, outputs"),
        (Plain, {"network_options": {"depth": 2}}, "Plain cannot be built .*depth"),
        (dict, {}, "dict must be a subclass of torch.nn.Module"),
        (wrong(lambda y: y[:, :1]), {}, r"Wrong returns float32 of shape \[5, 1\], not .*\[5, 3\]"),
        (wrong(lambda y: y.squeeze()), {}, r"Wrong returns float32 of shape \[3\]"),
        (wrong(lambda y: (y, None)), {}, "Wrong returns a tuple"),
        (wrong(lambda y: y.double()), {}, "Wrong returns float64"),
        (wrong(lambda y: y * torch.nan), {}, "Wrong returns NaN"),
        (wrong(lambda y: y.detach()), {}, "Wrong has no weights that its output depends on"),
        (wrong(lambda y: y - y.mean(0)), {}, "Wrong gives one observation different outputs"),
        (wrong(lambda y: y.view(7)), {}, "Wrong fails in forward"),
        (NoLinear, {"name": "dqn", "noisy": True}, "noisy .* tests.*NoLinear has none"),
        ("no_such_module:Net", {}, "cannot import no_such_module:Net"),
        ("math:pi", {}, "math:pi is not a class"),
        ("transformer", {}, "give mlp, gru, lstm, conv, attention, set, or a class"),
        ("gru", {"network_options": {"heads": 2}}, "'heads', but gru takes size"),
        ("mlp", {"network_options": {"size": 2}}, "algorithm.hidden"),
        ("attention", {"network_options": {"heads": 5}}, "multiple of heads"),
        (Plain, {"network_options": {"width": object()}}, "only numbers, text, lists and mappings"),
    ],
)
def test_a_wrong_network_is_refused_by_name(network, settings, message):
    with pytest.raises(UserError, match=message):
        built(network, **settings)


class Restless(Plain):
    """Replaces a buffer as it learns, and holds on to an activation."""

    def __init__(self, observation_space, outputs, rate):
        super().__init__(observation_space, outputs)
        self.rate = rate
        self.register_buffer("mean", torch.zeros(observation_space.shape))

    def forward(self, observations):
        if self.training:
            self.mean = self.mean.lerp(observations.mean(0), self.rate)
        self.last = self.layers(observations - self.mean)
        return self.last


def test_a_twin_stays_the_same_function_while_its_tower_learns():
    network = built(Restless, name="dqn", network_options={"rate": "5e-1"})  # as YAML reads it
    tower, inputs = network.actor, Inputs(torch.ones(2, 11))
    tower.record(inputs)
    twin = tower.twin(network.target)
    tower.record(inputs)
    assert tower.module.mean.tolist() == [0.75] * 11
    assert torch.equal(twin.forward(inputs).output, tower.forward(inputs).output)


def test_transposed_bounds_are_saved_in_the_order_that_they_are_read():
    high = np.arange(1, 7, dtype=np.float32).reshape(2, 3).T
    tensors = safetensors.numpy.load(safetensors.numpy.save(built(Plain, Box(0, high)).tensors()))
    assert tensors["space.high"].tolist() == high.tolist()


def test_a_class_is_tried_on_distinct_rows_inside_the_bounds():
    logs = type("Logs", (Plain,), {"forward": lambda self, x: self.layers(x.log())})
    assert built(logs, Box(0, np.inf, (4,))).actor.count
    with pytest.raises(UserError, match="different outputs"):
        built(wrong(lambda y: y - y.mean(0)), Box(50, 150, (4,)))


def test_a_window_with_no_features_is_refused_by_name():
    architecture = AlgorithmSettings(network="conv").architecture(WindowShape(bars=4, width=0))
    with pytest.raises(UserError, match="conv reads a window of features"):
        Network(SPACE, 3, architecture)


def test_input_decay_finds_the_layer_that_reads_the_observation():
    assert built(Plain).actor.input_names == ["layers.1.weight"]
    assert built(Fancy).actor.input_names == ["first.weight"]
    assert built(NoLinear).actor.input_names == []
