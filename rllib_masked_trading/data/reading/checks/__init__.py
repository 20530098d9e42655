"""Whether the bars are sound."""
