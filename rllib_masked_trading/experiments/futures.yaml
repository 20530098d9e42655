# Twelve synthetic futures, some calm and some wild, that trend and roll four times a year. Some of
# their adjusted closes are negative. The report should find an edge.
data:
  source: synthetic:futures
account:
  cash: 10000000
  future: true
  multiplier: 1000
  target_volatility: 0.03  # of the book's equity, for each name
  fee_bps: 0
  slippage_bps: 0
  fee_per_share: 2  # for each contract
  spread: 0.02
  interest_rate: 0.03
rules:
  lot_size: 1  # whole contracts
book: {}
