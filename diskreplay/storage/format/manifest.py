"""The root document of a buffer: reading it, and changing it by one atomic rename."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from diskreplay.arguments import refuse_url
from diskreplay.errors import DamagedError, FormatError, NotABufferError
from diskreplay.system import files, locks

from . import documents, ownership
from .arrays import METADATA, ArraySpec
from .documents import whole
from .ownership import BACKUP, CONTROL, DRAFT, Inventory
from .settings import FOLDER_NAME, FORMAT, Manifest, decode

ARCHIVE_ATTRIBUTE = "diskreplay_archive"
_UNPACK = "make a buffer of it with `diskreplay unpack ARCHIVE FOLDER` or dr.unpack"
CONTROL_SPEC = ArraySpec((), "int64", 0, rows=1)
_SYSTEMS_OWN = {"lost+found", ".DS_Store", "desktop.ini"}  # what a folder that looks empty can hold


def is_vacant(root: Path) -> bool:
    """Whether a buffer can be created here: there is nothing, or only what an interrupted creation left."""
    if not root.exists():
        refuse_url(root)
        return True
    names = set(os.listdir(root)) - _SYSTEMS_OWN if root.is_dir() else {METADATA}
    if names == {CONTROL} and (root / CONTROL).is_dir() and not any((root / CONTROL).iterdir()):
        return True
    if names and (not (root / CONTROL / "lock").exists() or not names <= {CONTROL, Manifest.data}):
        return False
    return not any(root.glob(f"{Manifest.data}/*/links"))


def read(root: Path, name: str = METADATA) -> Manifest:
    return documents.patiently(lambda: _read(root, name))


def _read(root: Path, name: str) -> Manifest:
    path = root / name
    if not os.path.lexists(path):
        if not is_vacant(root) and (root / CONTROL / BACKUP).exists():
            raise DamagedError(path, "it is missing")
        if root.suffix.lower() == ".zip" and root.is_file():
            raise NotABufferError(f"{root} is a zip, not a buffer. If it is an archive, {_UNPACK}")
        raise NotABufferError(
            f"{root} is not a diskreplay buffer: "
            + (f"it has no {name}" if root.exists() else "it does not exist")
        )
    document = documents.read_json(path)
    with documents.parsing(path):
        sealed = document.get("attributes", {}).get("diskreplay")
        version = sealed and whole(sealed["format"], 1)
    if sealed is None and not (root / CONTROL / BACKUP).exists():
        if ARCHIVE_ATTRIBUTE in document.get("attributes", {}):
            raise NotABufferError(f"{root} is an archive, not a buffer: {_UNPACK}")
        raise NotABufferError(f"{root} is not a diskreplay buffer: {path} describes other Zarr data")
    if version and version > FORMAT:
        raise FormatError(f"{path} has format {version}, newer than format {FORMAT}: upgrade diskreplay")
    with documents.parsing(path):
        manifest = decode(documents.unseal(sealed, path))
    if len({name.lower() for name in manifest.shifts}) < len(manifest.shifts) and files.ignores_case(path):
        raise FormatError(
            f"{root} was made by release 0.1 with field names that differ only in letter case, and this disk "
            "mixes their folders up. Where it was made, run `diskreplay merge` on it, and copy the result"
        )
    return manifest


def read_either(root: Path) -> Manifest | None:
    """The manifest or, if that cannot be read, its backup."""
    for name in (METADATA, f"{CONTROL}/{BACKUP}"):
        with suppress(FormatError, OSError):
            files.subfolder(root, CONTROL)
            return read(root, name)
    return None


def setup_lock(root: Path) -> locks.FileLock:
    return locks.FileLock(files.subfolder(root, CONTROL) / "lock")


@contextmanager
def setting_up(root: Path) -> Iterator[None]:
    lock = setup_lock(root)
    try:
        with lock:
            yield
    finally:
        lock.release()  # again, in case Ctrl-C broke into taking or releasing it


def revision_path(root: Path) -> Path:
    return files.subfolder(root, CONTROL) / CONTROL_SPEC.shard_name(0)


def create_control(root: Path) -> None:
    CONTROL_SPEC.describe(files.subfolder(root, CONTROL))
    CONTROL_SPEC.write_shard(revision_path(root), bytes(8))
    files.sync_tree(root / CONTROL)


def write(root: Path, manifest: Manifest) -> None:
    """Replace the manifest, and tell every open handle. Call with the set-up lock held."""
    manifest.format = FORMAT
    for name in manifest.listed_folders():
        manifest.leftovers.pop(name, None)
    content, control = manifest.encode(), files.subfolder(root, CONTROL)
    try:
        files.replace_durably(root / METADATA, content, control / DRAFT)
    except OSError as error:
        if error.errno not in files.OUT_OF_ROOM:
            raise
        # Borrow the backup's space, or a full disk would forbid the very calls that make room.
        (control / BACKUP).unlink(missing_ok=True)
        files.replace_durably(root / METADATA, content, control / DRAFT)
    announce(root)
    _finish_change(root, content)


def announce(root: Path) -> None:
    files.unshare(revision_path(root))
    with files.opened(revision_path(root), os.O_WRONLY) as descriptor:
        files.write_at(descriptor, os.urandom(8))


def new_folder(root: Path, manifest: Manifest, kind: str, inventory: Inventory) -> str:
    """Create a "data" or a "checkpoint" folder, which is a leftover until a written manifest lists it.

    Its name is on record before it exists, and has a random part, so it is never a user's folder.
    """
    name, stored = f"{kind}-n{manifest.folders}-{secrets.token_hex(4)}", read(root)
    stored.folders = manifest.folders = manifest.folders + 1
    stored.leftovers[name] = manifest.leftovers[name] = inventory
    write(root, stored)
    (root / name).mkdir()
    return name


def checkpoint_inventory(folder: Path, parent: Manifest) -> Inventory:
    """What is ours in a checkpoint. If its manifests are damaged, the buffer's is the best record left."""
    manifest = read_either(folder) or replace(parent, data=Manifest.data)
    return replace(manifest.inventory(folder), data=manifest.data)


def own_entries(root: Path, manifest: Manifest) -> Iterator[Path]:
    """All the files and folders of a buffer, each folder after its contents."""
    for entry in manifest.checkpoints:
        yield from checkpoint_inventory(root / entry["folder"], manifest).entries(root / entry["folder"])
    for name, inventory in manifest.leftovers.items():
        yield from inventory.entries(root / name)
    yield from replace(manifest.inventory(root), data=manifest.data).entries(root)


def clear_leftovers(root: Path, manifest: Manifest) -> None:
    """Delete what can be deleted now, and keep the rest on record. Call with the set-up lock held."""
    if not manifest.leftovers:
        return
    if not (root / manifest.data).exists():  # the only copy of the rows may be among them
        raise DamagedError(root / manifest.data, "it is missing")
    files.sync_folder(root)  # a kill may have come between the manifest's rename and its sync
    gone = [name for name, inventory in manifest.leftovers.items() if inventory.remove(root / name)]
    if gone:
        files.sync_folder(root)
        manifest.leftovers = {name: each for name, each in manifest.leftovers.items() if name not in gone}
        with files.unless_full():  # the next change repeats this
            write(root, manifest)


def _format_1_leftovers(root: Path, manifest: Manifest) -> dict[str, Inventory]:
    """Format 1 recorded only how many folders it had numbered, so a leftover has to show more than its name.

    A whole checkpoint or data folder under a number not yet handed out could be a user's copy, and stays.
    """
    names, following = set(os.listdir(root)), manifest.folders
    in_use = {name.partition("-")[2] for name in manifest.listed_folders()}
    restoring = {f"checkpoint-{following}", f"data-{following + 1}"}
    leftovers = {}
    for name in filter(FOLDER_NAME.fullmatch, names):
        kind, _, number = name.partition("-")
        folder, own = root / name, read_either(root / name)
        is_dropped = number.isdecimal() and int(number) < following and number not in in_use
        is_unfinished = name == f"checkpoint-{following}" and not os.path.lexists(folder / METADATA)
        if is_dropped or is_unfinished or (name in restoring and restoring <= names):
            inventory = manifest.inventory(root) if kind == "data" else checkpoint_inventory(folder, manifest)
            if not (own and own.format > 1) and any(map(ownership.is_shard, inventory.entries(folder))):
                leftovers[name] = inventory
    return leftovers


def _finish_change(root: Path, content: bytes) -> None:
    """Sync, announce and back up a change. The backup comes last, and so tells if a kill came between."""
    control = files.subfolder(root, CONTROL)
    with suppress(DamagedError):
        if documents.read_document(control / BACKUP) == content:
            return
    files.sync_folder(root)
    announce(root)
    with files.unless_full():  # the next change repeats this
        files.replace_durably(control / BACKUP, content, control / DRAFT)


def _settle(root: Path) -> Manifest:
    """Finish, or clear away, whatever the last change left half done."""
    manifest = read(root)
    if (root / manifest.data).exists():
        _finish_change(root, documents.read_document(root / METADATA))
    if manifest.format == 1:
        manifest.leftovers = _format_1_leftovers(root, manifest)
    clear_leftovers(root, manifest)
    return manifest


@contextmanager
def changing(root: Path) -> Iterator[Manifest]:
    """Read the manifest, let the caller change it, and write it, with other processes kept out."""
    with files.storage_errors(root), setting_up(root):
        manifest = _settle(root)
        before = manifest.encode()
        try:
            yield manifest
            if manifest.encode() != before:
                write(root, manifest)
                clear_leftovers(root, manifest)
        except BaseException:
            with suppress(OSError, DamagedError):
                _settle(root)
            raise


def retry_leftovers(root: Path) -> None:
    """Delete leftovers that were in use before, unless somebody is changing the buffer."""
    lock = setup_lock(root)
    try:
        if lock.acquire(wait=False):
            _settle(root)
    finally:
        lock.release()


def upgrade(root: Path, present: Manifest) -> None:
    """Call before writing to a buffer, so that a release which would misread what follows refuses it."""
    if present.format < FORMAT:
        with changing(root) as manifest:
            manifest.format = FORMAT
