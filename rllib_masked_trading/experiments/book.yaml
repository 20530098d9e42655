# Twenty synthetic names share one pool of cash and four places. They move with one market, and the
# `signal` column of each predicts its own return. The report should find an edge.
data:
  source: synthetic:panel
account:
  positions: [-0.25, 0, 0.25]  # each name's value over the book's equity
book:
  max_names: 4
  max_net: 0.6
