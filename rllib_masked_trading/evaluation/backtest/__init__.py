"""Trading a policy or a file of targets over bars."""
