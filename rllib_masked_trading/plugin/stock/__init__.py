"""Masks for stock PPO and DQN, on RLlib's own runner, learners and buffers."""
