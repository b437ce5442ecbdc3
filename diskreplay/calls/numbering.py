"""Steps by their numbers, counted episode after episode, without a list that has an entry for each."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from diskreplay.errors import NotFoundError
from diskreplay.jit.compiling import kernel
from diskreplay.jit.operations import data_of, words
from diskreplay.sampling.batches.windows import row_at_step
from diskreplay.sampling.listing import Places, table_of
from diskreplay.storage.format.records import NO_ID
from diskreplay.storage.log.lookup import as_store, id_of, link_of, live_row, log_of
from diskreplay.structs import Address

from .drawing import Drawing

_SPANS = np.dtype([("last_id", np.int64), ("first_step", np.int32), ("length", np.int32)])


@kernel
def _move_to_steps(store: Address, ids: int, steps: int, count: int) -> None:
    """Replace each id by that of another step of its episode, or by NO_ID if that is not live."""
    for index in range(count):
        log, step = log_of(as_store(store), words(data_of(ids))[index]), words(data_of(steps))[index]
        row = live_row(log, words(data_of(ids))[index])
        row = row_at_step(log, row, step) if row >= 0 else row
        words(data_of(ids))[index] = id_of(log, row) if row >= 0 and link_of(log, row).step == step else NO_ID


class Numbering:
    """The steps that were live when it was made: all of them, or those of the `chosen` episodes.

    Indexing it with a list of numbers gives their ids. `starts` has the number of each episode's first step.
    """

    def __init__(self, buffer: Drawing, chosen: Iterable[Any] | None = None) -> None:
        self._buffer, episodes = buffer, buffer.episodes
        with episodes._access() as batches:
            self._data = batches.store.manifest.data
            self.keys = (
                episodes._keys(batches)
                if chosen is None
                else np.array([episodes._key(batches, each) for each in chosen])
            )
            self._places, self._spans = Places(self.keys), table_of(batches.store, self.keys, _SPANS)
        self.starts = np.cumsum(self._spans["length"], dtype=np.int64)
        self._length = int(self.starts.max(initial=0))
        self.starts -= self._spans["length"]

    def __len__(self) -> int:
        return self._length

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Numbering)
            and self._data == other._data
            and np.array_equal(self._spans, other._spans)
        )

    def __getitem__(self, numbers: Any) -> np.ndarray:
        return self.ids(*self.locate(numbers))

    def locate(self, numbers: Any) -> tuple[np.ndarray, np.ndarray]:
        """Each number's episode, and its place among that episode's steps. It may be negative."""
        numbers = np.asarray(numbers).reshape(-1)
        if numbers.size and not (
            numbers.dtype.kind in "iu" and -len(self) <= numbers.min() <= numbers.max() < len(self)
        ):
            raise NotFoundError(f"indices: got {numbers}, expected whole numbers within {len(self)} steps")
        numbers = numbers.astype(np.int64) % len(self)
        episodes = np.searchsorted(self.starts, numbers, side="right") - 1
        return episodes, numbers - self.starts[episodes]

    def ids(self, episodes: np.ndarray, places: np.ndarray) -> np.ndarray:
        ids, steps = self._spans["last_id"][episodes], self._spans["first_step"][episodes] + places
        with self._buffer.episodes._access() as batches:
            if batches.store.manifest.data != self._data:
                raise NotFoundError(f"{batches.store.root} was restored after its steps were numbered")
            _move_to_steps(batches.store.address, id(ids), id(steps), len(ids))
            batches.store.raise_fault()
        if (ids == NO_ID).any():
            raise NotFoundError("that step is no longer in the buffer: it was evicted or dropped")
        return ids

    def locate_ids(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which of these numbered steps are still live, and `locate` for those."""
        with self._buffer.episodes._access() as batches:
            is_live = batches.live.drawable(ids)
            found = batches.get_listed(ids[is_live], (), (" episode", " step"))
        episodes = self._places.of(found[" episode"])
        return is_live, episodes, found[" step"] - self._spans["first_step"][episodes]
