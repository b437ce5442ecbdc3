"""Reward back-propagation: each reward makes a marker that walks back through its episode as it is drawn.

The manual and the folder call the markers tokens. A row's state is two numbers: its factor, which is above 1
where a marker stands, and either the accumulated reward or the window's counter. A marker's origin needs no
storing, since it is the next rewarded step.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInputError
from diskreplay.jit.compiling import helper, kernel, subroutine
from diskreplay.jit.operations import data_of, doubles, octets, viewer, words
from diskreplay.sampling.listing import keys_of, steps_of, table_of
from diskreplay.storage.format.records import BAD_STATE, REWARDED, LogRecord
from diskreplay.storage.format.settings import Manifest
from diskreplay.storage.log.appender import Review
from diskreplay.storage.log.lookup import (
    as_log,
    as_store,
    cell,
    fault,
    is_discarded,
    link_of,
    live_row,
    log_of,
    successor,
)
from diskreplay.storage.log.view import Log
from diskreplay.storage.schema import Schema
from diskreplay.structs import Address, Record, record

from .follower import RowStates, StateRule
from .overlays import as_cells, fetch
from .side_arrays import MARKERS, Kind, SideArrays, marks_of, row_spec
from .sumtree import MassSource, SumTree
from .tree_kernels import as_tree, first_new_row, follow, put_mass, set_mass

_REWARD = ("reward",)
_ACCUMULATE_ROWS = 1 << 16


@dataclass(frozen=True)
class MarkerRule(StateRule):
    boost: float
    decay: float
    window: int = 0
    accumulate: Callable[[float, float], float] | None = None
    initial: float = 0.0
    bias: float = 1.0
    follows_rewards = True

    @property
    def reviews_rewards(self) -> bool:
        return self.accumulate is not None

    def attach(self, states: RowStates) -> Markers:
        return Markers(states, self)

    def check(self, schema: Schema, sampler: str) -> None:
        reward = schema.fields.get(("reward",))
        if reward is None or reward.shape not in ((), (1,)):
            raise InvalidInputError(f"{sampler} needs one reward a step, but reward is {reward}")


@record
class Walk(Record):
    store: Address
    table: Address
    boost: float
    decay: float
    window: int
    bias: float
    rewards: Address  # the Cells of rewritten rewards, or 0
    sign_bit: int  # of a reward's last byte, if it is a float


as_walk = viewer(Walk)


@helper
def _state(walk: Walk, log: LogRecord, row: int) -> Address:
    return cell(marks_of(walk.table, log).column, row)


@subroutine
def _is_rewarded(walk: Walk, log: LogRecord, row: int) -> bool:
    if not walk.rewards or not fetch(as_cells(walk.rewards), log, row):
        return link_of(log, row).tag & REWARDED != 0
    reward, last = octets(as_cells(walk.rewards).scratch), as_cells(walk.rewards).size - 1
    bits = reward[last] & ~walk.sign_bit
    for index in range(last):
        bits |= reward[index]
    return bits != 0


@helper
def _step_before(log: LogRecord, row: int, tail: int) -> int:
    link = link_of(log, row)
    return row - link.back if link.step > 0 and 0 < link.back <= row - tail else -1


@helper
def _move(walk: Walk, source: Address, target: Address, factor: float) -> None:
    doubles(target)[0] = factor
    if source != target:
        doubles(source)[0] = 1.0
        if walk.window:
            doubles(target)[1], doubles(source)[1] = doubles(source)[1], 0.0


@helper
def _mass(walk: Walk, log: LogRecord, row: int) -> float:
    factor, value = doubles(_state(walk, log, row))[0], doubles(_state(walk, log, row))[1]
    if not walk.window:
        return factor * (value + walk.bias)
    return factor * (2.0 - 2.0 ** (1.0 - value) if value > 0 else 1.0)


@subroutine
def _reweigh(walk: Walk, tree: Address, log: LogRecord, row: int) -> None:
    """Tell the tree of a row's new mass, unless it has yet to catch up with this row anyway."""
    if log.tail <= row < first_new_row(as_tree(tree), log) and not is_discarded(log, row):
        set_mass(as_tree(tree), log, row, _mass(walk, log, row))


@subroutine
def _begin(walk: Walk, tree: Address, log: LogRecord, row: int, values: int, index: int) -> None:
    """Give a row its first state. `values`, unless 0, has its accumulated reward at `index`."""
    state, rewarded = doubles(_state(walk, log, row)), _is_rewarded(walk, log, row)
    state[1] = doubles(data_of(values))[index] if values else 1.0 * (rewarded and walk.window > 0)
    state[0] = walk.boost if rewarded else 1.0
    if not rewarded:
        return
    for _ in range(walk.window):  # the reward counts for those that came within the window before it
        row = _step_before(log, row, marks_of(walk.table, log).tail)
        if row < 0:
            break
        if doubles(_state(walk, log, row))[1] > 0:
            doubles(_state(walk, log, row))[1] += 1
            _reweigh(walk, tree, log, row)


@kernel
def _admit(address: Address, tree: Address, log_address: Address, stop: int, values: int) -> None:
    """Take in the rows up to `stop`. Those that an earlier run gave a state keep it."""
    walk, log = as_walk(address), as_log(log_address)
    marks = marks_of(walk.table, log)
    start = marks.head
    for row in range(start, stop):
        state = doubles(_state(walk, log, row))
        is_sound = 1 <= state[0] <= walk.boost and abs(state[1]) < math.inf
        # `repair` does not look at evicted rows, so a damaged one starts again.
        if row >= marks.fresh or state[0] == 0 or (row < log.tail and not is_sound):
            _begin(walk, tree, log, row, values, row - start)
        elif not is_sound:
            fault(log, BAD_STATE, row)
            return
        marks.head = row + 1


@kernel
def _begin_again(address: Address, tree: Address, ids: int, count: int, values: int) -> None:
    walk = as_walk(address)
    for index in range(count):
        log = log_of(as_store(walk.store), words(data_of(ids))[index])
        row = live_row(log, words(data_of(ids))[index])
        if row >= 0:
            _begin(walk, tree, log, row, values, index)
            _reweigh(walk, tree, log, row)


@kernel
def _feed(address: Address, tree: Address, log_address: Address) -> None:
    """Move the markers of evicted rows on to the next step, and give the tree the new rows' masses."""
    walk, log = as_walk(address), as_log(log_address)
    marks = marks_of(walk.table, log)
    for row in range(marks.tail, log.tail):
        state = _state(walk, log, row)
        if doubles(state)[0] > 1 and not _is_rewarded(walk, log, row):
            following = successor(log, row, 0)
            if following >= 0:
                _move(walk, state, _state(walk, log, following), doubles(state)[0])
                _reweigh(walk, tree, log, following)
    marks.tail = log.tail
    for row in range(first_new_row(as_tree(tree), log), log.head):
        put_mass(as_tree(tree), log, row, _mass(walk, log, row))
    follow(as_tree(tree), log)


@kernel
def _advance(address: Address, tree: Address, ids: int, count: int) -> None:
    """Move the marker of each of these distinct ids, which this overwrites."""
    walk, identifiers, holders = as_walk(address), words(data_of(ids)), 0
    store = as_store(walk.store)
    for index in range(count):  # all are picked first, so that no marker moves twice
        log = log_of(store, identifiers[index])
        row = live_row(log, identifiers[index])
        if row >= 0 and doubles(_state(walk, log, row))[0] > 1:
            identifiers[holders] = identifiers[index]
            holders += 1
    for index in range(holders):
        log = log_of(store, identifiers[index])
        row = live_row(log, identifiers[index])
        factor, target = doubles(_state(walk, log, row))[0], _step_before(log, row, log.tail)
        if target < 0 or _is_rewarded(walk, log, target):  # the lap is over
            factor, target = max(1.0, np.floor(factor / walk.decay)), row
            while not _is_rewarded(walk, log, target) and successor(log, target, 0) >= 0:
                target = successor(log, target, 0)
        _move(walk, _state(walk, log, row), _state(walk, log, target), factor)
        _reweigh(walk, tree, log, row)
        _reweigh(walk, tree, log, target)


def _behaviour(accumulate: Callable[[float, float], float]) -> list[str]:
    """What tells one function from another in a later run, where all lambdas have one name."""
    results = []
    for value, reward in ((0.0, 1.0), (2.0, 0.0), (3.0, 0.5), (1.0, -0.25)):
        try:
            results.append(f"{accumulate(value, reward):.9g}")
        except Exception as error:  # not every function takes every reward
            results.append(type(error).__name__)
    return results


def _is_wrong(cells: np.ndarray, _: np.ndarray, settings: Any) -> np.ndarray:
    factors, values = cells.T
    return ~((factors == 0) | ((factors >= 1) & (factors <= float(settings["boost"])) & np.isfinite(values)))


def marker_kind(settings: Manifest) -> Kind:
    fault, if_lost = "a token is out of range", "start again from the rewards"
    return Kind(MARKERS, row_spec(settings, (2,)), _is_wrong, fault, if_lost, restarts=True)


class Markers(MassSource):
    arrays: SideArrays

    def __init__(self, states: RowStates, rule: MarkerRule) -> None:
        self.rule, self._states, self._store = rule, states, (store := states.store)
        schema = store.manifest.whole_schema()
        assert schema is not None
        self._reward = schema.fields[_REWARD]
        self.settings = vars(rule) | {
            "accumulate": None if rule.accumulate is None else _behaviour(rule.accumulate)
        }
        self.arrays = SideArrays(store, marker_kind(store.manifest), self.settings, owned=states.owned)
        self._walk = Walk(store.address, self.arrays.address, rule.boost, rule.decay, rule.window, rule.bias)
        self._walk.sign_bit = 0x80 * (self._reward.dtype.kind in "fV")

    def review(self) -> Review | None:
        if _REWARD in self._store.manifest.added:  # they then come as an update
            return None
        return lambda previous, rewards: self.accumulated(self._store.logs[0], previous, rewards)

    def _rewards(self, log: Log, start: int, stop: int) -> np.ndarray:
        column = log.columns.get("fields/reward")
        rewards = (
            column.read(start, stop).view(self._reward.dtype)
            if column
            else np.zeros(stop - start, self._reward.dtype)
        )
        for overlay in self._states.rewritten.get(_REWARD, ()):
            overlay.read(log.ids_of(np.arange(start, stop)), rewards)
        return rewards

    def feed(self, tree: SumTree) -> None:
        self._walk.rewards = 0
        for overlay in self._states.rewritten.get(_REWARD, ()):
            overlay.catch_up(evicts=False)
            self._walk.rewards = overlay.address
        for log in self._store.logs:
            marks, head = self.arrays.cover(log), log.record.head
            while self.rule.accumulate and marks.head < head:
                stop = min(head, marks.head + _ACCUMULATE_ROWS)
                back, _, step = log.columns["links"].read(marks.head, stop)[:, :3].T
                previous = np.where((step > 0) & (back > 0), np.arange(marks.head, stop) - back, -1)
                values = self.accumulated(log, previous, self._rewards(log, marks.head, stop))
                _admit(self._walk.address, tree.address, log.address, stop, id(values))
                self._raise_fault()
            _admit(self._walk.address, tree.address, log.address, head, 0)
            self._raise_fault()
            _feed(self._walk.address, tree.address, log.address)

    def _raise_fault(self) -> None:
        record = self._store.record
        if record.fault == BAD_STATE and not self._store.closed:
            record.fault = 0
            raise self.arrays.damage(record.fault_log, record.fault_row)
        self._store.raise_fault()

    def accumulated(self, log: Log, previous: np.ndarray, rewards: np.ndarray) -> np.ndarray:
        """The values of the rows that come next, each of which follows a row in `previous`, or none."""
        rule, marks = self.rule, self.arrays.marks[log.index]
        values: list[float] = []
        for row, reward in zip(previous.tolist(), rewards.reshape(-1).tolist(), strict=True):
            before = rule.initial
            if row >= marks.head:
                before = values[row - marks.head]
            elif row >= marks.tail:
                before = float(self.arrays.columns[log.index].read(row, row + 1)[0, 1])
            values.append(self._accumulate(before, reward))
        return np.array(values)

    def _accumulate(self, before: float, reward: float) -> float:
        rule, version = self.rule, self._store.record.version
        assert rule.accumulate is not None
        value = float(rule.accumulate(before, reward))
        if self._store.record.version != version:  # what the caller has mapped and planned is stale
            raise InvalidInputError("accumulate changed or closed the buffer, and must only compute")
        if not 0 < value + rule.bias < math.inf:
            raise InvalidInputError(
                f"reward: {reward} makes the base {value + rule.bias} "
                f"(accumulated {value} plus bias {rule.bias}), expected a positive one"
            )
        return value

    def plan_rewards(self, ids: np.ndarray, rewards: np.ndarray, tree: SumTree) -> Callable[[], None]:
        """The episodes with a new reward start again, as if their live steps had just been added."""
        keys = np.unique(keys_of(self._store, ids))
        keys = keys[keys >= 0]
        steps = steps_of(self._store, keys)
        values = np.empty(len(steps))
        if self.rule.accumulate:
            given = dict(zip(ids.reshape(-1).tolist(), rewards.reshape(-1).tolist(), strict=True))
            stored = self._states.live_rows.get(steps, fields=["reward"])["reward"].reshape(-1)
            value, is_start = 0.0, np.isin(steps, table_of(self._store, keys)["first_id"])
            for index, (step, reward) in enumerate(zip(steps.tolist(), stored.tolist(), strict=True)):
                before = self.rule.initial if is_start[index] else value
                values[index] = value = self._accumulate(before, given.get(step, reward))

        def begin_again() -> None:
            accumulated = id(values) if self.rule.accumulate else 0
            _begin_again(self._walk.address, tree.address, id(steps), len(steps), accumulated)

        return begin_again

    def after_draw(self, ids: np.ndarray, tree: SumTree) -> None:
        distinct = np.unique(ids)
        _advance(self._walk.address, tree.address, id(distinct), len(distinct))
