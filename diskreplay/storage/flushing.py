"""Holding one of a store's logs and keeping it durable, from its recovery to its close."""

import errno
import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from diskreplay.errors import DamagedError, StorageError
from diskreplay.system import batched_calls, files, locks, removal
from diskreplay.system.linux.spares import SPARE_SECONDS

from . import labels, opening
from .column import Column
from .format import manifest
from .format.records import StoreRecord
from .format.state import custody_lock, random_state
from .log import bookkeeping, thinning
from .log.appender import Appender
from .log.custody import take_custody
from .log.view import Log, extent
from .log.writer import ID_LEASE, LogWriter
from .store import Store

NO_ROWS = np.empty(0, np.int64)
_SHARED_POLL_SECONDS = 0.1
_STATE_SYNC_SECONDS = 60.0  # each sync makes the next store to every page fault again


class FlushingStore(Store):
    """A store that flushes one log: when asked, in the background, and as it closes."""

    def __init__(self, root: Path, name: str | None, lock: threading.RLock, interval: float | None) -> None:
        self._lock, self._interval = lock, interval
        self._commit_lock = threading.RLock()  # whoever holds it never waits for `_lock`
        # Shards to thin, each with the serial of the state that makes the discards in it durable.
        self._plans: deque[tuple[int, thinning.Plan]] = deque()
        self._wake = threading.Event()
        self._failure: Exception | None = None  # from the background, until a call has raised it
        # After an I/O error Linux may drop the unwritten pages, and a second sync would wrongly succeed.
        # So this one is never cleared, and nothing is committed after it.
        self._io_error: OSError | None = None
        self._states_synced = time.monotonic()
        self._thread = threading.Thread(
            target=self._flush_in_background, name="diskreplay-flush", daemon=True
        )
        self.appender: Appender | None = None
        self.name = name
        self.index = opening.register_writer(root, name)
        self._custody: locks.FileLock | None = None
        super().__init__(root)

    def _take_over(self, seed: int | None) -> None:
        """Take custody of the log, recover it, and load the others."""
        self._custody = take_custody(self.manifest.log_folder(self.root, self.index), self.name)
        self.manifest = manifest.read(self.root)  # the last holder may have changed it
        self.writer = writer = LogWriter(self.root, self.manifest, self.index, self.record)
        writer.check_seed(seed)
        manifest.upgrade(self.root, self.manifest)
        writer.recover()
        self._thinner = thinning.Thinner(writer.log)
        self.load(writer.log)
        self.labels = labels.LabelWriter(writer.log.folder.parent)
        if not writer.was_clean:
            self.labels.adopt(len(self.logs))

    def _last_rows(self) -> np.ndarray:
        return NO_ROWS if self.appender is None else self.appender.last_rows()

    def flush_if_far_ahead(self) -> None:
        if self.writer.log.record.head - self.writer.durable.counts.head > ID_LEASE // 2:
            self._flush(sync_states=False)

    def paused(self) -> threading.RLock:
        """While this is held, no flush touches the files."""
        return self._commit_lock

    def is_displaced(self) -> bool:
        return self._custody is not None and self._custody.is_displaced()

    def is_own_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def raise_failure(self) -> None:
        """Raise what went wrong in the background."""
        self.raise_fault()
        failure, self._failure = self._io_error or self._failure, None
        if failure is not None:
            raise failure

    @contextmanager
    def _syncing(self) -> Iterator[None]:
        """Around work that syncs files: refuse it after an I/O error, and remember one that it meets."""
        if self._io_error is not None:
            raise self._io_error
        try:
            with files.storage_errors(self.root):
                yield
        except StorageError as error:
            if error.errno == errno.EIO:
                self._fail(error)
            raise

    def flush(self, *, keep_spares: bool = False) -> None:
        with self._lock:
            self.raise_failure()
        self._flush(sync_states=True, keep_spares=keep_spares)
        self._tidy()

    def _flush(self, *, sync_states: bool, closing: bool = False, keep_spares: bool = False) -> None:
        with self._syncing():
            with self._lock:
                if self.closed:
                    return
                self.check_in_place()
                # The rows are flushed even if the follower cannot follow them, as on a full disk.
                refusal = self._try_catch_up()
                if refusal is None:
                    self.writer.log.raise_floors()
                last_rows, evicted_labels = self._last_rows(), self.labels.evicted(self.writer.log)
                if closing:
                    self.writer.log.end_all_episodes()
                state = self.writer.capture(last_rows, clean=closing, random=self.record.random)
                released = self.writer.release()
                if not (refusal or closing):  # noted at once, so that a close which overtakes this sees them
                    self._plans += [(state.serial, plan) for plan in self._thinner.plan(state.counts)]
                jobs = [] if refusal else self.follower.prepare_flush(sync_states, closing)
            batched_calls.unmap(released)  # this takes milliseconds
            with self._commit_lock, self._syncing():  # again, as another flush may have just failed
                if not self.closed:
                    self.check_in_place()
                    self.writer.commit(state, keep_spares=keep_spares)
                    if not keep_spares:
                        self.writer.delete_spares()
                    removal.remove(evicted_labels)
                    self.labels.sync()
                    for job in jobs:
                        job()
            with suppress(IndexError):  # whoever flushes helps out, so a close leaves nothing undone
                while not closing:
                    serial, plan = self._plans.popleft()
                    if serial > self.writer.durable.serial:  # the flush that made it is still at work
                        self._plans.appendleft((serial, plan))
                        break
                    self._thin(*plan)
            if refusal:
                raise refusal

    def _thin(self, column: Column, shard: int, ranges: np.ndarray) -> None:
        """Replace a mostly dead shard. Only the rename holds up the buffer's other calls."""
        try:
            # The shard may have been evicted meanwhile, or a reader on Windows may have it mapped.
            with suppress(DamagedError, PermissionError), files.unless_full():
                with self._commit_lock:
                    if not self.closed:
                        thinning.write_thin_copy(column, shard, ranges)
                with self._lock, self._commit_lock:
                    if not self.closed:
                        self.check_in_place()
                        self._thinner.swap(column, shard)
        finally:
            thinning.draft_of(column).unlink(missing_ok=True)

    def _try_catch_up(self) -> Exception | None:
        try:
            self.follower.catch_up()
        except Exception as error:
            return error
        return None

    def _fail(self, error: Exception) -> None:
        if isinstance(error, OSError) and error.errno == errno.EIO:
            self._io_error = error
        self._failure = error
        if self.appender is not None:
            self.appender.halt()

    def _flush_in_background(self) -> None:
        flushed, pause = time.monotonic(), self._interval or 1.0
        pause /= math.ceil(pause / SPARE_SECONDS)  # spares expire meanwhile, and the last pause ends on time
        while self._io_error is None:
            woken = self._wake.wait(_SHARED_POLL_SECONDS if len(self.logs) > 1 else pause)
            self._wake.clear()
            try:
                with self._lock:
                    if self.closed:
                        return
                    self.check_in_place()
                    self.refresh()
                    changed = self.writer.has_changed() or self.labels.unsynced
                now = time.monotonic()
                if woken or (self._interval and now - flushed >= self._interval):
                    sync_states = now - self._states_synced > _STATE_SYNC_SECONDS
                    if sync_states:
                        self._states_synced = now
                    flushed = now
                    if changed or sync_states or (self.name is None and len(self.logs) > 1):
                        self._flush(sync_states=sync_states, keep_spares=True)
                    self._tidy()
                with files.storage_errors(self.root), self._commit_lock:
                    self.writer.delete_spares(SPARE_SECONDS)
            except Exception as error:
                with self._lock:
                    self._fail(error)

    def _tidy(self) -> None:
        """Delete the folders that could not go before, and the evicted shards of logs without a writer."""
        if self.manifest.leftovers:
            with files.storage_errors(self.root), self._commit_lock:
                if not (self.closed or self.is_displaced()):
                    manifest.retry_leftovers(self.root)
        with self._lock:
            settings = self.manifest
            others = [log for log in self.logs if not log.record.owned and not log.has_writer]
            if others:
                self.follower.catch_up()
            tails = {log: log.serial_of(log.record.tail) for log in others if _has_evicted_files(log)}
        for log, tail in tails.items():
            with files.storage_errors(self.root), self._commit_lock:
                lock = custody_lock(log.folder)
                if not self.closed and lock.acquire(wait=False):
                    try:
                        trim(self.root, settings, log.index, tail)
                    finally:
                        lock.release()

    def close(self) -> None:
        with self._lock:
            try:
                if self._plans or self._thinner.is_due():
                    self._flush(sync_states=False)
                self._flush(sync_states=True, closing=True)
            finally:
                self.abandon()

    def abandon(self) -> None:
        """Let go of everything without flushing, as a kill would."""
        with self._lock, self._commit_lock:
            if self.appender is not None:
                self.appender.halt()
            super().abandon()
            if hasattr(self, "writer"):
                self.writer.retire()
            if self._custody is not None:
                self._custody.release()
            self._wake.set()


def _has_evicted_files(log: Log) -> bool:
    log.raise_floors()
    return any(
        extent(name, log.record)[0] >> column.spec.shift
        > extent(name, log.state.counts)[0] >> column.spec.shift
        for name, column in log.columns.items()
    )


def trim(
    root: Path, settings: manifest.Manifest, index: int, first_live: int, dropped: np.ndarray = NO_ROWS
) -> None:
    """Evict from a log that has no writer, and drop some of its episodes. The caller has taken custody."""
    record = StoreRecord()
    writer = LogWriter(root, settings, index, record)
    writer.recover()
    bookkeeping.evict_to(writer.log.address, writer.log.first_row_from(first_live))
    writer.log.raise_floors()
    random = writer.durable.random if writer.was_clean else random_state(None)
    if len(dropped):
        writer.drop(dropped, NO_ROWS)
    evicted_labels = list(labels.evicted_files(writer.log))
    writer.commit(writer.capture(NO_ROWS, clean=True, random=random))
    removal.remove(evicted_labels)
    writer.retire()
