"""The job shop: each job visits every machine in its own order, and all should finish early.

cd examples
masked-trading train job_shop.yaml --out runs/ta01
masked-trading evaluate runs/ta01 --samples 64 --out schedule
"""

import math
import re
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete

from rllib_masked_trading import CompiledEnv, UserError

# Jobs, machines, and the seeds of the times and of the routes (Taillard 1993).
TAILLARD = {
    "ta01": (15, 15, 840612802, 398197754),
    "ta02": (15, 15, 1314640371, 386720536),
    "ta41": (30, 20, 1841414609, 1357882888),
}
PATIENCE = 0.7  # at 0 no machine ever waits for a job, and at 1 the best schedule is within reach
FEATURES, NEVER = 16, 1 << 30


def generate(jobs, machines, time_seed, route_seed):
    """Taillard's generator: the times and the routes, each `[jobs, machines]`."""

    def draws(seed):
        while True:
            seed = seed * 16807 % (2**31 - 1)
            yield seed / (2**31 - 1)

    times, swaps = draws(time_seed), draws(route_seed)
    routes = np.tile(np.arange(machines), (jobs, 1))
    for route in routes:
        for k in range(machines):
            other = k + int(next(swaps) * (machines - k))
            route[[k, other]] = route[[other, k]]
    return np.array([[1 + int(next(times) * 99) for _ in route] for route in routes]), routes


def read(path):
    """A file's first instance. A line with the jobs and the machines is followed by Taillard's
    two tables, or by OR-Library's pairs of a machine and a time."""
    text = Path(path).read_text(encoding="utf-8-sig")
    lines = [line.split() for line in text.splitlines() if re.fullmatch(r"\s*\d[\d\s]*", line)]
    jobs, machines = map(int, lines[0][:2]) if lines and len(lines[0]) > 1 else (0, 0)
    numbers = np.array([int(word) for line in lines[1:] for word in line])[: 2 * jobs * machines]
    if len(numbers) == 2 * jobs * machines > 0:
        tables, pairs = numbers.reshape(2, jobs, machines), numbers.reshape(jobs, machines, 2)
        for times, routes in ((tables[0], tables[1] - 1), (pairs[..., 1], pairs[..., 0])):
            if (np.sort(routes) == np.arange(machines)).all():
                return times, routes
    raise UserError(f"{path} holds no job shop in Taillard's format or in OR-Library's")


def next_machine(state, routes, job):
    return routes[job, state.done[job]] if state.done[job] < routes.shape[1] else -1


def earliest(state, routes, job):
    """When the job's next operation could start."""
    return max(state.job_free[job], state.machine_free[routes[job, state.done[job]]])


def find_rivals(state, times, routes):
    """Take the machine on which an operation could end first. Its rivals are the jobs that could
    start there well before that (Giffler and Thompson 1960). Returns their count, and one."""
    end, machine, count, one = NEVER, -2, 0, -1
    for job in range(len(times)):
        if next_machine(state, routes, job) >= 0:
            own = earliest(state, routes, job) + times[job, state.done[job]]
            if own < end:
                end, machine = own, next_machine(state, routes, job)
    state.now = end
    for job in range(len(times)):
        if next_machine(state, routes, job) == machine:
            state.now = min(state.now, earliest(state, routes, job))
    latest = state.now + PATIENCE * (end - state.now)
    for job in range(len(times)):
        there = next_machine(state, routes, job) == machine
        state.rival[job] = there and earliest(state, routes, job) <= latest
        if state.rival[job]:
            count, one = count + 1, job
    return count, one


def schedule(state, times, routes, job):
    """`makespan` rises to what this job and this machine now need at the least."""
    time, machine = times[job, state.done[job]], routes[job, state.done[job]]
    state.begin[job, state.done[job]] = begin = earliest(state, routes, job)
    state.idle += begin - state.machine_free[machine]
    state.job_free[job] = state.machine_free[machine] = begin + time
    state.job_work[job] -= time
    state.machine_work[machine] -= time
    state.done[job] += 1
    left = max(state.job_work[job], state.machine_work[machine])
    state.makespan = max(state.makespan, begin + time + left)


def spare(state, machine):
    """How long the machine may yet stand idle without raising `makespan`."""
    return state.makespan - state.machine_free[machine] - state.machine_work[machine]


def tightness(state, routes, unit):
    """About how many jobs, and how many machines, have next to no time to spare."""
    jobs = machines = 0.1
    for job in range(len(routes)):
        if state.done[job] < routes.shape[1]:
            slack = state.makespan - earliest(state, routes, job) - state.job_work[job]
            jobs += math.exp(-slack / unit / 2)
    for machine in range(routes.shape[1]):
        if state.machine_work[machine]:
            machines += math.exp(-spare(state, machine) / unit / 2)
    return math.log(jobs), math.log(machines)


class JobShop(CompiledEnv):
    """An action is the job that goes next on a contested machine. `instance` is a name from
    `TAILLARD` or a file."""

    def __init__(self, instance="ta01"):
        times, routes = generate(*TAILLARD[instance]) if instance in TAILLARD else read(instance)
        jobs, machines = times.shape
        of_jobs = [(name, "i4", (jobs,)) for name in ("done", "job_free", "job_work", "rival")]
        of_machines = [(name, "i4", (machines,)) for name in ("machine_free", "machine_work")]
        totals = [(name, "i4") for name in ("makespan", "least", "idle", "now")]
        self.state = np.dtype(of_jobs + of_machines + totals + [("begin", "i4", times.shape)])
        self.constants = (times, routes, times.mean())
        self.reported = ("makespan",)
        self.observation_space = Box(-np.inf, np.inf, (jobs, FEATURES), np.float32)
        self.action_space = Discrete(jobs)

    @staticmethod
    def start(state, constants, rng):
        times, routes, _ = constants
        for job in range(len(times)):
            for k in range(times.shape[1]):
                state.job_work[job] += times[job, k]
                state.machine_work[routes[job, k]] += times[job, k]
                longer = max(state.job_work[job], state.machine_work[routes[job, k]])
                state.least = state.makespan = max(state.makespan, longer)
        find_rivals(state, times, routes)

    @staticmethod
    def advance(state, constants, action, rng):
        """Go on to the next real choice. The return is `least` less the makespan."""
        times, routes, _ = constants
        before, rivals, job = state.makespan, 1, action
        while rivals == 1:
            schedule(state, times, routes, job)
            rivals, job = find_rivals(state, times, routes)
        return float(before - state.makespan), rivals == 0

    @staticmethod
    def observe(state, constants, observation, mask):
        """Times count in mean operations, or as a share of `least`, so any shop looks alike."""
        times, routes, unit = constants
        machines, tight = times.shape[1], tightness(state, routes, unit)
        for job in range(len(mask)):
            mask[job] = state.rival[job]
            if not mask[job]:
                continue
            k, begin, row = state.done[job], earliest(state, routes, job), observation[job]
            # The job
            row[0] = 2 * times[job, k] / unit - 2
            row[1] = 2 * (begin - state.now) / unit  # the wait that choosing it causes
            row[2] = 4 * state.job_work[job] / (unit * machines) - 2
            row[3] = 4 * k / machines - 2
            row[4] = 4 * (state.makespan - begin - state.job_work[job]) / state.least - 1
            # The shop, which is the same in every row
            row[5] = 8 * spare(state, routes[job, k]) / state.least - 1
            row[6] = 4 * state.now / state.makespan - 2
            row[7] = 8 * (state.makespan / state.least - 1)
            row[8] = 8 * state.idle / (machines * state.least) - 1
            row[9], row[10] = tight
            if k + 1 == machines:
                continue
            # The machine that the job goes on to
            after, queue = routes[job, k + 1], 0
            for other in range(len(mask)):
                if next_machine(state, routes, other) == after:
                    queue += times[other, state.done[other]]
            row[11] = 2 * times[job, k + 1] / unit - 2
            row[12] = max((state.machine_free[after] - begin - times[job, k]) / unit, -3.0) / 2
            row[13] = 8 * spare(state, after) / state.least - 1
            row[14] = queue / unit / 2
            row[15] = 1
