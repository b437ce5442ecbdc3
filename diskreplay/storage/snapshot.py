"""Checkpoints, restores and forks: copies of a buffer that share its sealed shards through hard links."""

import os
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from diskreplay.errors import AlreadyExistsError, DamagedError, InvalidInputError, NotFoundError
from diskreplay.system import files

from . import labels
from .column import Column
from .format import manifest, ownership
from .format.arrays import describe_group
from .format.ownership import SAMPLING, TREE
from .format.records import CURSOR_SWAPS
from .format.settings import Manifest
from .format.state import State, create_log, read_cursor, read_state
from .log.custody import take_custody
from .log.view import DERIVED, Log, extent, final_mark
from .log.writer import ID_LEASE
from .store import Store
from .workspace import workspace

UNDO = "before-restore"
_ATTEMPTS = 20


class _Overtaken(DamagedError):
    """A live writer changed what was being copied, so the copy starts again."""


def state_of_copy(log: Log, state: State) -> State:
    _, tally = read_cursor(log.folder)
    # A flush of its own has just made a writer's log durable, and nothing is added meanwhile.
    state = replace(state, clean=state.clean or bool(log.record.owned), described=bool(log.columns))
    if not state.clean and state.max_priority < tally.max_priority < float("inf"):
        state.max_priority = tally.max_priority
    return state


def _copy_log(log: Log, state: State, target: Path) -> None:
    """Write the log as a kill would leave it: its durable state, and the rows up to this view's head."""
    counts, state = log.counts(), state_of_copy(log, state)
    create_log(target, state, counts)
    for name, column in log.columns.items():
        folder, spec = target / name, column.spec
        if folder.parent != target:
            describe_group(folder.parent)
        folder.mkdir(exist_ok=True)
        start, flushed = extent(name, state.counts)
        stop = max(flushed, extent(name, counts)[1])
        for shard in spec.shards(start, stop):
            source, copy = column.path(shard), folder / spec.shard_name(shard)
            if shard < final_mark(name, state) >> spec.shift and name != "episodes":  # a drop changes it
                with suppress(OSError):  # another file system, or one without hard links
                    os.link(source, copy, follow_symlinks=False)
            elif name in DERIVED and shard >= spec.shards(0, flushed).stop and not source.exists():
                continue  # a power cut lost it, and recovery makes it again
            if not os.path.lexists(copy):
                with files.created(copy) as descriptor:
                    spec.copy_shard(source, descriptor, stop - (shard << spec.shift))
            if not os.path.lexists(source):  # evicted just now, so its writer may be filling it again
                raise DamagedError(source, "it is missing")
        spec.finish(folder, stop)


def _copy_sampling_state(store: Store, target: Path) -> None:
    """Any mix of older and newer pages of it is valid, so its owner need not pause."""
    source = files.subfolder(store.root, f"{store.manifest.data}/{SAMPLING}")
    for name in set(store.manifest.inventory(store.root).states) - {TREE}:
        for path in ownership.state_entries(source / name, len(store.logs)):
            copy = target / path.relative_to(source)
            describe_group(target)
            if not path.is_dir():
                copy.parent.mkdir(parents=True, exist_ok=True)
                with suppress(DamagedError):  # evicted meanwhile
                    files.copy_sparse(path, copy)
    for name, spec in store.state_specs(store.manifest).items():
        for log in store.logs:
            if (folder := target / name / log.folder.name).exists():
                lacking = set(spec.shards(log.record.tail, log.record.head)) - set(spec.shards_in(folder))
                present = spec.shards_in(source / name / log.folder.name) if lacking else []
                if present and min(lacking) < present[0] and store.logs[0].has_writer:
                    raise _Overtaken(source / name, "its owner keeps evicting it")
                Column(folder, spec).finish(log.record.head, durably=False)


def _swaps(store: Store) -> list[int]:
    """It changes when a writer joins, or thins a shard that a copy in progress may need whole."""
    return [log.cursor[CURSOR_SWAPS] for log in store.logs]


def _copy_data(store: Store, target: Path, **state_changes: Any) -> None:
    for attempt in reversed(range(_ATTEMPTS)):
        store.refresh()
        folders, swaps = [log.folder for log in store.logs], _swaps(store)
        describe_group(target)
        for log in store.logs:  # before the rows, so that none of those has had its labels evicted
            labels.copy(log.folder.parent, target, log.index)
        states = [read_state(folder) for folder in folders]
        store.refresh()
        try:
            for log, state in zip(store.logs, states, strict=False):
                if state.breaks[-1][1] != log.record.break_offset and not state.clean:
                    raise _Overtaken(log.folder, "its writer keeps restarting")
                _copy_log(log, replace(state, **state_changes), target / log.folder.name)
                # The copy of its episodes may show a drop that the copy of its counts lacks.
                if not log.record.discards >= state.dropped_to == read_state(log.folder).dropped_to:
                    raise _Overtaken(log.folder, "its episodes keep being dropped")
            if _swaps(store) != swaps:
                raise _Overtaken(store.root, "its writers keep changing")
            _copy_sampling_state(store, target / SAMPLING)
            return
        except DamagedError as error:  # another writer's flush may have deleted a shard meanwhile
            store.manifest.inventory(store.root).remove(target)
            moved_on = any(
                read_state(folder).serial != state.serial
                for folder, state in zip(folders, states, strict=True)
            )
            if not attempt or not (moved_on or isinstance(error, _Overtaken) or _swaps(store) != swaps):
                raise


def _first_live(store: Store) -> list[int]:
    return [log.serial_of(log.record.tail) for log in store.logs]


def settings_of_copy(store: Store) -> Manifest:
    return replace(
        store.manifest,
        data=Manifest.data,
        folders=1,
        checkpoints=[],
        leftovers={},
        first_live=_first_live(store),
        format=manifest.FORMAT,
    )


def copy_buffer(store: Store, target: Path, **state_changes: Any) -> None:
    """Make `target` a buffer like this one, without checkpoints. The caller clears up after a failure."""
    target.mkdir(exist_ok=True)
    _copy_data(store, target / Manifest.data, **state_changes)
    manifest.create_control(target)
    settings = settings_of_copy(store)
    files.sync_tree(target)
    manifest.write(target, settings)
    files.sync_folder(target.parent)


def _find(root: Path, settings: Manifest, name: str) -> dict[str, Any]:
    for entry in settings.checkpoints:
        if entry["name"] == name:
            return entry
    names = [entry["name"] for entry in settings.checkpoints]
    raise NotFoundError(f"{root} has no checkpoint {name!r}; it has {names[-20:] or 'none'}")


def checkpoint_path(root: Path, name: str) -> Path:
    return files.subfolder(root, _find(root, manifest.read(root), name)["folder"])


def _add_checkpoint(store: Store, settings: Manifest, name: str) -> None:
    inventory = replace(settings.inventory(store.root), data=Manifest.data)
    folder = manifest.new_folder(store.root, settings, "checkpoint", inventory)
    copy_buffer(store, store.root / folder)
    _drop_checkpoint(store.root, settings, name)
    length = sum(map(len, store.logs))
    settings.checkpoints.append({"name": name, "folder": folder, "time": time.time(), "length": length})


def _drop_checkpoint(root: Path, settings: Manifest, name: str) -> None:
    for entry in [entry for entry in settings.checkpoints if entry["name"] == name]:
        settings.checkpoints.remove(entry)
        settings.leftovers[entry["folder"]] = manifest.checkpoint_inventory(root / entry["folder"], settings)


def checkpoint(store: Store, name: str, overwrite: bool) -> None:
    with manifest.changing(store.root) as settings:
        if not overwrite and any(entry["name"] == name for entry in settings.checkpoints):
            raise AlreadyExistsError(f"{store.root} has a checkpoint {name!r} already; pass overwrite=True")
        _add_checkpoint(store, settings, name)


def delete_checkpoint(root: Path, name: str) -> None:
    with manifest.changing(root) as settings:
        _drop_checkpoint(root, settings, _find(root, settings, name)["name"])


def _capacity_for(source: Store, capacity: int | None) -> int | None:
    """The capacity that is in force stays, unless it would evict some of a checkpoint's steps."""
    return capacity if capacity is None or source.refresh() <= capacity else source.manifest.capacity


def restore(store: Store, name: str, *, may_grow: bool) -> None:
    """Switch the folder to a copy of a checkpoint, in one rename. The store is of no use afterwards."""
    with ExitStack() as held, manifest.changing(store.root) as settings:
        source = Store(checkpoint_path(store.root, name))
        source.load()
        held.callback(source.close)
        capacity = _capacity_for(source, settings.capacity)
        if capacity != settings.capacity and not may_grow:
            raise InvalidInputError(
                f"checkpoint {name!r} has {source.refresh()} steps, but {store.root} was opened with "
                f"capacity={settings.capacity}; to restore it, open the buffer with more or with none"
            )
        store.refresh()
        for log in store.logs[1:]:
            held.callback(take_custody(log.folder, settings.writers[log.index]).release)
        _add_checkpoint(store, settings, UNDO)
        unused = [log.serial_of(log.record.head) + ID_LEASE for log in store.logs]
        for index, serial in enumerate(settings.first_unused[: len(unused)]):
            unused[index] = max(unused[index], serial)
        settings.leftovers[settings.data], settings.capacity = settings.inventory(store.root), capacity
        for setting in ("frame_stack", "declared", "schema", "shifts", "added", "overlays"):
            setattr(settings, setting, getattr(source.manifest, setting))
        inventory = replace(source.manifest.inventory(source.root), logs=len(settings.writers))
        settings.data = manifest.new_folder(store.root, settings, "data", inventory)
        _copy_data(source, store.root / settings.data)
        settings.first_live, settings.first_unused = _first_live(source), unused
        for index in range(len(source.logs), len(settings.writers)):
            create_log(settings.log_folder(store.root, index), State())
        files.sync_tree(store.root / settings.data)
        files.sync_folder(store.root)


def fork(store: Store, target: Path, capacity: int | None) -> None:
    """Make a new buffer at `target`. `capacity` is the one in force, if `store` is a checkpoint."""
    if os.path.lexists(target) and not (target.is_dir() and not any(target.iterdir())):
        raise AlreadyExistsError(f"{target} exists already, and a fork overwrites nothing")
    with files.storage_errors(target):
        files.make_folder(target.parent)
        with workspace(target.parent, target.name) as folder:
            copy_buffer(store, draft := folder / "new", seed=None, random=None)
            if capacity != store.manifest.capacity:
                with manifest.changing(draft) as settings:
                    settings.capacity = _capacity_for(store, capacity)
            with suppress(FileNotFoundError):
                target.rmdir()  # Windows cannot rename onto an empty folder
            draft.rename(target)
        files.sync_folder(target.parent)
