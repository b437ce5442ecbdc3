"""Drawing the next batches while the training step runs."""

import itertools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Self

from .arguments import check_whole
from .errors import InvalidInputError


def _produce(
    items: Iterator[Any], ready: queue.SimpleQueue[Any], slots: threading.Semaphore, stop: threading.Event
) -> None:
    # The thread holds no reference to the Prefetcher, so that dropping that ends the thread.
    try:
        while slots.acquire() and not stop.is_set():
            ready.put((next(items), None))
    except BaseException as error:  # StopIteration too
        ready.put((None, error))
    else:
        ready.put((None, StopIteration()))


def items_of[Item](source: Callable[[], Item] | Iterable[Item]) -> Iterator[Item]:
    """An iterable's items, or a function's results without end."""
    if isinstance(source, Mapping) or not (isinstance(source, Iterable) or callable(source)):
        raise InvalidInputError(
            f"source: got a {type(source).__name__}, expected batches to iterate over or a function, "
            "such as lambda: buffer.sample(256)"
        )
    return iter(source) if isinstance(source, Iterable) else (source() for _ in itertools.count())


def _stop(slots: threading.Semaphore, stop: threading.Event) -> None:
    stop.set()
    slots.release()


class Prefetcher[Item]:
    """An iterator that a thread keeps up to `depth` items ahead. An error arrives in its item's place."""

    def __init__(self, source: Callable[[], Item] | Iterable[Item], depth: int = 2) -> None:
        items = items_of(source)
        self._ready: queue.SimpleQueue[tuple[Item, BaseException | None]] = queue.SimpleQueue()
        self._slots, stop = threading.Semaphore(check_whole("depth", depth, 1)), threading.Event()
        self._thread = threading.Thread(
            target=_produce,
            args=(items, self._ready, self._slots, stop),
            name="diskreplay-prefetch",
            daemon=True,
        )
        self._thread.start()
        self._stop = weakref.finalize(self, _stop, self._slots, stop)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Item:
        if not self._stop.alive:
            raise StopIteration
        item, error = self._ready.get()
        if error is not None:
            self.close()
            raise error
        self._slots.release()
        return item

    def close(self) -> None:
        """Stop the thread, after the draw that it is making."""
        self._stop()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def prefetch[Item](source: Callable[[], Item] | Iterable[Item], depth: int = 2) -> Prefetcher[Item]:
    """Iterate over a function's results, such as `lambda: buffer.sample(256)`, drawn ahead in a thread.

    `source` may be an iterable too, and `depth` is how many items may wait. Returns an iterator to use in
    `with`, which raises the source's errors in their items' places.

    Raises InvalidInputError if `source` is neither, or is one batch, or if `depth` is below 1.
    """
    return Prefetcher(source, depth)
