"""Which files in a buffer's folder are its own. Nothing else is ever copied, changed or deleted.

People keep models and notes in a buffer's folder, under any name and at any depth. So a folder is ours
only if the manifest names it, and within it only what its `Inventory` accounts for.
"""

import os
import re
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diskreplay.errors import AlreadyExistsError, DamagedError
from diskreplay.system import files, removal

from . import documents
from .arrays import METADATA, group_metadata
from .records import MAX_LOGS
from .state import COPIES, CURSOR

CONTROL = "control"  # an array of one word, which changes with the manifest; the set-up lock lies beside it
BACKUP = "manifest.json"
SAMPLING = "sampling"  # the folder of the per-row state, such as priorities
TREE = "tree"  # the part of that state which is rebuilt instead of copied
LABELS = "labels"
DRAFT = files.DRAFT

LABEL_FILE = re.compile(r"(0|[1-9][0-9]{0,14})\.jsonl")
_SHARD_NAME = re.compile(r"(spare\.)?c\.(0|[1-9][0-9]*)(\.0)*")
_BUILT_IN_STATES = ("priorities", "tokens", TREE)

# A layout maps the name of each of our subfolders to its layout, and of each of our files to None.
Layout = dict[str, Any]
_NUMBERED = "/"  # no file has this name; in a layout, it gives the test for the folder's numbered files
_GROUP: Layout = {METADATA: None}
_ARRAY: Layout = _GROUP | {_NUMBERED: lambda path: is_shard(path)}
_LABELS: Layout = {_NUMBERED: lambda path: LABEL_FILE.fullmatch(path.name)}
_CURSOR: Layout = _ARRAY | dict.fromkeys([*COPIES, "custody.lock", "writer.lock"])
_CONTROL: Layout = _ARRAY | dict.fromkeys([BACKUP, "lock"])


@dataclass(frozen=True)
class Inventory:
    """What we put in a data folder or, with `data`, in a whole buffer that has a data folder of that name."""

    logs: int
    arrays: list[str]  # of each log
    states: list[str]  # the folders under `sampling/`
    data: str | None = None

    @classmethod
    def decode(cls, content: dict[str, Any]) -> Inventory:
        """The names are only ever compared with those on disk, so none can lead out of the folder."""
        arrays, states = (list(map(str, content[key])) for key in ("arrays", "states"))
        return cls(
            documents.whole(content["logs"], 1, MAX_LOGS),
            arrays,
            states,
            None if content["data"] is None else str(content["data"]),
        )

    def entries(self, folder: Path) -> Iterator[Path]:
        """Our files and folders there, each folder after its contents."""
        log: Layout = _GROUP | {CURSOR: _CURSOR}
        for group, _, name in (array.rpartition("/") for array in self.arrays):
            parent = log.setdefault(group, dict(_GROUP)) if group else log
            if parent is not None and parent is not _ARRAY and parent is not _CURSOR:
                parent[name] = _ARRAY
        layout = _GROUP | _for_each_log(self.logs, log)
        layout[SAMPLING] = _GROUP | dict.fromkeys(self.states, _GROUP | _for_each_log(self.logs, _ARRAY))
        layout[LABELS] = _GROUP | {"lock": None} | _for_each_log(self.logs, _LABELS)
        return _walk(folder, _GROUP | {CONTROL: _CONTROL, self.data: layout} if self.data else layout)

    def remove(self, folder: Path) -> bool:
        """Delete what is ours there. Returns False if some of it has to wait."""
        return removal.remove(self.entries(folder))


def state_entries(folder: Path, logs: int) -> Iterator[Path]:
    """Our files and folders in one folder under `sampling/`, each folder after its contents."""
    return _walk(folder, _GROUP | _for_each_log(logs, _ARRAY))


def has_state_arrays(folder: Path, logs: int) -> bool:
    """Whether any array there has a file of ours. Its folder alone may be left for a user's files."""
    return any(path.parent != folder and path.is_file() for path in state_entries(folder, logs))


def states_in(data: Path, arrays: list[str], overlays: list[str]) -> list[str]:
    """The per-row states of a data folder: those that the manifest implies, and any whose note names it."""
    names = [*_BUILT_IN_STATES, *overlays]
    names += (f"updates.{name.removeprefix('fields/')}" for name in arrays if name.startswith("fields/"))
    found = []
    with suppress(DamagedError, FileNotFoundError):
        found = os.listdir(files.subfolder(data, SAMPLING))
    for name in set(found) - set(names):
        with suppress(DamagedError, OSError, LookupError, TypeError):
            note = documents.read_json(files.subfolder(data / SAMPLING, name) / METADATA)
            if note["attributes"]["diskreplay"]["name"] == name:
                names.append(name)
    return sorted(set(names))


def is_shard(path: Path) -> bool:
    """Whether this file in one of our arrays is a shard, or what a crash left of one.

    A shard ends in the offset and the size of its last chunk, which are zeros if a crash lost them.
    """
    if _SHARD_NAME.fullmatch(path.name):
        with suppress(DamagedError), files.opened(path) as descriptor:
            size = os.fstat(descriptor).st_size
            end = files.read_at(descriptor, 16, max(size - 16, 0))
            return not size or (len(end) == 16 and all(-1 <= n <= size for n in struct.unpack("<qq", end)))
    return False


def check_free(path: Path) -> None:
    """Refuse to put a new shard in the place of a file that is not one."""
    if os.path.lexists(path) and not is_shard(path):
        raise in_the_way(path)


def check_free_group(folder: Path) -> None:
    """Refuse to make a Zarr group of anything but a plain folder, or what an earlier attempt left."""
    if os.path.lexists(folder) and not files.is_folder(folder):
        raise in_the_way(folder)
    if os.path.lexists(path := folder / METADATA):
        content = documents.read_document(path).strip(b"\0")  # a power cut can leave zeros
        if not group_metadata({}).startswith(content):
            raise in_the_way(path)


def in_the_way(path: Path) -> AlreadyExistsError:
    return AlreadyExistsError(
        f"{path} is not one of the buffer's files, but has a name that it needs: move it elsewhere"
    )


def _for_each_log(logs: int, layout: Layout) -> Layout:
    return {f"log-{index}": layout for index in range(logs)}


def _walk(folder: Path, layout: Layout) -> Iterator[Path]:
    try:
        if not files.is_folder(folder):
            return
        entries = sorted(os.scandir(folder), key=lambda entry: (entry.name == METADATA, entry.name))
    except FileNotFoundError, NotADirectoryError:
        return
    for entry in entries:
        path = folder / entry.name
        if layout.get(entry.name):
            yield from _walk(path, layout[entry.name])
        elif entry.is_file(follow_symlinks=False) and (
            entry.name in layout
            or entry.name.startswith(DRAFT)
            or (_NUMBERED in layout and layout[_NUMBERED](path))
        ):
            yield path
    yield folder
