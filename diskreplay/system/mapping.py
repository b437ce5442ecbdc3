"""Memory maps that keep no descriptor open, as Python's own do: a large buffer has thousands."""

import ctypes
import enum
import errno
import itertools
import mmap
import os
import weakref
from pathlib import Path
from typing import ClassVar

from diskreplay.errors import StorageError
from diskreplay.jit import regions

from . import native
from .libc import IS_LINUX

PAGE, HUGE_PAGE = mmap.PAGESIZE, 2 << 20
CAN_REPLACE_MAPPED = native.CAN_REPLACE_MAPPED
_NO_SHARED_MAPS = (errno.ENODEV, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)
_numbers = itertools.count()  # puts maps and holds in the order in which they were made

# Linux syncs a file's mapped pages with the file. Other systems promise that only for a map that is
# flushed, so there the maps that are written through are kept here, by their file's device and inode.
_written: weakref.WeakValueDictionary[tuple[int, int], Mapping] = weakref.WeakValueDictionary()


class Access(enum.Enum):
    READ = enum.auto()
    WRITE = enum.auto()
    PRIVATE = enum.auto()  # stores stay in memory


class Advice(enum.IntEnum):
    """Hints on how a map will be used. One that this system lacks is -1."""

    RANDOM = getattr(mmap, "MADV_RANDOM", -1)
    SEQUENTIAL = getattr(mmap, "MADV_SEQUENTIAL", -1)
    HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", -1)
    DONT_NEED = getattr(mmap, "MADV_DONTNEED", -1)  # the pages leave the process's memory, and stay readable


class Hold:
    """Keeps all that is mapped now, so a thread may read addresses that it found under a lock.

    Later maps do not wait for it, since a traceback that a notebook keeps can make it live for hours.
    """

    # By each hold's number, the memory that waits for it. In the class, it is still there as Python exits.
    waiting: ClassVar[dict[int, list[_Released]]] = {}

    _number = -1

    def __init__(self) -> None:
        self._number = next(_numbers)
        self.waiting[self._number] = []

    def __del__(self) -> None:
        self.waiting.pop(self._number, None)


class _Released:
    """Memory that its owner has let go of. It is unmapped when the holds made during its life are gone."""

    _unmap, _forget = staticmethod(native.unmap), staticmethod(regions.forget)  # still there as Python exits

    _waiting = Hold.waiting

    def __init__(self, address: int, size: int, number: int) -> None:
        self._address, self._size = address, size
        for hold, waiting in self._waiting.copy().items():
            if hold > number:
                waiting.append(self)

    def __del__(self) -> None:
        self._forget(self._address)
        self._unmap(self._address, self._size)


native.after_fork(Hold.waiting.clear)  # the threads that held them are not in the child


class Mapping:
    """Mapped memory, for as long as this object lives. Without a descriptor it is anonymous."""

    address = 0
    _release = _Released

    def __init__(
        self, path: Path | bytes, size: int, access: Access, descriptor: int = -1, inode: int = 0
    ) -> None:
        self.name, self.size, self.inode = os.fsencode(path), size, inode
        self._is_private, self._number = access is Access.PRIVATE, next(_numbers)
        try:
            self.address = native.map_memory(
                descriptor, size, writable=access is not Access.READ, private=self._is_private
            )
        except OSError as error:
            raise StorageError(error.errno, _why_unmapped(error), os.fsdecode(path)) from None
        regions.note(self.address, self.address, size)
        if access is Access.WRITE and not IS_LINUX:
            _written[_identity(descriptor)] = self

    def advise(self, advice: Advice, start: int = 0) -> None:
        """Give a hint on the bytes from `start` on. It never changes what they hold."""
        would_lose_stores = self._is_private and advice == Advice.DONT_NEED
        if start < self.size and advice >= 0 and not would_lose_stores:
            native.advise(self.address + start, self.size - start, advice)

    def words(self, count: int) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * count).from_address(self.address)

    def detach(self) -> None:
        """Let go of the file now, so that its folder can be deleted, whoever still refers to this.

        Zeros take its place, since a call that a callback has closed the buffer under can still go there.
        """
        if not self._is_private:
            self._is_private = True
            if not native.blank_out(self.address, self.size):
                self.hand_over()

    def hand_over(self) -> tuple[int, int]:
        """Its address and size, for the caller to unmap."""
        address, self.address = self.address, 0
        regions.forget(address)
        return address, self.size

    def __del__(self) -> None:
        if self.address:
            self._release(self.address, self.size, self._number)


def _why_unmapped(error: OSError) -> str:
    if error.errno in _NO_SHARED_MAPS:
        return (
            f"this file system does not allow the shared memory maps that a buffer needs ({error.strerror}). "
            "Keep the buffer on a local disk, and move it between machines with pack and unpack"
        )
    hint = " (is vm.max_map_count or `ulimit -v` too low?)" if error.errno == errno.ENOMEM else ""
    return f"cannot map the file: {error.strerror}{hint}"


def _identity(descriptor: int) -> tuple[int, int]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino


def flush_stores(descriptor: int) -> None:
    """Make this process's stores into a mapped file count as writes to it, so that a sync covers them."""
    if not IS_LINUX and (mapping := _written.get(_identity(descriptor))) and not mapping._is_private:
        native.flush_map(mapping.address, mapping.size)
