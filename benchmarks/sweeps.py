"""What a sweep costs, and what it says about noise.

python -m benchmarks.sweeps          Tune's overhead for each trial
python -m benchmarks.sweeps quick    the time that tuning/quick.yaml takes, as a command
python -m benchmarks.sweeps luck     20 trials on a random walk, and on a planted signal
python -m benchmarks.sweeps memory   the memory of all processes over 100 trials of DQN
"""

import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.common import table
from rllib_masked_trading.evaluation.wording import number, percent
from rllib_masked_trading.workflows.cluster import ray_session
from rllib_masked_trading.workflows.sweep.command import tune

QUICK = Path(__file__).parents[1] / "tuning" / "quick.yaml"


def overhead(folder, trials=12):
    """Trials run one at a time, so what lies between their ends and is not their own is Tune's."""
    rows = []
    for validations in (1, 10):
        out = folder / str(validations)
        keys = {"trials": trials, "concurrency": 1, "scheduler": "none", "run.steps": 163_840}
        began = time.time()
        result = tune(QUICK, keys | {"run.validations": validations}, out)
        own = result.trials.sort_values("trial")["seconds"].to_numpy()
        ends = sorted(path.stat().st_mtime for path in out.glob("trials/*/trial.json"))
        work = own[1:].mean()
        extra = (ends[-1] - ends[0]) / (trials - 1) - work
        once = ends[0] - began - work - extra
        rows.append(
            (validations, f"{work:.2f}", f"{extra:.3f}", f"{extra / work:.0%}", f"{once:.1f}")
        )
    header = ["validations in a trial", "trial, s", "overhead for each trial, s", "of the trial"]
    table([*header, "start of Ray and the first actor, s"], rows)


def quick(folder):
    command = [sys.executable, "-m", "rllib_masked_trading", "tune", QUICK, "--out", folder]
    began = time.perf_counter()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    table(["sweep", "seconds"], [("tuning/quick.yaml", f"{time.perf_counter() - began:.0f}")])


def luck(folder):
    rows = []
    with ray_session():
        for name in ("random-walk", "planted"):
            keys = {"experiment": name, "data.source": f"synthetic:{name}?bars=20000", "trials": 20}
            summary = tune(QUICK, keys, folder / name).summary
            names = ("validation_sharpe", "luck_sharpe", "deflated_sharpe")
            figures = [summary["sweep"][key] for key in (*names, "overfitting_probability")]
            test = number(summary["sharpe"]), percent(summary["total_return"])
            rows.append((name, *map(number, figures), *test, summary["verdict"]))
    header = ["market", "validation Sharpe", "expected from luck", "deflated Sharpe"]
    table([*header, "probability of overfitting", "test Sharpe", "test return", "verdict"], rows)


def memory(folder, trials=100):
    """Shared pages count once. Each trial fills a replay buffer, and learns little from it."""
    keys = {"trials": trials, "concurrency": 1, "scheduler": "none", "search": "random"}
    keys |= {"run.steps": 131_072, "run.validations": 1, "algorithm.name": "dqn"}
    keys |= {"algorithm.rollout_length": 64, "algorithm.replay_ratio": 0.01}
    keys |= {"space": {"algorithm.lr": {"loguniform": [1e-4, 1e-2]}}}
    import psutil

    peaks, over = {}, threading.Event()

    def watch():
        while not over.wait(0.5):
            tenth = len(list(folder.glob("trials/*/trial.json"))) * 10 // trials
            with suppress(psutil.Error):
                processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
                size = sum(process.memory_full_info().pss for process in processes)
                peaks[tenth] = max(peaks.get(tenth, 0), size >> 20)

    threading.Thread(target=watch, daemon=True).start()
    tune(QUICK, keys, folder)
    over.set()
    spans = [f"{tenth * trials // 10 + 1}-{(tenth + 1) * trials // 10}" for tenth in range(10)]
    table(["trials", *spans], [("peak MiB", *(peaks.get(tenth) for tenth in range(10)))])


if __name__ == "__main__":
    parts = {part.__name__: part for part in (overhead, quick, luck, memory)}
    with tempfile.TemporaryDirectory() as temporary:
        parts[sys.argv[1] if sys.argv[1:] else "overhead"](Path(temporary))
