"""The settings with which a saved policy meets bars again, in a backtest or in trading."""

from rllib_masked_trading.data.locations import overridden
from rllib_masked_trading.errors import UserError
from rllib_masked_trading.market.settings import MarketSettings
from rllib_masked_trading.policy.policy import Policy

# The weights depend on these.
_FIXED = (
    *("data.features", "data.columns", "data.window", "data.split"),
    "data.exchange_timezone",
    *("account.positions", "rules.observe_limits"),
)
# How to treat bars, as opposed to how one file is laid out or which of its rows to keep.
_CARRIED_TO_OTHER_DATA = (
    *("features", "trusted_columns", "window", "timezone", "adjust"),
    *("duplicates", "bad_prices", "outside_range", "column_gaps", "context"),
    *("calendar", "off_calendar"),
)


def settings_of(policy: Policy, overrides: dict[str, object]) -> MarketSettings:
    """Of a policy that was trained on bars. Another `data.source` is laid out in its own way."""
    manifest = policy.manifest
    assert manifest.features and manifest.data
    data = manifest.data.reading
    changeable = {"account", "rules", "book"} if manifest.book else {"account", "rules"}
    for key in overrides:
        section, _, name = key.partition(".")
        if section not in ("data", *changeable) or not name or key.startswith(_FIXED):
            raise UserError(
                f"{key} cannot change once a policy is trained. A backtest can --set costs "
                "(account.fee_bps), rules (rules.stop_loss) and how data is read (data.separator)"
            )
    if "data.source" in overrides:
        data = {key: data[key] for key in _CARRIED_TO_OTHER_DATA if key in data}
    elif data["source"] == "DataFrame":
        raise UserError("this policy was trained on a DataFrame; pass its bars again with --data")
    sections = {
        "data": {**data, "columns": manifest.features.columns},
        **manifest.model_dump(include=changeable),
    }
    settings = MarketSettings.parse(overridden(sections, overrides))
    for key, source in settings.data.sources.items():
        if isinstance(source, str) and source == "DataFrame":
            raise UserError(f"this policy's {key} was a DataFrame; set that key to its rows again")
    return settings
