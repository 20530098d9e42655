"""From a checked request to targets and orders."""
