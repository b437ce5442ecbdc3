"""The files of one kind of row state: an array for each log, and a note of how far they reach.

The owner, which is the handle without a writer name, keeps them in the buffer's folder. Any other handle
works on a temporary copy, or only reads the owner's files.
"""

import ctypes
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import DamagedError
from diskreplay.jit.compiling import helper
from diskreplay.jit.operations import viewer
from diskreplay.storage.column import AdoptingColumn, Column, ScratchColumn, WatchedColumn, sync_rows
from diskreplay.storage.format import documents, ownership
from diskreplay.storage.format.arrays import METADATA, ArraySpec, describe_group, group_metadata
from diskreplay.storage.format.ownership import CONTROL, SAMPLING, TREE
from diskreplay.storage.format.records import MAX_LOGS, LogRecord
from diskreplay.storage.format.settings import Manifest
from diskreplay.storage.log.view import UNLIMITED, Log
from diskreplay.storage.store import Store
from diskreplay.structs import Address, Record, record
from diskreplay.system import batched_calls, files, removal

MARKERS = "tokens"


@dataclass(frozen=True)
class Kind:
    """All that checkpoints, archives, `verify` and `repair` need to know of one kind of row state.

    A cell of zero bits is valid in every kind, and means that the row has no state yet.
    """

    name: str  # its folder's
    spec: ArraySpec
    # Given cells, their rows' ids and the settings in the progress note, which of the cells are wrong.
    is_wrong: Callable[[np.ndarray, np.ndarray, Any], np.ndarray]
    fault: str  # what a wrong cell is reported as
    if_lost: str  # what becomes of the steps whose cells are lost
    restarts: bool = False  # whether it depends on a sampler's settings, and so may be removed and made anew
    derived: bool = False  # whether it follows from other state, and so is left out of copies
    may_tear: bool = False  # whether a crash can leave wrong cells, which readers pass over
    block_shift: int = 0  # log2 of the rows of the log that one cell serves
    # Given sound cells and the new ids that a repair has given their rows, the cells to store.
    moved: Callable[[np.ndarray, np.ndarray], np.ndarray] = lambda cells, _: cells


@record
class Marks(Record):
    """How far the state has followed one log."""

    column: Address
    head: int
    tail: int
    discards: int  # how many of the log's discards it has taken in
    fresh: int  # from this row on, whatever the column holds is left over from rows that were lost
    room: int  # the rows before this one have a cell that is mapped


MARKS_BYTES = ctypes.sizeof(Marks)
as_marks = viewer(Marks)


@helper
def marks_of(table: Address, log: LogRecord) -> Marks:
    return as_marks(table + log.index * MARKS_BYTES)


def state_folder(store: Store, name: str) -> Path:
    return files.subfolder(store.root, f"{store.manifest.data}/{SAMPLING}/{name}")


def remove_state(store: Store, name: str) -> None:
    folder = state_folder(store, name)
    if folder.exists():
        # The progress note goes first, so that what an interruption leaves is not trusted.
        (folder / METADATA).unlink(missing_ok=True)
        files.sync_folder(folder)
        removal.remove(ownership.state_entries(folder, len(store.logs)))
        files.sync_folder(folder.parent)


def read_progress(folder: Path) -> dict[str, Any] | None:
    """A state's progress note, if it has one.

    It holds the `settings` that the state was made with, whether it was closed (`clean`), and as `marks`,
    for each log: the tail, the head up to which the state is durable, the serial there, and the discards.
    """
    path = folder / METADATA
    if not path.exists():
        return None
    with documents.parsing(path):
        document = documents.patiently(lambda: documents.read_json(path))
        return checked_progress(documents.unseal(document["attributes"]["diskreplay"], path))


def checked_progress(note: dict[str, Any]) -> dict[str, Any]:
    marks = [[documents.whole(entry[index]) for index in range(4)] for entry in note["marks"]]
    return {"settings": note["settings"], "clean": bool(note["clean"]), "marks": marks}


class SideArrays:
    """The arrays of one kind of state. What an earlier run left is kept if it had the same `settings`."""

    def __init__(
        self, store: Store, kind: Kind, settings: Any = None, *, owned: bool, private: bool = True
    ) -> None:
        self._only_reads = not (owned or private)
        self.store, self.kind, self.spec, self.settings, self.owned = store, kind, kind.spec, settings, owned
        store.check_in_place()
        self.folder = state_folder(store, kind.name)
        self.columns: list[Column] = []
        self._marks = (Marks * MAX_LOGS)()
        self.marks: list[Marks] = []
        self._sessions: dict[int, int] = {}  # for each log, the owner's session when its files were mapped
        self.address = ctypes.addressof(self._marks)
        # A state that cannot restart is never removed, and its note is written before its arrays.
        needs_note = not kind.restarts and ownership.has_state_arrays(self.folder, len(store.logs))
        note = read_progress(self.folder) if owned or not kind.derived else None
        if needs_note and (note is None or note["settings"] is not None):
            raise DamagedError(self.folder / METADATA, "it is missing" if note is None else "it has settings")
        if note and note["settings"] != settings:
            note = None
        self.was_closed = bool(note and note["clean"])
        # Resuming goes on from the note's marks. Keeping only uses the files, and takes their rows in again.
        self._resumes = bool(owned and note and self.was_closed and self._matches_logs(note["marks"]))
        self._keeps = bool(note and (self._resumes or not kind.derived))
        self._durable: list[list[int]] = note["marks"] if note and self._keeps else []
        self._prepared = self._started = self._synced = 0  # flushes are numbered, from 1
        if owned:
            if not self._keeps:
                if kind.restarts:  # a tree must not outlive the state that it sums
                    remove_state(store, TREE)
                remove_state(store, kind.name)
                describe_group(self.folder.parent)
                self.folder.mkdir(exist_ok=True)
                files.sync_file(self.folder.parent / METADATA)
                files.sync_folder(self.folder.parent)
                files.sync_folder(self.folder.parent.parent)
            self._write_progress(self._durable, clean=False)

    def _matches_logs(self, marks: list[list[int]]) -> bool:
        """Whether the logs have only moved on since, which a power cut can undo."""
        return len(marks) <= len(self.store.logs) and all(
            tail <= log.record.tail
            and tail <= head <= log.record.head
            and log.serial_of(head - 1) + 1 == serial
            for (tail, head, serial, _), log in zip(marks, self.store.logs, strict=False)
        )

    def _write_progress(self, marks: list[list[int]], clean: bool) -> None:
        note = documents.seal(
            {"name": self.kind.name, "settings": self.settings, "clean": clean, "marks": marks}
        )
        # A name of its own, since a flush can write one note while the caller sets up another state.
        draft = f"{ownership.DRAFT}-{zlib.crc32(self.folder.name.encode()):08x}"
        staging = files.subfolder(self.store.root, CONTROL) / draft
        files.replace_durably(self.folder / METADATA, group_metadata({"diskreplay": note}), staging)
        self._durable = marks

    def _attach(self, log: Log) -> None:
        self.store.check_in_place()
        record, shift = log.record, self.kind.block_shift
        folder = files.subfolder(self.folder, log.folder.name)
        known = log.index < len(self._durable)
        tail, head, _, discards = self._durable[log.index] if known else (record.tail, 0, 0, 0)
        column: Column
        if self.owned:
            column = (AdoptingColumn if self._keeps else Column)(folder, self.spec)
            if not known:
                self.spec.describe(folder)
        elif self._only_reads:
            column = WatchedColumn(folder, self.spec)
        else:
            column = ScratchColumn(folder, self.spec)
            column.copy_below = record.head if self._keeps else 0
        start, stop = max(tail, record.tail) >> shift, -(-min(head, record.head) >> shift)
        if start < stop:
            self._check_files(column, start, stop)
        marks = self._marks[log.index]
        marks.column, marks.fresh, marks.tail = column.record.address, record.head, min(tail, record.tail)
        marks.head, marks.discards = marks.tail, record.discards
        if self._resumes and known:
            marks.head, marks.discards = head, discards
        self.columns, self.marks = [*self.columns, column], [*self.marks, marks]

    def _check_files(self, column: Column, start: int, stop: int) -> None:
        """Refuse files that are missing, or too short for the cells that the progress note counts."""
        for shard in self.spec.shards(start, stop):
            try:
                column.check_file(shard, stop)
            except DamagedError:
                if self.owned or not self.store.logs[0].has_writer:  # a live owner may just have evicted it
                    raise

    def cover(self, log: Log, stop: int = 0) -> Marks:
        """Make room for a log's rows, and any up to `stop`. The marks returned lie within what is mapped."""
        while len(self.marks) <= log.index:
            self._attach(self.store.logs[len(self.marks)])
        marks, record = self.marks[log.index], log.record
        if marks.tail < record.floor:
            marks.tail, marks.head = record.floor, max(marks.head, record.floor)
        if (stop := max(stop, record.head)) > marks.room:
            column, shift = self.columns[log.index], self.kind.block_shift
            if not self.owned or marks.tail > marks.room:
                column.release(marks.tail >> shift)
            with files.storage_errors(self.folder):
                self.store.check_in_place()
                marks.room = column.reserve(marks.tail >> shift, -(-stop >> shift)) << shift
        return marks

    def follow(self, *, evicts: bool = True) -> None:
        """Catch up with every log, for a state in which new rows need nothing but room."""
        for log in self.store.logs:
            marks = self._map_present(log) if self._only_reads else self.cover(log)
            marks.head = log.record.head
            if evicts:
                marks.tail = max(marks.tail, log.record.tail)

    def _map_present(self, log: Log) -> Marks:
        """Map as much as the owner has made room for, which does not show in the logs."""
        if len(self.marks) == log.index:
            self._attach(log)
        marks, column, record = self.marks[log.index], self.columns[log.index], log.record
        session = self.store.logs[0].record.session
        if log.index and self._sessions.get(log.index) != session:  # a closing owner replaces the last shard
            marks.room = marks.tail
            column.release(UNLIMITED)
            self._sessions[log.index] = session
        if marks.room < record.tail:  # the files in between may be gone
            marks.room = marks.tail = record.tail
        assert isinstance(column, WatchedColumn)
        column.release(marks.tail)
        marks.room = column.follow(marks.room, record.head)
        return marks

    def prepare_flush(self, sync: bool, closing: bool) -> Callable[[], None]:
        """Note how far the state reaches. The job returned syncs it if asked, and deletes evicted shards."""
        shift, columns = self.kind.block_shift, list(self.columns)
        sync = closing if self.kind.derived else sync  # what can be rebuilt is synced only at the end
        reached = [
            [marks.tail, marks.head, log.serial_of(marks.head - 1) + 1, marks.discards]
            for marks, log in zip(self.marks, self.store.logs, strict=False)
        ]
        released = [column.release(entry[0] >> shift) for column, entry in zip(columns, reached, strict=True)]
        self._prepared = number = self._prepared + 1

        def job() -> None:
            # Another thread's flush can overtake this one, and may have deleted shards or the whole folder.
            self._started = max(self._started, number)
            is_newest, durable = number == self._started, self._durable
            if number < self._synced or not (sync or (is_newest and any(released))):
                return
            released.clear()
            for index, (column, entry) in enumerate(zip(columns, reached, strict=True)):
                before = durable[index] if index < len(durable) else [0, 0, 0, 0]
                if index >= len(durable):
                    files.sync_file(column.folder / METADATA)
                    files.sync_folder(column.folder)
                if not sync:
                    entry[1:] = before[1:]
                elif (start := max(entry[0], before[0])) < entry[1]:
                    sync_rows([(column, start >> shift, -(-entry[1] >> shift), 0)])
                if closing:
                    # Readers map rewritten values, and go on to the rows that a named writer adds later.
                    as_copy = index > 0 and self.kind.may_tear
                    batched_calls.sync_files(column.finish(-(-entry[1] >> shift), as_copy=as_copy))
            files.sync_folder(self.folder)
            self._synced = number if sync else self._synced
            if not is_newest:
                return
            try:
                self._write_progress(reached + durable[len(reached) :], clean=closing)
            except OSError as error:
                if error.errno not in files.OUT_OF_ROOM:
                    raise
                return  # the older note still holds, and only costs the next open some time
            for column, entry in zip(columns, reached, strict=True):
                # On Windows, one that a reader still has mapped stays until a later flush.
                batched_calls.delete(column.files_below(entry[0] >> shift))

        return job

    def damage(self, log: int, row: int) -> DamagedError:
        return DamagedError(
            self.columns[log].path_of_row(row >> self.kind.block_shift), f"row {row} is out of range"
        )


def row_spec(settings: Manifest, shape: tuple[int, ...]) -> ArraySpec:
    """Floats for each row, in shards that are evicted at about the pace of the log's own."""
    return ArraySpec(shape, "float64", settings.shifts["stamps"])
