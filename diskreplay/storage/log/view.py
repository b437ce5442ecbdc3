"""One writer's log, as a process sees it."""

import ctypes
from pathlib import Path

import numpy as np

from diskreplay.errors import DamagedError
from diskreplay.storage.column import Column, map_shard
from diskreplay.storage.format.records import (
    BAD_EPISODE,
    BAD_FORWARD,
    BLOBS,
    CURSOR_ROW,
    CURSOR_SEQUENCE,
    CURSOR_SESSION,
    CURSOR_SWAPS,
    FLOOR_NAMES,
    SERIAL_BITS,
    Counts,
    LeafRecord,
    LogRecord,
    StoreRecord,
)
from diskreplay.storage.format.settings import Manifest
from diskreplay.storage.format.state import (
    CURSOR_SPEC,
    State,
    cursor_path,
    read_cursor,
    read_state,
    writer_lock,
)
from diskreplay.system import files
from diskreplay.system.machine import usable_memory
from diskreplay.system.mapping import Access, Mapping

from . import bookkeeping
from .blob_array import BlobArray
from .checksum import checksum_errors

UNLIMITED = 1 << 62
DERIVED = ("forward", "episodes")
_NARROW_ROW_BYTES = 512
_MEMORY_BYTES = usable_memory()
# The fields of a LogRecord that hold an array's floor, its end and its room. Most have a row for each step.
_STEP_BOUNDS = ("floor", "head", "row_room")
_BOUNDS = {
    "keyframes": ("key_floor", "keyframes", "key_room"),
    "episodes": ("episode_floor", "episodes", "episode_room"),
    "discards": ("discard_floor", "discards", "discard_room"),
    BLOBS: ("blob_floor", "blob_cells", "blob_room"),
}


def extent(name: str, counts: Counts) -> tuple[int, int]:
    """The rows of an array that are still needed."""
    floor, stop, _ = _BOUNDS.get(name.partition("/")[0], _STEP_BOUNDS)
    return getattr(counts, floor), getattr(counts, stop)


def room_of(name: str) -> str:
    """The field of a LogRecord that bounds an array."""
    return _BOUNDS.get(name.partition("/")[0], _STEP_BOUNDS)[2]


def final_mark(name: str, state: State) -> int:
    """Below this row, an array is durable and will never change."""
    floor, stop = extent(name, state.counts)
    return max(floor, {"forward": state.final_rows, "episodes": state.final_episodes}.get(name, stop))


class Log:
    """The mapped columns and the counts of a log. It is empty until `follow` or `recover` is called.

    Given a `state`, it opens no file: the caller fills the columns with whatever is left of a damaged log.
    """

    def __init__(
        self,
        root: Path,
        manifest: Manifest,
        index: int,
        store: StoreRecord,
        access: Access,
        state: State | None = None,
    ) -> None:
        self._subfolder = Path.joinpath if state else files.subfolder
        self.index, self.folder = index, self._subfolder(root, f"{manifest.data}/log-{index}")
        self.cursor_mapping = (
            Mapping(self.folder, CURSOR_SPEC.data_bytes, Access.PRIVATE)
            if state
            else map_shard(cursor_path(self.folder), CURSOR_SPEC, access)
        )
        self.cursor = self.cursor_mapping.words(CURSOR_ROW)
        self._incoming, self._swaps = Counts(), self.cursor[CURSOR_SWAPS]
        self.record = LogRecord(
            index=index,
            capacity=manifest.capacity or UNLIMITED,
            store=store.address,
            cursor=self.cursor_mapping.address,
            incoming=self._incoming.address,
            session=self.cursor[CURSOR_SESSION],  # read first, so that any later change shows
            sequence=-1,
        )
        self.address = self.record.address
        self.columns: dict[str, Column] = {}
        self.blobs: BlobArray | None = None
        self.has_writer = access is Access.READ and writer_lock(self.folder).is_taken()
        self.state = state or read_state(self.folder)
        self.set_breaks(self.state.breaks)
        self.bind(manifest)

    def bind(self, manifest: Manifest) -> None:
        """Set up the columns, once the first write has fixed the fields."""
        if manifest.schema is None:
            return
        specs = manifest.arrays(self.index)
        narrow_bytes = sum(
            spec.row_bytes
            for name, spec in specs.items()
            if spec.row_bytes <= _NARROW_ROW_BYTES and room_of(name) == "row_room"
        )
        # Narrow columns that surely fit in memory are best read in large pieces; all else page by page.
        narrow_fits = narrow_bytes * (self.state.counts.head - self.state.counts.tail) < _MEMORY_BYTES // 4
        columns = {
            name: Column(
                self._subfolder(self.folder, name),
                spec,
                sparse_reads=spec.row_bytes > _NARROW_ROW_BYTES or not narrow_fits,
            )
            for name, spec in specs.items()
        }
        columns["links"].starts_blank = True  # without a cursor, repair finds the last row by its checksum
        leaves, record = manifest.schema.leaves, self.record
        self._leaves = (LeafRecord * len(leaves))()
        for leaf, entry in zip(leaves, self._leaves, strict=True):
            entry.column = columns[f"fields/{leaf.name}"].record.address
            entry.keyframes = columns[f"keyframes/{leaf.name}"].record.address if leaf.shared else 0
            entry.frame_bytes, entry.depth = leaf.frame_bytes, leaf.depth
            entry.outer, entry.inner = leaf.outer, leaf.frame_bytes // leaf.outer
        record.leaves, record.leaf_count = ctypes.addressof(self._leaves), len(leaves)
        record.depth = max((leaf.depth for leaf in leaves if leaf.shared), default=0)
        record.links, record.stamps, record.forward, record.episode_table, record.discard_table = (
            columns[name].record.address for name in ("links", "stamps", "forward", "episodes", "discards")
        )
        record.run = 1 << min(spec.shift for name, spec in specs.items() if room_of(name) == "row_room")
        self.columns, self.blobs = columns, BlobArray(self, columns, leaves) if BLOBS in columns else None

    def __len__(self) -> int:
        return self.record.head - self.record.tail - self.record.dead

    def counts(self) -> Counts:
        return Counts.from_buffer_copy(self.record)

    def set_counts(self, counts: Counts) -> None:
        if counts.head and not self.columns:
            raise DamagedError(cursor_path(self.folder), "it counts rows, but the buffer has no fields")
        ctypes.memmove(self.address, counts.address, ctypes.sizeof(Counts))

    def set_breaks(self, breaks: list[list[int]]) -> None:
        self.breaks = np.array(breaks, np.int64)
        self.record.breaks, self.record.break_count = self.breaks.ctypes.data, len(breaks)
        self.record.break_row, self.record.break_offset = breaks[-1]

    def serial_of(self, row: int) -> int:
        return int(self.ids_of(row)) - (self.index << SERIAL_BITS)

    def ids_of(self, rows: np.ndarray | int) -> np.ndarray:
        breaks = np.maximum(np.searchsorted(self.breaks[:, 0], rows, "right") - 1, 0)
        return (self.index << SERIAL_BITS) + rows + self.breaks[breaks, 1]

    def first_row_from(self, serial: int) -> int:
        rows, offsets = self.breaks.T
        return int(np.clip(np.maximum(serial - offsets, rows).min(), 0, self.record.head))

    def follow(self) -> None:
        """Start from what a live writer has published."""
        counts, _ = read_cursor(self.folder)
        if counts is None:
            raise DamagedError(cursor_path(self.folder), "its checksum does not match")
        self._map_published(counts, counts)
        self.set_counts(counts)
        ctypes.memmove(self._incoming.address, counts.address, ctypes.sizeof(Counts))
        self.record.following = 1

    def _map_published(self, mapped: Counts, published: Counts) -> None:
        rooms: dict[str, int] = {}
        for name, column in self.columns.items():
            start, stop = extent(name, mapped)[0], extent(name, published)[1]
            column.cover(start, stop, Access.READ)
            room = column.reach(stop)
            rooms[room_of(name)] = min(room, rooms.get(room_of(name), room))
        for name, room in rooms.items():
            setattr(self.record, name, room)

    def keeps_up(self) -> bool:
        """Map the shards that the writer has moved on to. Returns False if the log must be loaded anew."""
        record, incoming = self.record, self._incoming
        if self.cursor[CURSOR_SESSION] != record.session:
            return False
        if not record.following or self.cursor[CURSOR_SEQUENCE] == record.sequence:
            return True
        if not self.columns or not record.floor <= incoming.tail <= incoming.head >= record.head:
            return False
        try:
            self._map_published(record, incoming)
        except DamagedError:  # evicted before this view got there
            return False
        return True

    def recover(self, access: Access, claimed: Counts | None = None) -> None:
        """Start from the last flush, and add the whole rows that follow it. Every episode then ends.

        With PRIVATE access, the derived columns are mended in memory and the files stay as they are.
        `claimed` bounds the rows in place of the cursor.
        """
        state, record = self.state, self.record
        self.set_counts(state.counts)
        for name, column in self.columns.items():
            start, stop = extent(name, record)
            boundary = final_mark(name, state) >> column.spec.shift << column.spec.shift
            column.cover(start, boundary, Access.PRIVATE if name in DERIVED else Access.READ)
            column.cover(max(start, boundary), stop, self._access_to(name, access))
        if not state.clean and self.columns:
            self._replay(access, claimed or read_cursor(self.folder)[0])
        self.end_all_episodes()

    def end_all_episodes(self) -> None:
        record = self.record
        record.cut += record.open_episodes
        record.open, record.open_episodes, record.closed = 0, 0, record.episodes

    @staticmethod
    def _access_to(name: str, access: Access) -> Access:
        return access if access is Access.WRITE or name in DERIVED else Access.READ

    def _replay(self, access: Access, claimed: Counts | None) -> None:
        state, record = self.state, self.record
        if claimed is None or claimed.head < record.head:
            claimed = state.counts
        claimed = Counts.from_buffer_copy(claimed)
        claimed.discards = max(claimed.discards, state.dropped_to)
        stops = {"key_room": UNLIMITED}
        for name, column in self.columns.items():
            start, stop = extent(name, record)[1], extent(name, claimed)[1]
            reached = column.cover_present(start, max(start, stop), self._access_to(name, access))
            if name not in DERIVED:
                stops[room_of(name)] = min(reached, stops.get(room_of(name), reached))
        if stops["discard_room"] < claimed.discards:  # rows after a lost discard would bring its episode back
            stops["row_room"] = record.head
        head = checksum_errors(self.address, record.head, stops["row_room"], stops["key_room"], 0)
        if self.blobs:
            head = self.blobs.first_broken_row(record.head, head, stops["key_room"], stops["blob_room"])
        record.episode_room = min(
            max(claimed.episodes, record.episodes), record.episodes + head - record.head
        )
        for name, stop in zip(DERIVED, (head, record.episode_room), strict=True):
            if access is Access.WRITE:
                self.columns[name].reserve(final_mark(name, state), stop, ahead=False)
            else:
                self.columns[name].cover_in_memory(final_mark(name, state), stop)
        open_rows = set(state.open_rows)
        for row in state.last_rows:
            bookkeeping.rewind_row(self.address, row, int(row in open_rows))
        bookkeeping.replay(self.address, head, stops["key_room"], stops["discard_room"])
        if record.discards < state.dropped_to:  # a drop syncs its entries, so no power cut has lost them
            path = self.columns["discards"].path_of_row(record.discards)
            raise DamagedError(path, f"its entry {record.discards}, of a dropped episode, is lost")
        if self.blobs:
            self.blobs.take_in_rows(state.counts.head)
        if claimed.head == record.head:
            bookkeeping.evict_to(self.address, claimed.tail)  # what it evicted for the sake of other writers

    def raise_floors(self) -> None:
        """Find out what is no longer needed."""
        if self.record.following:
            if self._incoming.head == self.record.head:
                for name in FLOOR_NAMES:
                    setattr(self.record, name, max(getattr(self.record, name), getattr(self._incoming, name)))
        elif self.columns:
            bookkeeping.raise_floors(self.address)
            if self.blobs:
                self.blobs.raise_floor()

    def follow_swaps(self) -> None:
        """Let go of the shards that a live writer has thinned. Refresh the store before reading again."""
        if self.record.following and (swaps := self.cursor[CURSOR_SWAPS]) != self._swaps:
            self._swaps = swaps
            for column in self.columns.values():
                column.follow_swaps()

    def has_unneeded_shards(self) -> bool:
        return any(
            column.has_shards_below(extent(name, self.record)[0]) for name, column in self.columns.items()
        )

    def release(self) -> list[Mapping]:
        """Hand over the mappings below the floors."""
        return [
            mapping
            for name, column in self.columns.items()
            for mapping in column.release(extent(name, self.record)[0])
        ]

    def damage(self, fault: int, row: int) -> DamagedError:
        name = {BAD_FORWARD: "forward", BAD_EPISODE: "episodes"}.get(fault, "links")
        return DamagedError(self.columns[name].path_of_row(row), f"its entry {row} points outside the log")
