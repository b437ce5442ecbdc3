"""Locks on a buffer's files."""

import errno
import os
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar

from diskreplay.errors import StorageError

from . import native
from .files import open_regular, opened

_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)


@contextmanager
def _needing_locks(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        raise StorageError(
            error.errno,
            f"this file system has no locks ({error.strerror}), so a second writer could not be kept out. "
            "Write on a local disk, or mount it with locks (Lustre: -o flock); mode='r' needs none",
            str(path),
        ) from None


@contextmanager
def folder_locked(path: Path) -> Iterator[bool]:
    """Hold a folder without putting a file in it. Yields False if somebody else holds it."""
    descriptor = None
    with _needing_locks(path), suppress(BlockingIOError):
        descriptor = native.lock_folder(path)
    try:
        yield descriptor is not None
    finally:
        if descriptor is not None:
            os.close(descriptor)


class FileLock:
    """An exclusive lock that ends with its process: a forked child does not keep it alive."""

    _held: ClassVar[weakref.WeakSet[FileLock]] = weakref.WeakSet()
    _descriptor: int | None = None

    def __init__(self, path: Path) -> None:
        self.path = path

    def acquire(self, *, wait: bool) -> bool:
        self._descriptor = open_regular(self.path, os.O_RDWR | os.O_CREAT)[0]
        self._held.add(self)
        try:
            with _needing_locks(self.path):
                native.lock(self._descriptor, exclusive=True, wait=wait)
        except BaseException as error:
            self._forget()
            if not isinstance(error, BlockingIOError):
                raise
        return self._descriptor is not None

    def release(self) -> None:
        if self._descriptor is not None:
            native.unlock(self._descriptor)
        self._forget()

    def _forget(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)

    __del__ = _forget

    def is_taken(self) -> bool:
        """Whether anyone holds the lock. Works on read-only storage."""
        if not os.path.lexists(self.path):
            return False
        with opened(self.path) as descriptor:
            try:
                native.lock(descriptor, exclusive=False, wait=False)
                native.unlock(descriptor)
            except BlockingIOError:
                return True
            except OSError as error:
                if error.errno not in _NO_LOCKS:  # where there are none, no writer was let in
                    raise
        return False

    def is_displaced(self) -> bool:
        """Whether the file that this holds is no longer the one at its path."""
        try:
            held = self._descriptor
            return held is not None and not os.path.samestat(os.fstat(held), os.stat(self.path))
        except FileNotFoundError, NotADirectoryError:
            return True

    def __enter__(self) -> None:
        self.acquire(wait=True)

    def __exit__(self, *_: object) -> None:
        self.release()

    @classmethod
    def _forget_all(cls) -> None:
        for lock in list(cls._held):
            lock._forget()


native.after_fork(FileLock._forget_all)
