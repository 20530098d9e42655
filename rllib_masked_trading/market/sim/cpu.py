"""Many accounts stepped in one compiled call."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rllib_masked_trading.compiled import compiled
from rllib_masked_trading.errors import IllegalActionError
from rllib_masked_trading.market.kernel.costs import terms_at
from rllib_masked_trading.market.market import Market
from rllib_masked_trading.market.rules import hooks
from rllib_masked_trading.market.rules.blocking import MASK_FUNCTION, blocked_by, rule_names
from rllib_masked_trading.market.sim import account_step, saved_state
from rllib_masked_trading.market.sim.account_step import MarketArrays, State, Step

SKIP = -1  # as an action: leave this account as it is


@compiled(allocates=False)
def _first_illegal(actions: np.ndarray, mask: np.ndarray) -> int:
    for i in range(len(actions)):
        if actions[i] != SKIP and not mask[i, actions[i]]:
            return i
    return -1


# Numba takes microseconds longer to recognise a named tuple than a plain one, on every call. So
# these three take plain ones, and name them again.


@compiled(allocates=False)
def _step_all(market: tuple, state: tuple, actions: np.ndarray, out: tuple) -> None:
    for i in range(len(actions)):
        if actions[i] != SKIP:
            account_step.step_env(i, MarketArrays(*market), State(*state), actions[i], Step(*out))


@compiled(allocates=False)
def _advance_all(market: tuple, state: tuple, actions: np.ndarray, out: tuple) -> None:
    for i in range(len(actions)):
        account_step.advance_env(i, MarketArrays(*market), State(*state), actions[i], Step(*out))


@compiled(allocates=False)
def _restart_all(market: tuple, state: tuple, ended: np.ndarray, out: tuple) -> None:
    for i in range(len(ended)):
        if ended[i]:
            account_step.restart_env(i, MarketArrays(*market), State(*state), Step(*out))


class CpuSimulator:
    """Steps `count` accounts, writing into arrays that the caller owns."""

    on_device = False

    def __init__(self, market: Market, count: int, seed: np.random.SeedSequence) -> None:
        self.market = market
        self.state = state = market.new_state(count, seed)
        self.accounts, self.episodes, self.fills = state.accounts, state.episodes, state.fills
        self._arrays = tuple(market.arrays())
        self._state = tuple(state)
        self._mask_function, self._reward_function = market.mask_function, market.reward_function

    def reset(self, out: Step) -> None:
        self.restart(np.ones(len(self.accounts), bool), out)

    def advance(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        """Step, and restart at once the episodes that end."""
        if self._mask_function or self._reward_function:  # they see an end before its restart
            self.step(actions, mask, out)
            self.restart(out.terminated | out.truncated, out)
        else:
            check_actions(self.market, actions, mask, self.blocked_by)
            _advance_all(self._arrays, self._state, actions, tuple(out))

    def step(self, actions: np.ndarray, mask: np.ndarray, out: Step) -> None:
        """Take `actions`, which were chosen under `mask`. An illegal one changes no account."""
        check_actions(self.market, actions, mask, self.blocked_by)
        _step_all(self._arrays, self._state, actions, tuple(out))
        if self._mask_function or self._reward_function:
            stepped = actions != SKIP
            self._apply_mask_function(stepped, out)
            if self._reward_function and stepped.any():
                out.reward[stepped] = hooks.reshaped(
                    self._reward_function, out.reward[stepped], self._closes(stepped)
                )

    def restart(self, ended: np.ndarray, out: Step) -> None:
        """Start new episodes where `ended`, moving what `out` showed of them to its `final_*`."""
        _restart_all(self._arrays, self._state, ended, tuple(out))
        self._apply_mask_function(ended, out)

    def get_state(self) -> dict[str, Any]:
        accounts = saved_state.store_accounts(self.accounts)
        return {"accounts": accounts, "episodes": self.episodes.view(np.uint8)}

    def set_state(self, state: dict[str, Any]) -> None:
        self.accounts[:] = saved_state.restore_accounts(state["accounts"])
        self.episodes[:] = np.asarray(state["episodes"]).view(self.episodes.dtype)

    def _apply_mask_function(self, chosen: np.ndarray, out: Step) -> None:
        if self._mask_function and chosen.any():
            out.mask[chosen] &= ~self._vetoes(self._mask_function, chosen)

    def _vetoes(self, function: hooks.Hook, chosen: np.ndarray) -> np.ndarray:
        return hooks.vetoes(function, self._closes(chosen), self.market.levels)

    def _closes(self, chosen: np.ndarray) -> hooks.Closes:
        return self.market.closes(self.accounts[chosen], self.episodes["row"][chosen])

    def blocked_by(self, env: int, action: int) -> list[str]:
        """The names of the rules that block `action` in `env` now."""
        market, row = self.market, self.episodes["row"][env]
        terms = terms_at(market.terms, market.rates, row, self.state.terms, env)
        bits = blocked_by(self.accounts[env], market.tape[row], market.levels[action], terms)
        if self._mask_function:
            vetoes = self._vetoes(self._mask_function, np.arange(len(self.accounts)) == env)
            bits |= MASK_FUNCTION * vetoes[0, action]
        return rule_names(bits)

    def standing(self) -> dict[str, np.ndarray]:
        """For an env's `info`."""
        accounts, close = self.accounts, self.market.tape["close"][self.episodes["row"]]
        equity = accounts["cash"] + accounts["quantity"] * close
        return {"equity": equity, "level": accounts["level"].copy()}


def check_actions(
    market: Market, actions: np.ndarray, mask: np.ndarray, why: Callable[[int, int], list[str]]
) -> None:
    env = _first_illegal(actions, mask)
    if env < 0:
        return
    action = actions[env]
    raise IllegalActionError(
        f"action {action} (level {market.levels['value'][action]:g}) in env {env} is blocked by "
        f"{', '.join(why(env, action))}; choose among the actions that action_mask allows"
    )
