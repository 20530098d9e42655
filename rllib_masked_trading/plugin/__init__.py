"""RLlib classes: modules, env runner, learner and algorithms."""
