"""Raw priorities, and the masses made from them.

A cell of zero bits is unset, so a priority of 0 is stored as -0.0.
"""

import math
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInputError
from diskreplay.jit.compiling import helper, kernel
from diskreplay.jit.operations import LOCAL_WORDS, data_of, doubles, local, prefetch, singles, viewer, words
from diskreplay.sampling.batches.layout import not_live
from diskreplay.storage.encodings.inputs import as_array
from diskreplay.storage.format.records import BAD_STATE, NO_ID, SERIAL_BITS, Tally
from diskreplay.storage.format.settings import Manifest
from diskreplay.storage.log.lookup import (
    as_column,
    as_log,
    as_store,
    cell,
    fault,
    id_of,
    live_row,
    log_of,
    row_of,
)
from diskreplay.storage.log.view import Log
from diskreplay.storage.store import Store
from diskreplay.structs import Address

from .side_arrays import Kind, SideArrays, marks_of, row_spec
from .sumtree import MassSource, SumTree
from .tree_kernels import as_tree, first_new_row, follow, mend_rows, prefetch_mass, put_mass

PRIORITIES = "priorities"
as_tally = viewer(Tally)
_ACCEPTED, _BAD_VALUE = -1, -2
_NO_TREE = 0, (1.0, 0.0)


@helper
def _store(address: Address, priority: float, tally: Tally) -> None:
    tally.max_priority = max(tally.max_priority, priority)
    doubles(address)[0] = priority if priority > 0 else -0.0


@kernel
def _admit(table: Address, log_address: Address, tally_address: Address, newest: int, count: int) -> None:
    """Give new rows their writer's priority, or else the largest so far. `newest` has the last `count`."""
    log, tally = as_log(log_address), as_tally(tally_address)
    marks, has_given = marks_of(table, log), as_column(log.stamps).row_bytes > 8
    for row in range(marks.head, log.head):
        address = cell(marks.column, row)
        priority = doubles(cell(log.stamps, row))[1] if has_given else -1.0
        if row >= log.head - count:
            priority = doubles(data_of(newest))[row - (log.head - count)]
        is_kept = row < marks.fresh and words(address)[0] != 0
        if is_kept:
            priority = doubles(address)[0]
        elif priority < 0:
            priority = tally.max_priority
        if not 0 <= priority < math.inf:
            if row < log.tail:  # `repair` does not look at evicted rows, so they must not stop anything
                continue
            fault(log, BAD_STATE, row)
            return
        tally.max_priority = max(tally.max_priority, priority)
        if not is_kept:
            _store(address, priority, tally)
    marks.head, marks.tail = log.head, log.tail


@kernel
def _feed(table: Address, tree_address: Address, log_address: Address, alpha: float, epsilon: float) -> None:
    tree, log = as_tree(tree_address), as_log(log_address)
    column, known, mass = marks_of(table, log).column, -1.0, 0.0
    for row in range(first_new_row(tree, log), log.head):
        priority = doubles(cell(column, row))[0]
        if priority != known:  # new rows mostly share one
            known, mass = priority, (priority + epsilon) ** alpha
        put_mass(tree, log, row, mass)
    follow(tree, log)


@helper
def _float_at(values: Address, index: int, value_bytes: int) -> float:
    return singles(values)[index] if value_bytes == 4 else doubles(values)[index]


@kernel
def _update(
    store_address: Address,
    table: Address,
    tree: Address,
    alpha: float,
    epsilon: float,
    tally_address: Address,
    ids: int,
    values: int,
    value_bytes: int,
    count: int,
) -> int:
    """Returns _ACCEPTED, _BAD_VALUE, or the position of an id that was never given out."""
    store, tally, logs, rows = as_store(store_address), as_tally(tally_address), local(), local()
    identifiers, given = words(data_of(ids)), data_of(values)
    for index in range(count):
        if not 0 <= _float_at(given, index, value_bytes) < math.inf:
            return _BAD_VALUE
        log = log_of(store, identifiers[index])
        is_foreign = identifiers[index] >> SERIAL_BITS != log.index and identifiers[index] != NO_ID
        if is_foreign or (log.owned and identifiers[index] >= id_of(log, log.head)):
            return index
    for start in range(0, count, LOCAL_WORDS):
        live, cells, priorities = 0, words(local()), doubles(local())
        for index in range(start, min(start + LOCAL_WORDS, count)):
            log = log_of(store, identifiers[index])
            row = live_row(log, identifiers[index])
            if row < 0:
                tally.stale_updates += identifiers[index] != NO_ID
                continue
            words(logs)[live], words(rows)[live] = words(store.logs)[log.index], row
            priorities[live] = _float_at(given, index, value_bytes)
            cells[live] = cell(marks_of(table, log).column, row)
            prefetch(cells[live])
            if tree:
                prefetch_mass(as_tree(tree), log, row)
            live += 1
        if tree:
            for index in range(live):
                mass = (priorities[index] + epsilon) ** alpha
                put_mass(as_tree(tree), as_log(words(logs)[index]), words(rows)[index], mass)
            mend_rows(as_tree(tree), logs, rows, live)
        for index in range(live):  # last, when their cells have come from memory
            _store(cells[index], priorities[index], tally)
    return _ACCEPTED


@kernel
def _read(store: Address, table: Address, ids: int, count: int, priorities: int) -> int:
    """Returns the position of an id that is not live, or -1."""
    for index in range(count):
        identifier = words(data_of(ids))[index]
        log = log_of(as_store(store), identifier)
        row = row_of(log, identifier)
        if row < 0:
            return index
        priority = doubles(cell(marks_of(table, log).column, row))[0]
        if not 0 <= priority < math.inf:
            fault(log, BAD_STATE, row)
        doubles(data_of(priorities))[index] = abs(priority)
    return -1


def as_priorities(values: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A caller's priorities as float64 of this shape. One number stands for all."""
    if type(values) is not np.ndarray or values.dtype.kind != "f":
        values = as_array("priorities", values)
    if values.dtype.kind == "c" or values.shape not in (shape, (*shape, 1), ()):
        raise InvalidInputError(
            f"priorities: got {values.dtype} {values.shape}, expected real numbers {shape}"
        )
    return np.asarray(values, np.float64, order="C") if values.ndim else np.full(shape, values, np.float64)


def check_priorities(values: np.ndarray) -> None:
    bad = np.flatnonzero(~((values >= 0) & (values < np.inf)))
    if len(bad):
        entries = ", ".join(f"{values.flat[position]} at {position}" for position in bad[:8])
        raise InvalidInputError(
            f"priorities: got {entries}{', ...' * (len(bad) > 8)}, expected finite and not negative"
        )


def priority_kind(settings: Manifest) -> Kind:
    return Kind(
        PRIORITIES,
        row_spec(settings, ()),
        lambda cells, *_: ~((cells >= 0) & (cells < math.inf)),
        "a priority is out of range",
        "get the largest priority",
    )


class Priorities:
    def __init__(self, store: Store, tally: Tally, *, owned: bool) -> None:
        self._store, self._tally, self._tally_address = store, tally, tally.address
        self.arrays = SideArrays(store, priority_kind(store.manifest), owned=owned)

    def catch_up(self) -> None:
        for log in self._store.logs:
            self.arrays.cover(log)
            _admit(self.arrays.address, log.address, self._tally_address, 0, 0)

    def give(self, log: Log, values: np.ndarray) -> None:
        self.arrays.cover(log)
        _admit(self.arrays.address, log.address, self._tally_address, id(values), len(values))

    def update(self, ids: np.ndarray, values: np.ndarray, tree: SumTree | None) -> None:
        """The values are float32 or float64. The tree is kept up to date if its masses are made from them."""
        masses = tree.source if tree else None
        summed, (alpha, epsilon) = (
            (tree.address, masses.powers) if tree and type(masses) is PriorityMasses else _NO_TREE
        )
        store, table, tally = self._store.address, self.arrays.address, self._tally_address
        outcome = _update(
            store, table, summed, alpha, epsilon, tally, id(ids), id(values), values.itemsize, ids.size
        )
        if outcome == _BAD_VALUE:
            check_priorities(values)
        elif outcome != _ACCEPTED:
            raise InvalidInputError(f"ids: got {ids.flat[outcome]}, which this buffer never gave out")

    def read(self, ids: np.ndarray) -> np.ndarray:
        priorities = np.empty(ids.shape)
        position = _read(self._store.address, self.arrays.address, id(ids), ids.size, id(priorities))
        self._store.raise_fault()
        if position >= 0:
            raise not_live(ids.flat[position])
        return priorities


class PriorityMasses(MassSource):
    """A mass is (priority + epsilon) ** alpha."""

    def __init__(self, priorities: Priorities, alpha: float, epsilon: float, keeps_minima: bool) -> None:
        self._arrays, self.powers, self.keeps_minima = priorities.arrays, (alpha, epsilon), keeps_minima
        self.settings = {"kind": 0, "exponent": alpha, "offset": epsilon, "states": None}  # as in format 1

    def feed(self, tree: SumTree) -> None:
        for log in self._arrays.store.logs:
            _feed(self._arrays.address, tree.address, log.address, *self.powers)
