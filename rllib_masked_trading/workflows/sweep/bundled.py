"""The sweeps that come with the package."""

from pathlib import Path

from rllib_masked_trading.errors import UserError

READY = Path(__file__).parents[2] / "tuning"


def find_sweep(source: str | Path) -> Path:
    """The user's own file, or else a ready one, as `quick` or as a checkout has it."""
    ready = {path.stem: path for path in sorted(READY.glob("*.yaml"))}
    path = Path(source).expanduser()
    if path.is_file():
        return path
    for name, file in ready.items():
        if path in (Path(name), Path("tuning", file.name)):
            return file
    raise UserError(f"cannot read {path}: no such file. The ready sweeps are {', '.join(ready)}")
