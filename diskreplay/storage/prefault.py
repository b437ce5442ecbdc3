"""Having a thread fault in the pages that are about to be written, which costs more than writing them."""

import queue
import threading

from numba import types

from .column import HUGE_PAGE, Mapping
from .native import external, kernel, regain_gil, release_gil
from .records import Address

_MADV_POPULATE_WRITE = 23  # Linux before 5.14 refuses it, and the writer then faults the pages in itself
_madvise = external("madvise", types.int32)


@kernel
def _populate(address: Address, size: int) -> None:
    thread = release_gil()
    for offset in range(0, size, HUGE_PAGE):  # in pieces, as each call holds up the process's other mmaps
        _madvise(address + offset, min(HUGE_PAGE, size - offset), _MADV_POPULATE_WRITE)
    regain_gil(thread)


class Prefaulter:
    def __init__(self) -> None:
        self._ranges: queue.SimpleQueue[tuple[Mapping, int, int] | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = False

    def submit(self, mapping: Mapping, begin: int, end: int) -> None:
        if self._thread is None:
            _populate(0, 0)  # compiled here, so that no fork can catch the thread holding Numba's lock
            self._thread = threading.Thread(target=self._run, name="diskreplay-prefault", daemon=True)
            self._thread.start()
        self._ranges.put((mapping, begin, end))

    def _run(self) -> None:
        while (job := self._ranges.get()) and not self._stopped:
            _populate(job[0].address + job[1], job[2] - job[1])
            del job  # it must not keep an evicted shard mapped

    def stop(self) -> None:
        self._stopped = True
        self._ranges.put(None)
        if (
            self._thread is not None
            and self._thread.is_alive()
            and self._thread is not threading.current_thread()
        ):
            self._thread.join()
