"""The `masked-trading` command. Each command imports what it needs, so that `--help` is instant."""

import sys
import warnings
from typing import Any

import typer
from typer.core import TyperGroup

from rllib_masked_trading.cli import data, live, results, training
from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.errors import NonFiniteError, UserError
from rllib_masked_trading.workflows.startup import prepare_process

COMMANDS: tuple[Any, ...] = (  # in the order of --help
    *(data.init, data.download, data.inspect),
    *(training.train, results.backtest, results.evaluate, results.compare),
    *(training.tune, training.walk_forward, training.submit, training.fetch),
    *(live.serve, live.swap, live.trade, live.replay, training.compile, results.export),
)


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except Exception as error:  # a usage error repeats what was typed
            if message := vars(error).get("message"):
                vars(error)["message"] = without_credentials(message)
            raise


app = typer.Typer(
    cls=_Commands,
    help="Train, test and serve trading agents that obey an action mask, on Ray RLlib.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in COMMANDS:
    app.command()(command)


def main() -> None:
    prepare_process()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="masked-trading")
    except (UserError, NonFiniteError, OSError) as error:
        print(f"error: {without_credentials(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
