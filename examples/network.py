"""A network of your own. From the repository's root:

masked-trading train planted --set algorithm.network=examples.network:Plain
"""

import math

from torch import nn


class Plain(nn.Module):
    def __init__(self, observation_space, outputs, width=64):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(),
            nn.Linear(math.prod(observation_space.shape), width),
            nn.ReLU(),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, outputs),
        )

    def forward(self, observations):
        return self.layers(observations)
