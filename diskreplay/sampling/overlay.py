"""Values written back to a mutable field.

They lie over the values in the log, each with a checksum. One that a crash tore, or that was never
written, fails it, and the row reads as it was added.
"""

import numpy as np

from ..storage.arrays import ArraySpec
from ..storage.checksum import digest
from ..storage.native import copy, data_of, kernel, words
from ..storage.records import NO_ID, Address
from ..storage.rows import as_store, cell, live_row, log_of
from ..storage.schema import Leaf
from ..storage.store import Store
from .heaps import marks_of
from .sidecar import Sidecar

_WRITTEN = 1 << 32


def overlay_name(leaf: Leaf) -> str:
    return f"updates.{leaf.name}"


@kernel
def _transfer(
    store: Address, table: Address, ids: int, count: int, values: int, size: int, write: int
) -> int:
    """Copy between an array and the overlay. Returns how many ids were no longer live."""
    stale = 0
    for index in range(count):
        identifier, value = words(data_of(ids))[index], data_of(values) + index * size
        log = log_of(as_store(store), identifier)
        row = live_row(log, identifier)
        if row < 0:
            stale += identifier != NO_ID
            continue
        check = cell(marks_of(table, log).column, row)
        if write:
            copy(check + 8, value, size)
            words(check)[0] = digest(value, size, identifier) + _WRITTEN
        elif words(check)[0] and words(check)[0] == digest(check + 8, size, identifier) + _WRITTEN:
            copy(value, check + 8, size)
    return stale


class Overlay:
    def __init__(self, store: Store, leaf: Leaf, *, owned: bool) -> None:
        self._store, self._size = store, leaf.field.nbytes
        spec = ArraySpec((8 + self._size,), "uint8", store.manifest.shifts[f"fields/{leaf.name}"])
        self.sidecar = Sidecar(store, overlay_name(leaf), spec, None, owned=owned)

    def catch_up(self) -> None:
        for log in self._store.logs:
            marks = self.sidecar.cover(log)
            marks.head, marks.tail = log.record.head, log.record.tail

    def transfer(self, ids: np.ndarray, values: np.ndarray, *, write: bool) -> int:
        addresses = self._store.address, self.sidecar.address
        return _transfer(*addresses, id(ids), ids.size, id(values), self._size, int(write))
