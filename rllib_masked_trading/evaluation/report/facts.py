"""The lines at the top of a page, which tell a stranger what it is about."""

import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from rllib_masked_trading import __version__
from rllib_masked_trading.credentials import without_secrets
from rllib_masked_trading.evaluation import wording
from rllib_masked_trading.evaluation.labels import label, value_of
from rllib_masked_trading.evaluation.report.about import Origin
from rllib_masked_trading.evaluation.wording import Summary, count
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.market.settings.book import BookSettings
from rllib_masked_trading.settings import Flat, Section

SYMBOLS = 12  # that are named
PERIODS = {"train": "Training", "validation": "Validation", "test": "Test"}
_COSTS = ("fee", "buy_tax", "sell_tax", "slippage", "spread", "impact", "borrow", "funding", "by_")


def facts(summary: Summary, about: Summary) -> dict[str, str]:
    settings, walk = about["settings"], summary.get("walk_forward")
    lines = {"Shown here": wording.period(summary)} | conditions(summary, about)
    if walk:  # the periods of all its folds together would seem to overlap
        lines["Folds"] = (
            f"{len(walk['folds'])}, each trained and validated only on bars before its own test "
            "period. Their dates are under Folds."
        )
    else:
        lines |= {PERIODS[name]: wording.dates(ends) for name, ends in about["periods"].items()}
    if about["fingerprint"]:
        lines |= training(settings, about["members"])
        if ancestors := about["ancestors"]:
            parent = "The policy of the fold before" if walk else f"The policy {ancestors[-1]}"
            lines["Started from"] = f"{parent}, whose dates count as seen"
        if walk and len(walk["seeds"]) > 1:
            lines["Seed"] = f"{walk['median_seed']}, the median of {len(walk['seeds'])}"
        lines["Fingerprint"] = about["fingerprint"] + " (the last fold's)" * bool(walk)
    lines["Version"] = f"rllib-masked-trading {about['version']}"
    return {term: text for term, text in lines.items() if text}


def conditions(summary: Summary, about: Summary) -> dict[str, str]:
    """The data, costs and rules of a backtest, as far as they are on record."""
    settings, symbols = about.get("settings", {}), list(summary["symbols"])
    lines = {
        "Data": _sources(settings),
        "Symbols": wording.some([symbol[:80] for symbol in symbols], SYMBOLS),
        "Bar interval": about.get("interval", ""),
        "Targets": about.get("targets") or "",
    }
    if not settings:
        return lines
    settings = {f"account.{k}": v for k, v in AccountSettings().flat().items()} | settings
    account = _set(settings, "account", AccountSettings(), ("cash", "positions", *_COSTS))
    costs = {key: text for key, text in account.items() if key.startswith(_COSTS)}
    terms: tuple[dict, ...] = {}, *settings["account.by_symbol"].values()
    if not all(own.get("future", settings["account.future"]) for own in terms):
        costs["borrow_rate"] = _borrowing(settings)
    lines["Account"] = _listed(text for key, text in account.items() if key not in costs)
    lines |= {"Costs": _listed(costs.values()), "Rules": _listed(_rules(settings))}
    if settings["book"]:
        limits = _set(settings, "book", BookSettings())
        limits.pop("groups", None)
        lines["Book"] = _listed(["One pool of cash", *limits.values()])
    return lines


def env_facts(summary: Summary, origin: Origin) -> dict[str, str]:
    lines = {"Env": summary["env"], "Shown here": count(summary["episodes"], "test episode")}
    if config := summary.get("env_config"):
        lines["Its config"] = ", ".join(f"{key}={value}" for key, value in config.items())
    if origin.settings:
        lines |= training(origin.settings, [row["seed"] for row in summary.get("members", ())])
    return lines | {"Version": f"rllib-masked-trading {__version__}"}


def training(settings: Flat, members: Sequence[int]) -> dict[str, str]:
    parts = [settings["algorithm.name"].upper(), f"{settings['algorithm.network']} network"]
    parts += [count(settings["run.steps"], "step")] if "run.steps" in settings else []
    lines = {"Algorithm": ", ".join(parts)}
    if members:
        return lines | {"Seeds": f"An ensemble of {', '.join(map(str, members))}"}
    return lines | {"Seed": str(settings.get("run.seed", "Not recorded with the policy"))}


def winner(origin: Origin) -> dict[str, str] | None:
    """The command that trains a sweep's winner again, and what a reader must know of it."""
    if not origin.winner:
        return None
    place = "where the sweep was started"
    if Path(origin.winner).parent == Path("best"):
        place = "in a copy of the sweep's folder"
    note = f"Run it {place}. That file has all the winner's settings, and its seed."
    if origin.imports:
        note += " Your own modules must be there, or on PYTHONPATH."
    if origin.scheduler == "pbt":
        note += " They changed while it trained, and these are the last, so the policy will differ."
    folder = Path(origin.winner).parent.parent
    refit = ["tune", str(folder / "sweep.yaml"), "--out", str(folder), "--resume", "--refit"]
    return {
        "command": shlex.join(["masked-trading", "train", origin.winner]),
        "refit": shlex.join(["masked-trading", *refit]),
        "note": note,
    }


def _borrowing(settings: Flat) -> str:
    """The rates in force, whether or not they were set."""
    account = AccountSettings(borrow_rate=settings["account.borrow_rate"])
    rates = account.short_rate, account.loan_rate(settings["account.interest_rate"])
    short, loan = (value_of(rate, "borrow_rate") for rate in rates)
    if settings["account.borrow_column"]:
        return f"Borrowing {loan} on cash"
    return f"Borrowing {short}" + f" on shorts and {loan} on cash" * (short != loan)


def _rules(settings: Flat) -> Iterable[str]:
    """The tolerance is named wherever there is a limit that prices can pass, and only there."""
    rules, key = _set(settings, "rules", RuleSettings()), "limit_tolerance"
    rules.pop(key, None)
    if settings["book"] or settings.get("rules.max_leverage"):
        rules[key] = f"{label(key)} {value_of(settings.get(f'rules.{key}'), key)}"
    return rules.values()


def _listed(texts: Iterable[str]) -> str:
    joined = "; ".join(text[0].lower() + text[1:] for text in texts) or "none"
    return joined[0].upper() + joined[1:]


def _sources(settings: Flat) -> str:
    contexts = settings.get("data.context", {}).items()
    seen = [f"{name} from {without_secrets(entry['source'])}" for name, entry in contexts]
    return ", with ".join([without_secrets(settings.get("data.source", "")), *seen])


def _set(
    settings: Flat, section: str, defaults: Section, always: tuple[str, ...] = ()
) -> dict[str, str]:
    """Each key that was changed, or that starts with one of `always` and is not 0, in words."""
    texts = {}
    for key, default in defaults.flat().items():
        value = settings.get(f"{section}.{key}", default)
        if value if key.startswith(always) and key != "impact_bars" else value != default:
            texts[key] = label(f"{section}.{key}")
            texts[key] += "" if value is True else f" {value_of(value, key)}"
    return texts
