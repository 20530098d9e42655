"""What the tests of several commands share."""

import io
import json
import zipfile

import numpy as np
import pandas as pd

from rllib_masked_trading import Policy
from rllib_masked_trading.workflows.storage.checkpoints import list_checkpoints, read_header
from rllib_masked_trading.workflows.submit import bundle
from tests.evaluation.markets import frame

RAINBOW = {
    **{"algorithm.name": "dqn", "algorithm.dueling": True, "algorithm.noisy": True},
    **{"algorithm.n_step": 3, "algorithm.atoms": 11, "algorithm.moving_support": True},
    **{"algorithm.forecaster.enabled": True, "reward.clamp": True},
    **{"algorithm.warmup_steps": 512, "algorithm.replay_capacity": 5000},
}


def unpack(arguments, folder):
    archive = bundle.job_archive(bundle.parse_command(arguments), folder)
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
        return files.namelist()


def lines(run):
    return [json.loads(line) for line in (run / "result.json").read_text().splitlines()]


def assert_same_run(one, other):
    last = [read_header(list_checkpoints(run)[-1])["sha256"] for run in (one, other)]
    assert last[0] == last[1]
    assert Policy.load(one).fingerprint == Policy.load(other).fingerprint
    trades = [pd.read_parquet(run / "test/trades.parquet") for run in (one, other)]
    assert len(trades[0]) > 0 and trades[0].equals(trades[1])
    assert [line["steps"] for line in lines(one)] == [line["steps"] for line in lines(other)]


def walk(count=600, seed=0, **options):
    closes = 100 * np.exp(np.random.default_rng(seed).normal(0, 0.01, count).cumsum())
    return frame(closes, **options).eval("high = high * 1.001").eval("low = low * 0.999")
