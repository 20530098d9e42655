# PPO, with each trial ranked by the median of three seeds.
experiment: sp500
set:
  algorithm.name: ppo
trials: 40
seeds: 3
search: optuna
scheduler: asha
space:
  algorithm.lr: {loguniform: [1.0e-5, 1.0e-2]}
  algorithm.entropy_coeff: {loguniform: [1.0e-4, 1.0e-1]}
  algorithm.gamma: {uniform: [0.5, 0.99]}
  algorithm.gae_lambda: {uniform: [0.5, 0.98]}
  algorithm.clip_param: {uniform: [0.1, 0.3]}
  algorithm.epochs: {randint: [2, 9]}
  algorithm.hidden: {choice: [[32, 32], [64, 64], [128, 128]]}
  data.window: {choice: [2, 8, 16]}
