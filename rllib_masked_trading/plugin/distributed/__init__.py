"""Training over several processes and hosts."""
