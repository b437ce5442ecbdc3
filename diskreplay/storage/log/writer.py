"""Owning a log: taking it over, keeping room in it, and making it durable."""

import ctypes
import errno
import os
from dataclasses import replace
from pathlib import Path

import numpy as np

from diskreplay.errors import InvalidInputError, StorageError
from diskreplay.storage.column import sync_rows
from diskreplay.storage.format.arrays import METADATA, describe_group
from diskreplay.storage.format.ownership import is_shard
from diskreplay.storage.format.records import CURSOR_SEQUENCE, CURSOR_SESSION, SERIAL_MASK, StoreRecord, Tally
from diskreplay.storage.format.settings import Manifest
from diskreplay.storage.format.state import (
    TALLY_OFFSET,
    State,
    cursor_path,
    sync_state,
    write_state,
    writer_lock,
)
from diskreplay.system import batched_calls, files
from diskreplay.system.linux import spares
from diskreplay.system.linux.prefault import Prefaulter
from diskreplay.system.mapping import Access, Mapping

from . import bookkeeping, custody
from .thinning import THIN_DRAFT
from .view import UNLIMITED, Log, extent, final_mark, room_of

# No more rows than this are ever unflushed, so skipping as many ids after a crash reuses none.
ID_LEASE = 1 << 26


def _leftovers_in(folder: Path) -> list[Path]:
    """Spare shards and drafts of thinned ones, also those that a kill or a Ctrl-C has orphaned."""
    paths = (folder / name for name in files.names_in(folder) if name.startswith((spares.PREFIX, THIN_DRAFT)))
    return [path for path in paths if path.name.startswith(THIN_DRAFT) or is_shard(path)]


class LogWriter:
    """A recovered log, and the right to change its files. The caller has taken custody."""

    def __init__(self, root: Path, manifest: Manifest, index: int, store: StoreRecord) -> None:
        self.log = log = Log(root, manifest, index, store, Access.WRITE)
        self.tally = Tally.from_address(log.record.cursor + TALLY_OFFSET)
        self.was_clean = log.state.clean
        self.durable = self._latest = log.state
        self._described = self._retired = self._states_are_twins = False
        self._reuses_files = spares.can_reuse_files(log.folder)
        self._cursor_path = cursor_path(log.folder)
        self._alive = writer_lock(log.folder)
        self._prefaulter = Prefaulter()
        self._undeleted: list[Path] = []
        self._first_unused = manifest.first_unused[index] if index < len(manifest.first_unused) else 0

    def check_seed(self, seed: int | None) -> None:
        if seed is not None and self.durable.seed not in (None, seed):
            raise InvalidInputError(
                f"seed: got {seed}, but {self.log.folder.parent.parent} "
                f"was written with seed {self.durable.seed}; "
                "give each run of a sweep its own path, or leave seed out to resume"
            )

    def recover(self) -> None:
        log, state, tally = self.log, self.durable, self.tally
        self._new_session()
        sync_state(log.folder)
        self.describe()  # first: a power cut before the first flush can have lost an array's folder
        log.recover(Access.WRITE)
        if not state.clean:  # a power cut can have torn what Zarr was last told
            for name, column in log.columns.items():
                column.describe(extent(name, log.record)[1])
        log.record.owned, log.record.sequence = 1, log.cursor[CURSOR_SEQUENCE] & 0xFFFF
        head, offset = log.record.head, state.breaks[-1][1]
        skipped = max(offset + ID_LEASE * (not state.clean), self._first_unused - head)
        if head + skipped + 2 * ID_LEASE > SERIAL_MASK:
            raise StorageError(
                errno.EOVERFLOW, "the ids are used up: merge this buffer into a new one", log.folder
            )
        if skipped != offset:
            breaks = [entry for entry in state.breaks if entry[0] < head] + [[head, skipped]]
            self._latest = replace(state, breaks=breaks)
            log.set_breaks(breaks)
        if state.clean or not 0 < tally.max_priority < float("inf"):
            tally.sampled, tally.stale_updates, tally.max_priority = 0, 0, 0.0
        tally.sampled = min(max(tally.sampled, state.sampled), 1 << 61)
        tally.stale_updates = min(max(tally.stale_updates, state.stale_updates), 1 << 61)
        tally.max_priority = max(tally.max_priority, state.max_priority)
        for name, column in log.columns.items():
            self._delete(column.files_below(extent(name, state.counts)[0]) + _leftovers_in(column.folder))

    def describe(self) -> None:
        """Write the arrays' metadata, which becomes durable with the next flush."""
        if self.log.columns and not (self._described or self.durable.described):
            for group in self._groups():
                describe_group(group)
            for column in self.log.columns.values():
                column.spec.describe(column.folder)
        self._described = bool(self.log.columns)

    def _groups(self) -> set[Path]:
        return {column.folder.parent for column in self.log.columns.values()} - {self.log.folder}

    def announce(self) -> None:
        """Let readers follow the cursor."""
        self._alive.acquire(wait=True)
        custody.sign(self.log.folder, holds=True)
        self._new_session()

    def retire(self) -> None:
        """May be repeated: only the first call that finishes touches the cursor."""
        if not self._retired:
            self._prefaulter.stop()
            if not self._alive.is_displaced():
                custody.sign(self.log.folder, holds=False)
            self._alive.release()
            self._new_session(held=False)
            self.log.record.blob_room = 0  # an encoder may be in the middle of a call
            for column in self.log.columns.values():
                column.release(UNLIMITED)
            self.log.columns, self.log.blobs, self._retired = {}, None, True
            self.log.cursor_mapping.detach()

    def _new_session(self, *, held: bool = True) -> None:
        """An odd session outlives a crash, and tells `verify` that a torn state is no damage."""
        self.log.cursor[CURSOR_SESSION] = int.from_bytes(os.urandom(7)) << 1 | held

    def reserve(self, wanted: dict[str, int], *, ahead: bool) -> None:
        """Reserve disk space up to these values of the log's rooms."""
        record, prefault = self.log.record, self._prefaulter.submit if ahead else None
        for room, stop in wanted.items():
            if stop > getattr(record, room):
                reached = [
                    column.reserve(final_mark(name, self._latest), stop, ahead=ahead, prefault=prefault)
                    for name, column in self.log.columns.items()
                    if room_of(name) == room
                ]
                setattr(record, room, min(reached, default=stop))

    def release(self) -> list[Mapping]:
        """Hand over the mappings below the floors that nothing else uses. Call with the store's lock held."""
        in_use, record = self._prefaulter.in_use(), self.log.record
        for name, column in self.log.columns.items():
            if name.startswith("fields/"):
                column.drop_small_pages(max(self.durable.counts.head, record.floor), record.head)
        return [mapping for mapping in self.log.release() if mapping not in in_use]

    def capture(self, last_rows: np.ndarray, *, clean: bool = False, **changes: object) -> State:
        """The state that `commit` will make durable. Call with the store's lock held."""
        log = self.log
        bookkeeping.commit(log.address)
        counts = log.counts()
        last_rows = last_rows[last_rows >= counts.tail]
        numbers = np.empty_like(last_rows)
        bookkeeping.find_open_episodes(log.address, id(last_rows), len(last_rows), id(numbers))
        is_open, breaks = numbers >= 0, self._latest.breaks
        state = replace(
            self._latest,
            counts=counts,
            serial=self._latest.serial + 1,
            clean=clean,
            described=self._described,
            breaks=breaks[max(index for index, entry in enumerate(breaks) if entry[0] <= counts.floor) :],
            last_rows=last_rows.tolist(),
            open_rows=last_rows[is_open].tolist(),
            final_rows=int(last_rows.min(initial=counts.head)),
            final_episodes=int(numbers[is_open].min(initial=counts.episodes)),
            dropped_to=min(self._latest.dropped_to, counts.discards),
            blob_needs=log.blobs.needs() if log.blobs else [],
            sampled=self.tally.sampled,
            stale_updates=self.tally.stale_updates,
            max_priority=self.tally.max_priority,
        )
        if counts.head > counts.floor:
            state.time = float(log.columns["stamps"].read(counts.head - 1, counts.head)[0, 0])
        vars(state).update(changes)
        self._latest = state
        return state

    def drop(self, numbers: np.ndarray, last_rows: np.ndarray) -> None:
        """Discard ended episodes, durably. Call with the store's lock held, and no flush at work.

        Their entries in the table of episodes may have been final. So before one changes, the discards are
        synced and a state that points to them is committed, from which recovery finishes the job.
        """
        log, first = self.log, self.log.record.discards
        numbers = np.unique(numbers[numbers >= log.record.episode_floor])
        self.reserve({"discard_room": first + len(numbers)}, ahead=False)
        stop = bookkeeping.write_drops(log.address, id(numbers), len(numbers))
        if stop == first:
            return
        self._unseal_episodes(numbers)  # on a full disk this fails before anything has changed
        sync_rows([(log.columns["discards"], first, stop, 0)])
        state = self.capture(last_rows, dropped_to=stop)
        state.final_episodes = min(state.final_episodes, int(numbers[0]))
        self.commit(state)
        self._unseal_episodes(numbers)  # again, since a copy may have linked to a shard until now
        bookkeeping.count_drops(log.address, stop)

    def _unseal_episodes(self, numbers: np.ndarray) -> None:
        if self.log.columns["episodes"].make_writable(numbers):
            self._new_session()  # readers still map the old file, and so must load the log again

    def has_changed(self) -> bool:
        return bytes(self.durable.counts) != ctypes.string_at(
            self.log.address, ctypes.sizeof(self.durable.counts)
        )

    def commit(self, state: State, *, keep_spares: bool = False) -> None:
        """Sync the rows, then the state that counts them, and only then delete what it has evicted."""
        durable, log = self.durable, self.log
        if state.serial <= durable.serial:
            return
        columns = log.columns if state.described else {}
        unsynced = []
        for name, column in columns.items():
            (start, stop), known = extent(name, state.counts), extent(name, durable.counts)[1]
            if final_mark(name, durable) < stop:
                unsynced.append((column, max(start, final_mark(name, durable)), stop, known))
        sync_rows(unsynced)
        if state.clean:
            finished = [column.finish(extent(name, state.counts)[1]) for name, column in columns.items()]
            batched_calls.sync_files([path for paths in finished for path in paths])
        if state.described and not durable.described:
            folders = [*(column.folder for column in columns.values()), *self._groups()]
            batched_calls.sync_files([folder / METADATA for folder in folders])
            batched_calls.sync_folders([*folders, log.folder])
        batched_calls.sync_files([self._cursor_path])
        are_twins, self._states_are_twins = self._states_are_twins, False
        write_state(self._cursor_path.parent, state, are_twins=are_twins)
        self.durable, self._states_are_twins = state, True
        reusable, unwanted = {}, []
        for name, column in columns.items():
            first, kept = (extent(name, each.counts)[0] >> column.spec.shift for each in (durable, state))
            evicted = [column.path(shard) for shard in range(first, kept)]
            if keep_spares and self._reuses_files and room_of(name) in ("row_room", "key_room"):
                reusable[column.spares] = evicted
            else:
                unwanted += evicted + (_leftovers_in(column.folder) if state.clean else [])
        self._delete(unwanted)
        spares.set_aside(reusable)

    def delete_spares(self, seconds: float = 0.0) -> None:
        """Those that have lain unused for this long."""
        self._delete([path for column in self.log.columns.values() for path in column.spares.expire(seconds)])

    def _delete(self, paths: list[Path]) -> None:
        """Windows can refuse to delete a shard that a reader has mapped, so each call tries those again."""
        self._undeleted = batched_calls.delete(self._undeleted + paths)
