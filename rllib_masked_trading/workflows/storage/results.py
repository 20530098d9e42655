"""The folder of a backtest, an evaluation or a comparison, which may hold the user's files too."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from rllib_masked_trading.errors import UserError
from rllib_masked_trading.evaluation.report import comparison, output, returns
from rllib_masked_trading.files import explaining_a_full_disk, new_files, read_object
from rllib_masked_trading.outputs import OVERWRITE, refuse_part_of_a_run
from rllib_masked_trading.workflows.storage.folders import display, output_folder, resolved


@contextmanager
def result_folder(
    out: str | Path | None, names: Sequence[str], overwrite: bool
) -> Iterator[Path | None]:
    """Yield a folder to fill with some of `names`, which then all appear in `out`, or none do.

    Enter it before the work, so that a refusal costs nothing.
    """
    if out is None:
        yield None
        return
    path, is_file = resolved(out)
    refuse_part_of_a_run(path, display(out), is_file)
    with output_folder(out, resume=True, only={*output.FILES, *returns.FILES}) as folder:
        earlier = _earlier_result(folder.path)
        for name in names:
            if name not in earlier and os.path.lexists(folder.path / name):
                raise UserError(
                    f"{display(out)} holds a {name} that is not from a finished backtest or "
                    "comparison. Choose another --out, or remove the file"
                )
        if earlier and not overwrite:
            raise UserError(
                f"{display(out)} holds an earlier result. Choose another --out, or to replace it "
                f"{OVERWRITE}"
            )
        with (
            explaining_a_full_disk(folder.path, "Free some disk space, and run it again"),
            new_files(folder.path, output.SUMMARY, earlier) as staged,
        ):
            yield staged


def _earlier_result(folder: Path) -> list[str]:
    """The names of its files, as its summary gives them. A user's file may have one of the rest."""
    summary = read_object(folder / output.SUMMARY)
    if "format_version" not in summary or "sweep" in summary:
        return []
    if summary.get("kind") == comparison.KIND:
        return list(comparison.FILES)
    if summary.get("kind") == returns.KIND:
        return list(returns.FILES)
    if summary.get("kind") not in ("policy", "targets"):
        return []
    settings = read_object(folder / output.ABOUT).get("settings", {})
    optional = {
        output.BOOK: "book" in summary,
        output.ACTIONS: settings.get("account.traded_prices"),
        output.ROLLS: "rolls" in summary.get("costs", ()),
    }
    return [name for name in output.FILES if optional.get(name, True)]
