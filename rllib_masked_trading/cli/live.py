"""The commands that act on live bars: serve, swap, trade and replay."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from rllib_masked_trading.cli.options import (
    AllowImports,
    Overwrite,
    PolicyArgument,
    Set,
    flag,
    overrides,
)
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import write_file
from rllib_masked_trading.imports import allow_imports_from
from rllib_masked_trading.outputs import has_columns, output_file
from rllib_masked_trading.workflows.startup import announce_compiling

Host = Annotated[str, Option(help="The address that the server listens on.")]
Port = Annotated[int, Option(help="The server's port.")]
SessionClose = Annotated[
    str | None, Option(help="When a daily bar closes, such as 16:00, in rules.timezone.")
]


def serve(
    policy: PolicyArgument,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    replicas: Annotated[int, Option(help="The number of replicas.")] = 1,
    max_replicas: Annotated[int | None, Option(help="Autoscale up to this many replicas.")] = None,
    max_queued: Annotated[int, Option(help="Reply 503 once this many requests are queued.")] = 256,
    metrics_port: Annotated[
        int | None, Option(help="The port for Prometheus metrics.", min=1)
    ] = None,
    allow_anonymous: Annotated[
        bool, flag("--allow-anonymous", "Accept remote requests without a token.")
    ] = False,
    allow_imports: AllowImports = False,
    log: Annotated[str | None, Option(help="A folder in which to log decisions.")] = None,
    closed_bars: Annotated[
        bool, Option(help="Reject a last bar that is still open, or in the future.")
    ] = True,
    max_bar_age: Annotated[
        str | None, Option(help="Reject a last bar older than this, such as 5m.")
    ] = None,
    session_close: SessionClose = None,
) -> None:
    """Serve a policy's decisions over HTTP. MASKED_TRADING_TOKEN sets a bearer token."""
    options = dict(locals())  # each goes on under its own name
    from rllib_masked_trading.workflows.serve.server import serve

    announce_compiling()
    serve(options.pop("policy"), **options)


def swap(
    policy: PolicyArgument,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    allow_imports: AllowImports = False,
) -> None:
    """Switch a running `serve` to another policy, without dropping a request."""
    from rllib_masked_trading.workflows.serve.control import request_swap

    print(f"Now serving {request_swap(policy, host, port, allow_imports=allow_imports)}")


def trade(
    policy: Annotated[str, Argument(help="A run or policy, or a server's http:// URL.")],
    state: Annotated[str, Option(help="The folder that stores positions and orders.")],
    broker: Annotated[
        str | None, Option(help="paper, files[:FOLDER], alpaca, ccxt:NAME or module:Class.")
    ] = None,
    bars: Annotated[
        str | None, Option(help="The latest bars. Default: the broker's, or the run's source.")
    ] = None,
    symbols: Annotated[str | None, Option(help="Trade only these: AAPL,MSFT.")] = None,
    context: Annotated[
        list[str] | None, Option(metavar="NAME=SOURCE", help="A context series' latest rows.")
    ] = None,
    cash: Annotated[
        float | None, Option(help="Total capital paid in. Change it to deposit or withdraw.")
    ] = None,
    now: Annotated[str | None, Option(help="Act as if this were the current time.")] = None,
    as_json: Annotated[bool, flag("--json", "Print one JSON object for each step.")] = False,
    follow: Annotated[bool, flag("--follow", "Keep running, and step after each close.")] = False,
    live: Annotated[bool, flag("--live", "Trade real money.")] = False,
    dry_run: Annotated[
        bool, flag("--dry-run", "Show the orders without sending or storing them.")
    ] = False,
    flatten: Annotated[bool, flag("--flatten", "Close every position, and stay flat.")] = False,
    resume: Annotated[bool, flag("--resume", "Trade again after --flatten.")] = False,
    report: Annotated[bool, flag("--report", "Compare with the backtest; don't trade.")] = False,
    accept_positions: Annotated[
        bool, flag("--accept-positions", "Adopt the broker's positions where they differ.")
    ] = False,
    allow_gaps: Annotated[bool, flag("--allow-gaps", "Continue past a missing bar.")] = False,
    max_order: Annotated[float | None, Option(help="The largest value of one order.")] = None,
    max_turnover: Annotated[float | None, Option(help="The largest value traded per day.")] = None,
    max_bar_age: Annotated[
        str | None,
        Option(help="A bar is stale at this age, such as 5m. Default: when the next closes."),
    ] = None,
    session_close: SessionClose = None,
    wait: Annotated[
        float, Option(help="Seconds to wait for fills on which other orders depend.")
    ] = 30,
    assignments: Set = None,
    allow_imports: AllowImports = False,
) -> None:
    """Record the bars and fills since the last call, decide, and send orders to a broker."""
    settings = dict(locals())  # most go on under their own names
    from rllib_masked_trading.workflows.trade import console

    if report:
        return console.show_report(policy, state, as_json)
    if not broker:
        raise UserError("say where to trade with --broker, such as --broker paper")
    if ":" in broker:  # the user's own may lie in this folder
        allow_imports_from(Path.cwd())
    for name in ("policy", "report", "follow", "as_json", "assignments"):
        del settings[name]
    settings["symbols"] = symbols and [symbol.strip() for symbol in symbols.split(",")]
    settings["context"] = dict(own.partition("=")[::2] for own in context or ())
    settings["overrides"] = overrides(assignments)
    return console.show_steps(policy, settings, follow, as_json)


def replay(
    log: Annotated[str, Argument(help="The folder of serve --log, or one of its files.")],
    policy: Annotated[
        str | None, Argument(help="A run to replay against. Default: the logged policies.")
    ] = None,
    fills: Annotated[
        str | None, Option(help="Broker fills: timestamp,quantity,price[,symbol,side,fee].")
    ] = None,
    out: Annotated[Path | None, Option(help="A Parquet file for the compared fills.")] = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Replay a server's logged requests, and compare live fills with a backtest's."""
    from rllib_masked_trading.workflows.serve.log_replay import replay_log

    if out:
        is_ours = partial(has_columns, names=("backtest_quantity", "shortfall"))
        output_file(out, overwrite, "a table of compared fills", is_ours)
        if out.suffix != ".parquet":
            raise UserError(
                f"--out writes Parquet, so give a name that ends in .parquet, not {out}"
            )
    announce_compiling()
    result = replay_log(log, policy, fills=fills, allow_imports=allow_imports)
    print(result)
    if out:
        write_file(out, result.fills.to_parquet())
    raise Exit(bool(result.differences))
