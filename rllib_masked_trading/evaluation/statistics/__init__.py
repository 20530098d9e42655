"""What a backtest's figures are, and whether they can be believed."""
