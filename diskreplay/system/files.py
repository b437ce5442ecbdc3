"""File operations that never follow a link out of a buffer, and the syncs that make them durable."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from ctypes import c_int64, get_errno
from pathlib import Path

from diskreplay.errors import DamagedError, DiskReplayError, StorageError

from . import native
from .libc import IS_LINUX, libc, linux_has
from .mapping import flush_stores

OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
DRAFT = ".diskreplay-draft"  # begins the name of a file that is being written, until it is renamed
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_PIECE_BYTES = 1 << 18
_FALLOC_FL_UNSHARE_RANGE = 0x40

read_at, replace, is_folder = native.read_at, native.replace, native.is_folder
sync_folder, bytes_used, set_size = native.sync_folder, native.bytes_used, native.set_size


@contextmanager
def storage_errors(path: Path) -> Iterator[None]:
    """Report what the operating system refuses as the library's own error."""
    try:
        yield
    except OSError as error:
        if isinstance(error, DiskReplayError):
            raise
        raise StorageError(error.errno, error.strerror, str(error.filename or path)) from error


@contextmanager
def unless_full() -> Iterator[None]:
    """Give up the rest of the block if the disk has no room for it."""
    try:
        yield
    except OSError as error:
        if error.errno not in OUT_OF_ROOM:
            raise


@contextmanager
def writing_only_to(folder: Path) -> Iterator[None]:
    """Name this folder if room runs out. A failed write has no path, so a caller would name its own."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StorageError(error.errno, os.strerror(error.errno), str(folder)) from None
        raise


@contextmanager
def opened(path: Path | bytes, flags: int = os.O_RDONLY) -> Iterator[int]:
    descriptor, _ = open_regular(path, flags)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def as_path(path: Path | bytes) -> Path:
    return Path(os.fsdecode(path))


def explained(error: OSError, path: Path) -> Exception:
    """A failure to open a buffer's file, as damage if that is what it shows."""
    if error.errno in (errno.ENOENT, errno.ENOTDIR):
        return DamagedError(path, "it is missing")
    if error.errno in (errno.ELOOP, errno.EISDIR, errno.ENXIO):
        return DamagedError(path, "it is not a regular file")
    return error


def open_regular(path: Path | bytes, flags: int) -> tuple[int, os.stat_result]:
    try:
        descriptor = native.open_file(path, flags)
    except OSError as error:
        error.filename = os.fsdecode(path)
        raise explained(error, as_path(path)) from None
    if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
        os.close(descriptor)
        raise DamagedError(as_path(path), "it is not a regular file")
    return descriptor, status


def regular_status(path: Path | bytes) -> os.stat_result:
    """The status of a file that `open_regular` would accept, for less than it costs to open it."""
    try:
        status = os.lstat(path)
    except OSError as error:
        raise explained(error, as_path(path)) from None
    if not stat.S_ISREG(status.st_mode):
        raise DamagedError(as_path(path), "it is not a regular file")
    return status


def names_in(folder: Path) -> list[str]:
    """No names if the folder is not there, since a restore can delete it at any moment."""
    try:
        return os.listdir(folder)
    except FileNotFoundError, NotADirectoryError:
        return []


def ignores_case(path: Path) -> bool:
    """Whether this existing file also goes by its name in capitals, as is usual on Windows and macOS."""
    other = path.with_name(path.name.upper())
    return other.exists() and other.samefile(path)


def subfolder(parent: Path, name: str) -> Path:
    """The folder `name` below `parent`, which need not exist, but must not lead elsewhere."""
    for part in name.split("/"):
        parent = parent / part
        # Another thread can make the folder between the first two looks.
        if not is_folder(parent) and os.path.lexists(parent) and not is_folder(parent):
            raise DamagedError(parent, "it is not a folder")
    return parent


def read_into(descriptor: int, target: memoryview, offset: int) -> int:
    """Fill `target` as far as the file reaches. Returns the number of bytes read."""
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(offset)
        return file.readinto(target)


def write_at(descriptor: int, content: bytes, offset: int = 0) -> None:
    while content:
        written = native.write_at(descriptor, content, offset)
        content, offset = content[written:], offset + written


def created(path: Path) -> AbstractContextManager[int]:
    """An empty file of its own, so that nothing is written through a hard link. It is not yet durable."""
    path.unlink(missing_ok=True)
    return opened(path, os.O_RDWR | os.O_CREAT | os.O_EXCL)


def write_new(path: Path, content: bytes) -> None:
    with created(path) as descriptor:
        write_at(descriptor, content)


def replace_durably(path: Path, content: bytes, staging: Path) -> None:
    write_new(staging, content)
    sync_file(staging)
    replace(staging, path)
    sync_folder(path.parent)


def copy_range(source: int, target: int, start: int, stop: int) -> None:
    """Copy these bytes to the same place in a file that has nothing there yet."""
    if IS_LINUX:
        os.lseek(target, start, os.SEEK_SET)
        while start < stop and (sent := os.sendfile(target, source, start, stop - start)):
            start += sent
        return
    for offset in range(start, stop, _PIECE_BYTES):
        piece = read_at(source, min(_PIECE_BYTES, stop - offset), offset)
        if piece != bytes(len(piece)):  # zeros stay a hole
            write_at(target, piece, offset)


def _data_ranges(descriptor: int) -> Iterator[tuple[int, int]]:
    """The parts of a file that are not known to be holes."""
    size, position = os.fstat(descriptor).st_size, 0
    while position < size:
        try:
            start = os.lseek(descriptor, position, os.SEEK_DATA) if IS_LINUX else 0
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            return  # only a hole is left
        position = os.lseek(descriptor, start, os.SEEK_HOLE) if IS_LINUX else size
        yield start, position


def copy_data(source: int, target: int, size: int) -> None:
    """Copy a file's first bytes, and leave its holes as holes."""
    for start, stop in _data_ranges(source):
        copy_range(source, target, start, min(stop, size))


def copy_sparse(source_path: Path, target_path: Path) -> None:
    with opened(source_path) as source, created(target_path) as target:
        set_size(target, size := os.fstat(source).st_size)
        copy_data(source, target, size)


def reserve(descriptor: int, start: int, stop: int) -> None:
    """Give these bytes of a file space on the disk, and keep what they hold. Nobody may write meanwhile."""
    try:
        if IS_LINUX:
            return os.posix_fallocate(descriptor, start, stop - start)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    _rewrite(descriptor, start, stop)


def _rewrite(descriptor: int, start: int, stop: int) -> None:
    for offset in range(start, stop, _PIECE_BYTES):
        size = min(_PIECE_BYTES, stop - offset)
        write_at(descriptor, read_at(descriptor, size, offset).ljust(size, b"\0"), offset)


def unshare(path: Path) -> None:
    """Give `path` bytes of its own if it is a hard link, so that it can be written in place."""
    with opened(path) as descriptor:
        if os.fstat(descriptor).st_nlink == 1:
            return
    with changing_a_copy(path):
        pass


@contextmanager
def changing_a_copy(path: Path) -> Iterator[Path]:
    """Yield a copy of a file, which then takes its place. Whoever has the old one keeps it unchanged."""
    staging = path.with_name(DRAFT)
    try:
        copy_sparse(path, staging)
        yield staging
        sync_file(staging)
        replace(staging, path)
    finally:
        staging.unlink(missing_ok=True)
    sync_folder(path.parent)


def open_to_overwrite(path: Path | bytes) -> tuple[int, os.stat_result]:
    """Open a file so that overwriting it changes no other, and needs no space.

    On XFS, `cp` lets the copy share the original's blocks until either is written. A store through a map
    would then need a new block, and on a full disk be a SIGBUS.
    """
    if not os.access(path, os.W_OK):  # a link to a read-only file can be written once it is a copy
        unshare(as_path(path))
    descriptor, status = open_regular(path, os.O_RDWR)
    if status.st_nlink > 1:
        os.close(descriptor)
        unshare(as_path(path))
        descriptor, status = open_regular(path, os.O_RDWR)
    try:
        for start, stop in _data_ranges(descriptor) if linux_has("fallocate") else ():
            if libc.fallocate(descriptor, _FALLOC_FL_UNSHARE_RANGE, c_int64(start), c_int64(stop - start)):
                if get_errno() not in OUT_OF_ROOM:
                    break  # most file systems share no blocks, and lack the call
                _rewrite(descriptor, start, stop)  # slower, but it fails only if space is really needed
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor, status


def sync(descriptor: int) -> None:
    """Make a file's content durable, with what was stored through a map of it."""
    flush_stores(descriptor)
    native.sync(descriptor)


def sync_file(path: Path) -> None:
    with opened(path, native.OPEN_TO_SYNC) as descriptor:
        sync(descriptor)


def sync_tree(root: Path) -> None:
    for folder, _, names in os.walk(root):
        for name in names:
            sync_file(Path(folder, name))
        sync_folder(Path(folder))


def make_folder(path: Path) -> None:
    """Create a folder and its missing parents, durably."""
    if not path.parent.exists():
        make_folder(path.parent)
    path.mkdir(exist_ok=True)
    sync_folder(path.parent)
