"""Drive Taxi with a served policy: python examples/taxi_client.py [URL]. See taxi.yaml."""

import json
import sys
from urllib.request import urlopen

import gymnasium as gym


def mean_return(url, episodes=200):
    env, total = gym.make("Taxi-v3"), 0
    for seed in range(episodes):
        (state, info), ended = env.reset(seed=seed), False
        while not ended:
            body = {"observation": state, "action_mask": info["action_mask"].tolist()}
            with urlopen(f"{url}/v1/observation", json.dumps(body).encode()) as answer:
                state, reward, terminated, truncated, info = env.step(json.load(answer)["action"])
            total, ended = total + reward, terminated or truncated
    return total / episodes


if __name__ == "__main__":
    print(f"Mean return: {mean_return(*sys.argv[1:] or ['http://127.0.0.1:8000']):.2f}")
