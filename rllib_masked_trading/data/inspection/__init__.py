"""What `inspect` and `init` tell of a source."""
