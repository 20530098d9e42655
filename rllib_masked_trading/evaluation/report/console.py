"""The short result that a command prints."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.labels import value_of
from rllib_masked_trading.evaluation.report import messages
from rllib_masked_trading.evaluation.wording import COLUMNS, Summary, number, percent, share

MAX_LINES = 6  # of what is left of an edge
SOURCES = (
    "The yearly return splits into {market} from holding the market, {timing} from timing it, "
    "{picking} from picking names, and {costs} in costs."
)


def render(summary: Summary) -> RenderableType:
    """For the summary of a backtest, a sweep or a walk-forward."""
    keys = [key for key in ("buy_and_hold", "equal_weight") if key in summary["baselines"]]
    names = (wording.baseline_names(summary)[key] for key in keys)
    columns = [summary, *(summary["baselines"][key] for key in keys)]
    rows = [
        (label, *(show(figures[key]) for figures in columns))
        for label, key, show in (
            ("Total return", "total_return", percent),
            ("Sharpe ratio" + ", over cash" * bool(summary.get("interest_rate")), "sharpe", number),
            ("Max drawdown", "max_drawdown", share),
        )
    ]
    rows.append(("Fills", f"{summary['trades']:,}"))
    if "largest_leverage" in summary:  # summaries of the first release lack it
        rows.append(("Largest leverage", f"{number(summary['largest_leverage'])}×"))
    rows.append(("Illegal actions", f"{summary['illegal_actions']:,}"))
    return Group(
        *lines([*_search(summary), wording.period(summary)]),
        *table(("", wording.subject(summary), *names), rows),
        *verdict(summary),
        *lines(_details(summary)),
    )


def render_comparison(summary: Summary) -> RenderableType:
    keys = ("total_return", "sharpe", "max_drawdown", "trades")
    runs = [
        (name, *(COLUMNS[key][1](row[key]) for key in keys), row["first"][:10], row["last"][:10])
        for name, row in summary["runs"].items()
    ]
    tests = [
        (name, *_differences(test), f"{test['shared_bars']:,}")
        for name, test in summary["tests"].items()
    ]
    settings = [
        (key, *(value_of(own[n], key) if n in own else wording.MISSING for n in summary["runs"]))
        for key, own in summary["settings"].items()
    ]
    against = f"Against {runs[0][0]}"
    return Group(
        *table(("Run", *(COLUMNS[key][0] for key in keys), "From", "To"), runs),
        *table(("Settings that differ", *summary["runs"]), settings),
        *table((against, "Sharpe difference", "Return difference", "Shared bars"), tests),
        *verdict(summary),
    )


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[RenderableType]:
    """With a blank line after it, or nothing if it has no rows."""
    grid = Table(box=None, padding=(0, 2, 0, 0))
    for i, heading in enumerate(lines(headings)):
        grid.add_column(heading, justify="right" if i else "left", overflow="fold")
    grid.columns[0].min_width = min(max((len(row[0]) for row in rows), default=0), 28)
    for row in rows:
        grid.add_row(*lines(row))
    return [grid, Text()] if rows else []


def verdict(summary: Summary) -> list[Text]:
    """With its reason and the warnings."""
    style = "bold green" if summary.get("edge") or summary.get("differ") else "bold yellow"
    return [
        Text.assemble((summary["verdict"], style), " ", printable(summary["reason"])),
        *lines((f"Warning: {text}" for text in messages.warnings(summary)), "yellow"),
    ]


def lines(texts: Iterable[str], style: str = "") -> list[Text]:
    """Users' text is never markup."""
    return [Text(printable(text), style) for text in texts]


def printable(text: str) -> str:
    """A symbol's name could hold a terminal's escape sequence."""
    return "".join(c if c.isprintable() else "?" for c in text)


def best_trial(sweep: Summary) -> str:
    chosen = ", ".join(f"{k}={wording.setting(v)}" for k, v in sweep["best_settings"].items())
    return f"Best of {wording.count(sweep['trials'], 'trial')}: {chosen}"


def _search(summary: Summary) -> Iterator[str]:
    if sweep := summary.get("sweep"):
        yield best_trial(sweep)
        yield (
            f"Validation {sweep['metric']} {number(sweep['best_score'])}; probability of "
            f"overfitting {number(sweep['overfitting_probability'])}"
        )
    elif walk := summary.get("walk_forward"):
        yield (
            f"{wording.count(len(walk['folds']), 'fold')}. Total return of each seed: "
            f"{_returns(walk['seeds'])}. Below is the median, seed {walk['median_seed']}."
        )


def _details(summary: Summary) -> Iterator[str]:
    """A stored summary may lack any of these parts."""
    if summary.get("open_trades"):
        yield wording.still_open(summary)
    if members := summary.get("members"):
        ratios = ", ".join(number(member["sharpe"]) for member in members)
        yield f"The ensemble's members, each trading alone, had Sharpe ratios of {ratios}."
    if book := summary.get("book"):
        yield wording.mean_book(book)
    if book and book["sources"]:
        yield SOURCES.format_map({key: percent(part) for key, part in book["sources"].items()})
    changes = wording.what_is_left(summary)
    for change, left in changes[:MAX_LINES]:
        gain, sharpe = percent(left["total_return"]), number(left["sharpe"])
        yield f"{change}: return {gain}, Sharpe ratio {sharpe}"
    if len(changes) > MAX_LINES:
        yield f"The report has {len(changes) - MAX_LINES} more columns, which matter less."
    if lead := wording.lead(summary):
        yield lead
    features = (summary.get("feature_use") or {}).get("features", {}).items()
    lost = [f"{k} {share(row['return_lost'])}" for k, row in features if row["decisions_changed"]]
    if lost:
        yield f"Return lost when a feature is held at its mean: {', '.join(lost[:MAX_LINES])}."
    again = summary.get("cost_sensitivity")
    if again and summary["trades"] and summary["total_return"] > 0:  # a deeper loss is no news
        part = f" over the first {again['bars']:,} bars" * (again["bars"] < summary["bars"])
        for what in ("costs", "cash"):
            if rows := again[f"times_{what}"]:
                returns = _returns(rows.values())
                yield f"Return{part} at {', '.join(rows)} times the {what}: {returns}."
    yield from (f"Note: {note}" for note in messages.notes(summary))


def _returns(rows: Iterable[Summary]) -> str:
    return ", ".join(percent(row["total_return"]) for row in rows)


def _differences(test: Summary) -> list[str]:
    return [
        f"{show(found['value'])} ({wording.p_value(found['p'])})" if found else "not tested"
        for found, show in ((test["sharpe"], wording.signed), (test["mean_return"], percent))
    ]
