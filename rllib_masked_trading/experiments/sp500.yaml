# PPO on daily S&P 500 bars, 1999 to 2018, which the `arch` package carries.
data:
  source: sample:sp500
account:
  borrow_rate: 0.02
rules:
  min_hold_bars: 4
  stop_loss: 0.05
