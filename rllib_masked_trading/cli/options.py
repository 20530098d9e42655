"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rllib_masked_trading.imports import allow_imports_from


def flag(name: str, text: str) -> Any:
    """A switch with no --no- form."""
    return Option(name, help=text)


def overrides(assignments: list[str] | None) -> dict[str, Any]:
    from rllib_masked_trading.settings import parse_overrides

    return parse_overrides(assignments or ())


def _permit(allowed: bool) -> bool:
    if allowed:
        allow_imports_from(Path.cwd())
    return allowed


PolicyArgument = Annotated[str, Argument(help="The path or URI of a run or its policy folder.")]
Set = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting, such as run.seed=1."),
]
Out = Annotated[
    str | None, Option(help="A folder or URI for the results. Default: a new folder in runs/.")
]
OutFile = Annotated[Path, Option(help="The file to write.")]
Overwrite = Annotated[bool, flag("--overwrite", "Replace an earlier result in --out.")]
AllowImports = Annotated[
    bool,
    Option(
        "--allow-imports", help="Import and run your code that the policy needs.", callback=_permit
    ),
]
