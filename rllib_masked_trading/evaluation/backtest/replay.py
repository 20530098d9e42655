"""The loop of a backtest: one account for each symbol, bar by bar, in compiled code.

It calls the ledger, rules and scoring that training and `Policy.act` call, so all three agree.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numba.extending import register_jitable

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.data.bars import Bars
from rllib_masked_trading.market import hooks, records
from rllib_masked_trading.market.kernel import ACCOUNT_FEATURES, observe
from rllib_masked_trading.market.ledger import advance, reset_account
from rllib_masked_trading.market.rules import MASK_FUNCTION, blocked_by
from rllib_masked_trading.market.settings import AccountSettings, RuleSettings
from rllib_masked_trading.policy.policy import Policy
from rllib_masked_trading.policy.scoring import Scorer, action_values, choose, gate


class Log(NamedTuple):
    """An entry for each bar that is traded, grouped by symbol and oldest first."""

    row: np.ndarray  # of the bars
    first: np.ndarray  # whether it is its symbol's first entry
    fills: np.ndarray  # what the bar did to the account
    account: np.ndarray  # at the bar's close, as the decision saw it
    equity: np.ndarray
    mask: np.ndarray
    action: np.ndarray
    preferred: np.ndarray  # the action that was wanted, had there been no mask
    blocked: np.ndarray  # the bits of the rules that block `preferred`
    gated: np.ndarray  # whether the confidence gate made the action a hold


@dataclass(frozen=True)
class Scenario:
    """What is traded, and on what terms."""

    bars: Bars
    periods: np.ndarray  # int64 [symbols, 2]: each one's first and last row, or (-1, -1)
    account: AccountSettings
    rules: RuleSettings
    interval: int

    @cached_property
    def tape(self) -> np.ndarray:
        tape = records.make_tape(self.bars, self.rules, self.interval)
        records.check_tape(tape, self.rules, self.interval)
        return tape

    @cached_property
    def levels(self) -> np.ndarray:
        return records.make_levels(self.account, self.rules)

    @cached_property
    def symbols(self) -> list[str]:
        """Those with bars in the period. They share the cash equally."""
        return [self.bars.symbols[i] for i in np.flatnonzero(self.periods[:, 0] >= 0)]

    def new_log(self) -> Log:
        first, last = self.periods[self.periods[:, 0] >= 0].T
        lengths = last - first + 1
        starts, count = np.cumsum(lengths) - lengths, int(lengths.sum())
        log = Log(
            row=np.arange(count) + np.repeat(first - starts, lengths),
            first=np.zeros(count, bool),
            fills=np.zeros(count, records.FILLS),
            account=np.zeros(count, records.ACCOUNT),
            equity=np.zeros(count),
            mask=np.zeros((count, len(self.levels)), bool),
            action=np.zeros(count, np.int64),
            preferred=np.zeros(count, np.int64),
            blocked=np.zeros(count, np.int64),
            gated=np.zeros(count, bool),
        )
        log.first[starts] = True
        return log


_NO_WEIGHTS, _NO_SIZES = np.zeros(0, np.float32), np.zeros(0, np.int64)
_NO_SCORER = Scorer(_NO_WEIGHTS, _NO_SIZES, _NO_WEIGHTS, _NO_SIZES, False, False, _NO_WEIGHTS, 1.0)


class Trader(NamedTuple):
    """Who decides: a file of targets, else chance, else a fixed preference, else a network.

    One type serves all four, so that the loop is compiled once.
    """

    targets: np.ndarray = _NO_SIZES  # an action for each of the bars; -1 keeps the level
    draws: np.ndarray = np.zeros(0)  # in [0, 1), for each entry of the log
    preference: np.ndarray = np.zeros(0)  # for each action
    scorer: Scorer = _NO_SCORER
    features: np.ndarray = np.zeros((0, 0), np.float32)
    window: int = 0
    volatility: float = 1.0
    min_confidence: float = 0.0

    @classmethod
    def of(cls, policy: Policy, features: np.ndarray) -> Self:
        spec = policy.manifest.features
        assert spec, "only a trading policy has features"
        return cls(
            scorer=policy.scorer,
            features=features,
            window=spec.window,
            volatility=float(policy.terms["volatility"][0]),
            min_confidence=float(policy.manifest.rules.min_confidence),
        )


def replay(scenario: Scenario, trader: Trader, log: Log, entries: np.ndarray | None = None) -> Log:
    """Fill `entries` of the log (by default all), carrying on from those before them."""
    entries = np.arange(len(log.row)) if entries is None else entries
    terms = records.make_terms(scenario.account, scenario.rules, trader.volatility)
    terms["cash"] /= len(scenario.symbols)
    features = trader.features.view()
    features.flags.writeable = False  # as Ray's shared copies are: a second type would recompile
    world = (scenario.tape, scenario.levels, terms, trader._replace(features=features), log)
    no_vetoes = np.zeros((0, len(scenario.levels)), bool)
    if not scenario.rules.mask_function:
        _walk(*world, entries, no_vetoes, True, True)
        return log

    # The user's function runs between a bar and its decision, on all symbols at once.
    function = hooks.import_function(scenario.rules.mask_function, "rules.mask_function")
    starts = np.flatnonzero(log.first[entries] | (np.diff(entries, prepend=-2) > 1))
    lengths = np.diff(starts, append=len(entries))
    for age in range(lengths.max(initial=0)):
        now = entries[starts[lengths > age] + age]
        _walk(*world, now, no_vetoes, True, False)
        seen = hooks.hook_arguments(
            log.account[now], scenario.tape, scenario.bars.columns, log.row[now]
        )
        _walk(*world, now, hooks.vetoes(function, *seen, scenario.levels["value"]), False, True)
    return log


@compiled
def _walk(
    tape: np.ndarray,
    levels: np.ndarray,
    terms: np.ndarray,
    trader: Trader,
    log: Log,
    entries: np.ndarray,
    vetoes: np.ndarray,
    carry: bool,
    decide: bool,
) -> None:
    observation = np.empty(trader.window * trader.features.shape[1] + ACCOUNT_FEATURES, np.float32)
    bits, scores = np.empty(len(levels), np.int64), np.empty(len(levels))
    for k, i in enumerate(entries):
        row, account, mask = log.row[i], log.account[i], log.mask[i]
        if carry and log.first[i]:
            reset_account(account, terms[0].cash)
            log.equity[i] = account.cash
        elif carry:
            log.account[i] = log.account[i - 1]
            target = levels[log.action[i - 1]].value
            log.equity[i] = advance(
                account, tape[row - 1], tape[row], target, terms[0], log.fills[i]
            )
        if not decide:
            continue

        hold = 0
        for action in range(len(levels)):
            bits[action] = blocked_by(account, tape[row], levels[action], terms[0])
            if len(vetoes) and vetoes[k, action]:
                bits[action] |= MASK_FUNCTION
            mask[action] = bits[action] == 0
            if levels[action].value == account.level:
                hold = action
        if len(trader.targets):
            preferred = trader.targets[row] if trader.targets[row] >= 0 else hold
            action = preferred if mask[preferred] else hold
        elif len(trader.draws):
            preferred = action = _draw(mask, trader.draws[i])
        elif len(trader.preference):
            preferred = action = choose(trader.preference, mask, 1.0, scores)
        else:
            observe(account, tape[row], trader.features, row, terms[0], observation)
            values = action_values(trader.scorer, observation, mask)
            best = choose(values, mask, trader.scorer.temperature, scores)
            action = gate(best, scores[best], trader.min_confidence, account.level, levels)
            log.gated[i] = action != best
            preferred = best
            for other in range(len(levels)):
                if values[other] > values[preferred]:
                    preferred = other
        log.action[i], log.preferred[i], log.blocked[i] = action, preferred, bits[preferred]


@register_jitable
def _draw(mask: np.ndarray, draw: float) -> int:
    left = int(draw * np.count_nonzero(mask))
    for action in range(len(mask)):
        left -= mask[action]
        if left < 0:
            return action
    return -1
