"""The limits of docs/book.md, for the book auditor."""

from collections import Counter

ERROR = 1e-8
CUTS = ("max_position", "max_group", "max_gross", "max_net", "min_cash", "max_volatility")


def loosened(book, tolerance):
    """The limits that are traded back, as far as prices may take them."""
    loose = {name: book[name] for name in book.keys() & CUTS}
    for name, limit in loose.items():
        if name == "min_cash":
            loose[name] = limit - tolerance * max(abs(limit), 0.1)
        elif isinstance(limit, dict):
            loose[name] = {group: cap * (1 + tolerance) for group, cap in limit.items()}
        else:
            loose[name] = limit * (1 + tolerance)
    return loose


def limits_broken(values, equity, traded, book, groups, margin=0, volatility=None):
    """The limits that positions worth `values`, by symbol, are past."""
    weights = {symbol: value / equity for symbol, value in values.items() if value}
    by_group = Counter()
    for symbol, weight in weights.items():
        by_group[groups.get(symbol)] += abs(weight)
    caps = book.get("max_group", {})
    caps = caps if isinstance(caps, dict) else dict.fromkeys(by_group, caps)
    gross, net = sum(by_group.values()), sum(weights.values())
    used = {
        "max_names": len(weights),
        "max_gross": gross,
        "max_net": abs(net),
        "max_position": max(map(abs, weights.values()), default=0),
        "max_turnover": traded / equity,
        "max_volatility": "max_volatility" in book and volatility(weights),
    }
    broken = {name for name in used.keys() & book.keys() if used[name] > book[name] + ERROR}
    if any(by_group[group] > cap + ERROR for group, cap in caps.items()):
        broken.add("max_group")
    if "min_cash" in book and 1 - net < book["min_cash"] - ERROR:
        broken.add("min_cash")
    return broken | ({"maintenance_margin"} if gross * margin > 1 else set())
