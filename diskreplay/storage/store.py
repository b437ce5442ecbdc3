"""All the logs of a buffer, as one view that follows their writers."""

import errno
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

from diskreplay.errors import ClosedError, DamagedError, StorageError
from diskreplay.system import files
from diskreplay.system.mapping import Access

from .column import Column, map_shard
from .format import manifest
from .format.arrays import ArraySpec
from .format.records import MAX_LOGS, LogRecord, StoreRecord
from .format.state import writer_lock
from .log import bookkeeping, following
from .log.view import UNLIMITED, Log

_CHORES_NANOSECONDS = 100_000_000
_LOAD_ATTEMPTS = 20
_EMPTY_LOG = LogRecord()


class Follower:
    """State that is kept beside the rows, by the layer above. All is called with the buffer's lock held."""

    def catch_up(self) -> None:
        """Take in what has been added and evicted: rows are about to be unmapped."""

    def reserve(self, log: Log, stop: int) -> int:
        """Make room for the rows up to `stop`, before they are added. Returns how far there is room."""
        return UNLIMITED

    def reset(self) -> None:
        """The fields have just been fixed, or a restore has replaced the rows."""

    def notice_overlays(self) -> None:
        """The manifest has come to list other overlays or added fields."""

    def columns(self) -> list[Column]:
        """Those that it has mapped."""
        return []

    def prepare_flush(self, sync: bool, closing: bool) -> list[Callable[[], None]]:
        """Its part of a flush, as jobs to run without the lock."""
        return []

    def damage(self, fault: int, log: int, row: int) -> DamagedError | None:
        """The error for a fault that a kernel found in this state."""


class Store:
    """Not thread-safe: the buffer's lock guards it."""

    def __init__(self, root: Path, settings: manifest.Manifest | None = None) -> None:
        self.root = root
        self.manifest = settings or manifest.read(root)
        self.logs: list[Log] = []
        self.follower = Follower()
        # The arrays that row state can have for each log, by their folders' names. The layer above knows.
        self.state_specs: Callable[[manifest.Manifest], dict[str, ArraySpec]] = lambda _: {}
        # Maps files of the owner's that grow without a sign in the logs, for a handle that reads some.
        self.watch: Callable[[], None] | None = None
        self.closed = False
        self._addresses = np.zeros(MAX_LOGS, np.int64)
        self.record = StoreRecord(logs=self._addresses.ctypes.data, cold=1)
        self.address = self.record.address
        self._own: Log | None = None
        self._revision_file: os.stat_result | None = None

    def load(self, own: Log | None = None) -> None:
        """Map the logs. `own` is the one that this handle writes."""
        self._own = own
        self.reload()
        self.refresh()

    def hold(self, logs: list[Log]) -> None:
        """Instead of `load`: take these logs as they are, and never look for a change of the manifest."""
        self.record.revision_cell = self.address + StoreRecord.__dict__["revision"].offset
        self._install(logs)

    def refresh(self) -> int:
        """Catch up with other handles. Returns the number of live rows."""
        while (length := following.refresh(self.address)) < 0 or (self.watch and self._misses_watched()):
            self.raise_fault()
            if self._has_successor():
                self.reload()
            elif length == following.CHORES_DUE:
                self._do_chores()
            elif self._revision() != self.record.revision:
                self.reload()
            else:
                self._replace([log for log in self.logs if log is not self._own and not log.keeps_up()])
        return length

    def _misses_watched(self) -> bool:
        """Whether a restore may have deleted the watched files before they were mapped."""
        assert self.watch
        try:
            self.watch()
        except DamagedError, OSError:
            if self._revision() == self.record.revision:
                raise
        return self._revision() != self.record.revision

    def raise_fault(self) -> None:
        if self.closed:
            raise ClosedError(f"{self.root} is closed")
        record = self.record
        fault, record.fault = record.fault, 0
        if fault:
            error = self.follower.damage(fault, record.fault_log, record.fault_row)
            raise error or self.logs[record.fault_log].damage(fault, record.fault_row)

    def heads(self) -> np.ndarray:
        """Each log's head, and 0 for those that may yet come. A pass that stops there leaves new rows out."""
        heads = np.zeros(MAX_LOGS, np.int64)
        heads[: len(self.logs)] = [log.record.head for log in self.logs]
        return heads

    def _revision(self) -> int:
        return int(self._revision_word[0])

    def _has_successor(self) -> bool:
        """Whether another buffer has taken the path of the one that this reads."""
        if self._own is not None or self._revision_file is None:
            return False
        try:
            return not os.path.samestat(self._revision_file, manifest.revision_path(self.root).stat())
        except OSError:
            return False

    def reload(self) -> None:
        """Read the manifest again, and load the logs that it adds or changes."""
        is_other = self._has_successor()
        for attempt in reversed(range(_LOAD_ATTEMPTS)):
            mapping = map_shard(manifest.revision_path(self.root), manifest.CONTROL_SPEC, Access.READ)
            word, file = mapping.words(1), manifest.revision_path(self.root).stat()
            revision, settings = word[0], manifest.read(self.root)
            try:
                logs = self._logs_of(settings, is_other)
                break
            except DamagedError:
                if not attempt or word[0] == revision:  # or else a restore took the files away
                    raise
        is_new = (settings.data, bool(settings.schema)) != (self.manifest.data, bool(self.manifest.schema))
        is_new |= is_other
        if not is_new and self.manifest.schema:
            settings.schema = self.manifest.schema
        record = self.record
        record.revision = revision + 1  # so that an interrupted reload is repeated
        self._revision_mapping, self._revision_word, record.revision_cell = mapping, word, mapping.address
        if is_new:
            self.follower.reset()
        elif (settings.overlays, settings.added) != (self.manifest.overlays, self.manifest.added):
            self.follower.notice_overlays()
        self.manifest, record.capacity = settings, settings.capacity or UNLIMITED
        self._install(logs)
        for log, serial in zip(logs, settings.first_live, strict=False):
            bookkeeping.evict_to(log.address, log.first_row_from(serial))
        for log in logs:
            log.record.capacity = record.capacity
        if self._own is not None:
            bookkeeping.commit(self._own.address)
        record.revision, self._revision_file = revision, file

    def _logs_of(self, settings: manifest.Manifest, is_other: bool) -> list[Log]:
        kept = self.logs if settings.data == self.manifest.data and not is_other else []
        logs = []
        for index in range(len(settings.writers)):
            if self._own is not None and index == self._own.index:
                if not self._own.columns:
                    self._own.bind(settings)
                logs.append(self._own)
            elif index < len(kept) and bool(kept[index].columns) == bool(settings.schema):
                logs.append(kept[index])
            else:
                logs.append(self._load_log(settings, index))
        return logs

    def _load_log(self, settings: manifest.Manifest, index: int) -> Log:
        log = Log(self.root, settings, index, self.record, Access.READ)
        for attempt in reversed(range(_LOAD_ATTEMPTS)):
            try:
                if log.has_writer:
                    log.follow()
                else:
                    log.recover(Access.PRIVATE)
                break
            except DamagedError:
                serial, log = log.state.serial, Log(self.root, settings, index, self.record, Access.READ)
                if not attempt or log.state.serial == serial:  # or else a flush evicted the file meanwhile
                    raise
        return log

    def _replace(self, stale: list[Log]) -> None:
        if not stale:
            return
        logs = list(self.logs)
        try:
            for old in stale:
                logs[old.index] = log = self._load_log(self.manifest, old.index)
                bookkeeping.evict_to(log.address, log.first_row_from(old.serial_of(old.record.tail)))
        except DamagedError:
            if self._revision() == self.record.revision:
                raise
            return  # the manifest is read again first
        self._install(logs)

    def _install(self, logs: list[Log]) -> None:
        addresses = [log.address for log in logs]
        count = len(logs)
        self.logs, self._addresses[:count], self.record.log_count = logs, addresses, count
        self.record.version += 1

    def _do_chores(self) -> None:
        """Notice writers that have died, and unmap what has been evicted."""
        # With many writers they are done less often, so that they take about the same share of the time.
        self.record.next_chores = time.monotonic_ns() + _CHORES_NANOSECONDS * (1 + len(self.logs) // 8)
        others = [log for log in self.logs if log is not self._own]
        self.follower.catch_up()
        for log in others:
            log.raise_floors()
            log.release()
            log.follow_swaps()
        with files.storage_errors(self.root):
            # A writer that starts says so in its cursor, so only a death has to be looked for.
            self._replace(
                [log for log in others if log.has_writer and not writer_lock(log.folder).is_taken()]
            )

    def is_displaced(self) -> bool:
        """Whether the folder that this writes has left its path, where another buffer may lie by now."""
        return False

    def check_in_place(self) -> None:
        """Call before changing files by their names."""
        if self.closed:
            self.raise_fault()
        if self.is_displaced():
            raise StorageError(
                errno.ESTALE,
                "the folder was deleted, moved or replaced while open: open it again",
                str(self.root),
            )

    def is_own_thread(self) -> bool:
        """Whether the caller runs on a thread that the store started."""
        return False

    def close(self) -> None:
        self.abandon()

    def leave_to_parent(self) -> None:
        """In a forked child: drop the maps, which would keep evicted shards on the disk. It takes no lock."""
        columns = [column for log in self.logs for column in log.columns.values()] + self.follower.columns()
        Store.abandon(self)
        for column in columns:  # one by one, as the frames of the parent's threads refer to them for ever
            column.release(UNLIMITED)

    def abandon(self) -> None:
        self.closed, self._own, self.watch = True, None, None
        self.record.fault = 1  # sends every refresh to raise_fault
        self._addresses[:] = _EMPTY_LOG.address  # a callback or a signal handler can close it amid a call
        self._install([])
        if hasattr(self, "_revision_mapping"):
            self._revision_mapping.detach()
        self.follower = Follower()
