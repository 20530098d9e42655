"""Plant each masking fault in turn, in a copy of the project, and see its tests catch it.

python -m tests.faults.plant [WORDS]    # only the faults whose name has these words
"""

import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
FAULTS = [
    fault
    for path in sorted(Path(__file__).parent.glob("*.toml"))
    for fault in tomllib.loads(path.read_text())["fault"]
]


def status(project, tests):
    command = [sys.executable, "-m", "pytest", "-x", "-q", *tests]
    return subprocess.run(command, cwd=project, capture_output=True).returncode


def caught(project, fault):
    path = project / fault["file"]
    sound = path.read_text()
    path.write_text(sound.replace(fault["old"], fault["new"]))
    try:
        return status(project, fault["tests"]) == 1  # tests ran, and one failed
    finally:
        path.write_text(sound)


def main(words):
    faults = [fault for fault in FAULTS if words in fault["name"]]
    with tempfile.TemporaryDirectory() as name:
        project = Path(name)
        for folder in ("rllib_masked_trading", "tests"):
            shutil.copytree(ROOT / folder, project / folder)
        shutil.copy(ROOT / "pyproject.toml", project)
        if status(project, sorted({test for fault in faults for test in fault["tests"]})):
            sys.exit("the tests fail with no fault planted")
        missed = 0
        for fault in faults:
            found = caught(project, fault)
            missed += not found
            print("caught" if found else "MISSED", fault["name"], flush=True)
    print(f"{len(faults) - missed} of {len(faults)} caught")
    sys.exit(missed > 0)


if __name__ == "__main__":
    main(" ".join(sys.argv[1:]))
