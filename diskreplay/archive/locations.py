"""Where an archive's files lie: in a folder, in a zip, or behind an fsspec URL.

Each kind of place has `read(key, limit)`, which gives at most that many bytes of a file, or None if it is
missing, and `sizes()`, which lists the files.
"""

import os
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import closing, contextmanager, suppress
from pathlib import Path, PurePosixPath
from threading import Lock
from typing import IO, Any

from diskreplay.archive_catalogue import Array, Catalogue, damaged
from diskreplay.destination import StrPath
from diskreplay.errors import DamagedError, FormatError, InvalidInputError, LockedError, StorageError
from diskreplay.progress import Progress
from diskreplay.storage.format import documents
from diskreplay.storage.format.arrays import METADATA
from diskreplay.system import files, locks

from .remote import Remote, without_credentials

_THREADS, _BYTES_IN_FLIGHT = 8, 64 << 20
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError, OverflowError)


def local_path(location: StrPath) -> Path | None:
    """None for a URL."""
    text = os.fspath(location).removeprefix("file://")
    return None if "://" in text else Path(text).expanduser()


def is_zip(location: StrPath) -> bool:
    return without_credentials(os.fspath(location)).lower().endswith(".zip")


def in_threads[Result](
    work: Callable[..., Result], jobs: Iterable[tuple], job_bytes: int = 1
) -> Generator[Result]:
    """Results as they come, with few jobs under way. Close it before cleaning up after the jobs."""
    width = min(max(_BYTES_IN_FLIGHT // job_bytes, 1), _THREADS)
    running: set[Future[Result]] = set()
    with ThreadPoolExecutor(width) as pool:
        for job in jobs:
            if len(running) == width:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
            running.add(pool.submit(work, *job))
        yield from (future.result() for future in as_completed(running))


def for_each_chunk(catalogue: Catalogue, work: Callable[[Array, int], None], progress: Progress) -> None:
    def counted(array: Array, chunk: int) -> int:
        work(array, chunk)
        return len(array.rows(chunk)) * array.spec.row_bytes

    done, total = sum(catalogue.labels.values()), catalogue.nbytes
    largest = max((array.chunk_bytes for array in catalogue.arrays.values()), default=1)
    with closing(in_threads(counted, catalogue.chunks(), largest)) as sizes:
        for size in sizes:
            done += size
            progress(done, total)


class Folder:
    """No link in it is followed. A draft is not synced file by file, since `staged` syncs it whole."""

    def __init__(self, root: Path, *, is_draft: bool = False) -> None:
        self.root, self.name, self._is_draft = root, str(root), is_draft

    @contextmanager
    def _reaching(self, key: str) -> Iterator[Path]:
        try:
            parent, _, name = key.rpartition("/")
            yield files.subfolder(self.root, parent or ".") / name
        except DamagedError as error:
            raise damaged(self.name, os.path.relpath(str(error.path), self.root), error.reason) from None

    @contextmanager
    def locked(self) -> Iterator[None]:
        with locks.folder_locked(self.root) as is_ours:
            if not is_ours:
                raise LockedError(f"another pack is writing to {self.name}")
            yield

    def read(self, key: str, limit: int) -> bytes | None:
        with self._reaching(key) as path:
            if not os.path.lexists(path):
                return None
            with files.opened(path) as descriptor:
                return files.read_at(descriptor, min(os.fstat(descriptor).st_size, limit), 0)

    def sizes(self) -> dict[str, int]:
        paths = (Path(folder, name) for folder, _, names in os.walk(self.root) for name in names)
        return {path.relative_to(self.root).as_posix(): path.lstat().st_size for path in paths}

    def write(self, key: str, content: bytes) -> None:
        with self._reaching(key) as path:
            if not path.parent.exists():
                files.make_folder(path.parent)
            if self._is_draft:
                files.write_new(path, content)
            else:
                files.replace_durably(path, content, path.with_name(path.name + files.DRAFT))

    def unblock(self, folders: Iterable[str]) -> None:
        """Remove any link or file that stands where one of these folders, or a parent, belongs."""
        for folder in folders:
            path = self.root
            for name in folder.split("/"):
                path /= name
                if path.is_symlink() or not path.is_dir():
                    path.unlink(missing_ok=True)

    def move(self, source: str, key: str) -> None:
        with self._reaching(key) as path:
            files.replace(self.root / source, path)

    def remove(self, key: str) -> None:
        with self._reaching(key) as path:
            path.unlink()


class ZipReader:
    """Also reads an archive's folder that someone zipped. No member's name is ever used as a path."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self.name, self._lock = name, Lock()
        try:
            self._archive = zipfile.ZipFile(file)
        except _ZIP_ERRORS as error:
            raise FormatError(f"{name} is not an archive, or is cut short ({error})") from None
        roots = [member for member in self._archive.namelist() if PurePosixPath(member).name == METADATA]
        self._prefix = min(roots, key=len, default="").removesuffix(METADATA)

    def sizes(self) -> dict[str, int]:
        return {
            each.filename.removeprefix(self._prefix): each.compress_size for each in self._archive.infolist()
        }

    def read(self, key: str, limit: int) -> bytes | None:
        try:
            member = self._archive.getinfo(self._prefix + key)
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError("only stored and deflated members are read")  # zipfile bounds no others
            with self._lock, self._archive.open(member) as content:
                return content.read(limit)
        except KeyError:
            return None
        except _ZIP_ERRORS as error:
            raise damaged(self.name, key, str(error)) from None


Place = Folder | Remote | ZipReader
WritablePlace = Folder | Remote


@contextmanager
def opened(archive: StrPath, options: Mapping[str, Any] | None) -> Iterator[Place]:
    path = local_path(archive)
    if path is None:
        remote = Remote(os.fspath(archive), options)
        if is_zip(archive):
            with tempfile.TemporaryDirectory() as scratch:  # a zip needs seeks, which not every server allows
                with files.writing_only_to(Path(scratch)):
                    remote.download(path := Path(scratch, "archive.zip"))
                with path.open("rb") as file:
                    yield ZipReader(file, remote.name)
        else:
            yield remote
    elif path.is_file():
        with path.open("rb") as file:
            yield ZipReader(file, str(path))
    elif path.exists():
        yield Folder(path)
    else:
        raise InvalidInputError(f"{path} does not exist")


def read_catalogue(place: Place) -> Catalogue | None:
    document = place.read(METADATA, documents.MAX_DOCUMENT_BYTES + 1)
    if document is not None and len(document) > documents.MAX_DOCUMENT_BYTES:
        raise damaged(place.name, METADATA, f"it has more than {documents.MAX_DOCUMENT_BYTES} bytes")
    return None if document is None else Catalogue.decode(document, place.name)


def catalogue_of(place: Place) -> Catalogue:
    if (catalogue := read_catalogue(place)) is None:
        raise FormatError(f"{place.name} is not an archive: there is no {METADATA} in it")
    return catalogue


def look_at(archive: StrPath, options: Mapping[str, Any] | None) -> tuple[str, Catalogue, int | None]:
    """An archive's name, root document and size, for which as little as possible is fetched."""
    if is_zip(archive) and local_path(archive) is None:
        remote = Remote(os.fspath(archive), options)
        with suppress(FormatError, StorageError):  # not every server allows seeks
            return remote.with_file(lambda file: _facts(ZipReader(file, remote.name)))
    with opened(archive, options) as place:
        return _facts(place)


def _facts(place: Place) -> tuple[str, Catalogue, int | None]:
    catalogue = catalogue_of(place)
    if isinstance(place, Remote) and place.is_web:  # which lists no files
        return place.name, catalogue, None
    sizes = place.sizes()
    return place.name, catalogue, sum(sizes.get(key, 0) for key in (METADATA, *catalogue.digests))
