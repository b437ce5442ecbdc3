"""Noticing that batches come from the disk, and then asking it for many pages at once.

Announcing is wasted on resident rows, so it is on only while batches are seen to read from the disk.
"""

import mmap
import resource
import time

from numba import types

from ..storage.native import external, helper, local, nanoseconds, words
from ..storage.records import Address, StoreRecord

_SLOW_NANOSECONDS = 100_000
_BATCHES = 4  # how long one sign of the disk counts for
_MONOTONIC, _THREAD = time.CLOCK_MONOTONIC, resource.RUSAGE_THREAD
_PAGE, _WILLNEED = mmap.PAGESIZE, mmap.MADV_WILLNEED
_BLOCKS_READ = 11  # the word of struct rusage that is ru_inblock

_madvise = external("madvise", types.int32)
_getrusage = external("getrusage", types.int32)


@helper
def _blocks_read() -> int:
    usage = local()
    _getrusage(_THREAD, usage)
    return words(usage)[_BLOCKS_READ]


@helper
def announce(start: Address, stop: Address) -> None:
    if stop > start:
        _madvise(start & -_PAGE, stop - (start & -_PAGE), _WILLNEED)


@helper
def start_watching(store: StoreRecord) -> tuple[int, int]:
    return _blocks_read() if store.cold or store.slow else -1, nanoseconds(_MONOTONIC)


@helper
def stop_watching(store: StoreRecord, blocks: int, started: int) -> None:
    if blocks >= 0:
        store.cold = _BATCHES if _blocks_read() > blocks else max(store.cold - 1, 0)
    store.slow = _BATCHES if nanoseconds(_MONOTONIC) - started > _SLOW_NANOSECONDS else max(store.slow - 1, 0)
