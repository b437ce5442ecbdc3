"""Write a file or a folder so that it appears whole or not at all, and replaces only what we wrote."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from .arguments import check_flag, refuse_url
from .errors import (
    AlreadyExistsError,
    DamagedError,
    FormatError,
    InvalidInputError,
    LockedError,
    NotABufferError,
)
from .nested import leaf_at
from .storage.format import documents, manifest, ownership
from .storage.format.arrays import METADATA
from .storage.format.state import read_state, writer_lock
from .storage.workspace import PRECIOUS, workspace
from .system import files

StrPath = str | os.PathLike[str]

EXPORT_ATTRIBUTE = "diskreplay_export"  # of an exported Zarr group; under "files" it has what `listing` gives
_EXPORT_RECORD = ".diskreplay-export.json"  # the same, for an exported folder of any other kind
_MINARI_KEYS = {"total_episodes", "total_steps", "observation_space", "action_space"}
_MINARI_FILES = ["data/metadata.json", "data/main_data.hdf5"]


@contextmanager
def staged(
    destination: StrPath, *, overwrite: bool = False, sources: Iterable[StrPath] = ()
) -> Iterator[Path]:
    """Yield an unused path to write a file or a folder to, which becomes `destination` if the block succeeds.

    After an error or Ctrl-C the destination is as it was.

    Args:
        destination: Where the result goes.
        overwrite: Replace a file, a buffer, an archive or an exported dataset. Other files that lie in such
            a folder stay where they are.
        sources: Paths that are being read, which the destination may not overlap.

    Raises:
        AlreadyExistsError: The destination holds something that may not be replaced.
        LockedError: It is a buffer with a live writer.
    """
    target, overwrite = Path(destination).expanduser().resolve(), check_flag("overwrite", overwrite)
    if not target.exists():
        refuse_url(target)
    for source in (Path(source).expanduser().resolve() for source in sources):
        if source.is_relative_to(target) or target.is_relative_to(source):
            raise InvalidInputError(f"the destination {target} overlaps the source {source}: choose another")
    _replaceable_entries(target, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so that publishing is a rename within one file system.
    with workspace(target.parent, target.name) as folder:
        draft = folder / "new" / target.name
        draft.parent.mkdir()
        yield draft
        (files.sync_tree if draft.is_dir() else files.sync_file)(draft)
        replaced = _replaceable_entries(target, overwrite)  # again, since the work may have taken hours
        if draft.is_file() and target.is_file():
            files.replace(draft, target)
            files.sync_folder(target.parent)
        else:
            _exchange(draft, target, _whole_entries(target, replaced), folder)


def _whole_entries(path: Path, replaced: set[Path]) -> list[Path]:
    """The fewest files and folders that take all of `replaced` with them, and nothing else."""
    if path not in replaced:
        return []
    if not path.is_dir():
        return [path]
    children = sorted(path.iterdir(), key=lambda child: child.name != METADATA)
    whole = [entry for child in children for entry in _whole_entries(child, replaced)]
    return [path] if whole == children else whole


def _arrivals(draft: Path, target: Path, leaving: set[Path]) -> Iterator[tuple[Path, Path]]:
    """The renames that put the draft in place, around whatever stays."""
    if target in leaving or not os.path.lexists(target):
        yield draft, target
    elif draft.is_dir() and target.is_dir() and not target.is_symlink():
        for child in sorted(draft.iterdir(), key=lambda child: child.name == METADATA):
            yield from _arrivals(child, target / child.name, leaving)
    else:
        raise AlreadyExistsError(f"{target} is or holds a file that diskreplay did not write: move it away")


def _exchange(draft: Path, target: Path, leaving: list[Path], folder: Path) -> None:
    """Usually two renames. Where other files stay, the root document leaves first and arrives last."""
    renames = [(path, folder / PRECIOUS / str(number)) for number, path in enumerate(leaving)]
    renames += _arrivals(draft, target, set(leaving))
    try:
        (folder / PRECIOUS).mkdir()
        for old, new in renames:
            old.rename(new)
    except BaseException:
        for old, new in reversed(renames):
            if not os.path.lexists(old):
                new.rename(old)
        with suppress(FileNotFoundError):
            (folder / PRECIOUS).rmdir()
        raise
    for parent in {new.parent for _, new in renames}:
        files.sync_folder(parent)
    (folder / PRECIOUS).rename(folder / "old")


def listing(folder: Path) -> list[str]:
    """The files of a folder that has just been written."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def record_export(folder: Path) -> None:
    """Note which files an export wrote, so that a later one may replace those and no others."""
    files.write_new(folder / _EXPORT_RECORD, json.dumps({"files": listing(folder)}).encode())


def kind_of(folder: Path) -> Literal["buffer", "archive", "dataset"] | None:
    """Judged by what its documents say, since a mistyped path must not cost anyone another kind of folder."""
    root, backup = (
        _object_in(folder / name, "attributes")
        for name in (METADATA, f"{ownership.CONTROL}/{ownership.BACKUP}")
    )
    if "diskreplay" in root or "diskreplay" in backup:
        return "buffer"
    if manifest.ARCHIVE_ATTRIBUTE in root:
        return "archive"
    return "dataset" if _dataset_files(folder) else None


def _dataset_files(folder: Path) -> list[str]:
    for name, *keys in ([_EXPORT_RECORD], [METADATA, "attributes", EXPORT_ATTRIBUTE]):
        if isinstance(recorded := _object_in(folder / name, *keys).get("files"), list):
            return [name, *map(str, recorded)]
    return _MINARI_FILES if _object_in(folder / _MINARI_FILES[0]).keys() >= _MINARI_KEYS else []


def _object_in(path: Path, *keys: str) -> dict[str, Any]:
    """The JSON object under these keys of a file. Empty if there is none."""
    with suppress(DamagedError, OSError, LookupError, TypeError):
        found = leaf_at(documents.read_json(path), keys)
        if isinstance(found, dict):
            return found
    return {}


def _replaceable_entries(target: Path, overwrite: bool) -> set[Path]:
    """The files and folders at the target that its own record names."""
    if not target.exists():
        return set()
    if target.is_dir() and not any(target.iterdir()):
        return {target}
    if not overwrite:
        raise AlreadyExistsError(f"{target} exists: pass --overwrite (overwrite=True) to replace it")
    if target.is_file():
        return {target}
    kind = kind_of(target)
    if kind is None:
        raise AlreadyExistsError(f"{target} is neither a buffer nor a dataset, so it is not replaced")
    try:
        if kind == "buffer":
            return _buffer_entries(target)
        names = _archive_files(target) if kind == "archive" else _dataset_files(target)
    except FormatError, NotABufferError:
        raise AlreadyExistsError(
            f"{target} is too damaged or too new to tell its own files from others: delete it yourself"
        ) from None
    paths = [path for path in map(target.joinpath, names) if path.is_file()]
    return {entry for path in paths for entry in (path, *path.parents) if not entry.is_symlink()}


def _archive_files(folder: Path) -> list[str]:
    from .archive_catalogue import Catalogue  # which loads Numba

    return [METADATA, *Catalogue.decode(documents.read_document(folder / METADATA), str(folder)).digests]


def _buffer_entries(root: Path) -> set[Path]:
    from .storage.log.view import extent  # which loads Numba

    settings = manifest.read_either(root) or manifest.read(root)
    entries = set(manifest.own_entries(root, settings))
    for index in range(len(settings.writers)):
        with suppress(DamagedError):
            folder = settings.log_folder(root, index)
            if writer_lock(folder).is_taken():
                raise LockedError(f"{root} is being written to, so it is not replaced")
            counts = read_state(folder).counts
            # A shard that the state counts is ours, even if damage has left it unlike one.
            for name, spec in settings.arrays(index).items():
                counted = spec.shards(*extent(name, counts))
                present = spec.shards_in(files.subfolder(folder, name))
                entries.update(
                    folder / name / spec.shard_name(shard) for shard in present if shard in counted
                )
    return entries
