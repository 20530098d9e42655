"""What the same cash would have done without the policy."""
