"""Figures as people read them, alike on the page and in the terminal."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

MISSING = "–"
BASELINES = {
    "buy_and_hold": "Buy and hold",
    "long_under_rules": "Long, under the rules",
    "flat": "Flat",
    "ridge": "Ridge regression",
    "trees": "Boosted trees",
    "trend": "Trend rule",
    "random_legal": "Random trading",
}
BOOK_BASELINES = {
    "buy_and_hold": "Equal weight, held",
    "equal_weight": "Equal weight, rebalanced",
    "momentum": "Momentum",
    "random_legal": "Random portfolios",
}

Summary = dict[str, Any]  # summary.json, or a part of it
History = Sequence[Mapping[str, Any]]  # the lines of a run's result.json


def percent(value: float | None, sign: str = "+") -> str:
    if value is None:
        return MISSING
    if abs(value) >= 100:
        return f"{1 + value:,.0f}×" if abs(value) < 1e6 else f"{value:.1e}×"
    return f"{value:{sign if value else ''},.{1 if abs(value) >= 0.1 or not value else 2}%}"


def share(value: float | None) -> str:
    return percent(value, sign="")


def number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return MISSING
    return f"{value:,.{digits}f}" if abs(value) < 1e12 else f"{value:.2e}"


def amount(value: float, digits: int = 6) -> str:
    """A price, a quantity or a setting, of any size, with every digit before the point."""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e12 else f"{value:,.{digits}g}"


def signed(value: float) -> str:
    return "+" * (value > 0) + number(value)


def price(value: float) -> str:
    """With its last zeros, so that a column of them lines up."""
    return f"{value:#,.6g}" if abs(value) < 1e5 else amount(value)


def p_value(value: float) -> str:
    return "p < 0.001" if value < 0.001 else f"p = {value:.{3 if value < 0.1 else 2}f}"


def setting(value: object) -> str:
    return f"{value:.3g}" if isinstance(value, float) else str(value)


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}{'' if amount == 1 else 's'}"


def some(items: Sequence[str], most: int = 5) -> str:
    return ", ".join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)


def moment(time: str) -> str:
    """An ISO time in UTC, as far as it is not zero."""
    return time[:19].replace("T", " ").removesuffix(":00").removesuffix(" 00:00")


def dates(ends: list[str]) -> str:
    return " to ".join(map(moment, ends))


def mean_book(book: Summary) -> str:
    return (
        f"On average the book held {number(book['names']['mean'], 1)} names, "
        f"{share(book['gross']['mean'])} of equity gross and {percent(book['net']['mean'])} net."
    )


def lead(summary: Summary) -> str:
    """Older summaries compare with the regression alone, and the first with nothing."""
    return (summary.get("best_baseline") or summary.get("ridge") or {}).get("verdict", "")


def still_open(summary: Summary) -> str:
    """The win rate is of closed trades, so these may hold most of the result."""
    trades, profit = summary["open_trades"], summary["open_profit"]
    return (
        f"{count(trades, 'trade')} {'is' if trades == 1 else 'are'} still open at the end, with a "
        f"{'loss' if profit < 0 else 'profit'} of {number(abs(profit))} so far. The return "
        "includes that, and the win rate does not."
    )


def subject(summary: Summary) -> str:
    return "Targets" if summary["kind"] == "targets" else "Policy"


def baseline_names(summary: Summary) -> dict[str, str]:
    return BASELINES | BOOK_BASELINES if "book" in summary else BASELINES


def beside_baselines(summary: Summary) -> list[tuple[str, Summary]]:
    """The names and the figures of a backtest, and then of its baselines."""
    names, baselines = baseline_names(summary), summary["baselines"].items()
    return [(subject(summary), summary), *((names[key], figures) for key, figures in baselines)]


def by_seed(rows: list[Summary], word: str = "") -> list[tuple[str, Summary]]:
    return [(f"{word}{row['seed']}", row) for row in rows]


def multiples(again: Summary) -> list[tuple[str, Summary]]:
    """The rows of `cost_sensitivity`. The cash as it is would repeat the costs as they are."""
    larger = [(f"{n} × the cash", row) for n, row in again["times_cash"].items() if n != "1"]
    return [(f"{n} × the costs", row) for n, row in again["times_costs"].items()] + larger


def period(summary: Summary) -> str:
    name = "All bars" if summary["split"] == "all" else f"{summary['split'].capitalize()} period"
    name = "Joined test periods" if summary["kind"] == "walk-forward" else name
    return (
        f"{name}, {summary['first'][:10]} to {summary['last'][:10]}: "
        f"{count(summary['bars'], 'bar')} of {count(len(summary['symbols']), 'symbol')}"
    )


def what_is_left(summary: Summary) -> list[tuple[str, Summary]]:
    """Each change that an edge was put through, and its figures. The costliest column is first."""
    if not (found := summary.get("robustness")):  # summaries of the first release lack the key
        return []
    blanked = sorted(found["blanked"].items(), key=lambda item: item[1]["total_return"] or 0)
    return [
        ("With every decision one bar late", found["one_bar_late"]),
        *((f"With {name!r} held at its mean", figures) for name, figures in blanked),
    ]


# The heading of each figure in a table, and how it is written.
COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "total_return": ("Return", percent),
    "sharpe": ("Sharpe", number),
    "sortino": ("Sortino", number),
    "max_drawdown": ("Max drawdown", share),
    "trades": ("Fills", "{:,}".format),
    "agreement": ("Agrees", share),
    "return_lost": ("Return lost", share),
    "decisions_changed": ("Decisions changed", share),
}
