"""What each action is worth by a forecast and the known costs, for a learner to start from."""
