"""Checks a GPU against the CPU, then times it beside one CPU thread. Needs no Ray.

python -m benchmarks.gpu [--envs 65536]

With NUMBA_ENABLE_CUDASIM=1 it needs no GPU either: all runs at a toy size, and no time means much.
"""

import argparse
import sys
import time
import traceback

import torch

from benchmarks.common import rates, table
from rllib_masked_trading.errors import UserError
from tests.gpu.checks import SIMULATED, WORKS, Training, checks, code_for, the_device

SECONDS = 0 if SIMULATED else 0.5  # of each turn, at least


def verdicts(device):
    for title, check in checks().items():
        start = time.perf_counter()
        try:
            check(device)
            verdict = "yes"
        except Exception as error:  # one fault should not hide the other results
            traceback.print_exc()
            verdict = f"NO: {type(error).__name__}"
        yield title, verdict, f"{time.perf_counter() - start:.0f}"


def speeds(work, device, envs, graphs):
    """Steps a second of sampling and learning, with each name of a book counted."""

    def turn():
        start, before = time.perf_counter(), training.steps
        while training.steps == before or time.perf_counter() < start + SECONDS:
            training.round()  # which ends by reading its metrics, and so waits for the device
        return (training.steps - before) * training.collector.source.names

    with code_for(device):
        training = Training(work, device, envs, cuda_graphs=graphs)
        for _ in range(0 if SIMULATED else 4):
            training.round()
        return rates({work: turn}, 1 if SIMULATED else 3)[work]


def timings(device, envs, checked):
    for work in WORKS:
        if not checked[f"{work}: the host never waits, and no action is illegal"]:
            continue
        base = speeds(work, None, min(envs, 64 if "dqn" in work else 256), False)
        ways = (False, True) if checked[f"{work}: graphs train as plain calls do"] else (False,)
        for graphs in ways:
            rate = speeds(work, device, envs, graphs)
            title = work + ", in graphs" * graphs
            yield title, f"{base:,.0f}", f"{rate:,.0f}", f"{rate / base:.1f}×"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--envs", type=int, default=2 if SIMULATED else 65_536)
    envs, start, checked = parser.parse_args().envs, time.perf_counter(), {}
    torch.set_num_threads(1)
    try:
        device = the_device()
    except UserError:
        sys.exit("torch finds no GPU; set NUMBA_ENABLE_CUDASIM=1 to check without one")

    def noted(rows):
        for row in rows:
            checked[row[0]] = row[1] == "yes"
            yield row

    table(("check", "holds", "seconds"), noted(verdicts(device)))
    name = "Numba's simulator" if SIMULATED else torch.cuda.get_device_name()
    header = ("trained steps a second", "one CPU thread", f"{name}, {envs:,} envs", "ratio")
    table(header, timings(device, envs, checked))
    print(f"All took {time.perf_counter() - start:.0f} s.")
    sys.exit(not all(checked.values()))


if __name__ == "__main__":
    main()
