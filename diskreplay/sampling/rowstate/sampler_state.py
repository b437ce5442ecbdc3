"""The state of a user's sampler: a few numbers for each row, and a function from them to the row's mass."""

import math
import re
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInputError
from diskreplay.jit.compiling import kernel
from diskreplay.jit.operations import data_of, doubles, words
from diskreplay.sampling.batches.layout import not_live
from diskreplay.storage.encodings.inputs import as_array
from diskreplay.storage.log.lookup import as_log, as_store, id_of, is_discarded, live_row, log_of
from diskreplay.storage.schema import Field
from diskreplay.structs import Address

from .follower import RowStates, StateRule
from .sumtree import MassSource, SumTree
from .tree_kernels import as_tree, first_new_row, follow, put_mass, set_mass

_PIECE_ROWS = 1 << 16


@dataclass(frozen=True)
class RowState(StateRule):
    """What a sampler of your own keeps on disk for each step. Make it the sampler's `row_state`.

    Args:
        name: What the folder keeps it under: up to 64 of a-z, 0-9, "-" and "_".
        initial: A step's state until it is first set: a number or an array of `shape`, or a function
            `(rows, ids)` that returns the states of these steps.
        mass: A function from the states of k steps, as an array `(k, *shape)`, to their k masses, by which
            `rows.proportional` draws. By default every mass is 1.
        shape: Of one step's state, which is float64. The default is one number.

    Raises:
        InvalidInputError: The name or shape is not allowed, or `mass` is not a function.
    """

    name: str
    initial: Any = 0.0
    mass: Callable[[np.ndarray], Any] | None = None
    shape: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not re.fullmatch(r"[a-z0-9_-]{1,64}", self.name):
            raise InvalidInputError(f"name: got {self.name!r:.80}, expected 1 to 64 of a-z, 0-9, - and _")
        if self.mass is not None and not callable(self.mass):
            raise InvalidInputError(f"mass: got {self.mass!r:.80}, expected a function or None")
        object.__setattr__(self, "shape", Field(self.shape).shape)
        if None in self.shape:
            raise InvalidInputError(f"shape: got {self.shape}, expected fixed sizes")
        if not callable(self.initial):  # as a list, so that two of these can be compared
            object.__setattr__(self, "initial", _numbers("initial", self.initial, self.shape).tolist())

    def attach(self, states: RowStates) -> SamplerState:
        return SamplerState(states, self)


def _numbers(name: str, values: Any, *shapes: tuple[int, ...]) -> np.ndarray:
    """A float64 array of the first shape, from one number or from an array of any of the shapes."""
    array = as_array(name, values)
    if array.dtype.kind not in "biuf" or array.shape not in (*shapes, ()):
        raise InvalidInputError(f"{name}: got {array.dtype} {array.shape}, expected real numbers {shapes[0]}")
    return np.array(np.broadcast_to(array, shapes[0]), np.float64, order="C")


@kernel
def _follow(tree_address: Address, log_address: Address) -> None:
    tree, log = as_tree(tree_address), as_log(log_address)
    for row in range(first_new_row(tree, log), log.head):
        put_mass(tree, log, row, 0.0)
    follow(tree, log)


@kernel
def _list_live(log_address: Address, start: int, stop: int, ids: int) -> int:
    log, count = as_log(log_address), 0
    for row in range(start, stop):
        words(data_of(ids))[count] = id_of(log, row)
        count += not is_discarded(log, row)
    return count


@kernel
def _set_masses(address: Address, ids: int, masses: int, count: int) -> None:
    tree = as_tree(address)
    for index in range(count):
        log = log_of(as_store(tree.store), words(data_of(ids))[index])
        row = live_row(log, words(data_of(ids))[index])
        if row >= 0:
            set_mass(tree, log, row, doubles(data_of(masses))[index])


class SamplerState(MassSource):
    """The user's functions run only within the user's own calls, and never on the thread that flushes."""

    def __init__(self, states: RowStates, rule: RowState) -> None:
        self._states, self._rule = states, rule
        self._overlay = states.overlay(f"state.{rule.name}", 8 * math.prod(rule.shape), copies=2)
        self.settings = {"run": uuid.uuid4().hex}  # another run's `mass` may differ, so its tree is no use
        self._weighed: dict[int, int] = {}  # for each log, the row from which on the masses are still 0

    def feed(self, tree: SumTree) -> None:
        for log in self._states.store.logs:
            _follow(tree.address, log.address)

    def prepare_draw(self, tree: SumTree) -> None:
        for log in self._states.store.logs:
            head = log.record.head
            for start in range(max(self._weighed.get(log.index, 0), log.record.tail), head, _PIECE_ROWS):
                ids = np.empty(min(head - start, _PIECE_ROWS), np.int64)
                stop = start + len(ids)
                if len(ids := ids[: _list_live(log.address, start, stop, id(ids))]):
                    masses = self._masses(self.read(ids))
                    _set_masses(tree.address, id(ids), id(masses), len(ids))
                self._weighed[log.index] = stop

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        record = self._states.store.record
        version, result = record.version, function(*arguments)
        if record.version != version:  # the tree's maps may be stale
            raise InvalidInputError("initial or mass used the buffer itself, and must use only its arguments")
        return result

    def _masses(self, values: np.ndarray) -> np.ndarray:
        masses = self._call(self._rule.mass, values.copy()) if self._rule.mass else 1.0
        masses = _numbers("mass", masses, (len(values),))
        if (wrong := ~((masses >= 0) & (masses < np.inf))).any():
            raise InvalidInputError(
                f"mass: got {masses[wrong][0]} for the state {values[wrong][0]}, "
                "expected finite and not negative"
            )
        return masses

    def read(self, ids: np.ndarray) -> np.ndarray:
        rule, rows = self._rule, self._states.live_rows
        if not (is_live := rows.drawable(ids)).all():
            raise not_live(ids[~is_live].flat[0])
        values = np.empty((*ids.shape, *rule.shape))
        is_unset = ~self._overlay.read(ids, values)
        if count := np.count_nonzero(is_unset):
            initial = rule.initial
            if callable(initial):
                initial = self._call(initial, rows, ids[is_unset])
            values[is_unset] = _numbers("initial", initial, (int(count), *rule.shape), rule.shape)
        return values

    def write(self, ids: np.ndarray, values: Any, tree: SumTree) -> None:
        shape = self._rule.shape
        values = _numbers("state", values, ids.shape + shape, shape).reshape(-1, *shape)
        if ids.size:
            masses = self._masses(values)
            plan, stale = self._overlay.plan(ids)
            self._overlay.write(ids, plan, values)
            _set_masses(tree.address, id(ids), id(masses), ids.size)
            self._states.tally.stale_updates += stale
