# A first sweep: PPO on daily S&P 500 bars, in under 5 minutes on 2 cores.
#   masked-trading tune quick
# For your own data, add --set experiment=YOUR_EXPERIMENT.yaml.
experiment: sp500
set:
  run.steps: 300000
trials: 12
search: optuna
scheduler: asha
space:
  algorithm.lr: {loguniform: [1.0e-4, 1.0e-2]}
  algorithm.entropy_coeff: {loguniform: [1.0e-3, 1.0e-1]}
  algorithm.gamma: {uniform: [0.5, 0.99]}
