"""Where runs are kept: folders, URIs and checkpoints."""
