"""One process's hold on a buffer: its lock, its store, and how it opens, closes and crosses a fork."""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from .arguments import check_seed, check_whole
from .errors import ClosedError, InvalidInputError, ReadOnlyError
from .jit.compiling import compiled
from .options import Options
from .sampling.batches.pipeline import Batches, check_settings
from .sampling.rewriting import overlays_for, rewrite, split_added
from .sampling.rowstate import registry
from .sampling.rowstate.follower import RowStates
from .sampling.rowstate.priorities import as_priorities, check_priorities
from .sampling.samplers import Sampler
from .storage import opening, snapshot
from .storage.blobs.appending import BlobAppender
from .storage.blobs.forms import count_steps
from .storage.encodings.inputs import as_array, cast
from .storage.format import manifest
from .storage.format.records import MAX_ENVS, SERIAL_BITS, Tally
from .storage.format.settings import Manifest
from .storage.format.state import TALLY_OFFSET
from .storage.log.append_kernel import append
from .storage.log.appender import wrong_count
from .storage.log.plan import ACROSS_ENVS, ONE_STEP
from .storage.opening import Requested
from .storage.store import Follower, Store
from .storage.writing_store import WritableStore, check_capacity, random_state, writable
from .system import files, native
from .system.threads import call_regularly

_IDLE_SECONDS = 1.0
_FEW_STEPS = 256
_NOTHING_REQUESTED = Requested(None, {}, None, None)


class Handle:
    """Until `open` is called, and again after a fork, it is a reader that opens when first used."""

    _all: ClassVar[weakref.WeakValueDictionary[int, Handle]] = weakref.WeakValueDictionary()

    def __init__(self, root: Path, options: Options) -> None:
        self.root, self.options = root, options
        self.closed = False
        self._requested = _NOTHING_REQUESTED  # what the program asked for, which a restore does not undo
        self._become_reader()
        self._all[id(self)] = self

    def _become_reader(self) -> None:
        self.lock = threading.RLock()
        self.batches: Batches | None = None
        self.read_only, self._process = True, os.getpid()
        self.append = append
        self.encoding: Callable[..., int] | None = None  # takes the kernel's place where steps have blobs
        self.appending = 0  # the append kernel's record, while a plain add needs nothing else
        # Whether `extend` should try the kernel first. A long call needs room, and would be planned twice.
        self.adds_few = False
        self.gated = bool(self.options.limiter or self.options.min_size)  # whether a draw may be held back

    @classmethod
    def _after_fork(cls) -> None:
        for handle in list(cls._all.values()):
            handle.options = handle.options.for_reader()
            if handle.batches is not None:
                handle.batches.store.leave_to_parent()
                handle.batches.state.reset()
            handle._become_reader()

    @classmethod
    def _keep_readers_up(cls) -> None:
        """An idle reader's maps would otherwise keep every shard that it has seen on the disk."""
        for handle in [reference() for reference in cls._all.valuerefs()]:
            if handle is not None and handle.read_only and handle.lock.acquire(blocking=False):
                try:
                    with suppress(Exception):  # its next call meets the same error, and reports it
                        if handle.batches is not None:
                            handle.batches.store.refresh()
                finally:
                    handle.lock.release()

    def close_with(self, owner: object) -> None:
        """Close when `owner` is collected, or the interpreter exits."""
        weakref.finalize(owner, self._close_if_writing)

    def _close_if_writing(self) -> None:
        # A reader holds nothing that needs closing. A forked child can collect before it is made a reader.
        if not self.read_only and os.getpid() == self._process:
            self.close(quietly=True)

    def open(self, mode: str, requested: Requested, seed: int | None) -> None:
        seed, options = check_seed(seed), self.options
        with self.lock, files.storage_errors(self.root):
            if mode != "r":
                opening.create(self.root, requested, exclusive=mode == "x")
            settings = manifest.read(self.root)
            opening.check_requested(self.root, settings, requested)
            if schema := settings.whole_schema():
                check_settings(schema, options.sampler, options.hindsight, options.n_step)
            if mode == "r":
                store = Store(self.root)
            else:
                store = WritableStore(
                    self.root,
                    options.writer,
                    self.lock,
                    allow_cuts=options.allow_cuts,
                    interval=options.flush_interval,
                )
            try:
                if isinstance(store, WritableStore):
                    store.start(requested, seed)
                else:
                    store.load()
                    store.record.random = random_state(seed)
                    check_capacity(store, requested.capacity)
                self.batches, self.read_only = self._batches_of(store), mode == "r"
                if self.read_only:
                    call_regularly(Handle._keep_readers_up, _IDLE_SECONDS, os.getpid())
                if requested is not _NOTHING_REQUESTED:
                    self._requested = requested
            except BaseException:
                store.abandon()
                raise

    def _batches_of(self, store: Store) -> Batches:
        options, store.state_specs = self.options, registry.specs
        try:
            batches = Batches(
                RowStates(store), options.sampler, options.hindsight, options.n_step, options.gamma
            )
            if store.manifest.schema:
                store.refresh()  # which maps the rewritten values, even beside a restore
                batches.schema()
                batches.state.catch_up()
        except Exception:  # the settings were refused, which is no crash
            store.follower = Follower()
            store.close()
            raise
        return batches

    def ready(self) -> Batches:
        """Call with the lock held."""
        if self.closed:
            raise ClosedError(f"{self.root} is closed")
        if self.batches is None:
            self.open("r" if self.read_only else "a", _NOTHING_REQUESTED, None)
        assert self.batches is not None
        return self.batches

    @contextmanager
    def access(self, *, flush: bool = False) -> Iterator[Batches]:
        with self.lock:
            batches = self.ready()
            batches.store.refresh()
            if flush:
                self.flush()
            yield batches

    def manifest(self) -> Manifest:
        with self.access() as batches:
            return batches.store.manifest

    def writable(self, action: str) -> WritableStore:
        return writable(self.ready().store, action)

    def owner(self, action: str) -> WritableStore:
        store = self.writable(action)
        if store.name is not None:
            raise ReadOnlyError(f"cannot {action}: only the handle opened without a writer= name may")
        return store

    def add(
        self, values: dict[str, Any], axis: int, env: Any, priority: Any, episode_end: Any = None
    ) -> None:
        arguments = {}
        if axis == ACROSS_ENVS and env is not None:
            arguments["env_ids"] = env_ids = _per_step("env", env, np.int64)
            # The highest stands for all of them, unless there is a negative one to refuse.
            env = int(env_ids.max(initial=0) if env_ids.min(initial=0) >= 0 else env_ids.min())
        env = 0 if env is None and axis == ACROSS_ENVS else check_whole("env", env, 0, MAX_ENVS - 1)
        if episode_end is not None:
            arguments["episode_ends"] = _per_step("episode_end", episode_end, np.bool_)
        if priority is not None:
            first = () if axis == ONE_STEP else (count_steps(values),)
            arguments["priorities"] = as_priorities(priority, first).reshape(-1)
            check_priorities(arguments["priorities"])
        if self.options.limiter:
            self.options.limiter.wait(True, self.totals)
        with self.lock:
            store, batches = self.writable("add"), self.ready()
            added = None
            if store.manifest.added:
                values, added = split_added(store, values, axis != ONE_STEP)
            if arguments and axis != ONE_STEP and store.appender is None:
                _check_lengths(values, arguments)  # before a first write fixes the fields
            if (appender := store.appender_for(values, axis, batches.check_schema)) is None:
                return
            state = batches.state
            review, sets_priorities = state.review(), priority is not None and state.owned
            if sets_priorities:
                state.priorities()
            if added:
                overlays_for(state, added)  # so that a full disk refuses the whole call
            count = appender.add(values, axis, env, arguments, review)
            store.raise_fault()
            if sets_priorities:
                state.give_priorities(count, arguments["priorities"])
            if added:
                log = store.writer.log
                rewrite(state, log.ids_of(np.arange(log.record.head - count, log.record.head)), added)
            store.flush_if_far_ahead()
            self.append = compiled(append)
            self.encoding = appender.add_plainly if isinstance(appender, BlobAppender) else None
            self.adds_few = count <= _FEW_STEPS and self.encoding is None
            self.appending = 0 if review or self.options.limiter else appender.address

    def end_episode(self, env: int, *, discard: bool) -> None:
        env = check_whole("env", env, 0, MAX_ENVS - 1)
        with self.lock:
            self.writable("change an episode").end_episode(env, discard=discard)

    def set_sampler(self, sampler: Sampler) -> None:
        with self.access() as batches:
            self.appending = 0
            try:
                batches.set_sampler(sampler)
                batches.state.try_out()
                self.options.sampler = sampler
            except BaseException:
                batches.set_sampler(self.options.sampler)
                raise

    def resize(self, capacity: int | None) -> None:
        with self.access(flush=True):
            self.owner("resize").set_bounds(capacity)
            self._requested = replace(self._requested, capacity=None)
            self.flush()

    def clear(self) -> None:
        with self.access(flush=True) as batches:
            self.owner("clear").set_bounds(batches.store.manifest.capacity, clear=True)
            batches.state.catch_up()  # or else the priorities of evicted steps would be taken in later
            batches.state.tally.max_priority = 1.0
            self.flush()

    def totals(self) -> tuple[int, int]:
        """The steps added and sampled, by all writers."""
        with self.lock:
            store = self.ready().store
            store.refresh()
            return sum(log.record.head for log in store.logs), sum(tally.sampled for tally in _tallies(store))

    def largest_id(self) -> int:
        with self.access() as batches:
            return max(
                (log.index << SERIAL_BITS) + log.serial_of(log.record.head) for log in batches.store.logs
            )

    def stats(self) -> dict[str, int]:
        with self.access() as batches:
            added, sampled = self.totals()
            logs = batches.store.logs
            own = batches.state.tally if self.read_only else Tally()  # a reader's counts are in no log
            discarded = sum(log.record.discarded for log in logs)
            return {
                "added": added,
                "sampled": sampled + own.sampled,
                "evicted": added - discarded - sum(map(len, logs)),
                "cut": sum(log.record.cut for log in logs),
                "discarded": discarded,
                "stale_updates": own.stale_updates
                + sum(tally.stale_updates for tally in _tallies(batches.store)),
            }

    def flush(self, *, keep_spares: bool = False) -> None:
        with self.lock:
            store = self.ready().store
        if isinstance(store, WritableStore):
            store.flush(keep_spares=keep_spares)

    def restore(self, name: str) -> None:
        with self.access(flush=True):
            store = self.owner("restore")
            try:
                with store.paused():
                    snapshot.restore(store, name, may_grow=self._requested.capacity is None)
                self._let_go()
            except BaseException:
                if store.closed or manifest.read(self.root).data != store.writer.log.folder.parent.name:
                    self._let_go()
                raise
            # A checkpoint from before the first write leaves the fields to be declared again.
            self.open("a", _NOTHING_REQUESTED if manifest.read(self.root).schema else self._requested, None)

    def _let_go(self) -> None:
        """Drop the store, to open it again when next used. Repeat this if it is interrupted."""
        self.appending, self.encoding = 0, None
        if self.batches is not None:
            self.batches.store.abandon()
            self.batches.state.reset()
        self.batches = None

    def close(self, quietly: bool = False) -> None:
        """With `quietly`, a folder that has been deleted is no error."""
        if self.batches is not None and self.batches.store.is_own_thread():
            # The garbage collector can run anywhere.
            threading.Thread(target=self.close, args=(quietly,)).start()
            return
        with self.lock:
            try:
                self.appending, self.closed = 0, True
                if self.batches is not None and not (quietly and self.batches.store.is_displaced()):
                    self.batches.store.close()
            finally:
                self._let_go()


def release(path: str | os.PathLike[str]) -> int:
    """Close every buffer through which this process writes to the folder `path`, and return how many.

    It is for a buffer that is out of reach, as after a notebook cell is run again. Nothing is lost.
    """
    root = Path(path).expanduser().resolve()
    handles = [each for each in list(Handle._all.values()) if not (each.closed or each.read_only)]
    handles = [each for each in handles if each.root.resolve() == root]
    for handle in handles:
        handle.close(quietly=True)
    return len(handles)


def _tallies(store: Store) -> list[Tally]:
    return [Tally.from_address(log.record.cursor + TALLY_OFFSET) for log in store.logs]


def _check_lengths(values: dict[str, Any], arguments: dict[str, np.ndarray]) -> None:
    steps = count_steps(values)
    for array in arguments.values():
        if len(array) != steps:
            raise wrong_count(steps, len(array))


def _per_step(name: str, values: Any, dtype: type[np.generic]) -> np.ndarray:
    array = as_array(name, values)
    if array.ndim != 1 or (name == "env" and array.dtype == bool):
        raise InvalidInputError(
            f"{name}: got {array.dtype} {array.shape}, expected one {np.dtype(dtype)} for each step"
        )
    return cast(name, array, np.dtype(dtype))


native.after_fork(Handle._after_fork)
