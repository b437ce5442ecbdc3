"""The primitives on Linux and macOS. `windows` has the same names."""

import ctypes
import errno
import fcntl
import mmap
import os
import stat
from collections.abc import Callable
from pathlib import Path

from .libc import IS_LINUX, libc

_MAP_NORESERVE = mmap.MAP_NORESERVE if IS_LINUX else 0
_MS_SYNC = 0x10 if hasattr(fcntl, "F_FULLFSYNC") else 4  # macOS has a number of its own
_MAP_FIXED = 0x10
_POINTER, _SIZE, _INT = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
libc.mmap.restype, libc.mmap.argtypes = ctypes.c_int64, [_POINTER, _SIZE, _INT, _INT, _INT, ctypes.c_int64]
libc.munmap.argtypes = [_POINTER, _SIZE]
libc.madvise.argtypes = libc.msync.argtypes = [_POINTER, _SIZE, _INT]

IN_USE = (errno.EBUSY,)  # why a deletion fails that can succeed later
OPEN_TO_SYNC, CAN_REPLACE_MAPPED = os.O_RDONLY, True
read_at, write_at, set_size = os.pread, os.pwrite, os.ftruncate
unmap, advise = libc.munmap, libc.madvise


def checked(result: int) -> int:
    """The result of a call through `libc`, unless it failed."""
    if result == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def open_file(path: Path | bytes, flags: int) -> int:
    """Open a file, but not through a symbolic link. Its unwritten parts take no space."""
    # Without O_NONBLOCK, a FIFO in a file's place would hang the open.
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)


def is_folder(path: Path) -> bool:
    """Whether there is a folder at this path itself, and not a link or a junction to one."""
    try:
        return stat.S_ISDIR(os.lstat(path).st_mode)
    except FileNotFoundError, NotADirectoryError:
        return False


def replace(source: Path, target: Path) -> None:
    os.replace(source, target)


def sync(descriptor: int, *, is_folder: bool = False) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in (errno.ENOTSUP, errno.ENOTTY, errno.EINVAL):  # some volumes lack it
                raise
    (os.fdatasync if IS_LINUX and not is_folder else os.fsync)(descriptor)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        sync(descriptor, is_folder=True)
    finally:
        os.close(descriptor)


def bytes_used(path: str, status: os.stat_result) -> int:
    return 512 * status.st_blocks


def map_memory(descriptor: int, size: int, *, writable: bool, private: bool) -> int:
    """The address of a new map of a file's start, or of zeros if the descriptor is -1."""
    flags = mmap.MAP_PRIVATE | _MAP_NORESERVE if private else mmap.MAP_SHARED
    flags |= mmap.MAP_ANONYMOUS if descriptor < 0 else 0
    protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
    return checked(libc.mmap(None, size, protection, flags, descriptor, 0))


def blank_out(address: int, size: int) -> bool:
    """Put writable zeros in a map's place. Returns False if its address has been given up instead."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED
    libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0)
    return True


def flush_map(address: int, size: int) -> None:
    checked(libc.msync(address, size, _MS_SYNC))


def lock(descriptor: int, *, exclusive: bool, wait: bool) -> None:
    """Raises BlockingIOError if it would have to wait and may not."""
    fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | (0 if wait else fcntl.LOCK_NB))


def unlock(descriptor: int) -> None:
    fcntl.flock(descriptor, fcntl.LOCK_UN)


def lock_folder(path: Path) -> int:
    """A descriptor that holds the folder until it is closed. Raises BlockingIOError if another does."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        lock(descriptor, exclusive=True, wait=False)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor


def after_fork(in_child: Callable[[], None]) -> None:
    os.register_at_fork(after_in_child=in_child)


def physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
