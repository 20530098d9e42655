# A synthetic market with nothing to find. The report should say so.
data:
  source: synthetic:random-walk
  columns: [signal]
