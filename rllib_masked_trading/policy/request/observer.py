"""From callers' bars and context to the features that the backtest saw."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rllib_masked_trading.data.bars import Bars, iso_time
from rllib_masked_trading.data.features.entries import FeatureError
from rllib_masked_trading.data.features.series import rows_behind
from rllib_masked_trading.data.reading.columns.headings import listing
from rllib_masked_trading.imports import import_function
from rllib_masked_trading.policy.request.bar_window import Window, WindowReader
from rllib_masked_trading.policy.request.context import ContextRows, read_contexts
from rllib_masked_trading.policy.request.inputs import InputError, brief
from rllib_masked_trading.policy.saved.feature_ranges import RangeWatch
from rllib_masked_trading.policy.saved.manifest import Manifest

Observed = Window | InputError


class Sent(NamedTuple):
    """One symbol's part of a request."""

    symbol: str | None
    window: Window
    context: object = None  # as the caller gave it
    complete: Collection[str] = ()  # the contexts of which the caller says that no row is missing


class Joined(NamedTuple):
    bars: Bars  # `lookback` rows for each window
    features: np.ndarray  # float32 [rows, width]
    warnings: list[list[str]]  # for each window


class Observer:
    """`observe` or `observe_symbols` checks what was sent, and `join` lays it out for a `Scene`."""

    def __init__(self, manifest: Manifest) -> None:
        assert manifest.features and manifest.data
        self._spec = spec = manifest.features
        self._watch = RangeWatch(spec, manifest.data.feature_ranges)
        self._timetables = manifest.data.timetables.context
        self.reader = WindowReader.of(manifest)
        self.context_readers = {name: WindowReader.of_context(spec, name) for name in spec.context}
        self.ranks = bool(spec.universe)
        # Else any sound window has its features, and `join` computes them all at once.
        self.can_fail = any(f.is_function or f.interval or f.of or f.rank for f in spec.declared)
        for feature in spec.declared:
            if feature.is_function:  # now, and not during someone's request
                import_function(feature.name, "data.features")

    def describe(self) -> dict[str, Any]:
        """What a client must send beside one symbol's bars, ready for JSON."""
        about: dict[str, Any] = {"features": self._spec.labels}
        if self.ranks:
            about["ranked_symbols"] = [s for s, (_, end) in self._spec.universe.items() if not end]
        for name, context in self._spec.context.items():
            about.setdefault("context", {})[name] = {
                "lookback": context.lookback,
                "columns": self.context_readers[name].columns,
                "interval_seconds": context.timing.step / 1e6,
                "known_after_seconds": context.timing.wait / 1e6,
                "max_age_seconds": context.timing.max_age / 1e6,
            }
        return about

    def read_symbols(self, bars: Mapping[str, object]) -> dict[str, Window]:
        """Each symbol's latest bars, however few."""
        reader, windows = replace(self.reader, takes_short=True), {}
        for symbol, given in bars.items():
            try:
                windows[symbol] = reader.read(given, symbol)
            except InputError as error:
                field = error.field.replace("bars", f"bars.{symbol:.60}", 1)
                raise InputError(field, error.problem) from None
        return windows

    def observe_symbols(
        self, windows: Mapping[str, Window], context: object = None, complete: Collection[str] = ()
    ) -> dict[str, Observed]:
        """Ranked among just these. One with too few bars gets an error in its place."""
        if not self.can_fail:
            return {symbol: self._if_long_enough(window) for symbol, window in windows.items()}
        sent = [Sent(symbol, window, context, complete) for symbol, window in windows.items()]
        return dict(zip(windows, self._together(sent), strict=True))

    def observe(self, sent: Sequence[Sent], refused: int = 0) -> list[Observed]:
        """For accounts of their own. A rank needs every symbol that the policy was trained with,
        and none `refused`. If a symbol comes several times, each time is ranked by itself."""
        repeats = len({each.symbol for each in sent}) < len(sent)
        groups: dict[object, list[int]] = {}
        for i, each in enumerate(sent):
            moment = each.window.time[-1:].tobytes() if repeats else None
            groups.setdefault(moment if self.ranks else id(each.context), []).append(i)
        observed: dict[int, Observed] = {}
        for places in groups.values():
            group = [sent[i] for i in places]
            problem = self._incomplete(group, refused) if self.ranks else None
            results = [problem] * len(group) if problem else self._together(group)
            observed |= zip(places, results, strict=True)
        return [observed[i] for i in range(len(sent))]

    def join(self, windows: Sequence[Window]) -> Joined:
        """Of observed windows."""
        bars = self.reader.join(windows)
        if not self.can_fail:
            features = self._spec.compute(bars)
            return Joined(bars, features, self._watch.warnings(bars, features))
        features = np.concatenate([w.features for w in windows if w.features is not None])
        return Joined(bars, features, [list(window.warnings) for window in windows])

    def _together(self, sent: Sequence[Sent]) -> list[Observed]:
        """Symbols that share their context."""
        results = dict(enumerate(self._if_long_enough(each.window) for each in sent))
        if ready := [i for i, window in results.items() if isinstance(window, Window)]:
            try:
                results |= self._with_features(sent, ready)
            except InputError as error:
                results |= dict.fromkeys(ready, error)
            except FeatureError as error:
                if len(sent) > 1 and not self.ranks:  # find out whose input it fails on
                    return [self._together([each])[0] for each in sent]
                results |= dict.fromkeys(ready, InputError(error.field, str(error)))
        return list(results.values())

    def _if_long_enough(self, window: Window) -> Observed:
        count = len(window.time)
        return window if count >= self._spec.lookback else self.reader.too_short(count)

    def _with_features(self, sent: Sequence[Sent], ready: list[int]) -> dict[int, Observed]:
        spec, used = self._spec, [i for i, each in enumerate(sent) if len(each.window.time)]
        starts = {i: sent[i].window.time[-spec.window] for i in ready}
        earliest, history = min(starts.values()), spec.lookback - spec.window
        windows = [sent[i].window for i in used]
        windows = [w.last(len(w.time) - w.time.searchsorted(earliest) + history) for w in windows]
        bars = replace(
            self.reader.join(windows),
            symbols=tuple(sent[i].symbol or "" for i in used),
            context=read_contexts(spec, self.context_readers, [sent[i].context for i in ready]),
        )
        features, joins = spec.compute(bars), spec.joins(bars)
        blind, blindest = self._blind_until([sent[i] for i in used])
        results: dict[int, Observed] = {}
        rows = {
            name: ContextRows(name, own.bars.time, spec.context[name], self._timetables.get(name))
            for name, own in bars.context.items()
        }
        warnings = map(tuple, self._watch.warnings(bars, features))
        for i, end, own in zip(used, bars.offsets[1:].tolist(), warnings, strict=True):
            if i not in starts:
                continue
            window = sent[i].window.last(spec.lookback)
            results[i] = window._replace(features=features[end - spec.lookback : end], warnings=own)
            for name, joined in joins.items():
                first = joined.rows[end - spec.window] - spec.history(name)
                if first < 0:
                    results[i] = InputError(
                        f"context.{name}",
                        f"needs at least {-first:,} more earlier row(s), for the bar at "
                        f"{iso_time(starts[i])}; send its last {spec.context[name].lookback:,}",
                    )
                elif name not in sent[i].complete:
                    assert spec.calendar
                    close = int(joined.closes[end - 1])
                    lacking = rows[name].lacking(first, window.sent, spec.calendar.step, close)
                    results[i] = lacking or results[i]
            if starts[i] <= blind:
                results[i] = InputError(
                    "bars",
                    f"its rank at {iso_time(starts[i])} needs earlier bars of {brief(blindest)}. "
                    "Send every symbol's bars from one time on, early enough for each to have "
                    f"{spec.lookback}",
                )
        return results

    def _blind_until(self, sent: Sequence[Sent]) -> tuple[float, str | None]:
        """The last time at which a symbol may have had a rank that its bars here do not give.

        Of a new symbol, bars that are fewer and start later than the others' are all there are.
        """
        spec, latest = self._spec, (-np.inf, None)
        if not self.ranks:
            return latest
        history = max(rows_behind(f, spec.calendar) for f in spec.declared if f.rank)
        most = max(len(each.window.time) for each in sent)
        earliest = min(each.window.time[0] for each in sent)
        blind = []
        for symbol, window, *_ in sent:
            time, known = window.time, spec.universe.get(symbol or "")
            if time[0] > known[0] if known else len(time) == most or time[0] == earliest:
                blind.append((time[:history][-1] if history else time[0] - 1, symbol))
        return max(blind, key=lambda each: each[0], default=latest)

    def _incomplete(self, sent: Sequence[Sent], refused: int) -> InputError | None:
        universe, names = self._spec.universe, [each.symbol for each in sent]
        recent = [each.window.time[-self._spec.window :] for each in sent if len(each.window.time)]
        if not recent:
            return None
        start, now = max(((time[0], time[-1]) for time in recent), key=lambda span: span[1])
        absent = [
            symbol
            for symbol in sorted(universe.keys() - set(names))
            if universe[symbol][0] <= now and (universe[symbol][1] or now) >= start
        ]
        others = len(sent) > 1 and not universe.keys() & set(names)  # another universe altogether
        if None in names or len(set(names)) < len(names):
            problem = "each request must name a symbol of its own"
        elif absent and not others:
            problem = (
                f"there are no valid bars of {listing(absent)}; for one that no longer trades, "
                "send its last bars, or `bars: []`"
            )
        elif refused:
            problem = "another request was refused, and the ranks would differ without it"
        else:
            return None
        return InputError(
            "symbol",
            "a feature is a rank across symbols, so every symbol must come in one request, to "
            f"POST /v1/act/batch or Policy.act_many. Here {problem}",
        )
