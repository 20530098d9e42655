"""From a trained RLlib algorithm to a policy that needs no pickle."""
