"""pack: a buffer as a compressed Zarr archive.

An archive changes in one step, when its root document is replaced. Until then, a file that the earlier
archive needs is left alone, and its new content waits under another name.
"""

import os
import tempfile
import zipfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import Any

import numcodecs

import diskreplay as dr
from diskreplay.archive_catalogue import LEVEL, Array, Catalogue, NotAnArchiveError, digest, pending_names
from diskreplay.arguments import check_flag
from diskreplay.datasets.transfer import BufferLike, in_place_or_on_copy, path_of
from diskreplay.destination import StrPath, kind_of, staged
from diskreplay.errors import AlreadyExistsError, DiskReplayError, FormatError, LockedError
from diskreplay.progress import Progress, silent
from diskreplay.storage import snapshot
from diskreplay.storage.format import documents, manifest
from diskreplay.storage.format.arrays import METADATA, group_metadata
from diskreplay.storage.labels import LABELS
from diskreplay.system import files

from .clearing import own_files, settle, write_plan
from .locations import Folder, WritablePlace, for_each_chunk, in_threads, is_zip, local_path, read_catalogue
from .remote import Remote, without_credentials
from .source import SourceBuffer, open_source

_OVERWRITE = "pass --overwrite (overwrite=True) to replace it"
# Times and row checksums make a log's last row unique, and with it all the rows before.
_IDENTIFYING_ARRAYS = ("links", "stamps", "discards")


@dataclass(frozen=True)
class Packed:
    """`raw_bytes` is the size of the rows before compression, and `sent_bytes` what this call wrote."""

    path: str
    steps: int
    episodes: int
    raw_bytes: int
    archive_bytes: int
    sent_bytes: int
    notes: list[str] = field(default_factory=list)


def pack(
    source: BufferLike,
    destination: StrPath,
    *,
    checkpoint: str | None = None,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
    progress: Progress | None = None,
) -> Packed:
    """Write a buffer, live or not, as a lossless, compressed archive.

    Args:
        source: A buffer, or its path.
        destination: A `.zip`, a folder or an fsspec URL. A folder or bucket that holds an earlier archive of
            this buffer receives only what is new.
        checkpoint: Pack this checkpoint instead of the present state.
        overwrite: Replace another buffer's archive, a file, a buffer or a dataset, and send everything.
        storage_options: For fsspec.
        progress: Is called with the bytes done and their total.

    Raises:
        AlreadyExistsError: The destination holds something that may not be replaced.
        DamagedError: The buffer is damaged.
        LockedError: Another pack is writing there.
        StorageError: The destination refused, or stayed out of reach through several attempts.
    """
    overwrite = check_flag("overwrite", overwrite)
    if isinstance(source, dr.ReplayBuffer) and not (source.read_only or source.closed):
        source.flush()
    root = path_of(source).absolute()
    with files.storage_errors(root):
        has_checkpoints = checkpoint is None and manifest.read(root).checkpoints
        folder = root if checkpoint is None else snapshot.checkpoint_path(root, checkpoint)

        def attempt(*, copy: bool) -> Packed:
            with open_source(folder, copy=copy) as buffer:
                sender = _Sender(buffer, progress or silent)
                size, sent = _deliver(sender, root, destination, overwrite, storage_options)
            notes = ["checkpoints are left out; --checkpoint NAME packs one"] if has_checkpoints else []
            name = str(local_path(destination) or without_credentials(os.fspath(destination)))
            return Packed(name, buffer.steps, buffer.episodes, buffer.catalogue.nbytes, size, sent, notes)

        return in_place_or_on_copy(attempt)


class _Sender:
    def __init__(self, buffer: SourceBuffer, progress: Progress) -> None:
        self.buffer, self.catalogue, self._progress = buffer, buffer.catalogue, progress
        self.written: dict[str, int] = {}  # the size of each file that has been sent

    def send_files(self, write: Callable[[str, bytes], None], earlier: _EarlierArchive) -> bytes:
        """Write all but the root document, which is returned."""
        catalogue, arrays = self.catalogue, self.catalogue.arrays.values()

        def send(key: str, content: bytes | bytearray, encode: Callable[[Any], bytes] = bytes) -> None:
            checksum = catalogue.digests[key] = digest(content)
            if not earlier.holds(key, checksum):
                name = pending_names(key, checksum)[0] if key in earlier.keys else key
                write(name, encoded := encode(content))
                self.written[name] = len(encoded)

        def send_chunk(array: Array, chunk: int) -> None:
            send(array.key(chunk), self.buffer.read_chunk(array, chunk), numcodecs.Zstd(LEVEL).encode)
            earlier.check_unchanged(array, chunk, catalogue.digests[array.key(chunk)])

        def send_labels(key: str) -> None:
            catalogue.labels[key] = len(content := self.buffer.read_labels(key))
            send(key, content)

        for_each_chunk(catalogue, send_chunk, self._progress)
        documents = dict.fromkeys(catalogue.groups, group_metadata({}))
        documents |= {array.name: array.metadata() for array in arrays}
        if catalogue.labels:  # they lie in an array's folder, where Zarr does not look for members
            documents[LABELS] = manifest.CONTROL_SPEC.metadata(Path(LABELS), 1)
            list(in_threads(send_labels, zip(list(catalogue.labels))))
        list(in_threads(send, ((f"{name}/{METADATA}", content) for name, content in documents.items())))
        catalogue.last_rows = {
            array.name: self.buffer.row_digest(array, array.stop - 1)
            for array in arrays
            if array.nbytes and array.name.partition("/")[2] in _IDENTIFYING_ARRAYS
        }
        self.buffer.check_unchanged()
        return catalogue.encode()

    def send_zip(self, path: Path) -> int:
        """Returns its size. The chunks are compressed already, so the zip only stores them."""
        with zipfile.ZipFile(path, "w") as archive:
            lock = Lock()

            def write(key: str, content: bytes) -> None:
                with lock:
                    archive.writestr(key, content)

            write(METADATA, self.send_files(write, _EarlierArchive()))
        return path.stat().st_size


@dataclass
class _EarlierArchive:
    """The files at the destination and, if it is being extended, the archive that they make."""

    name: str = ""
    keys: frozenset[str] = frozenset()
    catalogue: Catalogue | None = None

    def holds(self, key: str, checksum: str) -> bool:
        return self.catalogue is not None and key in self.keys and self.catalogue.digests.get(key) == checksum

    def _refusal(self, reason: str) -> AlreadyExistsError:
        return AlreadyExistsError(f"{self.name} holds an archive {reason}: {_OVERWRITE}, or pack elsewhere")

    def check_continued_by(self, buffer: SourceBuffer) -> None:
        old, new = self.catalogue, buffer.catalogue
        if old is None:
            return
        if any(
            name not in new.arrays or new.arrays[name].spec != array.spec
            for name, array in old.arrays.items()
            if name.startswith("log-")
        ):
            raise self._refusal("of a buffer with other fields or writers")
        is_known = old.origin == new.origin or not old.last_rows
        for name in sorted(old.last_rows.keys() & old.arrays.keys() & new.arrays.keys()):
            array, row = new.arrays[name], old.arrays[name].stop - 1
            if row >= array.stop or (
                row >= array.start and buffer.row_digest(array, row) != old.last_rows[name]
            ):
                raise self._refusal("of another buffer, a fork, or this one before a restore")
            is_known |= row >= array.start and name.endswith("/stamps")
        if not is_known:
            raise self._refusal("that shares no step with this buffer")

    def check_unchanged(self, array: Array, chunk: int, checksum: str) -> None:
        """Links hold the rows' checksums. If they differ, a repair has lost steps that the archive has."""
        if self.catalogue and array.name.partition("/")[2] == "links":
            old = self.catalogue.arrays.get(array.name)
            same_rows = old is not None and old.rows(chunk) == array.rows(chunk)
            if same_rows and self.catalogue.digests[array.key(chunk)] != checksum:
                raise self._refusal(f"whose rows in {array.key(chunk)} differ from this buffer's")


def _deliver(
    sender: _Sender, root: Path, destination: StrPath, overwrite: bool, options: Mapping[str, Any] | None
) -> tuple[int, int]:
    """Returns the archive's size, and the bytes that were sent."""
    path = local_path(destination)
    if path is None:
        remote = Remote(os.fspath(destination), options)
        if not is_zip(destination):
            return _update(sender, remote, overwrite)
        if remote.sizes() and not overwrite:
            raise AlreadyExistsError(f"{remote.name} exists: {_OVERWRITE}")
        with tempfile.TemporaryDirectory() as scratch:
            with files.writing_only_to(Path(scratch)):
                size = sender.send_zip(Path(scratch, "archive.zip"))
            remote.upload(Path(scratch, "archive.zip"))
        return size, size
    with Folder(path).locked() if path.is_dir() else nullcontext():
        replaces = is_zip(path) or (overwrite and kind_of(path) in ("buffer", "dataset"))
        if not replaces and (path / METADATA).exists():
            return _update(sender, Folder(path), overwrite)
        with staged(path, overwrite=overwrite, sources=[root]) as draft:
            if is_zip(path):
                size = sender.send_zip(draft)
            else:
                draft.mkdir()
                write = Folder(draft, is_draft=True).write
                write(METADATA, document := sender.send_files(write, _EarlierArchive()))
                size = sum(sender.written.values()) + len(document)
    return size, size


def _update(sender: _Sender, place: WritablePlace, overwrite: bool) -> tuple[int, int]:
    before = place.read(METADATA, documents.MAX_DOCUMENT_BYTES)
    old = _archive_at(place, overwrite)
    if old and overwrite and isinstance(place, Folder):
        place.unblock(old.arrays)
    earlier = _EarlierArchive(place.name, catalogue=None if overwrite else old)
    earlier.check_continued_by(sender.buffer)
    is_broken = old is None and before is not None
    earlier.keys = frozenset(place.sizes() if is_broken else settle(place, old))
    try:
        write_plan(place, old, sender.catalogue, replaces_any=is_broken)
        document = sender.send_files(place.write, earlier)
        # A bucket has no lock. Another pack shows by its root document, or by clearing this one's files away.
        is_whole = sender.written.keys() <= place.sizes().keys()
        if not is_whole or place.read(METADATA, documents.MAX_DOCUMENT_BYTES) != before:
            raise LockedError(f"another pack wrote to {place.name} meanwhile, so this one gave way")
        place.write(METADATA, document)
    except BaseException:
        with suppress(DiskReplayError, OSError):  # the next pack then clears it away
            settle(place, read_catalogue(place))
        raise
    return sum(settle(place, sender.catalogue).values()), sum(sender.written.values()) + len(document)


def _archive_at(place: WritablePlace, overwrite: bool) -> Catalogue | None:
    """None if the place is empty, or has only a killed pack's files or a broken archive to replace."""
    refusal = AlreadyExistsError(f"{place.name} holds something other than an archive: pack elsewhere")
    try:
        if catalogue := read_catalogue(place):
            return catalogue
    except NotAnArchiveError:
        raise refusal from None
    except FormatError as error:
        if not overwrite:
            raise AlreadyExistsError(f"{error}; {_OVERWRITE}") from None
        if f"log-0/links/{METADATA}" not in place.sizes():
            raise refusal from None
        return None
    present = set(place.sizes())
    if present - own_files(place, None, present):
        raise refusal
    return None
