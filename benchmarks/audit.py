"""Audit backtests of random rules, levels and markets against the promises of docs/rules.md.

`python -m benchmarks.audit [STEPS] [FIRST_SEED]` goes on until accounts that are not yet ruined
have lived through that many bars, 10 million by default. It fails if a promise was broken.

That is 75 backtests of 192 symbols, and about 9 minutes of one core. Prices start at 0.02 to
100,000, with gaps, crashes, halts, delistings, mixed intervals and every subset of missing prices.
"""

import gc
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import table
from tests.audit.auditor import Findings, audit
from tests.audit.cases import random_case, trade

SYMBOLS, LENGTH = 192, 800  # long cases, since each pays for a report
SHOWN = 3  # violations of a case


def main(steps=10_000_000, first_seed=1000):
    gc.set_threshold(100_000)  # the auditor's many tuples would keep the collector busy
    findings, blocked = Findings(), Counter()
    for seed in itertools.count(first_seed):
        case, known = random_case(seed, SYMBOLS, LENGTH), len(findings.violations)
        with tempfile.TemporaryDirectory() as folder:
            trades, blocked_by = trade(case, Path(folder))
        audit(case.bars, case.account, case.rules, trades, case.targets, findings)
        blocked.update(blocked_by)
        for violation in findings.violations[known : known + SHOWN]:
            print(f"seed {seed}: {violation}", flush=True)
        if findings.steps >= steps:
            break
    fills, unfilled, waited = findings.fills, findings.unfilled, findings.waited
    table(
        ("reason", "fills", "of which had waited"),
        [(name, f"{count:,}", f"{waited[name]:,}") for name, count in fills.most_common()],
    )
    table(
        ("rule", "targets blocked by the mask", "orders unfilled"),
        [
            (name, f"{blocked[name]:,}", f"{unfilled[name]:,}")
            for name in sorted(blocked + unfilled)
        ],
    )
    totals = seed - first_seed + 1, findings.steps, fills.total(), len(findings.violations)
    table(("backtests", "steps", "fills", "violations"), [[f"{count:,}" for count in totals]])
    return bool(findings.violations)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
