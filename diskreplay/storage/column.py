"""An array as the kernels see it: a table of mapped shards."""

import ctypes
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from diskreplay.errors import DamagedError
from diskreplay.system import batched_calls, files
from diskreplay.system.linux.spares import Spares
from diskreplay.system.mapping import CAN_REPLACE_MAPPED, HUGE_PAGE, PAGE, Access, Advice, Mapping

from .format.arrays import METADATA, ArraySpec
from .format.ownership import check_free, is_shard
from .format.records import ColumnRecord

_BYTES_CONTENT = bytes.__basicsize__ - 1
_MAX_MAPS = 1 << 16  # Linux allows a process about this many
Prefault = Callable[[Mapping, int, int], None]  # is told of each range of bytes reserved


def _enter(table: ctypes.Array[ctypes.c_int64], shard: int, mapping: Mapping) -> None:
    slots = len(table) // 3
    slot = shard % slots
    table[slot], table[slots + slot], table[2 * slots + slot] = (
        mapping.address,
        id(mapping.name) + _BYTES_CONTENT,
        mapping.inode,
    )


def map_shard(path: Path | bytes, spec: ArraySpec, access: Access, rows: int | None = None) -> Mapping:
    """Map a shard that has room for at least `rows` rows, by default a whole shard's.

    One that is to be written gets its index again, if a power cut has lost that.
    """
    is_written = access is Access.WRITE
    descriptor, status = (
        files.open_to_overwrite(path) if is_written else files.open_regular(path, os.O_RDONLY)
    )
    try:
        room = spec.check_size(status, path, rows)
        if is_written and room == 1 << spec.shift and not spec.has_index(descriptor):
            spec.format(descriptor)
        return Mapping(path, room * spec.row_bytes, access, descriptor, status.st_ino)
    finally:
        os.close(descriptor)


class Column:
    """The mapped shards of one array, which form a range that slides upwards."""

    def __init__(self, folder: Path, spec: ArraySpec, *, sparse_reads: bool = False) -> None:
        self.folder = folder
        self.spec = spec
        self._shards: dict[int, Mapping] = {}
        self._prefix = os.fsencode(folder) + b"/"
        self._table = (ctypes.c_int64 * (3 * 4))()
        self.record = ColumnRecord(ctypes.addressof(self._table), 3, spec.shift, spec.row_bytes, sparse_reads)
        self.spares, self.starts_blank = Spares(), False  # whether a reused shard is zeroed
        self._described = -1  # the length that Zarr was last told
        self._reserved = 0  # bytes, counted from row 0 of the array

    def path(self, shard: int) -> Path:
        return self.folder / self.spec.shard_name(shard)

    def _name(self, shard: int) -> bytes:
        """Its path, without the cost of a Path: an open goes through thousands."""
        return self._prefix + self.spec.shard_name(shard).encode()

    def path_of_row(self, row: int) -> Path:
        return self.path(row >> self.spec.shift)

    def _room(self, shard: int) -> int:
        """How many rows of a shard are mapped."""
        return self._shards[shard].size // self.spec.row_bytes if shard in self._shards else 0

    def reach(self, stop: int) -> int:
        """The row at which the map that holds the rows just below `stop` ends."""
        shard = (stop - 1) >> self.spec.shift
        return max(stop, (shard << self.spec.shift) + self._room(shard))

    def _map(self, shard: int, access: Access, rows: int) -> None:
        self.install(shard, map_shard(self._name(shard), self.spec, access, rows), access is Access.WRITE)

    def _wanted(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Each shard of these rows that is not mapped far enough, and how many of its rows are needed."""
        shards, shift = self.spec.shards(start, stop), self.spec.shift
        self._fit_table(min(len(shards), _MAX_MAPS) + len(self._shards))  # once, and not at each doubling
        for shard in shards:
            rows = min(stop - (shard << shift), 1 << shift)
            if shard not in self._shards or self._room(shard) < rows:
                yield shard, rows

    def cover(self, start: int, stop: int, access: Access) -> None:
        """Map the existing shards of these rows, where they are not mapped yet."""
        for shard, rows in self._wanted(start, stop):
            self._map(shard, access, rows)

    def cover_present(self, start: int, stop: int, access: Access) -> int:
        """Map rows that a power cut may have lost, up to the first such one. Returns the row reached."""
        for shard, rows in self._wanted(start, stop):
            with suppress(DamagedError):
                self._map(shard, access, 1)
            if self._room(shard) < rows:
                return max(start, (shard << self.spec.shift) + self._room(shard))
        return stop

    def make_writable(self, rows: np.ndarray) -> bool:
        """Map the sealed shards of these rows for writing. Returns whether any had to become another file."""
        shards = np.unique(rows >> self.spec.shift).tolist()
        before = [self._shards[shard].inode for shard in shards]
        for shard in shards:
            self._map(shard, Access.WRITE, self._room(shard))
        return before != [self._shards[shard].inode for shard in shards]

    def cover_in_memory(self, start: int, stop: int) -> None:
        """Stand in for what the files lack of these rows."""
        for shard, _ in self._wanted(start, stop):
            mapping = Mapping(self.path(shard), self.spec.data_bytes, Access.PRIVATE)
            if short := self._shards.get(shard):
                ctypes.memmove(mapping.address, short.address, short.size)
            self.install(shard, mapping, False)

    def reserve(self, start: int, stop: int, *, ahead: bool = True, prefault: Prefault | None = None) -> int:
        """Make these rows writable, so that a full disk is an error now and not a SIGBUS later.

        A shard that is not mapped yet starts empty. Returns the row at which to call again.
        """
        size, row_bytes = self.spec.data_bytes, self.spec.row_bytes
        wanted = stop * row_bytes
        # The page cache may dirty a whole huge page for one store, so pieces are aligned to them.
        first_shard, first_byte = divmod(start * row_bytes, size)
        position = max(self._reserved, first_shard * size + first_byte // HUGE_PAGE * HUGE_PAGE)
        # Staying this far ahead of the rows gives `prefault` time to work.
        lead = (
            min(wanted // 16, size // 4, row_bytes << 17, 8 * HUGE_PAGE)
            if ahead and wanted >= HUGE_PAGE
            else 0
        )
        target = wanted + 2 * lead if position < wanted + lead else 0
        shards_before = len(self._shards)
        while position < target:
            shard, begin = divmod(position, size)
            end = target - shard * size
            end = (
                max(1 << 14, PAGE, 1 << end.bit_length())
                if wanted < HUGE_PAGE and not shard  # where `install` asks for no huge pages
                else -(-end // HUGE_PAGE) * HUGE_PAGE
            )
            end = self._allocate(shard, begin, min(end, size))
            position = self._reserved = shard * size + end
            if prefault is not None and end - begin >= HUGE_PAGE // 2:
                prefault(self._shards[shard], begin, end)
        if stop > self._described or len(self._shards) > shards_before:
            self.describe(stop, position // row_bytes)
        return min((position - lead) // row_bytes, self._described)

    def describe(self, stop: int, reserved: int = 0) -> None:
        """Tell Zarr of the shards that have room for rows, but of no more than a shard's rows past `stop`.

        That much lasts until the next shard is made, so adding has to stop only once for both.
        """
        end = self.spec.shards(0, max(stop, reserved)).stop << self.spec.shift
        length = min(end, stop + (1 << self.spec.shift))
        if length > self._described:
            self.spec.describe(self.folder, length)
            self._described = length

    def finish(self, stop: int, *, durably: bool = True, as_copy: bool = False) -> list[Path]:
        """Unmap the array, and fit its files to its length. Returns the files that must then be synced."""
        self._shards, last = {}, self.spec.shards(0, stop).stop
        ahead = (shard for shard in self.spec.shards_in(self.folder) if shard >= last)
        batched_calls.delete(list(filter(is_shard, map(self.path, ahead))))
        with files.unless_full():  # closing must work on a full disk
            self.spec.finish(self.folder, stop, durably=durably, as_copy=as_copy and CAN_REPLACE_MAPPED)
        paths = (self.folder / METADATA, self.path(last - 1))
        return [path for path in paths if os.path.lexists(path)]

    def _allocate(self, shard: int, begin: int, end: int) -> int:
        """Reserve these bytes of a shard. Returns how far it is reserved."""
        is_new = shard not in self._shards
        is_short = not is_new and self._shards[shard].size < self.spec.data_bytes
        if not (is_new or is_short):
            with files.opened(self._name(shard), os.O_RDWR) as descriptor:
                files.reserve(descriptor, begin, end)
            return end
        path = self.path(shard)
        if is_new:
            check_free(path)
        is_reused = is_new and self.spares.take(path)
        end = self.spec.data_bytes if is_reused else end
        with files.created(path) if is_new and not is_reused else files.opened(path, os.O_RDWR) as descriptor:
            if is_new:
                self.spec.format(descriptor)
            else:
                self.spec.lengthen(descriptor)
                self._described = -1
            files.reserve(descriptor, begin, end)
            mapping = Mapping(
                path, self.spec.data_bytes, Access.WRITE, descriptor, os.fstat(descriptor).st_ino
            )
        if is_reused and self.starts_blank:
            mapping.advise(Advice.HUGE_PAGES)
            ctypes.memset(mapping.address, 0, mapping.size)
        self.install(shard, mapping, True)
        return end

    def install(self, shard: int, mapping: Mapping, writable: bool) -> None:
        mapping.advise(Advice.RANDOM)
        if mapping.size >= HUGE_PAGE and (writable or not self.record.sparse_reads):
            # Huge pages make fresh rows and scattered reads cheaper. A small buffer stays small without them.
            mapping.advise(Advice.HUGE_PAGES, 0 if shard else HUGE_PAGE)
        self._fit_table(abs(shard - next(iter(self._shards), shard)) + 1)
        _enter(self._table, shard, mapping)
        self._shards[shard] = mapping

    def _fit_table(self, shards: int) -> None:
        if 3 * shards <= len(self._table):
            return
        slots = 2 << shards.bit_length()
        table = (ctypes.c_int64 * (3 * slots))()
        for shard, mapping in self._shards.items():
            _enter(table, shard, mapping)
        address = ctypes.addressof(table)
        self._table, self.record.table, self.record.table_mask = table, address, slots - 1

    def swap(self, shard: int, draft: Path, access: Access) -> None:
        """Put another file in a full shard's place, unless the shard has been evicted."""
        if shard in self._shards:
            try:
                if not CAN_REPLACE_MAPPED:
                    self.install(shard, Mapping(draft, self.spec.data_bytes, Access.PRIVATE), False)
                draft.replace(self.path(shard))  # `files.replace` would wait for a reader to let go
            finally:
                self._map(shard, access, 1 << self.spec.shift)

    def follow_swaps(self) -> None:
        """Map anew the shards that the writer has replaced, so that the old files leave the disk."""
        for shard, mapping in list(self._shards.items()):
            with suppress(FileNotFoundError, DamagedError):  # evicted meanwhile
                if self.path(shard).lstat().st_ino != mapping.inode:
                    self._map(shard, Access.READ, 1 << self.spec.shift)

    def check_file(self, shard: int, stop: int) -> None:
        """Refuse a shard that is missing, or too short for the rows up to `stop`."""
        name = self._name(shard)
        self.spec.check_size(files.regular_status(name), name, stop - (shard << self.spec.shift))

    def has_shards_below(self, row: int) -> bool:
        return next(iter(self._shards), row) < row >> self.spec.shift

    def release(self, row: int) -> list[Mapping]:
        """Forget the shards wholly below `row`. They are unmapped when the caller drops them."""
        released = []
        while self.has_shards_below(row):
            released.append(self._shards.pop(next(iter(self._shards))))
        return released

    def drop_small_pages(self, start: int, stop: int) -> None:
        """Unmap what follows the last huge page of each shard that these rows complete.

        A sync would otherwise interrupt the writer once for each of those pages.
        """
        for shard in range(start >> self.spec.shift, stop >> self.spec.shift):
            if (mapping := self._shards.get(shard)) and mapping.size > HUGE_PAGE:
                mapping.advise(Advice.DONT_NEED, mapping.size // HUGE_PAGE * HUGE_PAGE)

    def drop_pages(self) -> None:
        """Take the rows out of the process's resident size. They stay readable, and in the system's cache."""
        for mapping in self._shards.values():
            mapping.advise(Advice.DONT_NEED)

    def files_below(self, row: int) -> list[Path]:
        """The shards that lie wholly below a row."""
        shards = (shard for shard in self.spec.shards_in(self.folder) if shard < row >> self.spec.shift)
        return list(filter(is_shard, map(self.path, shards)))

    def addresses(self, rows: np.ndarray) -> np.ndarray:
        shards, offsets = np.divmod(rows, 1 << self.spec.shift)
        return np.asarray(self._table)[shards & self.record.table_mask] + offsets * self.spec.row_bytes

    def read(self, start: int, stop: int) -> np.ndarray:
        """A copy of mapped rows."""
        rows = np.empty((stop - start, *self.spec.shape), self.spec.dtype)
        if stop == start:
            return rows
        size = self.spec.row_bytes
        for shard in self.spec.shards(start, stop):
            base = shard << self.spec.shift
            low, high = max(start, base), min(stop, base + (1 << self.spec.shift))
            source = self._shards[shard].address + (low - base) * size
            ctypes.memmove(rows.ctypes.data + (low - start) * size, source, (high - low) * size)
        return rows


def sync_rows(ranges: list[tuple[Column, int, int, int]]) -> None:
    """Make each column's rows from a start to a stop durable.

    The files of the rows below the third number are durably in the folder already.
    """
    paths: list[Path] = []
    folders = []
    for column, start, stop, known in ranges:
        shards = column.spec.shards(start, stop)
        paths += map(column.path, shards)
        if shards and shards.stop > column.spec.shards(0, known).stop:
            folders.append(column.folder)
    batched_calls.sync_files(paths)
    batched_calls.sync_folders(folders)


class AdoptingColumn(Column):
    """A column whose shards keep what an earlier run left in them."""

    def _allocate(self, shard: int, begin: int, end: int) -> int:
        row = shard << self.spec.shift
        if shard not in self._shards:
            self.cover_present(row, row + 1, Access.WRITE)
        return super()._allocate(shard, begin, end)


class WatchedColumn(Column):
    """Another handle's column, which is only read. Zeros stand in for a shard that is missing before others.

    A power cut leaves such a gap until the owner makes the shard again, and so does an eviction.
    """

    _gaps: frozenset[int] = frozenset()

    def follow(self, start: int, stop: int) -> int:
        """Map as many of these rows as the owner has made room for. Returns the row reached."""
        for shard in self._gaps:
            with suppress(DamagedError):
                if shard in self._shards:
                    self._map(shard, Access.READ, 1 << self.spec.shift)
                self._gaps -= {shard}
        if start < stop and (start := self.cover_present(start, stop, Access.READ)) < stop:
            later = self.spec.shards(start, stop)[1:]
            present = self.spec.shards_in(self.folder) if later else []
            last = max((shard for shard in present if shard in later), default=0)
            while start >> self.spec.shift < last:
                self.cover_in_memory(start, start + 1)
                self._gaps |= {start >> self.spec.shift}
                start = self.cover_present(start, stop, Access.READ)
        return start


class ScratchColumn(Column):
    """A reader's own copy of a column, in temporary files that have no name and so cannot be left behind."""

    copy_below = 0  # the rows to take over from the folder

    def describe(self, stop: int, reserved: int = 0) -> None:
        self._described = self.spec.shards(0, max(stop, reserved)).stop << self.spec.shift

    def _allocate(self, shard: int, begin: int, end: int) -> int:
        if shard in self._shards:
            return end
        with files.storage_errors(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as scratch:
            rows = self.copy_below - (shard << self.spec.shift)
            if rows > 0:
                with suppress(DamagedError):  # not written yet, or evicted by now
                    self.spec.copy_shard(self.path(shard), scratch.fileno(), rows)
            files.reserve(scratch.fileno(), 0, self.spec.data_bytes)
            self.install(
                shard, Mapping(self.folder, self.spec.data_bytes, Access.WRITE, scratch.fileno()), True
            )
        return end
