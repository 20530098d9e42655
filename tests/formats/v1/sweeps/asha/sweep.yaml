experiment: experiment.yaml
space:
  algorithm.name:
    choice:
    - a2c
    - dqn
trials: 3
search: random
scheduler: asha
seeds: 1
concurrency: 1
seed: 1
