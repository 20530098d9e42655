"""The commands that train, here or on a cluster."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from rllib_masked_trading.cli.options import Out, Set, flag, overrides
from rllib_masked_trading.cli.results import show
from rllib_masked_trading.workflows.startup import announce_compiling

if TYPE_CHECKING:
    from rllib_masked_trading.workflows.sweep.command import SweepResult
    from rllib_masked_trading.workflows.sweep.walk_forward import WalkForwardResult
    from rllib_masked_trading.workflows.train.command import Run

_EXPERIMENT = "A YAML file, or a bundled name such as sp500."
Resume = Annotated[bool, flag("--resume", "Continue the interrupted run in --out.")]
Address = Annotated[str, Option(help="The Jobs API, such as http://127.0.0.1:8265.")]


def _show_run(run: "Run | SweepResult | WalkForwardResult") -> None:
    """Less the notes on its bars, which it printed at the start."""
    if run.summary is None:
        print(f"Saved to {run.path}. There is no test period to report on.")
    else:
        notes = [note for note in run.summary["notes"] if note not in run.notes]
        show(run.summary | {"notes": notes}, run.report)


def train(
    experiment: Annotated[
        str | None, Argument(help=f"{_EXPERIMENT} Default with --from: that run's.")
    ] = None,
    assignments: Set = None,
    out: Out = None,
    resume: Resume = False,
    start_from: Annotated[
        str | None,
        Option("--from", metavar="RUN", help="Start from this run's weights and scaling."),
    ] = None,
) -> None:
    """Train a policy, then test it: on the test period, or on new episodes of an env."""
    from rllib_masked_trading.workflows.train.command import train

    announce_compiling([experiment, *(assignments or ())] if experiment else ())
    options: dict[str, Any] = {"resume": resume, "start_from": start_from, "progress": True}
    _show_run(train(experiment, out, overrides=overrides(assignments), **options))


def tune(
    sweep: Annotated[str, Argument(help="A sweep file, or a name such as quick.")],
    assignments: Set = None,
    out: Out = None,
    resume: Resume = False,
    refit: Annotated[
        bool, flag("--refit", "Then train the winner's settings on all the bars.")
    ] = False,
) -> None:
    """Search settings with Ray Tune, and test whether the winner is more than luck."""
    from rllib_masked_trading.workflows.sweep.command import tune

    announce_compiling()
    result = tune(sweep, overrides(assignments), out, resume=resume, progress=True, refit=refit)
    _show_run(result)
    if result.refit:
        print(f"Refitted on all the bars, and so untested: {result.refit}")


def walk_forward(
    experiment: Annotated[str, Argument(help=_EXPERIMENT)],
    assignments: Set = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Train fold by fold, and join the test periods into one out-of-sample curve."""
    from rllib_masked_trading.workflows.sweep.walk_forward import walk_forward

    announce_compiling()
    result = walk_forward(experiment, overrides(assignments), out, progress=True, resume=resume)
    _show_run(result)
    print(f"A policy for the latest bars: {result.path}/policy")


def submit(
    command: Annotated[list[str], Argument(help="After --: train, tune or walk-forward …")],
    address: Address,
    wait: Annotated[bool, Option(help="Stream the log, and fetch the results.")] = True,
) -> None:
    """Run a command as a job on a Ray cluster."""
    from rllib_masked_trading.workflows.submit.command import submit

    raise Exit(submit(address, command, wait))


def fetch(
    job: Annotated[str, Argument(help="The job's name, as submit printed it.")],
    address: Address,
    out: Out = None,
) -> None:
    """Bring a job's results back from a cluster."""
    from rllib_masked_trading.workflows.submit.command import fetch

    print(f"Results: {fetch(address, job, out)}")


def compile(
    portable: Annotated[
        bool, flag("--portable", "For other x86 CPUs too: each family that this one can run.")
    ] = False,
) -> None:
    """Compile the simulator and the learners ahead of time, such as in a Docker image."""
    from rllib_masked_trading.workflows.precompile import compile_all

    compile_all(portable)
