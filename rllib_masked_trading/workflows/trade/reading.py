"""Where the latest bars come from, and reading them as the policy's own were read."""

from pathlib import Path
from typing import Any

from rllib_masked_trading.data.bars import (
    ADJUSTED,
    CONTRACT,
    FX_RATE,
    MEMBERSHIP,
    PRICES,
    Bars,
    bar_interval,
    duration,
    same_interval,
)
from rllib_masked_trading.data.calendars import read_setting
from rllib_masked_trading.data.locations import absolute, overridden
from rllib_masked_trading.data.reading.load import read_bars
from rllib_masked_trading.data.reading.merging import gather
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.live.clock import Clock, interval_of
from rllib_masked_trading.market.settings import AccountSettings, MarketSettings
from rllib_masked_trading.workflows.policy_settings import settings_of
from rllib_masked_trading.workflows.trade.deciders import Decider, Json
from rllib_masked_trading.workflows.trade.feed import SPARE, Feed
from rllib_masked_trading.workflows.trade.journal import Head
from rllib_masked_trading.workflows.trade.router import Router
from rllib_masked_trading.workflows.trade.settings import NotYetError, TradeSettings

LONGER, TRIES = 4, 5  # how a request for history grows, where nights and holidays take most of it


def read_feed(decider: Decider, router: Router) -> Feed:
    bars, about, settings = _latest_bars(decider, router), decider.about, router.settings
    calendar = read_setting(settings.overrides.get("data.calendar")) or about.get("calendar")
    session_close = settings.session_close or about.get("limits", {}).get("session_close")
    clock = Clock.of(about | {"calendar": calendar}, bars.symbols[0], session_close)
    return Feed(bars, about, clock, router.now, router.link.on_paper)


def _latest_bars(decider: Decider, router: Router) -> Bars:
    """Of the symbols that the user chose, which the head then keeps, and those that are held or
    ordered. They come from `--bars`, or else the broker, or else the policy's source."""
    head, settings, now = router.head, router.settings, router.now
    about, is_book, source = decider.about, "book" in decider.about, settings.bars
    held = {s for s, own in head.names.items() if own["quantity"] or not is_book}
    held |= {entry.symbol for entry in router.entries}
    if held and not is_book and (more := {*(settings.symbols or ())} - held):
        raise UserError(f"this state has no account for {min(more)}; start another for it")
    head.symbols = sorted({*settings.symbols, *held}) if settings.symbols else head.symbols
    if source is None and router.link.has_bars:
        if not (symbols := head.symbols or sorted({*about.get("universe", ()), *held})):
            raise UserError("say what to trade with --symbols, as the broker names it")
        since = min(head.bar, now) if head.portfolio else now - head.interval
        since = min([since, *(head.names[symbol]["time"] for symbol in held)])
        needed = (about["lookback"] + SPARE) * (1 + 2 * ("ranked_symbols" in about))
        source = _download(router, symbols, since, needed)
    return _read(decider, settings, source, head)


def _read(decider: Decider, settings: TradeSettings, source: Any, head: Head) -> Bars:
    """With no `source`, the policy's own. The head's symbols pick among several, and bars that name
    none are of its only one, so that this does not change with their file's name."""
    contexts = decider.about.get("context", {})
    if unknown := settings.context.keys() - contexts.keys():
        raise UserError(f"the policy has no context {min(unknown)!r}")
    overrides = {f"data.context.{key}.source": own for key, own in settings.context.items()}
    data = _data_settings(decider, source, overrides | settings.overrides)
    update: Json = {"end": None}
    if decider.about["real_jumps"] and data.jumps is None:
        update["jumps"] = "real"
    alone = list(head.names or head.symbols or ())
    if len(alone) < 2 and (file_name := _nameless(data)):
        if alone:
            update["symbol"] = alone[0]
        elif source is not None and not data.symbol:
            update["symbol"] = _meant(file_name, decider.about, head)
    elif head.symbols:
        update["symbols"] = head.symbols
    data = data.model_copy(update=update)
    bars = read_bars(data)
    _check_interval(bars, decider.about, data.source_name)
    return bars


def _nameless(data: DataSettings) -> str | None:
    """What its one symbol is called, if the source has no column to say so."""
    if data.source_name.startswith("synthetic:"):
        return None
    rows, roles = gather(data.model_copy(update={"symbols": None}), every_column=False)
    return rows.symbols[0] if len(rows.symbols) == 1 and "symbol" not in roles else None


def _meant(file_name: str, about: Json, head: Head) -> str:
    """The symbol of bars that name none. Under that of `live.csv`, a future would lose its
    multiplier, and real money would buy the ticker LIVE."""
    calendar = about.get("calendar")
    termed = {*about["account"].get("by_symbol", ())}
    termed |= calendar.keys() - {"default"} if isinstance(calendar, dict) else set()
    listed = ("universe", "symbols_with_volume", "futures_columns", "symbol_intervals")
    known = termed.union(*(about.get(key, ()) for key in listed))
    if file_name in known or not (termed or head.real_money):
        return file_name
    if head.broker == "paper" and len(known) == 1:
        return known.pop()
    raise UserError(
        f"the bars name no symbol, and the policy knows none called {file_name!r}; say whose they "
        "are with --symbols"
    )


def _download(router: Router, symbols: list[str], since: int, needed: int) -> Any:
    """A broker's bars up to now, with at least `needed` times before `since` if it has them."""
    span = 2 * needed * router.head.interval
    for _ in range(TRIES):
        frame = router.link.bars(symbols, since - span, router.now)
        times = frame["timestamp"].drop_duplicates() if len(frame) else ()
        if sum(time.timestamp() * 1e6 < since for time in times) >= needed:
            break
        span *= LONGER
    if not len(frame):
        raise NotYetError("the broker has no bars of these symbols; check --symbols")
    return frame


def _data_settings(decider: Decider, source: Any, overrides: Json) -> DataSettings:
    trained = decider.policy and decider.policy.manifest.data
    own = trained.settings["source"] if trained else None
    # The file that it was trained on, grown since, keeps all that was said of its layout.
    is_own = isinstance(source, str | Path) and absolute(str(source), Path.cwd()) == own
    if source is not None and not is_own:
        overrides = {"data.source": source} | overrides
    if not decider.policy:
        return _as_served(decider.about, overrides)
    if "data.source" not in overrides and own == "DataFrame":
        raise UserError("give the latest bars with --bars")
    return settings_of(decider.policy, overrides).data


def _as_served(about: Json, overrides: Json) -> DataSettings:
    if "data.source" not in overrides:
        raise UserError("a server has no bars; give them with --bars")
    for name in about.get("context", ()):
        if f"data.context.{name}.source" not in overrides:
            raise UserError(f"a server has no context; give it with --context {name}=FILE")
    for name in about["account"].get("fx", ()):
        if not any(key.startswith(f"account.fx.{name}") for key in overrides):
            raise UserError(f"a server has no rates; give them with --set account.fx.{name}=FILE")
    costs = AccountSettings.parse(about["account"]).columns.values()
    usual = {"timestamp", *PRICES, "volume", ADJUSTED, CONTRACT, FX_RATE, MEMBERSHIP, *costs}
    data: Json = {
        key: about[key] for key in ("timezone", "outside_range", "calendar") if key in about
    }
    data |= {
        "columns": [name for name in about["columns"] if name not in usual],
        "context": {name: {"delay": 0} for name in about.get("context", ())},  # the server's to add
    }
    sections = {key: about[key] for key in ("account", "rules", "book") if key in about}
    return MarketSettings.parse(overridden(sections | {"data": data}, overrides)).data


def _check_interval(bars: Bars, about: Json, source: str) -> None:
    known = {interval_of(about, symbol) for symbol in bars.symbols}
    if len(known) > 1 or ("book" not in about and len(set(bars.calendars)) > 1):
        raise UserError(
            "these accounts differ in their calendars or the length of their bars; trade each kind "
            "in its own --state, with --symbols"
        )
    if len(bars) > len(bars.symbols) and not same_interval(bar_interval(bars), min(known)):
        raise UserError(
            f"the bars of {source} are {duration(bar_interval(bars))} apart, but the policy "
            f"learned on bars {duration(min(known))} apart"
        )
