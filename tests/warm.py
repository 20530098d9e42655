"""Compile the kernels before the tests, an account's on one core and a book's on the other.

Left to the first tests, five or more processes would each compile the same ones at once.
"""

import subprocess
import sys
import tempfile

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rllib_masked_trading", "train", "--set=run.steps=2000"]
        runs = [
            subprocess.Popen([*command, name, f"--out={folder}/{name}"], stdout=subprocess.DEVNULL)
            for name in ("sp500", "book")
        ]
        sys.exit(max([abs(run.wait()) for run in runs]))
