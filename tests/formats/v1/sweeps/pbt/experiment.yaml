data:
  source: sample:sp500
  features:
  - returns
  window: 1
  end: '2001-01-01T00:00:00'
algorithm:
  name: dqn
  hidden:
  - 4
  batch_size: 16
  replay_capacity: 64
  warmup_steps: 32
run:
  steps: 256
  envs: 4
  validations: 2
