"""Plain names for settings, rules and exits, and their values with their units."""

import json

from rllib_masked_trading.credentials import without_secrets
from rllib_masked_trading.evaluation.wording import amount

# By dotted key, or else by its last part. Any other reads well with spaces for its underscores.
LABELS = {
    "data.source": "Data",
    "data.columns": "Your columns",
    "data.window": "Bars observed",
    "data.start": "First date",
    "data.end": "Bars before",
    "data.split.validation": "Validation period",
    "data.split.test": "Test period",
    "account.cash": "Starting cash",
    "positions": "Position levels",
    "volatility_bars": "Volatility measured over",
    "bars_per_year": "Bars a year",
    "fee_bps": "Fee",
    "fee_fixed": "Fee per fill",
    "fee_min": "Minimum fee",
    "fee_max": "Maximum fee",
    "fee_max_bps": "Maximum fee by value",
    "buy_tax_bps": "Tax on purchases",
    "sell_tax_bps": "Tax on sales",
    "slippage_bps": "Slippage",
    "impact": "Market impact",
    "impact_bars": "Impact measured over",
    "borrow_rate": "Borrowing rate",
    "borrow_column": "Borrowing rate column",
    "interest_rate": "Interest on cash",
    "multiplier": "Contract multiplier",
    "future": "Futures",
    "fx": "Exchange rates",
    "by_symbol": "Terms by symbol",
    "delist_after_days": "Days to a delisting",
    "delist_loss": "Loss at a delisting",
    "min_hold_bars": "Minimum hold",
    "max_hold_bars": "Maximum hold",
    "allowed_positions": "Allowed levels",
    "max_leverage": "Leverage limit",
    "max_real_leverage": "Real leverage limit",
    "limit_tolerance": "Drift past a limit",
    "min_order_value": "Minimum order",
    "max_step": "Largest change of level",
    "max_volume_share": "Largest share of volume",
    "cooldown_bars": "Cooldown after a stop",
    "max_trades_per_day": "Limit on trades a day",
    "max_drawdown": "Drawdown limit",
    "flat_during": "Flat window",
    "flat_spare_bars": "Exit before a flat window",
    "timezone": "Time zone",
    "t_plus_one": "No same-day sale",
    "mask_function": "Your own rule",
    "min_confidence": "Minimum confidence",
    "observe_limits": "Sees its limits",
    "book": "One pool of cash",
    "max_names": "Limit on names held",
    "max_gross": "Gross exposure limit",
    "max_net": "Net exposure limit",
    "max_position": "Limit for one name",
    "max_group": "Limit for one group",
    "max_turnover": "Turnover limit",
    "min_cash": "Minimum cash",
    "max_volatility": "Volatility limit",
    "in_universe": "Outside the universe",
    "must_exit": "Forced exit",
    "can_buy": "No buying on that bar",
    "can_sell": "No selling on that bar",
    "can_short": "No shorting on that bar",
    "can_trade": "No trading on that bar",
    "reduce_only": "An exit that would have added to the position",
    "affordability": "Not affordable",
    "exit_due": "An exit was due",
    "no_bar": "No bar to trade",
    "delisted": "Delisting",
    "cash_in_lieu": "Cash for part of a share",
    "reward.function": "Reward function",
    "reward.scale": "Reward scale",
    "reward.clamp": "Reward clamp",
    "algorithm.name": "Algorithm",
    "hidden": "Hidden layers",
    "gamma": "Discount",
    "lr": "Learning rate",
    "lr_schedule": "Learning rate schedule",
    "lr_final_share": "Final share of the learning rate",
    "grad_clip": "Gradient limit",
    "gae_lambda": "Advantage λ",
    "entropy_coeff": "Entropy bonus",
    "vf_loss_coeff": "Critic's weight",
    "clip_param": "PPO clip",
    "kl_coeff": "KL penalty",
    "replay_alpha": "Priority exponent",
    "replay_beta": "Importance exponent",
    "epsilon_end": "Final exploration",
    "epsilon_steps": "Exploration steps",
    "tau": "Target update rate",
    "double": "Double Q-learning",
    "dueling": "Dueling network",
    "noisy": "Noisy network",
    "n_step": "Steps in a return",
    "td_cap": "Largest TD error",
    "v_min": "Lowest atom",
    "v_max": "Highest atom",
    "algorithm.forecaster.enabled": "Forecaster",
    "run.steps": "Training steps",
    "run.seeds": "Ensemble members",
    "run.envs": "Accounts trained at once",
    "run.metric": "Chosen by",
    "run.tuned_on": "Settings chosen on",
    "traded_prices": "Prices as traded",
}
METRICS = {
    "objective": "yearly growth",
    "sharpe": "Sharpe ratio",
    "sortino": "Sortino ratio",
    "total_return": "return",
}
_SHARES = (
    *("stop_loss", "take_profit", "trailing_stop", "daily_loss_limit", "max_drawdown"),
    *("max_volume_share", "min_confidence", "maintenance_margin", "delist_loss", "min_cash"),
    *("max_gross", "max_net", "max_position", "max_group", "max_turnover", "limit_tolerance"),
)
_YEARLY = ("max_volatility", "borrow_rate", "interest_rate", "target_volatility")
_UNSET = {"borrow_rate": "standard", "limit_tolerance": "unlimited"}  # where "none" would mislead
# What stands between the section and the last part is a user's name, or a subsection.
_NESTED = ("algorithm.forecaster.", "algorithm.network_options.", "account.by_symbol.", "data.")


def label(key: str) -> str:
    *parents, last = key.split(".")
    plain = LABELS.get(last) or last.replace("_", " ").capitalize()
    if key not in LABELS and len(parents) > 1 and key.startswith(_NESTED):
        return f"{plain} ({parents[-1].replace('_', ' ')})"
    return LABELS.get(key, plain)


def value_of(value: object, key: str, digits: int = 6) -> str:
    last = key.rpartition(".")[2]
    if value is None or value in ([], {}):
        return _UNSET.get(last, "none")
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, list | tuple) and not any(isinstance(part, dict) for part in value):
        times = last in ("trading_hours", "flat_during") and isinstance(value[0], str)
        parts = [value_of(part, key, digits) for part in value]
        nested = isinstance(value[0], list | tuple)
        return (" to " if times else "; " if nested else ", ").join(parts)
    if isinstance(value, dict) and last == "by_symbol":
        return "; ".join(f"{symbol} ({_terms(own)})" for symbol, own in value.items())
    if isinstance(value, dict) and last == "fx":
        return ", ".join(f"{name} from {_source(entry)}" for name, entry in value.items())
    if not isinstance(value, int | float):
        text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        return without_secrets(text) if last == "source" else text
    if last in (*_SHARES, *_YEARLY):
        return f"{amount(100 * value, digits)}%{' a year' * (last in _YEARLY)}"
    if last.endswith("_bars"):
        return f"{value:,} bar{'s' * (value != 1)}"
    if last == "seed":
        return str(value)
    return amount(value, digits) + " bps" * last.endswith("_bps")


def _terms(own: dict[str, object]) -> str:
    given = {key: value for key, value in own.items() if value is not None}
    return ", ".join(f"{label(key).lower()} {value_of(value, key)}" for key, value in given.items())


def _source(entry: object) -> str:
    return value_of(entry.get("source") if isinstance(entry, dict) else entry, "source")
