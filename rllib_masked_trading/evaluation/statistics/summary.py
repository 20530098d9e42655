"""The figures of a backtest: summary.json, from which the report and the console both read."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from rllib_masked_trading.data.bars import Bars, iso_time
from rllib_masked_trading.evaluation.backtest import costs
from rllib_masked_trading.evaluation.backtest.round_trips import open_trades
from rllib_masked_trading.evaluation.backtest.run import Backtest
from rllib_masked_trading.evaluation.baselines.passive import baselines
from rllib_masked_trading.evaluation.curve import Curve
from rllib_masked_trading.evaluation.statistics import collapse, evidence, lead, verdict, what_if
from rllib_masked_trading.evaluation.statistics.book_figures import book_figures
from rllib_masked_trading.evaluation.statistics.leak_suspects import suspect_columns
from rllib_masked_trading.evaluation.wording import Summary
from rllib_masked_trading.market.rules.blocking import RULES

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Analysis:
    backtest: Backtest
    trades: pd.DataFrame
    baselines: dict[str, Curve]
    summary: Summary
    members: dict[int, Curve] = field(default_factory=dict)  # of an ensemble, by seed


def analyse(
    backtest: Backtest,
    *,
    look: int | None = None,
    training_bars: Bars | None = None,
    doubt: str | None = None,
) -> Analysis:
    """`look` says which of a run's backtests on its test period this is, if they are counted.
    `training_bars` are the policy's own, where it traded others. `doubt` rules out an edge, for a
    reason that only the command knows."""
    log, curve = backtest.log, backtest.curve
    trades, others = backtest.trades_frame(), baselines(backtest)
    found = evidence.weigh(backtest)
    profitable = bool(found and found.p_profit <= evidence.LEVEL)
    still_open = open_trades(backtest, trades)["profit"]
    tuned, leads = lead.against_baselines(backtest, training_bars)
    others |= tuned
    figures = {
        "kind": backtest.kind,
        "split": backtest.split,
        "held_out": backtest.held_out,
        "test_looks": look,
        "first": iso_time(curve.time[0]),
        "last": iso_time(curve.time[-1]),
        "bars": len(log.row),
        "bars_per_year": curve.bars_per_year,
        **curve.figures(),
        "sharpe_interval": list(found.sharpe_interval) if found else None,
        **trade_figures(trades),
        "open_trades": len(still_open),
        "open_profit": still_open.sum(),
        **_cost_figures(backtest, trades),
        "largest_leverage": backtest.largest_leverage,
        "liquidations": int(trades["reason"].isin(["liquidation", "ruin"]).sum()),
        "delistings": _delistings(backtest),
        **_rule_figures(backtest),
        "constant_policy": collapse.is_constant(backtest),
        "evidence": found and {k: v for k, v in asdict(found).items() if k != "sharpe_interval"},
        "suspect_columns": suspect_columns(backtest, profitable),
        "baselines": {name: other.figures() for name, other in others.items()},
        **leads,
        "feature_use": what_if.feature_use(backtest),
        "symbols": _symbol_figures(backtest, trades),
    }
    if log.book:
        figures["book"] = book_figures(backtest, trades)
    members, each = what_if.member_figures(backtest)
    if each:
        figures["members"] = each
    figures["robustness"] = what_if.what_is_left(backtest) if verdict.passes(figures) else None
    summary = {
        "format_version": FORMAT_VERSION,
        **verdict.judge(figures, backtest, doubt),
        "warnings": verdict.warnings(figures, backtest),
        "notes": [*backtest.notes, *backtest.scenario.bars.notes],
        **figures,
    }
    return Analysis(backtest, trades, others, json_ready(summary), members)


def json_ready(value: Any) -> Any:
    """Plain Python values, with None for what strict JSON has no number for."""
    if isinstance(value, dict):
        return {key: json_ready(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_ready(item) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not math.isfinite(value) else value


def trade_figures(trades: pd.DataFrame) -> Summary:
    """A round trip is a position from its opening to flat or to a flip, after all its costs."""
    gains = trades["return"].dropna()
    exits = trades["reason"][trades["reason"] != "order"]
    return json_ready(
        {
            "trades": trades["filled"].sum(),
            "unfilled": (~trades["filled"]).sum(),
            "unfilled_by": trades["cause"].value_counts().to_dict(),
            "exits": exits.value_counts().to_dict(),
            "round_trips": len(gains),
            "win_rate": (gains > 0).mean(),
            "mean_win": gains[gains > 0].mean(),
            "mean_loss": gains[gains <= 0].mean(),
        }
    )


def _cost_figures(backtest: Backtest, trades: pd.DataFrame) -> Summary:
    log, curve, fills = backtest.log, backtest.curve, backtest.log.fills
    traded = sum(np.abs(fills[f"{k}_quantity"] * fills[f"{k}_price"]) for k in ("order", "exit"))
    held = np.abs(backtest.value)
    if backtest.scenario.bars.futures:  # a roll sells the position, and buys it again
        traded += 2 * np.roll(held, 1) * backtest.scenario.term("rolls", log.row - 1) * ~log.first
    gross = log.book.closes["gross"] if log.book else backtest.total(held) / curve.divisor
    # Each basis point of fee takes that share of the traded value out of a compounding equity.
    turned = np.sum(np.bincount(backtest.timeline[1], traded)[1:] / curve.divisor[:-1])
    fee = -1.0
    if turned > 0 and curve.total_return > -1:
        fee = backtest.scenario.account.fee_bps + 1e4 * math.log1p(curve.total_return) / turned
    paid = costs.totals(backtest, trades)
    return {
        "turnover": turned / curve.years if curve.years else 0.0,
        "exposure": np.mean(gross[1:]) if curve.years else 0.0,
        "costs": {**paid, "total": sum(paid.values())},
        "interest": costs.interest(backtest),
        "dividends": fills["dividend"][backtest.scenario.term("future", log.row) == 0].sum(),
        "currency_effects": costs.currency_effects(backtest),
        "interest_rate": curve.interest_rate,
        "cost_sensitivity": what_if.cost_sensitivity(backtest),
        "fee_bps": backtest.scenario.account.fee_bps,
        "break_even_fee_bps": fee if fee >= 0 else None,
    }


def _delistings(backtest: Backtest) -> list[Summary]:
    rows = backtest.delistings.to_dict("records")
    return [row | {key: row[key].isoformat() for key in ("last_bar", "timestamp")} for row in rows]


def _rule_figures(backtest: Backtest) -> Summary:
    log = backtest.log
    blocked = log.blocked[log.blocked != 0]
    counts = {name: np.count_nonzero(blocked >> bit & 1) for bit, name in enumerate(RULES)}
    return {
        "illegal_actions": np.count_nonzero(~log.mask[np.arange(len(log.row)), log.action]),
        "blocked": len(blocked),
        "blocked_by": {k: v for k, v in sorted(counts.items(), key=lambda item: -item[1]) if v},
        "gated": np.count_nonzero(log.gated),
    }


def _symbol_figures(backtest: Backtest, trades: pd.DataFrame) -> dict[str, Summary]:
    log, bars = backtest.log, backtest.scenario.bars
    by_symbol = trades.assign(won=np.sign(trades["return"]).clip(0)).groupby("symbol")
    counts, win_rates = by_symbol["filled"].sum().to_dict(), by_symbol["won"].mean().to_dict()
    result, curves = {}, backtest.symbol_curves()
    for name, entries in backtest.entries.items():
        rows, figures = log.row[entries], curves[name].figures()
        if log.book:  # a name adds to the book's return, and has no equity to take ratios of
            figures = dict.fromkeys(figures) | {"total_return": figures["total_return"]}
        result[name] = {
            "bars": len(rows),
            **figures,
            "price_change": bars.close[rows[-1]] / bars.close[rows[0]] - 1,
            "trades": counts.get(name, 0),
            "win_rate": win_rates.get(name),
        }
    return result
