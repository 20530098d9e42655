# A2C, with each trial ranked by the median of three seeds.
experiment: sp500
set:
  algorithm.name: a2c
trials: 40
seeds: 3
search: optuna
scheduler: asha
space:
  algorithm.lr: {loguniform: [1.0e-4, 1.0e-2]}
  algorithm.entropy_coeff: {loguniform: [1.0e-4, 1.0e-1]}
  algorithm.gamma: {uniform: [0.5, 0.99]}
  algorithm.gae_lambda: {uniform: [0.5, 1.0]}
  algorithm.rollout_length: {choice: [4, 8, 16, 32]}
