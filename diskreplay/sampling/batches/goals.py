"""Choosing goals. A goal is a state: step t leads from state t to state t + 1."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from diskreplay.arguments import check_number
from diskreplay.errors import InvalidInputError
from diskreplay.jit.compiling import compiled, helper, kernel
from diskreplay.jit.operations import LOCAL_WORDS, data_of, doubles, local, prefetch, viewer, words
from diskreplay.sampling.eligibility import NEXT_ALWAYS, lacks_next, random_unit
from diskreplay.storage.format.records import NO_ID
from diskreplay.storage.log.lookup import (
    NO_ROW,
    as_store,
    cell,
    episode_of,
    first_live_row,
    id_of,
    last_row,
    link_of,
    log_of,
    row_of,
)
from diskreplay.structs import Address, Record, record

from .windows import likely_row, row_at_step

HINDSIGHT_STRATEGIES = ("future", "final", "episode", "geometric", "random")
STRATEGIES = ("current", *HINDSIGHT_STRATEGIES)
CURRENT, FUTURE, FINAL, EPISODE, GEOMETRIC, RANDOM, NO_GOAL = range(7)
Strategy = str | Mapping[str, float]


@record
class GoalRule(Record):
    store: Address
    thresholds: Address  # the cumulative chance of each strategy; beyond the last, a row gets no goal
    gamma: float
    reads_next: int  # 1 if a goal is read from a step's next_obs, and 0 if from its obs


as_goal_rule = viewer(GoalRule)


@helper
def _strategy(rule: GoalRule, unit: float) -> int:
    strategy = 0
    for index in range(NO_GOAL):
        strategy += unit >= doubles(rule.thresholds)[index]
    return strategy


@helper
def _goal_state(strategy: int, step: int, first: int, final: int, unit: float, gamma: float) -> int:
    """The goal of `step`, in an episode whose states run from `first` to `final`."""
    state = final
    if strategy == FUTURE:
        state = step + 1 + int(unit * (final - step))
    elif strategy == CURRENT:
        state = step
    elif strategy == EPISODE:
        state = first + 1 + int(unit * (final - first))
    elif strategy == GEOMETRIC and gamma < 1:
        state = step + 1 + int(min(math.log1p(-unit) / math.log(gamma), final - step))
    return min(state, final)


@kernel
def _choose(address: Address, ids: int, count: int, goal_ids: int, distances: int) -> None:
    """See `GoalChooser.choose`. If the rule has random goals, `goal_ids` comes filled with random steps."""
    rule = as_goal_rule(address)
    store, rows, lasts, steps = as_store(rule.store), words(local()), words(local()), words(local())
    places, strategies = words(local()), words(local())
    for start in range(0, count, LOCAL_WORDS):  # each loop fetches what the next one reads
        size = min(LOCAL_WORDS, count - start)
        sources, out = words(data_of(ids) + 8 * start), words(data_of(goal_ids) + 8 * start)
        ahead = words(data_of(distances) + 8 * start if distances else local())
        chosen = 0  # the rows whose goal lies in their own episode, which are listed without gaps
        for index in range(size):
            strategies[chosen], places[chosen] = _strategy(rule, random_unit(store)), index
            out[index], ahead[index] = out[index] if strategies[chosen] == RANDOM else NO_ID, -1
            chosen += strategies[chosen] < RANDOM
        for index in range(chosen):
            log = log_of(store, sources[places[index]])
            rows[index] = row = row_of(log, sources[places[index]])
            prefetch(cell(log.episode_table, max(episode_of(log, row), log.episode_floor)))
        for index in range(chosen):
            log = log_of(store, sources[places[index]])
            lasts[index] = last_row(log, rows[index])
            prefetch(cell(log.links, lasts[index]))
        for index in range(chosen):
            place, strategy, row, last = places[index], strategies[index], rows[index], lasts[index]
            log = log_of(store, sources[place])
            step = link_of(log, row).step
            first = link_of(log, first_live_row(log, row)).step if strategy == EPISODE else step
            final = link_of(log, last).step + (0 if lacks_next(log, last, NEXT_ALWAYS) else rule.reads_next)
            state = _goal_state(strategy, step, first, final, random_unit(store), rule.gamma)
            steps[index], ahead[place] = state - rule.reads_next, max(state - step, -1)
            if last - row == link_of(log, last).step - step and steps[index] >= step:  # the rows are adjacent
                out[place], rows[index] = sources[place] + steps[index] - step, NO_ROW
            else:
                prefetch(cell(log.links, likely_row(log, row, steps[index])))
        for index in range(chosen):
            if rows[index] >= 0:
                log = log_of(store, sources[places[index]])
                row = row_at_step(log, rows[index], steps[index])
                out[places[index]] = id_of(log, row) if link_of(log, row).step == steps[index] else NO_ID


@kernel
def _choose_in_memory(address: Address, length: int, units: int, count: int, steps: int) -> None:
    rule, draws = as_goal_rule(address), doubles(data_of(units))
    for index in range(count):
        strategy = _strategy(rule, draws[2 * index])
        state = _goal_state(strategy, index % length, 0, length, draws[2 * index + 1], rule.gamma)
        words(data_of(steps))[index] = -1 if strategy == RANDOM else state - 1


def check_strategy(
    name: str, strategy: Strategy, allowed: tuple[str, ...] = HINDSIGHT_STRATEGIES
) -> np.ndarray:
    """The share of each of STRATEGIES in a caller's strategy."""
    shares = strategy if isinstance(strategy, Mapping) else {str(strategy): 1.0}
    if not set(shares) <= set(allowed) or not sum(check_number(*share) for share in shares.items()):
        raise InvalidInputError(f"{name}: got {strategy!r}, expected one of {allowed} or shares of them")
    return np.array([float(shares.get(each, 0)) for each in STRATEGIES])


class GoalChooser:
    """Gives a step a goal with probability `chance`, by one of the strategies, in their shares."""

    def __init__(
        self, store: Address, shares: np.ndarray, gamma: float, chance: float = 1.0, reads_next: bool = True
    ) -> None:
        totals = np.cumsum(shares)
        self._thresholds, self._has_random = totals / totals[-1] * chance, bool(shares[RANDOM])
        self._rule = GoalRule(store, self._thresholds.ctypes.data, gamma, reads_next)
        self._address, self._choose = self._rule.address, compiled(_choose)

    def choose(
        self, ids: np.ndarray, random_steps: Callable[[int], np.ndarray], distances: np.ndarray | None = None
    ) -> np.ndarray:
        """For each live step, the id of the step that holds its goal.

        That is NO_ID if it gets none, or if the goal is its own obs and no live step has that as next_obs.
        `distances` is filled with how many steps ahead each goal lies, or -1.
        """
        goal_ids = random_steps(len(ids)) if self._has_random else np.empty(len(ids), np.int64)
        self._choose(
            self._address, id(ids), len(ids), id(goal_ids), 0 if distances is None else id(distances)
        )
        return goal_ids

    def choose_in_memory(self, length: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """The same for `count` steps of copies of one episode: the goal's step, or -1 for a random one."""
        units, steps = rng.random((count, 2)), np.empty(count, np.int64)
        _choose_in_memory(self._address, length, id(units), count, id(steps))
        return steps
