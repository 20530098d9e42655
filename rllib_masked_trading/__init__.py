"""Action masking for Ray RLlib, and a fast, honest way to train trading agents with it."""
