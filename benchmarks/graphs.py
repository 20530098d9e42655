"""A rollout and its update as one function that a CUDA graph can record."""

import torch

from rllib_masked_trading.learning.optimizer import epsilon


class Round:
    """Call `prepare` before each `run`, or before each replay of a graph of it."""

    def __init__(self, collector, trainer):
        self.collector, self.trainer, self.steps = collector, trainer, 0
        self.size = collector.length * collector.envs

    def prepare(self):
        """Write the scheduled numbers to the device."""
        self.epsilon = epsilon(self.trainer.settings, self.steps)
        self.collector.actor.epsilon.set(self.epsilon)
        self.steps += self.size
        self.trainer.schedule(self.steps, self.size)

    @torch.no_grad()
    def run(self):
        self.collector.roll(self.epsilon)
        self.trainer.train_on([self.collector.buffers()], self.size)

    def captured(self):
        """A function that replays `run`. The few calls before it make every lazy buffer."""
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(3):
                self.prepare()
                self.run()
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        for generator in (self.collector.generator, self.trainer.generator):
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph):
            self.run()
        return graph.replay
