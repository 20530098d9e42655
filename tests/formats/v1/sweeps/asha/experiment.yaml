data:
  source: sample:sp500
  features:
  - returns
  window: 1
  end: '2001-01-01T00:00:00'
algorithm:
  hidden:
  - 4
  batch_size: 16
  replay_capacity: 64
run:
  steps: 256
  envs: 4
  validations: 2
