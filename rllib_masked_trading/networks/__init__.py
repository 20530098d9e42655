"""The networks of PPO, A2C and DQN, behind one interface."""
