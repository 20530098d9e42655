"""The commented experiment that `masked-trading init` writes."""

import os
import textwrap
from itertools import compress
from pathlib import Path
from string import Template

import yaml

from rllib_masked_trading.credentials import without_credentials
from rllib_masked_trading.data.bars import FLAG_DEFAULTS
from rllib_masked_trading.data.inspection.proposal import Proposal, propose
from rllib_masked_trading.data.inspection.summary import inspect
from rllib_masked_trading.data.locations import is_local
from rllib_masked_trading.data.reading.load import read_source
from rllib_masked_trading.data.settings import DataSettings
from rllib_masked_trading.errors import UserError

SHOWN_COLUMNS = 12

TEMPLATE = Template("""\
# Train with `masked-trading train THIS_FILE`. Only data.source is required.
$found
data:
  source: $source  # relative to this file
${calendar}  ${own}features: [returns, volatility, range, volume]
  # Your own columns, as further features. Each must be known at its bar's close.
  # columns: $columns
  ${own}window: 8  # bars of features in one observation
  split: {validation: 0.15, test: 0.15}  # fractions of the time span, or start dates
$jumps
account:
${futures}  cash: 100000
  positions: [-1, -0.5, 0, 0.5, 1]  # multiples of equity; [0, 1] is long only
  fee_bps: 1  # set these to your broker's costs: they decide what is worth trading
  fee_fixed: 0
  slippage_bps: 1
  # borrow_rate: 0.03  # annual, on short value and negative cash; default: typical broker rates

${book}rules:  # each is off unless set, and becomes part of the action mask
  # min_hold_bars: 4
  # stop_loss: 0.02
  # take_profit: 0.05

algorithm:
  name: ppo  # ppo, a2c or dqn

run:
  # steps: 1000000
  seed: 0
""")

BOOK = Template("""\
# Each symbol has an account of its own. To trade them as one book, with one pool of cash, take the
# `# ` off the four lines below, and set account.positions above to [-$level, 0, $level], as weights
# in the whole book.
# book:
#   max_names: $names
#   max_gross: 1.2  # a little over the sum of the levels, since positions drift
#   max_net: 1.2

""")

# With these, the features and the window are left to their defaults.
FUTURES = Template("""\
  target_volatility: 0.1  # annualized, at level 1, since futures differ widely in volatility
  by_symbol:  # give each its multiplier, costs and any currency: see docs/futures.md
$symbols""")
FUTURE = "{future: true, multiplier: 1, fee_per_share: 0, spread: 0}"

JUMPS = """\
  # These prices jump as if by a split. Check each: `adjust` takes it for one, and `real` keeps it
  # as a profit or loss.
  jumps:
"""


def starter_experiment(source: str, relative_to: Path) -> str:
    """An experiment for `source` (as the user typed it), to be saved in the folder `relative_to`.

    A source that cannot be found is refused. One that needs a setting still gets its file, with
    the message as a comment, since that file is where the setting goes.
    """
    settings = DataSettings.parse({"source": source}, "data")
    columns: list[str] = []
    book = jumps = calendar = futures = ""
    try:
        reading = read_source(settings, every_column=True)
        summary = inspect(settings, reading)
    except UserError as error:
        if not os.path.exists(os.path.expanduser(source)):
            raise
        found = [f"To do before training: {error}"]
    else:
        columns = [name for name in summary["columns"] if name not in FLAG_DEFAULTS][:SHOWN_COLUMNS]
        symbols = summary["symbols"].values()
        if len(symbols) > 1:
            names = max(n for n in (1, 2, 4, 5, 10, 20, 50) if n <= max(len(symbols) / 4, 1))
            book = BOOK.substitute(names=names, level=f"{1 / names:g}")
        if not source.startswith("synthetic:") and (proposal := propose(reading.bars)):
            calendar = _calendar(proposal)
        problems = summary["problems"]
        if held := reading.bars.futures:
            each = (
                f"    {_quoted(s)}: {FUTURE}\n"
                for s in compress(reading.bars.symbols, held.symbols)
            )
            futures = FUTURES.substitute(symbols="".join(each))
            problems = [*problems, "give each future its terms in account.by_symbol below."]
        if summary["jumps"]:
            lines = (f"    {_quoted(k)}: adjust  # {v}\n" for k, v in summary["jumps"].items())
            jumps = JUMPS + "".join(lines)
            problems = ["check data.jumps below.", *problems[1:]]
        found = [
            f"Found {sum(symbol['bars'] for symbol in symbols):,} bars of {len(symbols):,} "
            f"symbol(s), {min(symbol['first'] for symbol in symbols)[:10]} to "
            f"{max(symbol['last'] for symbol in symbols)[:10]}.",
            *(f"To do before training: {problem}" for problem in problems),
        ]
    if is_local(source) and not os.path.isabs(source) and not source.startswith("~"):
        source = os.path.relpath(os.path.realpath(source), os.path.realpath(relative_to))
    if source != (source := without_credentials(source)):
        found.append("The URI's credentials are left out; give them in the environment.")
    return TEMPLATE.substitute(
        found="".join(f"# {line}\n" for text in found for line in _lines(text)),
        source=_quoted(source),
        book=book,
        jumps=jumps,
        calendar=calendar,
        futures=futures,
        own="# " * bool(futures),
        columns=f"[{', '.join(map(_quoted, columns or ['my_signal']))}]",
    )


def _calendar(proposal: Proposal) -> str:
    lines = ["# The bars fit these sessions. Check the exchange, since several may keep the same."]
    if isinstance(proposal.calendar, str):
        lines.append(f"calendar: {proposal.calendar}")
    else:
        lines += ["calendar:", *(f"  {_quoted(s)}: {c}" for s, c in proposal.calendar.items())]
    if proposal.timezone:
        lines.append(f"timezone: {proposal.timezone}  # the times carry none, and fit only in this")
    return "".join(f"  {line}\n" for line in lines)


def _quoted(text: str) -> str:
    """One line of YAML that reads back as `text`, whatever it holds."""
    return yaml.safe_dump(text, default_style='"', allow_unicode=True, width=2**31).strip()


def _lines(text: str) -> list[str]:
    return textwrap.wrap("".join(c if c.isprintable() else " " for c in text), 96)
