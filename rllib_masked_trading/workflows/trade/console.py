"""What `masked-trading trade` prints: results on stdout, and refusals on stderr."""

import json
import sys
from dataclasses import asdict
from typing import Any

from rllib_masked_trading.workflows.trade.command import follow, trade
from rllib_masked_trading.workflows.trade.result import Traded


def show_steps(policy: str, settings: dict[str, Any], following: bool, as_json: bool) -> None:
    """While `following`, a step that did nothing and a refusal that repeats are not shown."""
    said = None
    for done in follow(policy, **settings) if following else [trade(policy, **settings)]:
        if isinstance(done, Exception):
            if said != (said := str(done)):
                print(f"waiting: {done}", file=sys.stderr, flush=True)
        elif said != (said := "") or done.booked or done.orders:
            shown = {key: value for key, value in asdict(done).items() if key != "seconds_left"}
            print(json.dumps(shown) if as_json else _as_text(done, settings["dry_run"]), flush=True)


def show_report(run: str, state: str, as_json: bool) -> None:
    from rllib_masked_trading.workflows.trade.report import report_text, trade_report

    summary = trade_report(run, state)
    print(json.dumps(summary) if as_json else report_text(summary))


def _as_text(done: Traded, dry_run: bool) -> str:
    lines = [f"Bar {done.bar}: equity {done.equity:,.2f}, {len(done.positions)} position(s)."]
    for order in done.orders:
        what = f"{order['side']} {order['quantity']:.6g} {order['symbol']}"
        what += f" {order['contract']}" if order["contract"] else ""
        how = f"stop at {order['stop_price']:.6g}" if order["stop_price"] else order["reason"]
        lines.append(f"{'Would send' if dry_run else 'Sent'}: {what} ({how})")
    if not done.orders:
        lines.append(f"No new order; {len(done.open_orders)} still open.")
    if done.outside:
        held = ", ".join(f"{quantity:.6g} {symbol}" for symbol, quantity in done.outside.items())
        lines.append(f"Outside the book, and left alone: {held}")
    return "\n".join(lines + [f"Note: {note}" for note in done.notes])
