"""The `masked-trading` command. Each command imports what it needs, so that `--help` is instant."""

import json
import sys
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperGroup

from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.errors import NonFiniteError, UserError
from rllib_masked_trading.outputs import has_columns, output_file
from rllib_masked_trading.workflows.startup import announce_compiling, prepare_process

if TYPE_CHECKING:
    from rllib_masked_trading.workflows.sweep.command import SweepResult
    from rllib_masked_trading.workflows.sweep.walk_forward import WalkForwardResult
    from rllib_masked_trading.workflows.train.command import Run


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

ExperimentArgument = Annotated[
    str, typer.Argument(help="A YAML file, or a bundled name such as sp500.")
]
PolicyArgument = Annotated[
    str, typer.Argument(help="The path or URI of a run or its policy folder.")
]
Set = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, such as run.seed=1."),
]
Out = Annotated[
    str | None,
    typer.Option(help="A folder or URI for the results. Default: a new folder in runs/."),
]
Resume = Annotated[bool, typer.Option("--resume", help="Continue the interrupted run in --out.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an earlier result in --out.")]
Address = Annotated[str, typer.Option(help="The Jobs API, such as http://127.0.0.1:8265.")]
Host = Annotated[str, typer.Option(help="The address that the server listens on.")]
Port = Annotated[int, typer.Option(help="The server's port.")]
AllowImports = Annotated[
    bool, typer.Option("--allow-imports", help="Import and run your code that the policy needs.")
]


def _overrides(assignments: list[str] | None) -> dict[str, Any]:
    from rllib_masked_trading.settings import parse_overrides

    return parse_overrides(assignments or ())


def _permit(allow_imports: bool) -> bool:
    if allow_imports:
        from rllib_masked_trading.experiment import allow_imports_from

        allow_imports_from(Path.cwd())
    return allow_imports


def _is_experiment(path: Path) -> bool:
    from rllib_masked_trading.settings import read_yaml

    try:
        return path.suffix in (".yaml", ".yml") and "data" in read_yaml(path)
    except UserError:
        return False


def _show(summary: dict[str, Any], report: Path | str | None) -> None:
    import rich

    from rllib_masked_trading.evaluation.report.console import render
    from rllib_masked_trading.evaluation.report.returns import render_returns

    rich.get_console().print((render_returns if "env" in summary else render)(summary))
    print(f"Report: {report}")  # plain, so that a long path stays whole


def _show_run(run: "Run | SweepResult | WalkForwardResult") -> None:
    """Less the notes on its bars, which it printed at the start."""
    if run.summary is None:
        print(f"Saved to {run.path}. There is no test period to report on.")
    else:
        notes = [note for note in run.summary["notes"] if note not in run.notes]
        _show(run.summary | {"notes": notes}, run.report)


@app.command()
def init(
    source: Annotated[str, typer.Argument(help="Your bars: a file, folder, glob or URI.")],
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("experiment.yaml"),
    overwrite: Overwrite = False,
) -> None:
    """Write a commented experiment for your data."""
    from rllib_masked_trading.data.inspection.template import starter_experiment
    from rllib_masked_trading.files import write_file

    output_file(out, overwrite, "an experiment", _is_experiment)
    text = starter_experiment(source, out.absolute().parent)
    write_file(out, text.encode())
    print(f"Wrote {out}. Edit it, then run: masked-trading train {out}")
    if "# To do" in text:
        print("This data needs a setting first: see the comment at the top of that file.")


@app.command()
def download(
    symbols: Annotated[
        list[str] | None, typer.Argument(help="Tickers, in the broker's spelling.")
    ] = None,
    broker: Annotated[str | None, typer.Option(help="alpaca, or ccxt:EXCHANGE.")] = None,
    interval: Annotated[str | None, typer.Option(help="Such as 5m or 1h. Default: 1d.")] = None,
    start: Annotated[str | None, typer.Option(help="The first date or time, in UTC.")] = None,
    end: Annotated[str | None, typer.Option(help="Stop before this time. Default: now.")] = None,
    out: Annotated[str, typer.Option(help="The file to write or extend.")] = "bars.parquet",
) -> None:
    """Download a broker's historical bars, or extend an earlier download."""
    from rllib_masked_trading.workflows.download import download

    names = [name for given in symbols or () for name in given.split(",") if name]
    done = download(names, out=out, broker=broker, interval=interval, start=start, end=end)
    print(f"{done.path} has {done.bars:,} bars, of which {done.added:,} are new.")
    for note in done.notes:
        print(f"Note: {note}")


@app.command()
def inspect(
    source: Annotated[
        str, typer.Argument(help="Bars (a file, folder, glob, URI, sample:sp500) or an experiment.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    assignments: Set = None,
) -> None:
    """Show how a source of bars was parsed, and its features."""
    import rich

    from rllib_masked_trading.data.inspection import summary as inspection
    from rllib_masked_trading.experiment import Experiment

    overrides = _overrides(assignments)
    if source.lower().endswith((".yaml", ".yml")):
        data = Experiment.load(source, overrides).data
    else:
        data = Experiment.load({"data": {"source": source}}, overrides).data
        data = data.with_sources({"data.source": overrides.get("data.source", source)})  # as typed
        if not any(key.startswith("account.") for key in overrides):
            data = data.model_copy(update={"futures": None})
    found = inspection.inspect(data)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        rich.get_console().print(inspection.render(found))


@app.command()
def train(
    experiment: Annotated[
        str | None,
        typer.Argument(
            help="A YAML file, or a bundled name such as sp500. Default with --from: that run's."
        ),
    ] = None,
    assignments: Set = None,
    out: Out = None,
    resume: Resume = False,
    start_from: Annotated[
        str | None,
        typer.Option("--from", metavar="RUN", help="Start from this run's weights and scaling."),
    ] = None,
) -> None:
    """Train a policy, then test it: on the test period, or on new episodes of an env."""
    from rllib_masked_trading.workflows.train.command import train

    announce_compiling([experiment, *(assignments or ())] if experiment else ())
    options: dict[str, Any] = {"resume": resume, "start_from": start_from, "progress": True}
    _show_run(train(experiment, out, overrides=_overrides(assignments), **options))


@app.command()
def backtest(
    source: Annotated[str, typer.Argument(help="A run or policy; with --targets, an experiment.")],
    out: Annotated[str, typer.Option(help="A folder or URI for the report and tables.")],
    data: Annotated[str | None, typer.Option(help="Other bars to trade.")] = None,
    split: Annotated[
        str | None,
        typer.Option(
            help="train, validation, test or all. Default: test, or all with --data or --targets."
        ),
    ] = None,
    targets: Annotated[
        str | None, typer.Option(help="Your own signals to replay: timestamp,target[,symbol].")
    ] = None,
    assignments: Set = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Backtest a policy, or your own signals, on historical bars."""
    from rllib_masked_trading.workflows.backtest import backtest

    announce_compiling()
    options: dict[str, Any] = {"data": data, "split": split, "targets": targets, "out": out}
    overrides, allowed = _overrides(assignments), _permit(allow_imports)
    result = backtest(
        source, overrides=overrides, allow_imports=allowed, overwrite=overwrite, **options
    )
    _show(result.summary, result.report)


@app.command()
def evaluate(
    policy: PolicyArgument,
    assignments: Set = None,
    samples: Annotated[
        int, typer.Option(help="Keep the best of N sampled episodes per instance.")
    ] = 1,
    seed: Annotated[
        int | None, typer.Option(help="The first instance's seed. Default: the test's.")
    ] = None,
    out: Out = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Evaluate an env's policy on other instances or sizes, and save its actions."""
    from rllib_masked_trading.workflows.evaluate import evaluate
    from rllib_masked_trading.workflows.train.command import default_out

    announce_compiling()
    options: dict[str, Any] = {"samples": samples, "seed": seed, "overwrite": overwrite}
    options |= {"overrides": _overrides(assignments), "allow_imports": _permit(allow_imports)}
    result = evaluate(policy, out=out or default_out("evaluation"), **options)
    _show(result.summary, result.report)


@app.command()
def compare(
    runs: Annotated[
        list[str], typer.Argument(help="Runs or backtests. Each is tested against the first.")
    ],
    out: Out = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Show runs side by side, with the settings that differ and a test of the difference."""
    import rich

    from rllib_masked_trading.evaluation.report.console import render_comparison
    from rllib_masked_trading.workflows.compare import compare
    from rllib_masked_trading.workflows.train.command import default_out

    allowed, folder = _permit(allow_imports), out or default_out("comparison")
    result = compare(*runs, out=folder, allow_imports=allowed, overwrite=overwrite)
    rich.get_console().print(render_comparison(result.summary))
    print(f"Report: {result.report}")


@app.command()
def tune(
    sweep: Annotated[str, typer.Argument(help="A sweep file, or a name such as quick.")],
    assignments: Set = None,
    out: Out = None,
    resume: Resume = False,
    refit: Annotated[
        bool, typer.Option("--refit", help="Then train the winner's settings on all the bars.")
    ] = False,
) -> None:
    """Search settings with Ray Tune, and test whether the winner is more than luck."""
    from rllib_masked_trading.workflows.sweep.command import tune

    announce_compiling()
    result = tune(sweep, _overrides(assignments), out, resume=resume, progress=True, refit=refit)
    _show_run(result)
    if result.refit:
        print(f"Refitted on all the bars, and so untested: {result.refit}")


@app.command()
def walk_forward(
    experiment: ExperimentArgument, assignments: Set = None, out: Out = None, resume: Resume = False
) -> None:
    """Train fold by fold, and join the test periods into one out-of-sample curve."""
    from rllib_masked_trading.workflows.sweep.walk_forward import walk_forward

    announce_compiling()
    result = walk_forward(experiment, _overrides(assignments), out, progress=True, resume=resume)
    _show_run(result)
    print(f"A policy for the latest bars: {result.path}/policy")


@app.command()
def submit(
    command: Annotated[list[str], typer.Argument(help="After --: train, tune or walk-forward …")],
    address: Address,
    wait: Annotated[bool, typer.Option(help="Stream the log, and fetch the results.")] = True,
) -> None:
    """Run a command as a job on a Ray cluster."""
    from rllib_masked_trading.workflows.submit.command import submit

    raise typer.Exit(submit(address, command, wait))


@app.command()
def fetch(
    job: Annotated[str, typer.Argument(help="The job's name, as submit printed it.")],
    address: Address,
    out: Out = None,
) -> None:
    """Bring a job's results back from a cluster."""
    from rllib_masked_trading.workflows.submit.command import fetch

    print(f"Results: {fetch(address, job, out)}")


@app.command()
def serve(
    policy: PolicyArgument,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    replicas: Annotated[int, typer.Option(help="The number of replicas.")] = 1,
    max_replicas: Annotated[
        int | None, typer.Option(help="Autoscale up to this many replicas.")
    ] = None,
    max_queued: Annotated[
        int, typer.Option(help="Reply 503 once this many requests are queued.")
    ] = 256,
    metrics_port: Annotated[
        int | None, typer.Option(help="The port for Prometheus metrics.", min=1)
    ] = None,
    allow_anonymous: Annotated[
        bool, typer.Option("--allow-anonymous", help="Accept remote requests without a token.")
    ] = False,
    allow_imports: AllowImports = False,
    log: Annotated[str | None, typer.Option(help="A folder in which to log decisions.")] = None,
    closed_bars: Annotated[
        bool, typer.Option(help="Reject a last bar that is still open, or in the future.")
    ] = True,
    max_bar_age: Annotated[
        str | None, typer.Option(help="Reject a last bar older than this, such as 5m.")
    ] = None,
    session_close: Annotated[
        str | None, typer.Option(help="When a daily bar closes, such as 16:00, in rules.timezone.")
    ] = None,
) -> None:
    """Serve a policy's decisions over HTTP. MASKED_TRADING_TOKEN sets a bearer token."""
    from rllib_masked_trading.workflows.serve.server import serve

    announce_compiling()
    scale = {"replicas": replicas, "max_replicas": max_replicas, "max_queued": max_queued}
    trust = {"allow_anonymous": allow_anonymous, "allow_imports": _permit(allow_imports)}
    bars = {"closed_bars": closed_bars, "max_bar_age": max_bar_age, "session_close": session_close}
    serve(policy, host, port, metrics_port=metrics_port, log=log, **scale, **trust, **bars)


@app.command()
def swap(
    policy: PolicyArgument,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    allow_imports: AllowImports = False,
) -> None:
    """Switch a running `serve` to another policy, without dropping a request."""
    from rllib_masked_trading.workflows.serve.control import request_swap

    print(f"Now serving {request_swap(policy, host, port, allow_imports=allow_imports)}")


def _flag(name: str, text: str) -> Any:
    return typer.Option(name, help=text)


@app.command()
def trade(
    policy: Annotated[str, typer.Argument(help="A run or policy, or a server's http:// URL.")],
    state: Annotated[str, typer.Option(help="The folder that stores positions and orders.")],
    broker: Annotated[
        str | None, typer.Option(help="paper, files[:FOLDER], alpaca, ccxt:NAME or module:Class.")
    ] = None,
    bars: Annotated[
        str | None,
        typer.Option(help="The latest bars. Default: the broker's, or the run's source."),
    ] = None,
    symbols: Annotated[str | None, typer.Option(help="Trade only these: AAPL,MSFT.")] = None,
    context: Annotated[
        list[str] | None, typer.Option(metavar="NAME=SOURCE", help="A context series' latest rows.")
    ] = None,
    cash: Annotated[
        float | None,
        typer.Option(help="Total capital paid in. Change it to deposit or withdraw."),
    ] = None,
    now: Annotated[str | None, typer.Option(help="Act as if this were the current time.")] = None,
    as_json: Annotated[bool, _flag("--json", "Print one JSON object for each step.")] = False,
    follow: Annotated[bool, _flag("--follow", "Keep running, and step after each close.")] = False,
    live: Annotated[bool, _flag("--live", "Trade real money.")] = False,
    dry_run: Annotated[
        bool, _flag("--dry-run", "Show the orders without sending or storing them.")
    ] = False,
    flatten: Annotated[bool, _flag("--flatten", "Close every position, and stay flat.")] = False,
    resume: Annotated[bool, _flag("--resume", "Trade again after --flatten.")] = False,
    report: Annotated[bool, _flag("--report", "Compare with the backtest; don't trade.")] = False,
    accept_positions: Annotated[
        bool, _flag("--accept-positions", "Adopt the broker's positions where they differ.")
    ] = False,
    allow_gaps: Annotated[bool, _flag("--allow-gaps", "Continue past a missing bar.")] = False,
    max_order: Annotated[float | None, typer.Option(help="The largest value of one order.")] = None,
    max_turnover: Annotated[
        float | None, typer.Option(help="The largest value traded per day.")
    ] = None,
    max_bar_age: Annotated[
        str | None,
        typer.Option(help="A bar is stale at this age, such as 5m. Default: when the next closes."),
    ] = None,
    session_close: Annotated[
        str | None, typer.Option(help="When a daily bar closes, such as 16:00, in rules.timezone.")
    ] = None,
    wait: Annotated[
        float, typer.Option(help="Seconds to wait for fills on which other orders depend.")
    ] = 30,
    assignments: Set = None,
    allow_imports: AllowImports = False,
) -> None:
    """Record the bars and fills since the last call, decide, and send orders to a broker."""
    from rllib_masked_trading.workflows.trade import console

    if report:
        return console.show_report(policy, state, as_json)
    if not broker:
        raise UserError("say where to trade with --broker, such as --broker paper")
    _permit(allow_imports or ":" in broker)  # the user's own broker may lie in this folder
    settings: dict[str, Any] = {
        **{"bars": bars, "symbols": symbols and [s.strip() for s in symbols.split(",")]},
        **{"context": dict(own.partition("=")[::2] for own in context or ()), "now": now},
        **{"cash": cash, "live": live, "dry_run": dry_run, "flatten": flatten, "resume": resume},
        **{"accept_positions": accept_positions, "allow_gaps": allow_gaps, "wait": wait},
        **{"max_order": max_order, "max_turnover": max_turnover, "max_bar_age": max_bar_age},
        **{"session_close": session_close, "allow_imports": allow_imports},
    }
    settings |= {"broker": broker, "state": state, "overrides": _overrides(assignments)}
    return console.show_steps(policy, settings, follow, as_json)


@app.command()
def replay(
    log: Annotated[str, typer.Argument(help="The folder of serve --log, or one of its files.")],
    policy: Annotated[
        str | None, typer.Argument(help="A run to replay against. Default: the logged policies.")
    ] = None,
    fills: Annotated[
        str | None, typer.Option(help="Broker fills: timestamp,quantity,price[,symbol,side,fee].")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A Parquet file for the compared fills.")] = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Replay a server's logged requests, and compare live fills with a backtest's."""
    from rllib_masked_trading.files import write_file
    from rllib_masked_trading.workflows.serve.log_replay import replay_log

    if out:
        is_ours = partial(has_columns, names=("backtest_quantity", "shortfall"))
        output_file(out, overwrite, "a table of compared fills", is_ours)
        if out.suffix != ".parquet":
            raise UserError(
                f"--out writes Parquet, so give a name that ends in .parquet, not {out}"
            )
    announce_compiling()
    result = replay_log(log, policy, fills=fills, allow_imports=_permit(allow_imports))
    print(result)
    if out:
        write_file(out, result.fills.to_parquet())
    raise typer.Exit(bool(result.differences))


@app.command("compile")
def compile_ahead() -> None:
    """Compile the simulator and the learners ahead of time, such as in a Docker image."""
    from rllib_masked_trading.workflows.precompile import compile_all

    compile_all()


@app.command()
def export(
    policy: PolicyArgument,
    out: Annotated[Path, typer.Option(help="The file to write.")] = Path("policy.onnx"),
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a policy's network as ONNX, with the mask as an input."""
    from rllib_masked_trading.policy.policy import Policy
    from rllib_masked_trading.policy.saved.export import export_onnx
    from rllib_masked_trading.workflows.storage.folders import local_copy

    loaded = Policy.load(local_copy(policy), allow_imports=_permit(allow_imports))
    export_onnx(loaded, out, overwrite=overwrite)
    if loaded.manifest.features:
        print(f"Wrote {out}. Features, rules and the confidence gate are not in the graph.")
    else:
        print(f"Wrote {out}. It takes observations as gymnasium.spaces.flatten gives them.")


def main() -> None:
    prepare_process()
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    try:
        app(prog_name="masked-trading")
    except (UserError, NonFiniteError, OSError) as error:
        print(f"error: {without_credentials(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UserError) else 1)
