experiment: experiment.yaml
space:
  algorithm.lr:
    loguniform:
    - 0.0001
    - 0.01
trials: 2
scheduler: pbt
seeds: 1
seed: 0
