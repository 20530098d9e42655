"""What is trained on: a market or an env, behind one protocol."""
