"""What a user's type checker sees of the public names, which import late."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import rllib_masked_trading

# Reading these libraries would take minutes, and says nothing about our names.
CONFIG = """
[mypy]
follow_imports = silent
ignore_missing_imports = True
implicit_reexport = False
[mypy-ray.*,torch.*,numba.*,pandas.*,pyarrow.*,scipy.*,optuna.*,arch.*,tensorboardX.*]
follow_imports = skip
follow_imports_for_stubs = True
"""
PROGRAM = """
import rllib_masked_trading as masked
from rllib_masked_trading import Callback, Validation, train

class Patient(Callback):
    def on_validation(self, validation: Validation) -> bool:
        return not validation.is_best

steps: int = train("sp500", callbacks=[Patient()]).steps
train("sp500", resume="yes")  # wrong
train("sp500").polcy  # wrong
masked.trian  # wrong
"""


@pytest.mark.slowest
def test_every_public_name_has_its_real_type_and_mistakes_are_found(tmp_path):
    names = rllib_masked_trading.__all__
    program = PROGRAM + "".join(f"reveal_type(masked.{name})\n" for name in names)
    (tmp_path / "user.py").write_text(program)
    (tmp_path / "mypy.ini").write_text(CONFIG)
    options = ["--config-file", tmp_path / "mypy.ini", "--cache-dir", "/dev/null"]
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "user.py"]
    root = Path(rllib_masked_trading.__file__).parents[1]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout

    wrong = [str(n) for n, line in enumerate(program.split("\n"), 1) if line.endswith("# wrong")]
    assert re.findall(r":(\d+): error", output) == wrong, output
    revealed = re.findall(r'Revealed type is "(.*)"', output)
    assert len(revealed) == len(names)
    assert all(kind.startswith(("def ", "Overload(")) for kind in revealed), output


def test_an_editors_completion_lists_them():
    assert set(rllib_masked_trading.__all__) <= set(dir(rllib_masked_trading))
