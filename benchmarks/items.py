"""Tours and job shops with `network: set`, beside rules, MaskablePPO and CP-SAT.

    python -m benchmarks.items tours    # or ta01, or ta41

Each peer gets one thread, and the CPU time that our whole run took, from its imports to its report.
CP-SAT needs `pip install ortools`, which is in no extra since it holds protobuf back.
"""

import argparse
import tempfile
import threading
import time
from pathlib import Path

import numpy as np

from benchmarks.common import table
from examples.job_shop import JobShop
from examples.tours import Tour
from rllib_masked_trading import evaluate, train

EXAMPLES = Path(__file__).parents[1] / "examples"
BEST_KNOWN = {"ta01": 1231, "ta02": 1244, "ta41": 2006}
SAMPLES, TOURS, SEED = 64, 300, 5_000_000  # no run trains, validates or tests on these seeds


def maskable_ppo(make, seconds):
    """Returns the greedy `play(env, seed) -> actions`, and the steps that it trained on."""
    import torch
    from sb3_contrib import MaskablePPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    envs = VecNormalize(DummyVecEnv([make] * 32), norm_obs=False, gamma=0.999)
    model = MaskablePPO("MlpPolicy", envs, n_steps=64, batch_size=256, gamma=0.999, seed=0)
    end = time.process_time() + seconds
    model.learn(10**12, lambda *_: time.process_time() < end)

    def play(env, seed):
        observation, actions, over = env.reset(seed=seed)[0], [], False
        while not over:
            masks = env.action_masks()
            actions.append(int(model.predict(observation, None, None, True, masks)[0]))
            observation, _, over, _, _ = env.step(actions[-1])
        return actions

    return play, model.num_timesteps


def solve(model, seconds, linearization=1):
    """With one worker. Its own limit counts the time on the wall."""
    from ortools.sat.python import cp_model

    solver, done, start = cp_model.CpSolver(), threading.Event(), time.process_time()
    solver.parameters.num_workers, solver.parameters.linearization_level = 1, linearization

    def watch():
        while not done.wait(0.5):
            if time.process_time() - start > seconds:
                solver.stop_search()

    threading.Thread(target=watch, daemon=True).start()
    status = solver.solve(model)
    done.set()
    return solver, status == cp_model.OPTIMAL


def length(xy, order):
    assert sorted(order) == list(range(1, len(xy)))
    return np.linalg.norm(np.diff(xy[[0, *order, 0]], axis=0), axis=1).sum()


def nearest_neighbour(xy):
    order, left = [0], set(range(1, len(xy)))
    while left:
        order.append(min(left, key=lambda city: np.hypot(*(xy[city] - xy[order[-1]]))))
        left.remove(order[-1])
    return order[1:]


def shortest_tour(xy):
    from ortools.sat.python import cp_model

    model = cp_model.CpModel()
    arcs = [(a, b, model.new_bool_var("")) for a, b in np.ndindex(len(xy), len(xy)) if a != b]
    model.add_circuit(arcs)
    model.minimize(sum(round(1e5 * np.hypot(*(xy[a] - xy[b]))) * used for a, b, used in arcs))
    solver, proved = solve(model, 60, linearization=2)
    assert proved
    after, order = {a: b for a, b, used in arcs if solver.value(used)}, [0]
    while after[order[-1]]:
        order.append(after[order[-1]])
    return order[1:]


def tour_rows(run, seconds):
    def maps(cities):
        env = Tour(cities)
        for seed in range(SEED, SEED + TOURS):
            env.reset(seed=seed)
            yield env.read_state()["xy"].astype(float)

    def mean(orders, cities=20):
        return np.mean([length(*pair) for pair in zip(xy[cities], orders, strict=True)])

    def ours(cities, samples):
        overrides = {"env.config.cities": cities, "env.episodes": TOURS}
        played = evaluate(run, overrides=overrides, samples=samples, seed=SEED).episodes
        return mean([episode["actions"] for episode in played], cities)

    def row(name, value):
        return name, f"{value:.3f}", f"{value / best - 1:.2%}"

    xy, start = {cities: list(maps(cities)) for cities in (20, 50)}, time.process_time()
    best = mean(map(shortest_tour, xy[20]))
    yield row(f"CP-SAT, {(time.process_time() - start) / TOURS:.2f} s a tour, all proved", best)
    yield row("set, greedy", ours(20, 1))
    yield row(f"set, best of {SAMPLES}", ours(20, SAMPLES))
    yield row("nearest neighbour", mean(map(nearest_neighbour, xy[20])))
    yield "50 cities: set, greedy", f"{ours(50, 1):.3f}", ""
    yield "50 cities: nearest neighbour", f"{mean(map(nearest_neighbour, xy[50]), 50):.3f}", ""
    (play, steps), env = maskable_ppo(Tour, seconds), Tour()
    yield row(f"MaskablePPO, {steps:,} steps", mean(play(env, SEED + i) for i in range(TOURS)))


def makespan(times, routes, begin):
    """Of a schedule, which must keep each job's order, and no machine doing two things at once."""
    end = begin + times
    assert (begin >= 0).all() and (begin[:, 1:] >= end[:, :-1]).all()
    for machine in range(times.shape[1]):
        spans = np.array(sorted(zip(begin[routes == machine], end[routes == machine], strict=True)))
        assert (spans[1:, 0] >= spans[:-1, 1]).all()
    return int(end.max())


RULES = {  # the lowest goes first: from the times that a job has left, and since when it waits
    "first in, first out": lambda left, since: since,
    "shortest operation": lambda left, since: left[0],
    "most work remaining": lambda left, since: -left.sum(),
    "most operations remaining": lambda left, since: -len(left),
}


def dispatch(times, routes, rule):
    """No machine waits while a job waits for it."""
    (jobs, machines), begin = times.shape, np.zeros_like(times)
    done, job_free, machine_free = [0] * jobs, [0] * jobs, [0] * machines
    for _ in range(times.size):
        start, _, job = min(
            (max(job_free[j], machine_free[routes[j, k]]), rule(times[j, k:], job_free[j]), j)
            for j, k in enumerate(done)
            if k < machines
        )
        k, done[job] = done[job], done[job] + 1
        begin[job, k] = start
        job_free[job] = machine_free[routes[job, k]] = start + times[job, k]
    return begin


def cp_sat_schedule(times, routes, seconds):
    from ortools.sat.python import cp_model

    model, horizon, cells = cp_model.CpModel(), int(times.sum()), list(np.ndindex(times.shape))
    begin = {cell: model.new_int_var(0, horizon, "") for cell in cells}
    last = model.new_int_var(0, horizon, "")
    for job, k in cells:
        model.add(begin[job, k] + int(times[job, k]) <= begin.get((job, k + 1), last))
    for machine in range(times.shape[1]):
        own = [(begin[cell], int(times[cell])) for cell in cells if routes[cell] == machine]
        model.add_no_overlap([model.new_fixed_size_interval_var(*pair, "") for pair in own])
    model.minimize(last)
    solver, proved = solve(model, seconds)
    return np.reshape([solver.value(begin[cell]) for cell in cells], times.shape), proved


def shop_rows(name, run, seconds):
    env = JobShop(name)
    times, routes = env.constants[:2]

    def row(label, begin):
        value = makespan(times, routes, begin)
        return label, f"{value:,}", f"{value / BEST_KNOWN[name] - 1:.1%}"

    def replayed(actions):
        env.reset()
        assert [env.step(action)[2] for action in actions][-1]
        return env.read_state()["begin"]

    for label, samples in (("set, greedy", 1), (f"set, best of {SAMPLES}", SAMPLES)):
        (episode,) = evaluate(run, overrides={"env.episodes": 1}, samples=samples).episodes
        yield row(label, replayed(episode["actions"]))
    for label, rule in RULES.items():
        yield row(label, dispatch(times, routes, rule))
    start, (begin, proved) = time.process_time(), cp_sat_schedule(times, routes, seconds)
    yield row(f"CP-SAT, {time.process_time() - start:.0f} s{', proved' * proved}", begin)
    play, steps = maskable_ppo(lambda: JobShop(name), seconds)
    yield row(f"MaskablePPO, {steps:,} steps", replayed(play(env, 0)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problem", choices=["tours", *BEST_KNOWN])
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, help="in place of the example's")
    parser.add_argument("--out", help="where to keep the run")
    arguments = parser.parse_args()
    name, overrides = arguments.problem, {"run.seed": arguments.seed}
    overrides |= {} if name == "tours" else {"env.config.instance": name}
    overrides |= {"run.steps": arguments.steps} if arguments.steps else {}
    with tempfile.TemporaryDirectory() as folder:
        run = arguments.out or f"{folder}/run"
        file = EXAMPLES / ("tours.yaml" if name == "tours" else "job_shop.yaml")
        train(file, overrides=overrides, out=run)
        seconds = time.process_time()
        print(f"{name}: trained in {seconds:.0f} s of CPU time\n", flush=True)
        rows = tour_rows(run, seconds) if name == "tours" else shop_rows(name, run, seconds)
        table(("method", "mean length" if name == "tours" else "makespan", "over the best"), rows)


if __name__ == "__main__":
    main()
