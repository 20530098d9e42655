# A synthetic market whose `signal` gains 3 bp a bar, where a trade costs 12. The best policy trades
# only outside a band, which the report draws beside the one that was learned.
data:
  source: synthetic:costly
account:
  fee_bps: 12
  slippage_bps: 0
