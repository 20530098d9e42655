# Population-based training: poor trials take the weights of good ones, and change these settings.
experiment: sp500
set:
  algorithm.name: ppo
  algorithm.lr_schedule: constant   # the population finds its own schedule
trials: 8
search: random
scheduler: pbt
space:
  algorithm.lr: {loguniform: [1.0e-5, 1.0e-2]}
  algorithm.entropy_coeff: {loguniform: [1.0e-4, 1.0e-1]}
  algorithm.clip_param: {uniform: [0.1, 0.3]}
