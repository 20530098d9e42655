"""A network that tries what `examples.network` does not."""

import torch
from torch import nn


class Fancy(nn.Module):
    """Has buffers, frozen and unused weights, a lazy layer and dropout, and writes in place."""

    def __init__(self, observation_space, outputs):
        super().__init__()
        self.norm = nn.BatchNorm1d(observation_space.shape[0])
        self.frozen = nn.Parameter(torch.rand(16) + 0.5, requires_grad=False)
        self.unused = nn.Linear(2, 2)
        self.first, self.dropout = nn.LazyLinear(16, bias=False), nn.Dropout(0.1)
        self.last = nn.Linear(16, outputs)

    def forward(self, observations):
        observations /= 2
        return self.last(self.dropout(self.first(self.norm(observations)).tanh() * self.frozen))
