"""DQN and its replay buffer."""
