"""Evicted shards that a fast writer fills again, since new pages cost it more than all else together.

A file is reused only if nobody can see its old rows change: it has no other name, and nobody has it open
or mapped.
"""

import ctypes
import errno
import os
import signal
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

from diskreplay.errors import DamagedError

from .. import batched_calls, files
from ..libc import libc, linux_has

SPARE_SECONDS = 5.0
PREFIX = "spare."
_RWF_NOWAIT = 8
# Only ext4 and tmpfs. Under an overlay or a network file system a lease does not see every map,
# and where files share blocks, an overwrite can need space.
_FILE_SYSTEMS = (0xEF53, 0x01021994)


def can_reuse_files(folder: Path) -> bool:
    status = (ctypes.c_long * 32)()  # a struct statfs, which starts with the type
    return (
        linux_has("statfs", "preadv2")
        and libc.statfs(os.fsencode(folder), status) == 0
        and status[0] in _FILE_SYSTEMS
    )


def is_open_elsewhere(descriptor: int) -> bool:
    """Linux grants a write lease only to a file's sole opener, and a map keeps a file open."""
    import fcntl  # Windows lacks it

    try:
        # An open during the lease sends a signal, and the usual one would end the process.
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    except OSError:
        return True
    return False


def _is_cold(descriptor: int) -> bool:
    """A store to a page that has left the cache would have to read it first."""
    # A Python that was built against an old glibc, as conda's are, cannot pass this flag itself.
    byte = ctypes.c_char()
    vector = (ctypes.c_int64 * 2)(ctypes.addressof(byte), 1)
    has_failed = libc.preadv2(descriptor, vector, 1, ctypes.c_int64(0), _RWF_NOWAIT) < 0
    return has_failed and ctypes.get_errno() == errno.EAGAIN  # tmpfs refuses the flag with another error


class Spares:
    """Those of one array. The flush thread keeps and expires them while the writer takes them."""

    def __init__(self) -> None:
        self._kept: deque[tuple[float, Path]] = deque()

    def keep(self, paths: list[Path]) -> None:
        self._kept.extend((time.monotonic(), path) for path in paths)

    def take(self, path: Path) -> bool:
        """Give the newest spare this name, if it can be reused."""
        try:
            _, spare = self._kept.pop()
        except IndexError:
            return False
        with suppress(OSError, DamagedError), files.opened(spare, os.O_RDWR) as descriptor:
            # In this order, since another name could be opened and then removed between the two.
            is_shared = os.fstat(descriptor).st_nlink > 1 or is_open_elsewhere(descriptor)
            if not (is_shared or _is_cold(descriptor)):
                spare.replace(path)
                return True
        self._kept.appendleft((0.0, spare))
        return False

    def expire(self, seconds: float) -> list[Path]:
        """Give up those that have lain unused for this long, for the caller to delete."""
        paths, limit = [], time.monotonic() - seconds
        with suppress(IndexError):
            while self._kept[0][0] <= limit:
                paths.append(self._kept.popleft()[1])
        return paths


def set_aside(evicted: dict[Spares, list[Path]]) -> None:
    names = {path: path.with_name(PREFIX + path.name) for paths in evicted.values() for path in paths}
    if taken := [path for path, name in names.items() if os.path.lexists(name)]:
        batched_calls.delete(taken)
        evicted = {spares: [path for path in paths if path not in taken] for spares, paths in evicted.items()}
        return set_aside(evicted)
    try:
        batched_calls.rename(names)
    except OSError:  # on a full disk, even a longer name can lack room
        batched_calls.delete([*names, *names.values()])
        return
    for spares, paths in evicted.items():
        spares.keep([names[path] for path in paths])
