"""The built-in networks other than `mlp`: an encoder, and then the layers of `algorithm.hidden`.

An encoder takes the observation's size, its window and its `network_options`. It has `size`, the
width of its result, and `input_names`, the weights that `input_decay` shrinks.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from rllib_masked_trading.networks.settings import WindowShape

Nonlinearity = Callable[[], nn.Module]


def dense(sizes: Sequence[int], activation: Nonlinearity, output_gain: float) -> nn.Sequential:
    """Initialised as `Perceptron` is."""
    layers: list[nn.Module] = []
    for index, (inputs, outputs) in enumerate(pairwise(sizes), 2):
        layers += [
            _linear(inputs, outputs, output_gain if index == len(sizes) else 1),
            activation(),
        ]
    return nn.Sequential(*layers[:-1])


def _linear(inputs: int, outputs: int, gain: float = 1) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, 0, gain / math.sqrt(inputs))
    nn.init.zeros_(layer.bias)
    return layer


def _bars(x: Tensor, window: WindowShape) -> tuple[Tensor, Tensor]:
    """The window `[B, bars, width]`, and what follows it `[B, rest]`, such as the account."""
    count = window.bars * window.width
    return x[:, :count].unflatten(1, (window.bars, window.width)), x[:, count:]


class Recurrent(nn.Module):
    """A GRU (Cho et al. 2014) or an LSTM (Hochreiter and Schmidhuber 1997) over the steps."""

    input_names = ("cell.weight_ih_l0",)

    def __init__(
        self, lstm: bool, inputs: int, window: WindowShape, activation: Nonlinearity, size: int
    ) -> None:
        super().__init__()
        self.cell = (nn.LSTM if lstm else nn.GRU)(inputs, size)
        self.size, self.state_size = size, size * (1 + lstm)
        # Start near a linear, orthogonal network, whose state tells each recent input from the
        # next. With torch's own start it is a blur of them all, and exact lags are slow to learn.
        inward, onward, bias, second_bias = self.cell.parameters()
        nn.init.normal_(inward, 0, 0.5 / math.sqrt(inputs))
        for gate in onward.split(size):
            nn.init.orthogonal_(gate)
        nn.init.zeros_(second_bias)
        gates = bias.detach().fill_(2).split(size)  # open, but for these two of either cell:
        gates[1].copy_(torch.linspace(-3, 1, size))  # how much each unit keeps of its own past
        gates[2].zero_()  # the new value

    def forward(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """From `[L, B, D]` and the state `[B, S]` to `[L, B, size]` and the state after them."""
        if isinstance(self.cell, nn.GRU):
            y, hidden = self.cell(x, state.unsqueeze(0).contiguous())
            return y, hidden[0]
        y, pair = self.cell(x, [part.contiguous() for part in state.unsqueeze(0).chunk(2, 2)])
        return y, torch.cat(pair, 2)[0]

    def step(self, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """`forward` for one step `[B, D]`, without the cost of setting up a sequence."""
        weights = self.cell.all_weights[0]
        if isinstance(self.cell, nn.GRU):
            hidden = torch.gru_cell(x, state, *weights)
            return hidden, hidden
        pair = torch.lstm_cell(x, state.chunk(2, 1), *weights)
        return pair[0], torch.cat(pair, 1)


class Conv(nn.Module):
    """Causal convolutions along the bars. Every bar's channels go on to the hidden layers."""

    input_names = ("filters.0.weight",)

    def __init__(
        self,
        inputs: int,
        window: WindowShape,
        activation: Nonlinearity,
        channels: int,
        kernel: int,
        layers: int,
    ) -> None:
        super().__init__()
        self.window, self.kernel, self.activation = window, kernel, activation()
        widths = [window.width] + [channels] * (layers - 1)
        self.filters = nn.ModuleList(_linear(kernel * width, channels) for width in widths)
        self.size = inputs + window.bars * (channels - window.width)

    def forward(self, x: Tensor) -> Tensor:
        bars, rest = _bars(x, self.window)
        # As one matrix product, which at these sizes is faster than `nn.Conv1d`.
        for layer in self.filters:
            padded = functional.pad(bars, (0, 0, self.kernel - 1, 0))
            taps = [padded[:, lag : lag + self.window.bars] for lag in range(self.kernel)]
            bars = self.activation(layer(torch.cat(taps, 2)))
        return torch.cat([bars.flatten(1), rest], 1)


class Attention(nn.Module):
    """Multi-head attention (Vaswani et al. 2017) from the present to the bars of the window.

    The one query comes from the newest bar and the account, so the cost is linear in the window.
    """

    input_names = ("embedding.weight", "present.weight")

    def __init__(
        self, inputs: int, window: WindowShape, activation: Nonlinearity, size: int, heads: int
    ) -> None:
        super().__init__()
        self.window, self.heads, self.activation = window, heads, activation()
        self.embedding = _linear(window.width, size)
        self.position = nn.Parameter(torch.randn(window.bars, size))
        self.present = _linear(inputs - (window.bars - 1) * window.width, size)
        self.query = _linear(size, size)
        self.size = 2 * size

    def forward(self, x: Tensor) -> Tensor:
        bars, rest = _bars(x, self.window)
        present = self.activation(self.present(torch.cat([bars[:, -1], rest], 1)))
        # A bar's value is its embedding, and its key is that plus its position. Both are linear,
        # so the query meets the raw bars, and only their mix is embedded. The batch is last.
        weight = self.embedding.weight.unflatten(0, (self.heads, -1))  # [heads, d, width]
        query = self.query(present).T.unflatten(0, (self.heads, -1)) / math.sqrt(weight.shape[1])
        bars = bars.permute(1, 2, 0).contiguous()
        logits = self.position.unflatten(1, (self.heads, -1)).transpose(0, 1) @ query
        logits = logits + ((weight.transpose(1, 2) @ query).unsqueeze(1) * bars).sum(2)
        mix = (logits.softmax(1).unsqueeze(2) * bars).sum(1)  # [heads, width, B]
        return torch.cat([(weight @ mix).flatten(0, 1).T + self.embedding.bias, present], 1)


ENCODERS: dict[str, Callable[..., Recurrent | Conv | Attention]] = {
    "gru": partial(Recurrent, False),
    "lstm": partial(Recurrent, True),
    "conv": Conv,
    "attention": Attention,
}
