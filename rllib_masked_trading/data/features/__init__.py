"""What a policy sees of each bar."""
