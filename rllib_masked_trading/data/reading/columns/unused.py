"""Columns that no role took, and that look like one which is missing. Without its open a bar fills
at another price, and without its volume at another size."""

import re
from collections.abc import Mapping

import numpy as np

from rllib_masked_trading.data.bars import PRICES
from rllib_masked_trading.data.reading.columns import headings
from rllib_masked_trading.data.reading.columns.layout import Layout
from rllib_masked_trading.data.reading.columns.vendors import NOT_PRICES
from rllib_masked_trading.errors import UserError

NEAR = 4  # columns from the close, within which one of any heading may be a price
_SOUNDS = {
    "open": r"open|^op$|^opn|^first$|^start$|^begin",
    "high": r"high|^hi$|^hgh|^max",
    "low": r"^low|^lo$|^lw|^min",
    "volume": r"volum|vol$|qty|quantit|^(shares|contracts|lots|size|units|ticks)$",
}


def suspects(layout: Layout) -> list[int]:
    """The columns that are worth reading for `ask`."""
    settings = layout.settings
    missing = _SOUNDS.keys() - layout.roles.keys() - settings.roles.keys()
    if not missing or settings.reader_version < 3 or settings.returns:
        return []
    return [
        i
        for i, name in layout.unused.items()
        if name
        and not {*headings.words(name), headings.plain(name)} & {*NOT_PRICES}
        and (abs(i - layout.roles["close"]) <= NEAR or any(_sounds(r, name) for r in missing))
    ]


def ask(layout: Layout, known: Mapping[str, np.ndarray], others: Mapping[int, np.ndarray]) -> None:
    """`known` are some rows of the roles, and `others` of the suspects that hold numbers."""
    close, prices = known["close"], [layout.roles[role] for role in PRICES if role in known]
    priced = {i: values for i, values in others.items() if _is_a_price(values, close)}
    above = [i for i in priced if not (priced[i] < close).any()]
    below = [i for i in priced if not (priced[i] > close).any()]
    highs = [known["high"]] if "high" in known else [priced[i] for i in above]
    lows = [known["low"]] if "low" in known else [priced[i] for i in below]
    by_values = {
        "open": [
            i
            for i, own in priced.items()
            if any(own is not high and not (own > high).any() for high in highs)
            and any(own is not low and not (own < low).any() for low in lows)
        ],
        "high": [i for i in above if "open" in known and not (priced[i] < known["open"]).any()],
        "low": [i for i in below if "open" in known and not (priced[i] > known["open"]).any()],
        "volume": [
            i
            for i in others.keys() & {max(prices) + 1} - priced.keys()
            if len(prices) == len(PRICES) and _is_a_count(others[i]) and others[i].max() >= 100
        ],
    }
    by_heading = {"open": list(priced), "high": above, "low": below}
    by_heading["volume"] = [
        i
        for i, own in others.items()
        if _is_a_count(own) or ("volum" in layout.names[i].lower() and not (own < 0).any())
    ]
    found = {}
    for role in _SOUNDS:
        fits = [i for i in by_heading[role] if _sounds(role, layout.names[i])] + by_values[role]
        if fits and role not in known and role not in layout.settings.roles:
            found[role] = layout.names[fits[0]]
    if found:
        likely = ", and ".join(f"{name!r} looks like the {role}" for role, name in found.items())
        role, name = next(iter(found.items()))
        raise UserError(
            f"{layout.file}: no {' or '.join(found)} was found by its heading, but {likely}. Set "
            f"data.roles.{role} to {name!r}, or to null if it is something else"
            + "".join(f"; likewise data.roles.{other}" for other in list(found)[1:])
        )


def _sounds(role: str, name: str) -> bool:
    if re.search(r"\d$", name):  # `high_20` is an indicator
        return False
    known = headings.role_in_any_language(name) == role
    return known or any(re.search(_SOUNDS[role], word) for word in headings.words(name))


def _is_a_price(values: np.ndarray, close: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        apart = np.abs(values / close - 1)
    return bool(np.mean(apart < 0.25) > 0.5 and (apart > 0).any())


def _is_a_count(values: np.ndarray) -> bool:
    values = values[np.isfinite(values)]
    return bool((values >= 0).all() and (values % 1 == 0).all() and (values > 1).any())
