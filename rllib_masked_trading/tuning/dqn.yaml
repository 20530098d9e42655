# DQN with one architecture for every trial, so that the budget goes on continuous values.
experiment: sp500
set:
  algorithm.name: dqn
  algorithm.double: true
  algorithm.dueling: true
  algorithm.noisy: true
  algorithm.replay: proportional
  algorithm.atoms: 51
  run.envs: 64
  run.steps: 500000
trials: 30
search: optuna
scheduler: asha
space:
  algorithm.lr: {loguniform: [1.0e-5, 3.0e-3]}
  algorithm.gamma: {uniform: [0.5, 0.99]}
  algorithm.tau: {loguniform: [1.0e-3, 1.0e-1]}
  algorithm.replay_alpha: {uniform: [0.2, 0.8]}
  algorithm.replay_beta: {uniform: [0.3, 0.8]}
