data:
  source: sample:sp500
  features:
  - returns
  - volatility
  - range
  - volume
  columns: null
  trusted_columns: []
  window: 2
  split:
    validation: 0.15
    test: 0.15
  symbols: null
  start: null
  end: '2002-01-01T00:00:00'
  separator: null
  encoding: utf-8
  skip_rows: null
  header: null
  roles: {}
  symbol: null
  decimal: null
  date_order: null
  time_format: null
  timezone: UTC
  adjust: true
  duplicates: error
  bad_prices: error
  outside_range: error
  column_gaps: error
account:
  cash: 100000.0
  positions:
  - -1.0
  - -0.5
  - 0.0
  - 0.5
  - 1.0
  fee_bps: 1.0
  fee_fixed: 0.0
  slippage_bps: 1.0
  borrow_rate: 0.0
  maintenance_margin: 0.25
  delist_after_days: 14.0
  delist_loss: 0.0
rules:
  min_hold_bars: 2
  stop_loss: 0.03
  take_profit: null
  trailing_stop: null
  max_hold_bars: null
  long_only: false
  allowed_positions: null
  max_leverage: null
  max_real_leverage: null
  lot_size: 1.0
  min_order_value: null
  max_step: null
  max_volume_share: null
  cooldown_bars: 1
  max_trades_per_day: null
  daily_loss_limit: null
  max_drawdown: null
  trading_hours: null
  timezone: UTC
  t_plus_one: false
  mask_function: null
  min_confidence: 0.0
  confidence_temperature: 0.1
  observe_limits: true
reward:
  drawdown_penalty: 0.0
  function: null
  scale: null
  clamp: true
  clamp_alpha: 0.4
  clamp_moving_win_bound: false
algorithm:
  name: dqn
  network: gru
  network_options:
    size: 4
  hidden:
  - 8
  activation: relu
  sequence_length: 4
  rollout_length: 4
  episode_length: 256
  gamma: 0.9
  lr:
  - - 0.0
    - 1.0e-05
  - - 512.0
    - 1.0e-06
  lr_schedule: linear
  lr_final_share: 0.02
  grad_clip: 1.0
  input_decay: 0.0
  compile: false
  forecaster:
    enabled: true
    horizon: 1
    hidden:
    - 4
    lr: 0.001
    every: 1
  gae_lambda: 0.8
  entropy_coeff: 0.01
  vf_loss_coeff: 0.5
  epochs: 4
  minibatch_size: 2048
  clip_param: 0.2
  kl_coeff: 0.0
  batch_size: 16
  replay_ratio: 4.0
  replay: rank
  replay_capacity: 64
  replay_alpha: 0.6
  replay_beta: 0.4
  stratified: true
  priority_decay: 1.0
  priority_decay_after: 1000
  warmup_steps: 32
  epsilon_end: 0.1
  epsilon_steps: 100000
  tau: 0.01
  double: true
  dueling: true
  noisy: true
  n_step: 2
  burn_in: 2
  loss: huber
  td_cap: null
  atoms: 5
  v_min: -10.0
  v_max: 10.0
  moving_support: true
  support_scale: 5.0
run:
  steps: 512
  seed: 0
  envs: 4
  runners: 0
  gpus_per_runner: 0.0
  learners: 0
  gpus_per_learner: 0.0
  threads: 1
  metric: sharpe
  validations: 1
  checkpoint_every: 250000
  keep_checkpoints: 1
walk_forward:
  folds: 4
  test: 0.5
  mode: expanding
  validation: 0.2
  gap: null
  seeds: 3
