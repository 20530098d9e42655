"""PPO, A2C and DQN as RLlib classes that work on arrays."""
