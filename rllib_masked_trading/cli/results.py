"""The commands for a trained policy: backtest, evaluate, compare and export."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rllib_masked_trading.cli.options import (
    AllowImports,
    Out,
    OutFile,
    Overwrite,
    PolicyArgument,
    Set,
    overrides,
)
from rllib_masked_trading.workflows.startup import announce_compiling


def show(summary: dict[str, Any], report: Path | str | None) -> None:
    import rich

    from rllib_masked_trading.evaluation.report.console import render
    from rllib_masked_trading.evaluation.report.returns import render_returns

    rich.get_console().print((render_returns if "env" in summary else render)(summary))
    print(f"Report: {report}")  # plain, so that a long path stays whole


def backtest(
    source: Annotated[str, Argument(help="A run or policy; with --targets, an experiment.")],
    out: Annotated[str, Option(help="A folder or URI for the report and tables.")],
    data: Annotated[str | None, Option(help="Other bars to trade.")] = None,
    split: Annotated[
        str | None,
        Option(
            help="train, validation, test or all. Default: test, or all with --data or --targets."
        ),
    ] = None,
    targets: Annotated[
        str | None, Option(help="Your own signals to replay: timestamp,target[,symbol].")
    ] = None,
    assignments: Set = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Backtest a policy, or your own signals, on historical bars."""
    options = dict(locals())  # each goes on under its own name
    from rllib_masked_trading.workflows.backtest import backtest

    announce_compiling()
    result = backtest(overrides=overrides(options.pop("assignments")), **options)
    show(result.summary, result.report)


def evaluate(
    policy: PolicyArgument,
    assignments: Set = None,
    samples: Annotated[int, Option(help="Keep the best of N sampled episodes per instance.")] = 1,
    seed: Annotated[
        int | None, Option(help="The first instance's seed. Default: the test's.")
    ] = None,
    out: Out = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Evaluate an env's policy on other instances or sizes, and save its actions."""
    from rllib_masked_trading.workflows.evaluate import evaluate
    from rllib_masked_trading.workflows.storage.folders import default_out

    announce_compiling()
    result = evaluate(
        policy,
        overrides=overrides(assignments),
        samples=samples,
        seed=seed,
        out=out or default_out("evaluation"),
        allow_imports=allow_imports,
        overwrite=overwrite,
    )
    show(result.summary, result.report)


def compare(
    runs: Annotated[
        list[str], Argument(help="Runs or backtests. Each is tested against the first.")
    ],
    out: Out = None,
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Show runs side by side, with the settings that differ and a test of the difference."""
    import rich

    from rllib_masked_trading.evaluation.report.console import render_comparison
    from rllib_masked_trading.workflows.compare import compare
    from rllib_masked_trading.workflows.storage.folders import default_out

    folder = out or default_out("comparison")
    result = compare(*runs, out=folder, allow_imports=allow_imports, overwrite=overwrite)
    rich.get_console().print(render_comparison(result.summary))
    print(f"Report: {result.report}")


def export(
    policy: PolicyArgument,
    out: OutFile = Path("policy.onnx"),
    allow_imports: AllowImports = False,
    overwrite: Overwrite = False,
) -> None:
    """Write a policy's network as ONNX, with the mask as an input."""
    from rllib_masked_trading.policy.export import export_onnx
    from rllib_masked_trading.policy.policy import Policy
    from rllib_masked_trading.workflows.storage.folders import local_copy

    loaded = Policy.load(local_copy(policy), allow_imports=allow_imports)
    export_onnx(loaded, out, overwrite=overwrite)
    if loaded.manifest.features:
        print(f"Wrote {out}. Features, rules and the confidence gate are not in the graph.")
    else:
        print(f"Wrote {out}. It takes observations as gymnasium.spaces.flatten gives them.")
