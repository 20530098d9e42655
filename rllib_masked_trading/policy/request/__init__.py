"""What a caller sends for a decision, checked."""
