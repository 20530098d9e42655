# A synthetic market whose `signal` column predicts the next return. The report should find an edge.
data:
  source: synthetic:planted
