"""The commands for bars: init, download and inspect."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rllib_masked_trading.cli.options import OutFile, Overwrite, Set, flag, overrides
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.files import write_file
from rllib_masked_trading.outputs import output_file


def init(
    source: Annotated[str, Argument(help="Your bars: a file, folder, glob or URI.")],
    out: OutFile = Path("experiment.yaml"),
    overwrite: Overwrite = False,
) -> None:
    """Write a commented experiment for your data."""
    from rllib_masked_trading.data.inspection.template import starter_experiment

    output_file(out, overwrite, "an experiment", _is_experiment)
    text = starter_experiment(source, out.absolute().parent)
    write_file(out, text.encode())
    print(f"Wrote {out}. Edit it, then run: masked-trading train {out}")
    if "# To do" in text:
        print("This data needs a setting first: see the comment at the top of that file.")


def _is_experiment(path: Path) -> bool:
    from rllib_masked_trading.settings import read_yaml

    try:
        return path.suffix in (".yaml", ".yml") and "data" in read_yaml(path)
    except UserError:
        return False


def download(
    symbols: Annotated[
        list[str] | None, Argument(help="Tickers, in the broker's spelling.")
    ] = None,
    broker: Annotated[str | None, Option(help="alpaca, or ccxt:EXCHANGE.")] = None,
    interval: Annotated[str | None, Option(help="Such as 5m or 1h. Default: 1d.")] = None,
    start: Annotated[str | None, Option(help="The first date or time, in UTC.")] = None,
    end: Annotated[str | None, Option(help="Stop before this time. Default: now.")] = None,
    out: Annotated[str, Option(help="The file to write or extend.")] = "bars.parquet",
) -> None:
    """Download a broker's historical bars, or extend an earlier download."""
    from rllib_masked_trading.workflows.download import download

    names = [name for given in symbols or () for name in given.split(",") if name]
    done = download(names, out=out, broker=broker, interval=interval, start=start, end=end)
    print(f"{done.path} has {done.bars:,} bars, of which {done.added:,} are new.")
    for note in done.notes:
        print(f"Note: {note}")


def inspect(
    source: Annotated[
        str, Argument(help="Bars (a file, folder, glob, URI, sample:sp500) or an experiment.")
    ],
    as_json: Annotated[bool, flag("--json", "Print JSON.")] = False,
    assignments: Set = None,
) -> None:
    """Show how a source of bars was parsed, and its features."""
    import rich

    from rllib_masked_trading.data.inspection import summary
    from rllib_masked_trading.experiment import Experiment

    changes = overrides(assignments)
    if source.lower().endswith((".yaml", ".yml")):
        data = Experiment.load(source, changes).data
    else:
        data = Experiment.load({"data": {"source": source}}, changes).data
        data = data.with_sources({"data.source": changes.get("data.source", source)})  # as typed
        if not any(key.startswith("account.") for key in changes):
            data = data.model_copy(update={"futures": None})
    found = summary.inspect(data)
    if as_json:
        print(json.dumps(found, indent=2))
    else:
        rich.get_console().print(summary.render(found))
