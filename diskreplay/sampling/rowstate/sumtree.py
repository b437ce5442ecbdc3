"""The sum-tree over all logs: its files, the top that joins their blocks, and what it takes masses from."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.sampling.batches.layout import not_live
from diskreplay.storage.column import Column
from diskreplay.storage.format.arrays import ArraySpec
from diskreplay.storage.format.ownership import TREE
from diskreplay.storage.format.records import MAX_LOGS
from diskreplay.storage.format.settings import Manifest
from diskreplay.storage.log.appender import Review
from diskreplay.storage.store import Store
from diskreplay.structs import Address

from . import tree_kernels
from .side_arrays import Kind, SideArrays
from .tree_kernels import BLOCK_ROWS, BLOCK_SHIFT, BLOCK_WORDS, FIRST_LEAF, MINIMA_WORD, ROOT_WORD


class MassSource(ABC):
    """A sampler's state, as the tree sees it."""

    settings: dict[str, Any]  # a tree on disk is used again only if it was made with the same
    keeps_minima = False
    arrays: SideArrays | None = None  # those of its own, which are flushed with the tree

    @abstractmethod
    def feed(self, tree: SumTree) -> None:
        """Put the masses of the new rows into the tree, and make it follow each log."""

    def review(self) -> Review | None:  # noqa: B027
        """A check that may refuse the rewards which the owner is about to add."""

    def prepare_draw(self, tree: SumTree) -> None:  # noqa: B027
        """Do what `feed` has left undone, as it may run on the thread that flushes."""

    def after_draw(self, ids: np.ndarray, tree: SumTree) -> None:  # noqa: B027
        """Change the state of rows that have been drawn."""

    def plan_rewards(self, ids: np.ndarray, rewards: np.ndarray, tree: SumTree) -> Callable[[], None]:
        """If its rule `follows_rewards`: check new rewards, and return what to do once they are stored."""
        raise NotImplementedError


def masses_in(blocks: np.ndarray) -> np.ndarray:
    """For each cell of the tree's array, the masses of its BLOCK_ROWS rows."""
    return blocks[:, ROOT_WORD + FIRST_LEAF :][:, :BLOCK_ROWS]


def _is_wrong(blocks: np.ndarray, _: np.ndarray, settings: Any) -> np.ndarray:
    sums, minima = blocks[:, ROOT_WORD:][:, : FIRST_LEAF + BLOCK_ROWS], blocks[:, MINIMA_WORD:]
    with np.errstate(all="ignore"):
        totals = sums[:, 1:].reshape(-1, FIRST_LEAF, 8).sum(axis=2)
        is_right = np.isclose(sums[:, :FIRST_LEAF], totals, rtol=1e-13, atol=0)
    if settings["keeps_minima"]:
        children = np.hstack([minima[:, 1:], masses_in(blocks)]).reshape(-1, FIRST_LEAF, 8)
        smallest = np.where(children > 0, children, np.inf).min(axis=2)
        is_right &= minima == np.where(smallest < np.inf, smallest, 0)
    return ~is_right.all(axis=1)


def tree_kind(settings: Manifest) -> Kind:
    """Only a tree that was closed cleanly is worth checking: any other is rebuilt."""
    return Kind(
        TREE,
        ArraySpec((BLOCK_WORDS,), "float64", max(settings.shifts["stamps"] - BLOCK_SHIFT, 0)),
        _is_wrong,
        "its sums do not add up",
        "get their masses again at the next draw",
        restarts=True,
        derived=True,
        block_shift=BLOCK_SHIFT,
    )


class Sums:
    """A tree whose blocks lie in a column for each log. `marks` is the address of those columns' Marks."""

    def __init__(self, store: Store, marks: Address, *, keeps_minima: bool) -> None:
        self._store, self.record = store, tree_kernels.Tree(store.address, marks, keeps_minima)
        self.address = self.record.address
        self._first_slots = np.zeros(MAX_LOGS, np.int64)
        self._blocks: list[tuple[int, int]] | None = None

    def _join_blocks(self, columns: list[Column]) -> None:
        """Build the top anew if the logs' live rows have come to lie in other blocks."""
        blocks = [
            (log.record.tail >> BLOCK_SHIFT, -(-log.record.head >> BLOCK_SHIFT)) for log in self._store.logs
        ]
        if blocks == self._blocks:
            return
        self._blocks = None
        slots: list[np.ndarray] = []
        for index, (first, stop) in enumerate(blocks):
            numbers = np.arange(first, stop)
            self._first_slots[index] = sum(map(len, slots)) - first
            addresses = columns[index].addresses(numbers) + 8 * ROOT_WORD
            slots.append(np.stack([addresses, np.full_like(numbers, index), numbers << BLOCK_SHIFT], axis=1))
        self._slots, record = np.concatenate(slots), self.record
        record.slots, record.slot_count = self._slots.ctypes.data, len(self._slots)
        record.first_slots = self._first_slots.ctypes.data
        record.top_depth = -(-max(len(self._slots) - 1, 0).bit_length() // 3)
        record.top_first_leaf = (8**record.top_depth - 1) // 7
        self._top = np.zeros((2, 8 * record.top_first_leaf + 1))
        record.top, record.top_minima = (nodes.ctypes.data for nodes in self._top)
        tree_kernels.rebuild_top(self.address)
        self._blocks = blocks

    @property
    def total(self) -> float:
        return self._top.item(0, 0)

    @property
    def smallest(self) -> float:
        """The smallest positive mass if minima are kept, and else 0."""
        return self._top.item(1, 0)

    def masses(self, ids: np.ndarray) -> np.ndarray:
        masses = np.empty(ids.shape)
        if (position := tree_kernels.read_masses(self.address, id(ids), ids.size, id(masses))) >= 0:
            raise not_live(ids.flat[position])
        return masses


class SumTree(Sums):
    """The masses of all live rows, which it takes from a sampler's state."""

    def __init__(self, store: Store, source: MassSource, *, owned: bool) -> None:
        self.source, settings = source, source.settings | {"keeps_minima": source.keeps_minima}
        self.arrays = SideArrays(store, tree_kind(store.manifest), settings, owned=owned)
        super().__init__(store, self.arrays.address, keeps_minima=source.keeps_minima)

    def catch_up(self) -> None:
        for log in self._store.logs:
            self.arrays.cover(log)
        self._join_blocks(self.arrays.columns)
        self.source.feed(self)

    def keep_journal(self) -> int:
        """From now on, note each change to the mass of a row that it has taken in. Returns their count."""
        if not self.record.journal:
            self._journal = np.empty(tree_kernels.JOURNAL_ROWS, np.int64)
            self.record.journal = self._journal.ctypes.data
        return self.record.changes
