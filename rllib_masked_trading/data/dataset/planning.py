"""From the features that were asked for to what these bars need for them, or a refusal."""

from dataclasses import replace

import numpy as np

from rllib_masked_trading.data.bars import (
    DAY,
    MEMBERSHIP,
    PRICES,
    SAME_INTERVAL,
    Bars,
    duration,
    same_interval,
    symbol_intervals,
)
from rllib_masked_trading.data.clock import Interval, whole_step
from rllib_masked_trading.data.features.context import join
from rllib_masked_trading.data.features.entries import MAX_LOOKBACK, Feature, read_features
from rllib_masked_trading.data.features.registry import FEATURES
from rllib_masked_trading.data.features.series import Calendar, Series, rows_behind
from rllib_masked_trading.data.features.spec import ContextSpec, FeatureSpec
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

ENOUGH_STEPS = 30  # to tell a symbol of longer bars from one that trades seldom


def plan_features(settings: DataSettings, bars: Bars) -> FeatureSpec:
    """With no scaling yet. It reads the bars' times, and none of their prices."""
    columns = settings.feature_columns
    width = len(settings.features) + len(columns)
    spec = {"features": settings.features, "columns": columns, "window": settings.window}
    spec |= {"mean": [0] * width, "scale": [1] * width, "least_bars": settings.least_bars}
    if settings.has_first_features:
        return FeatureSpec.parse(spec)
    features = read_features(settings.features, columns)
    # The finest, so that no symbol's bar is taken to end later than it does.
    step = whole_step(int(symbol_intervals(bars).min()))
    zone = settings.exchange_timezone or settings.timezone
    own = [feature for feature in features if not feature.of]
    spec |= {"calendar": _calendar(own, bars, step, zone), "fields": _fields(bars)}
    spec["context"] = {
        name: _context(name, [f for f in features if f.of == name], settings, bars, step, zone)
        for name in dict.fromkeys(feature.of for feature in features if feature.of)
    }
    if ranked := [feature.label for feature in features if feature.rank]:
        spec["universe"] = _universe(ranked[0], bars, step)
        if MEMBERSHIP in bars.columns:
            spec["fields"] = [*_fields(bars), MEMBERSHIP]
    return FeatureSpec.parse(spec)


def checked_bars(spec: FeatureSpec, bars: Bars) -> Bars:
    """Refuse bars on which these features cannot be known in time. A context of other data is
    given the interval that it had in training, as the server gives it."""
    context = dict(bars.context)
    for name in spec.context.keys() & context.keys():
        timing, trained = context[name].timing, spec.context[name].timing.step
        if not same_interval(timing.step, trained):
            raise UserError(
                f"the rows of the context {name} are {duration(timing.step)} apart, but the "
                f"policy learned on rows {duration(trained)} apart"
            )
        context[name] = context[name]._replace(timing=timing._replace(step=trained))
    bars = replace(bars, context=context)
    for joined in spec.joins(bars).values():
        joined.check_start()
        joined.check_short_bars()
    for feature in spec.declared:
        if feature.of and needs_positive_closes(feature):
            series = bars.context[feature.of]
            if (wrong := series.bars.close <= 0).any():
                row = int(wrong.argmax())
                raise UserError(
                    f"{series.where(row)}: the context {feature.of} is "
                    f"{series.bars.close[row]:g}, and {feature.name} needs positive prices. For a "
                    "rate or a spread, use level, change or zscore"
                )
        if feature.rank:
            _universe(feature.label, bars, whole_step(int(symbol_intervals(bars).min())))
    spec.check_functions(bars)
    if bars.held and any(feature.is_function for feature in spec.declared):
        _check_scale(spec, bars)
    return bars


def _check_scale(spec: FeatureSpec, bars: Bars) -> None:
    """A future's continuous prices have no scale of their own, and a server would see another."""
    doubled = replace(bars, **{name: 2 * getattr(bars, name) for name in PRICES})
    both = [Series(each, spec.calendar, spec.columns) for each in (bars, doubled)]
    for feature in spec.declared:
        if feature.is_function and not feature.of:
            usual, other = (series.values(feature)[bars.is_future] for series in both)
            if not np.allclose(usual, other, 1e-6, 1e-9, equal_nan=True):
                raise UserError(
                    f"the feature {feature.label} depends on the level of the price, which for a "
                    "future that is rolled has no meaning; make it of ratios, as `returns` is"
                )


def needs_positive_closes(feature: Feature) -> bool:
    return not (feature.is_function or FEATURES[feature.name].any_sign)


def _calendar(features: list[Feature], bars: Bars, step: int, zone: str) -> Calendar:
    if step >= DAY and not (bars.time % DAY).any():
        zone = "UTC"  # these are dates, which no zone should move to the evening before
    series, most_rows = Series(bars, Calendar(step=step, timezone=zone)), {}
    for feature in features:
        if feature.interval:
            if Interval.read(feature.interval).length < step:
                raise UserError(
                    f"the feature {feature.label} asks for bars of {feature.interval}, but "
                    f"{feature.of or 'the source'} has bars of {duration(step)}; `interval` "
                    "builds slower ones only"
                )
            most_rows[feature.interval] = series.slower(feature.interval)[0].most_rows
    calendar = Calendar(step=step, timezone=zone, most_rows=most_rows)
    for feature in features:
        if (rows := rows_behind(feature, calendar)) > MAX_LOOKBACK:
            raise UserError(
                f"the feature {feature.label} reads {rows:,} earlier bars, and the limit is "
                f"{MAX_LOOKBACK:,}; lower its bars or lookback, or take it `of` a slower series"
            )
    return calendar


def _context(
    name: str, features: list[Feature], settings: DataSettings, bars: Bars, step: int, zone: str
) -> ContextSpec:
    joined, reading = join(name, bars, step), settings.context_reading(name)
    context, window = joined.context, settings.window
    calendar = _calendar(features, context.bars, context.timing.step, zone)
    # From what the window's first bar sees, to rows that have begun and are not yet known.
    begun = np.searchsorted(context.bars.time, joined.closes, "right")
    spans = [
        (begun[rows][window - 1 :] - joined.rows[rows][: len(begun[rows]) - window + 1]).max()
        for rows in map(bars.rows, np.flatnonzero(np.diff(bars.offsets) >= window).tolist())
    ]
    steps = np.diff(context.bars.time)
    history = max(rows_behind(feature, calendar) for feature in features)
    return ContextSpec(
        calendar=calendar,
        timing=context.timing,
        lookback=history + int(max(spans, default=1)),
        fields=_fields(context.bars),
        steps=(int(steps.min()), int(steps.max())),
        timezone=reading.timezone,
        outside_range=reading.outside_range,
    )


def _fields(bars: Bars) -> list[str]:
    """Those that are not stand-ins throughout."""
    real = [name for name in PRICES if np.any(bars.columns.get(f"has_{name}", 1))]
    return [*real, "volume"] if bars.volume.any() else real


def _universe(label: str, bars: Bars, step: int) -> dict[str, tuple[int, int | None]]:
    if len(bars.symbols) < 2:
        raise UserError(f"the feature {label} ranks across symbols, and these bars have only one")
    universe, end = {}, bars.time.max()
    for i, symbol in enumerate(bars.symbols):
        time = bars.time[bars.rows(i)]
        if len(time) > ENOUGH_STEPS and (own := np.diff(time).min()) > SAME_INTERVAL * step:
            raise UserError(
                f"the feature {label} ranks bars that begin together, but those of {symbol} last "
                f"{duration(int(own))} and others {duration(step)}, so it would look ahead. Use "
                "symbols of one interval"
            )
        universe[symbol] = int(time[0]), None if time[-1] == end else int(time[-1])
    return universe
