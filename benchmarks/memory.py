"""Linux's account of memory, disk reads and the page cache."""

import ctypes
import os
import threading
from collections.abc import Iterable
from pathlib import Path

_MADV_PAGEOUT = 21


def _counter(path: str, name: str) -> int:
    lines = Path(path).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{name}:"))


def total_memory() -> int:
    return _counter("/proc/meminfo", "MemTotal") * 1024


def bytes_read() -> int:
    """What this process has caused to be fetched from disks."""
    return _counter("/proc/self/io", "read_bytes")


class PeakMemory:
    """The most anonymous memory, which leaves out the page cache, seen in this process so far."""

    def __init__(self) -> None:
        self._peak = 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while not threading.Event().wait(0.1):
            self.bytes()

    def bytes(self) -> int:
        self._peak = max(self._peak, _counter("/proc/self/status", "RssAnon") * 1024)
        return self._peak


def files_under(folder: Path) -> list[Path]:
    return [Path(parent, name) for parent, _, names in os.walk(folder) for name in names]


def drop_from_cache(files: Iterable[Path]) -> None:
    """Make the next read of these files go to the disk, though this process may have them mapped."""
    names = set(map(str, files))
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    # The kernel drops neither dirty pages nor mapped ones on advice about the file alone.
    for name in names:
        with open(name, "rb") as file:
            os.fdatasync(file)
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, *_, name = line.split(maxsplit=5)
        if name in names:
            start, stop = (int(address, 16) for address in addresses.split("-"))
            madvise(start, stop - start, _MADV_PAGEOUT)
    for name in names:
        with open(name, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def load_into_cache(files: Iterable[Path]) -> None:
    for path in files:
        with open(path, "rb") as file:
            while file.read(1 << 20):
                pass
