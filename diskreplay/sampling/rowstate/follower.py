"""A handle's row states: each is set up when it is first needed, and then kept in step with the logs."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import DamagedError, InvalidInputError
from diskreplay.nested import KeyPath
from diskreplay.storage.column import Column
from diskreplay.storage.format import documents
from diskreplay.storage.format.arrays import METADATA
from diskreplay.storage.format.ownership import TREE
from diskreplay.storage.format.records import BAD_STATE, BAD_TREE, Tally
from diskreplay.storage.format.state import read_cursor
from diskreplay.storage.log.appender import Review
from diskreplay.storage.log.view import UNLIMITED, Log
from diskreplay.storage.schema import MAX_LEAVES, Schema
from diskreplay.storage.store import Follower, Store
from diskreplay.storage.writing_store import WritableStore
from diskreplay.system import files

from .overlays import Overlay
from .priorities import PRIORITIES, Priorities, PriorityMasses
from .side_arrays import MARKERS, SideArrays, remove_state, state_folder
from .sumtree import MassSource, SumTree
from .updates import check_rewritable, overlay_sizes, overlays_of


class StateRule(ABC):
    """What a sampler keeps for each row, and how that becomes the row's mass."""

    follows_rewards = False

    @property
    def reviews_rewards(self) -> bool:
        """Whether its source may refuse a reward."""
        return False

    @abstractmethod
    def attach(self, states: RowStates) -> MassSource:
        """Open the state in a buffer that has fields."""

    def check(self, schema: Schema, sampler: str) -> None:  # noqa: B027
        """Refuse fields that this state cannot be made from."""


@dataclass(frozen=True)
class PriorityRule(StateRule):
    alpha: float = 1.0
    epsilon: float = 0.0
    keeps_minima: bool = False

    def attach(self, states: RowStates) -> MassSource:
        return PriorityMasses(states.attach_priorities(), self.alpha, self.epsilon, self.keeps_minima)


class RowStates(Follower):
    """It follows the logs lazily, so adding pays nothing for it until the next draw or flush."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.owned = isinstance(store, WritableStore) and store.name is None
        self.tally = store.writer.tally if isinstance(store, WritableStore) else Tally()
        self.on_reset: Callable[[], None] = lambda: None
        self.live_rows: Any = None  # the `Rows` that a user's function is given
        self.rule: StateRule | None = None
        self.reset()
        store.follower = self

    def reset(self) -> None:
        self._priorities: Priorities | None = None
        self._overlays: dict[str, Overlay] = {}
        self._drop_tree()
        self.notice_overlays()

    def notice_overlays(self) -> None:
        self.rewritten: dict[KeyPath, list[Overlay]] = {}  # by the field, as of the last `catch_up`
        self._knows_overlays, self._version = False, -1
        self.store.watch = None if self.owned else self._watch_overlays
        self.on_reset()

    def _watch_overlays(self) -> None:
        """Map the rewritten values that the owner has made room for."""
        if not self._knows_overlays and self.store.manifest.schema:
            self._attach_overlays()
        if not self.rewritten:
            self.store.watch = None
        for overlays in self.rewritten.values():
            for overlay in overlays:
                overlay.catch_up(evicts=False)

    def _drop_tree(self) -> None:
        self._tree: SumTree | None = None
        # The store's versions as of which the states have caught up, and the tree is ready for a draw.
        self._version = self._drawable_version = -1
        self._resumed = False

    def use(self, rule: StateRule | None) -> None:
        """Switch to the state that another sampler needs."""
        if rule != self.rule:
            if self._tree is not None and isinstance(self.store, WritableStore):
                self.store.flush()  # no flush may be left at work on files that are about to go
            self._drop_tree()
            self.rule = rule

    def try_out(self) -> None:
        """Set up a new sampler's state now, so that it cannot fail every later flush."""
        if self._tree is None and self.rule:
            try:
                self.catch_up()
            except BaseException:
                self._drop_tree()
                raise

    def _resume(self) -> None:
        """The owner looks after whatever is on disk, whether or not this run's sampler needs it."""
        self.store.check_in_place()
        if self.rule is None:
            remove_state(self.store, TREE)  # it would go stale
        else:
            self._attach_tree()
        if state_folder(self.store, PRIORITIES).exists():
            self.attach_priorities()
        self._resumed = True

    def catch_up(self) -> None:
        store = self.store
        if self._version == store.record.version or store.manifest.schema is None:
            return
        if not self._knows_overlays:
            self._attach_overlays()
        if self.owned and not self._resumed:
            with files.storage_errors(store.root):
                self._resume()
        if self._priorities is not None:
            self._priorities.catch_up()
        if store.record.fault:
            store.raise_fault()
        if self._tree is not None:
            self._tree.catch_up()
        for overlay in self._overlays.values():  # last, as markers need the rewards of rows just evicted
            overlay.catch_up()
        self._version = store.record.version

    def attach_priorities(self) -> Priorities:
        if self._priorities is None:
            if not self.owned:
                log = self.store.logs[0]
                largest = read_cursor(log.folder)[1].max_priority
                self.tally.max_priority = max(log.state.max_priority, largest if largest < np.inf else 0)
            with files.storage_errors(self.store.root):
                self._priorities, self._version = Priorities(self.store, self.tally, owned=self.owned), -1
        return self._priorities

    def _attach_tree(self) -> SumTree:
        if self._tree is None:
            with files.storage_errors(self.store.root):
                source = (self.rule or PriorityRule()).attach(self)
                self._tree, self._version = SumTree(self.store, source, owned=self.owned), -1
        return self._tree

    def _attach_overlays(self) -> None:
        """The owner looks after all that there are. Any other handle needs only those of fields."""
        store, schema = self.store, self.store.manifest.whole_schema()
        assert schema is not None
        sizes, rewritten = overlay_sizes(store.manifest), defaultdict(list)
        leaves = {name: leaf for leaf in schema.leaves for name in overlays_of(leaf)}
        with files.storage_errors(store.root):
            for name, size in sizes.items():
                is_listed = name in store.manifest.overlays
                if (is_listed or state_folder(store, name).exists()) and (self.owned or name in leaves):
                    if name not in self._overlays:
                        self._overlays[name] = Overlay(store, name, size, owned=self.owned, private=False)
                    self._overlays[name].open_copies(size.copies)
        for name, leaf in leaves.items():
            if overlay := self._overlays.get(name):
                with documents.parsing(store.root / METADATA):
                    check_rewritable(leaf)
                    expected = overlays_of(leaf)[name]  # kernels copy this many bytes into a batch
                    documents.whole(overlay.size.value_bytes, expected, expected)
                rewritten[leaf.path].append(overlay)
        self.rewritten, self._knows_overlays = dict(rewritten), True

    def overlay(self, name: str, value_bytes: int, *, copies: int) -> Overlay:
        """One to write to. If it is new, it gets `copies`: with two, no later write fails on a full disk.

        Unless this is the owner, it is a private copy.
        """
        store, overlay = self.store, self._overlays.get(name)
        size = overlay.size if overlay else overlay_sizes(store.manifest).get(name)
        if size and size.value_bytes != value_bytes:
            raise InvalidInputError(
                f"{name}: got {value_bytes} bytes for each step, but {store.root} has {size.value_bytes} "
                "under that name; choose another"
            )
        if overlay is None:
            if len(self._overlays) >= MAX_LEAVES:
                raise InvalidInputError(
                    f"{name}: the limit is {MAX_LEAVES} rewritten fields and samplers' states"
                )
            size = (size or store.manifest.new_overlay(value_bytes))._replace(copies=0)
            with files.storage_errors(store.root):
                overlay = Overlay(store, name, size, owned=self.owned, private=True)
                while self.owned and len(overlay.copies) < copies:
                    overlay.add_copy()
                    self._overlays[name] = overlay  # the manifest lists it now, even if the next copy fails
            self._overlays[name], self._version = overlay, -1
        return overlay

    def field_overlay(self, path: KeyPath, value_bytes: int) -> Overlay:
        """The owner's overlay for a field that it is about to rewrite with values of up to this size."""
        self.catch_up()
        if path not in self.rewritten or self.rewritten[path][-1].size.value_bytes < value_bytes:
            schema = self.store.manifest.whole_schema()
            assert schema is not None
            leaf = schema.leaves[schema.leaf_index[path]]
            name, size = next(each for each in overlays_of(leaf).items() if each[1] >= value_bytes)
            try:
                self.overlay(name, size, copies=1 + leaf.field.mutable)
            finally:
                self.notice_overlays()
            self.catch_up()
        return self.rewritten[path][-1]

    def overlays_to_read(self) -> dict[KeyPath, list[Overlay]]:
        """The overlays of fields, ready for any live row."""
        if self.rewritten or not self._knows_overlays:
            self.catch_up()
        return self.rewritten

    def plan_rewards(self, ids: np.ndarray, rewards: np.ndarray) -> Callable[[], None]:
        """Call before rewards are rewritten, which the sampler may refuse, and call the result afterwards."""
        if self.rule and self.rule.follows_rewards:
            tree = self.tree()
            return tree.source.plan_rewards(ids, rewards, tree)
        remove_state(self.store, MARKERS)  # they start again when a sampler next needs them
        return lambda: None

    def priorities(self) -> Priorities:
        priorities = self._priorities or self.attach_priorities()
        self.catch_up()
        return priorities

    def tree(self) -> SumTree:
        """The sampler's tree or, if it keeps no state, one of the raw priorities."""
        tree = self._tree
        if tree is None:
            self.catch_up()
            tree = self._attach_tree()
        if self._drawable_version != self.store.record.version:
            self.catch_up()
            tree.source.prepare_draw(tree)
            self._drawable_version = self._version
        return tree

    @property
    def has_priorities(self) -> bool:
        """Whether any may have been stored: named writers keep theirs in their logs."""
        stored = self._priorities is not None or state_folder(self.store, PRIORITIES).exists()
        return stored or any(map(len, self.store.logs[1:]))

    def read_priorities(self, ids: np.ndarray) -> np.ndarray:
        """Those of live ids. Where none are stored, it makes no files for them."""
        return self.priorities().read(ids) if ids.size and self.has_priorities else np.ones(ids.shape)

    def update_priorities(self, ids: np.ndarray, values: np.ndarray) -> None:
        self.priorities().update(ids, values, self._tree)

    def give_priorities(self, count: int, values: np.ndarray) -> None:
        """Set the priorities of the rows that the owner has just added."""
        self.attach_priorities().give(self.store.logs[0], values[:count])

    def review(self) -> Review | None:
        """A check of new rewards, if the sampler can refuse any."""
        if not (self.owned and self.rule and self.rule.reviews_rewards):
            return None
        return self.tree().source.review()

    def _arrays(self) -> list[SideArrays]:
        copies = [arrays for overlay in self._overlays.values() for arrays in overlay.copies]
        parts = (self._priorities, self._tree and self._tree.source, self._tree)
        return copies + [part.arrays for part in parts if part and part.arrays]

    def columns(self) -> list[Column]:
        return [column for arrays in self._arrays() for column in arrays.columns]

    def reserve(self, log: Log, stop: int) -> int:
        owned = self._arrays() if self.owned else []
        return min((arrays.cover(log, stop).room for arrays in owned), default=UNLIMITED)

    def prepare_flush(self, sync: bool, closing: bool) -> list[Callable[[], None]]:
        if not self.owned:
            return []
        jobs = [arrays.prepare_flush(sync, closing) for arrays in self._arrays()]
        return jobs + [overlay.end_epoch() for overlay in self._overlays.values() if sync]

    def damage(self, fault: int, log: int, row: int) -> DamagedError | None:
        if fault == BAD_TREE:
            return DamagedError(state_folder(self.store, TREE), "its sums are not numbers")
        return self.attach_priorities().arrays.damage(log, row) if fault == BAD_STATE else None
