"""The short result that a command prints."""

from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.labels import value_of
from rllib_masked_trading.evaluation.report import messages
from rllib_masked_trading.evaluation.wording import Summary, number, percent, share

MAX_LINES = 6  # of what is left of an edge


def render(summary: Summary) -> RenderableType:
    """For the summary of a backtest, a sweep or a walk-forward. Users' text is never markup."""
    keys = [key for key in ("buy_and_hold", "equal_weight") if key in summary["baselines"]]
    names = (wording.baseline_names(summary)[key] for key in keys)
    table = Table("", wording.subject(summary), *names, box=None, padding=(0, 2, 0, 0))
    for column in table.columns[1:]:
        column.justify = "right"
    columns = [summary, *(summary["baselines"][key] for key in keys)]
    for label, key, show in (
        ("Total return", "total_return", percent),
        ("Sharpe ratio" + ", over cash" * bool(summary.get("interest_rate")), "sharpe", number),
        ("Max drawdown", "max_drawdown", share),
    ):
        table.add_row(label, *(show(figures[key]) for figures in columns))
    table.add_row("Fills", f"{summary['trades']:,}", "")
    if "largest_leverage" in summary:  # summaries of the first release lack it
        table.add_row("Largest leverage", f"{number(summary['largest_leverage'])}×", "")
    table.add_row("Illegal actions", f"{summary['illegal_actions']:,}", "")

    lines: list[RenderableType] = [Text(line) for line in _search_lines(summary)]
    lines += [Text(wording.period(summary)), table, Text()]
    colour = "green" if summary["edge"] else "yellow"
    lines.append(Text.assemble((summary["verdict"], f"bold {colour}"), " ", summary["reason"]))
    lines += [Text(f"Warning: {printable(text)}", "yellow") for text in messages.warnings(summary)]
    lines += [Text(wording.still_open(summary))] if summary.get("open_trades") else []
    lines += [Text(line) for line in (*_member_lines(summary), *_book_lines(summary))]
    lines += [Text(printable(line)) for line in _robustness_lines(summary)]
    lines += [Text(printable(line)) for line in _worth_lines(summary)]
    lines += [Text(line) for line in _cost_lines(summary)]
    lines += [Text(f"Note: {printable(note)}") for note in messages.notes(summary)]
    return Group(*lines)


def render_comparison(summary: Summary) -> RenderableType:
    runs = [
        (
            *(name, percent(row["total_return"]), number(row["sharpe"])),
            *(
                share(row["max_drawdown"]),
                f"{row['trades']:,}",
                row["first"][:10],
                row["last"][:10],
            ),
        )
        for name, row in summary["runs"].items()
    ]
    tests = [
        (name, *_difference_texts(test), f"{test['shared_bars']:,}")
        for name, test in summary["tests"].items()
    ]
    settings = [
        (key, *(value_of(own[n], key) if n in own else wording.MISSING for n in summary["runs"]))
        for key, own in summary["settings"].items()
    ]
    style = "bold green" if summary["differ"] else "bold yellow"
    against = f"Against {runs[0][0]}"
    return Group(
        *_table(("Run", "Return", "Sharpe", "Max drawdown", "Fills", "From", "To"), runs),
        *_table(("Settings that differ", *summary["runs"]), settings),
        *_table((against, "Sharpe difference", "Return difference", "Shared bars"), tests),
        Text.assemble((summary["verdict"], style), " ", printable(summary["reason"])),
        *(Text(f"Warning: {printable(warning)}", "yellow") for warning in summary["warnings"]),
    )


def _difference_texts(test: Summary) -> list[str]:
    return [
        f"{show(found['value'])} ({wording.p_value(found['p'])})" if found else "not tested"
        for found, show in ((test["sharpe"], wording.signed), (test["mean_return"], percent))
    ]


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[RenderableType]:
    """With a blank line after it, or nothing if it has no rows."""
    table = Table(box=None, padding=(0, 2, 0, 0))
    for i, heading in enumerate(headings):
        table.add_column(
            Text(printable(heading)), justify="right" if i else "left", overflow="fold"
        )
    table.columns[0].min_width = min(max((len(row[0]) for row in rows), default=0), 28)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return [table, Text()] if rows else []


def _member_lines(summary: Summary) -> list[str]:
    if not (members := summary.get("members")):
        return []
    ratios = ", ".join(number(member["sharpe"]) for member in members)
    return [f"The ensemble's members, each trading alone, had Sharpe ratios of {ratios}."]


def _book_lines(summary: Summary) -> list[str]:
    if not (book := summary.get("book")):
        return []
    lines = [
        f"On average the book held {number(book['names']['mean'], 1)} names, "
        f"{share(book['gross']['mean'])} of equity gross and {percent(book['net']['mean'])} net."
    ]
    if sources := book["sources"]:
        market, timing, picking, costs = (
            percent(sources[key]) for key in ("market", "timing", "picking", "costs")
        )
        lines.append(
            f"The yearly return splits into {market} from holding the market, {timing} from timing "
            f"it, {picking} from picking names, and {costs} in costs."
        )
    return lines


def _robustness_lines(summary: Summary) -> list[str]:
    rows = wording.what_is_left(summary)
    lines = [
        f"{change}: return {percent(left['total_return'])}, Sharpe ratio {number(left['sharpe'])}"
        for change, left in rows[:MAX_LINES]
    ]
    if len(rows) > MAX_LINES:
        lines.append(f"The report has {len(rows) - MAX_LINES} more columns, which matter less.")
    return lines


def _worth_lines(summary: Summary) -> list[str]:
    """Older summaries compare with the regression alone, and the first have neither part."""
    lead = summary.get("best_baseline") or summary.get("ridge")
    lines = [lead["verdict"]] if lead else []
    if use := summary.get("feature_use"):
        used = [(label, row) for label, row in use["features"].items() if row["decisions_changed"]]
        losses = ", ".join(f"{k} {share(row['return_lost'])}" for k, row in used[:MAX_LINES])
        lines += [f"Return lost when a feature is held at its mean: {losses}."] if used else []
    return lines


def _cost_lines(summary: Summary) -> list[str]:
    """Only for a profit: a loss at higher costs is no news."""
    again, lines = summary.get("cost_sensitivity"), []
    if not (again and summary["trades"] and summary["total_return"] > 0):
        return []
    for what in ("costs", "cash"):
        if rows := again[f"times_{what}"]:
            returns = ", ".join(percent(row["total_return"]) for row in rows.values())
            part = f" over the first {again['bars']:,} bars" * (again["bars"] < summary["bars"])
            lines.append(f"Return{part} at {', '.join(rows)} times the {what}: {returns}.")
    return lines


def _search_lines(summary: Summary) -> list[str]:
    if sweep := summary.get("sweep"):
        chosen = ", ".join(f"{k}={wording.setting(v)}" for k, v in sweep["best_settings"].items())
        return [
            f"Best of {wording.count(sweep['trials'], 'trial')}: {printable(chosen)}",
            f"Validation {sweep['metric']} {number(sweep['best_score'])}; probability of "
            f"overfitting {number(sweep['overfitting_probability'])}",
        ]
    if walk := summary.get("walk_forward"):
        returns = ", ".join(percent(seed["total_return"]) for seed in walk["seeds"])
        return [
            f"{wording.count(len(walk['folds']), 'fold')}. Total return of each seed: {returns}. "
            f"Below is the median, seed {walk['median_seed']}."
        ]
    return []


def printable(text: str) -> str:
    """A symbol's name could hold a terminal's escape sequence."""
    return "".join(c if c.isprintable() else "?" for c in text)
