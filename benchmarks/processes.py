"""Two things that we do ourselves, beside what the libraries offer.

python -m benchmarks.processes [sums] [orphans]

`sums` adds up a vector over two processes, by our exchange and by torch's Gloo on loopback.
`orphans` kills a driver outright, and times how long the processes of its Ray then live on.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
import time

import psutil
import torch
from torch import distributed

from benchmarks.common import rates, table
from rllib_masked_trading.plugin.distributed.exchange import Exchange
from rllib_masked_trading.plugin.distributed.rendezvous import Host, Meeting

SIZES = {"PPO's default gradient": 13_318, "a million weights": 10**6}
DRIVERS = {
    "ours": "from rllib_masked_trading.workflows.cluster import ray_session\nwith ray_session():",
    "plain Ray": "import ray\nwith ray.init('local', include_dashboard=False):",
}
PATIENCE_S = 120


def member(rank, folder, pipe):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    exchange, host = Exchange(0, torch.device("cpu"), 60), Host("127.0.0.1", folder, (0, 0))
    pipe.send(exchange.listen(host, [host, host]))
    exchange.join(pipe.recv())

    def repeated(add, values, count=100):
        return lambda: len([add(values) for _ in range(count)])

    sides = {"ours": lambda values: exchange.reduce(values, "sum"), "Gloo": distributed.all_reduce}
    for size in SIZES.values():
        pipe.send(rates({name: repeated(add, torch.zeros(size)) for name, add in sides.items()}))


def sums():
    context = multiprocessing.get_context("spawn")
    pipes, ends = zip(context.Pipe(), context.Pipe(), strict=True)
    with tempfile.TemporaryDirectory() as folder:
        members = [context.Process(target=member, args=(i, folder, ends[i])) for i in range(2)]
        for process in members:
            process.start()
        meeting = Meeting.at([pipe.recv() for pipe in pipes])
        for pipe in pipes:
            pipe.send(meeting)
        measured = [(name, *pipes[0].recv().values()) for name in SIZES]
        for process in members:
            process.join()
    rows = [
        (name, f"{1e6 / a:,.0f}", f"{1e6 / b:,.0f}", f"{a / b:.1f}×") for name, a, b in measured
    ]
    table(("a sum of", "ours, µs", "Gloo, µs", "ratio"), rows)


def outliving(start):
    program = f"{start}\n    print('ready', flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", program], **pipes) as driver:
        assert "ready\n" in driver.stdout
        time.sleep(5)  # for Ray's agents, which start last
        left = psutil.Process(driver.pid).children(recursive=True)
        driver.kill()
    killed = time.perf_counter()
    while left and time.perf_counter() < killed + PATIENCE_S:
        time.sleep(0.01)
        left = [process for process in left if lives(process)]
    for process in left:
        process.kill()
    return f"{'over ' * bool(left)}{time.perf_counter() - killed:.2f}"


def lives(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def orphans():
    rows = [(name, outliving(start)) for name, start in DRIVERS.items()]
    table(("Ray started by", "seconds to its last process's end"), rows)


if __name__ == "__main__":
    for part in sys.argv[1:] or ("sums", "orphans"):
        {"sums": sums, "orphans": orphans}[part]()
