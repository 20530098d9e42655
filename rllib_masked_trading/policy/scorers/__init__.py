"""A stored network as a `Scorer`, which gives a row the same values in any batch."""
