"""From `--broker` to a broker. Each is imported only when it is named."""

from importlib import import_module

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.live.brokers.interface import Broker, Setup

# By module, how many arguments its class may get after its `Setup`, as in `kind:argument`.
BUILT_IN = {"paper": (0,), "files": (0, 1), "alpaca": (0,), "ccxt": (1,)}


def open_broker(name: str, setup: Setup) -> Broker:
    kind, *arguments = name.split(":", 1)
    if len(arguments) in BUILT_IN.get(kind, ()):
        return getattr(import_module(f"{__package__}.{kind}"), kind.title())(setup, *arguments)
    if kind in BUILT_IN or not arguments:
        raise UserError(
            "--broker is paper, files, files:FOLDER, alpaca, ccxt:EXCHANGE or your own "
            f"module:Class, not {name!r}"
        )
    own = import_function(name, "--broker")
    if not (isinstance(own, type) and issubclass(own, Broker)):
        raise UserError(f"--broker {name} must be a subclass of rllib_masked_trading.Broker")
    return own(setup)
