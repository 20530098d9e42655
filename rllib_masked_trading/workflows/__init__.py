"""What the commands do: start Ray, train, tune, submit, serve."""
