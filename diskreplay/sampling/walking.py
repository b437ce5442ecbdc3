"""Reading all of a buffer's episodes a group at a time, so that millions of them fit in memory."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.errors import NotFoundError
from diskreplay.nested import Batch
from diskreplay.storage.format.records import SERIAL_BITS, SERIAL_MASK
from diskreplay.storage.log.view import Log
from diskreplay.storage.store import Store

from .batches.pipeline import Batches
from .episodes import Episodes, Scan
from .listing import TABLE, table_of

GROUP_EPISODES = 1 << 15
_CLOCK_READINGS = 1 << 10
COLUMNS = np.dtype([*TABLE.descr, ("last_row", np.int64)])


class Group:
    """Neighbouring episodes: their indices, their rows of the episode table, and their steps."""

    def __init__(self, episodes: Episodes, store: Store, start: int, keys: np.ndarray) -> None:
        table = table_of(store, keys, COLUMNS)
        live = np.flatnonzero(table["length"])
        self._episodes, self._keys, self._heads = episodes, keys[live], store.heads()
        self.indices, self.table = start + live, table[live]

    def pieces(self, fields: Iterable[str]) -> Iterator[tuple[Batch, np.ndarray, np.ndarray]]:
        """The steps, episode after episode. With each piece come its rows' places in `table` and steps."""
        scan = Scan(self._episodes, fields, "episode", None, None, (self._keys, self._heads))
        with suppress(StopIteration):
            while True:
                piece, positions = scan.read()
                yield piece, positions["episode"], positions["step"]

    def labels(self) -> list[dict[str, Any]]:
        """Those of each row of `table`."""
        found = self._episodes._labels_around(self._keys)
        return [found.get(episode, {}) for episode in self.table["id"].tolist()]


class Walk:
    """The episodes that were live when it was made, in groups. Those evicted since are passed over."""

    def __init__(self, episodes: Episodes) -> None:
        self._episodes = episodes
        with episodes._access() as batches:
            logs = batches.store.logs
            self._data, self._keys = batches.store.manifest.data, _keys(episodes, batches)
            self.episode_count, self.length = len(self._keys), sum(map(len, logs))
            self.evicted = sum(log.record.tail for log in logs)
            self.added = sum(log.record.head for log in logs)
            self._clocks = [_clock(log) for log in logs] if len(logs) > 1 else []
        if self._clocks:
            times = np.concatenate([times for times, _ in self._clocks])
            gains = np.concatenate([np.diff(counts) for _, counts in self._clocks])
            order = np.argsort(times)
            self._joint_clock = times[order], np.cumsum([self.evicted, *gains[order]])

    def __iter__(self) -> Iterator[Group]:
        for start in range(0, len(self._keys), GROUP_EPISODES):
            keys = np.asarray(self._keys[start : start + GROUP_EPISODES], np.int64)
            with self._episodes._access() as batches:
                if batches.store.manifest.data != self._data:
                    raise NotFoundError(f"{batches.store.root} was restored to a checkpoint during the scan")
                if len(self._keys) > GROUP_EPISODES:
                    _drop_pages(batches.store.logs)
                group = Group(self._episodes, batches.store, start, keys)
            yield group

    def steps_added(self, table: np.ndarray) -> np.ndarray:
        """How many steps the buffer had been given when each of a group's episodes got its last one.

        The episode's own writer is counted exactly, and each other to within a thousandth of its live steps.
        """
        added = table["last_row"] + 1
        if not self._clocks:
            return added
        for writer in np.unique(table["writer"]):
            own = table["writer"] == writer
            times = table["time"][own]
            added[own] += _count_at(self._joint_clock, times) - _count_at(self._clocks[writer], times)
        return added

    def earliest(self, ids: np.ndarray) -> tuple[float, int]:
        """When the oldest of these steps was added (0 if it is evicted by now), and its place in `ids`."""
        found = []
        with self._episodes._access() as batches:
            for writer in np.flatnonzero(np.bincount(ids >> SERIAL_BITS)):
                own, log = np.flatnonzero(ids >> SERIAL_BITS == writer), batches.store.logs[writer]
                place = int(own[ids[own].argmin()])
                row = log.first_row_from(ids[place] & SERIAL_MASK)
                found.append((_time_of(log, row) if log.record.tail <= row < log.record.head else 0.0, place))
        return min(found)


def _keys(episodes: Episodes, batches: Batches) -> np.ndarray | range:
    """Where one writer's episodes are all live, they need no list, which takes 8 bytes for each."""
    log, *others = batches.store.logs
    numbers = range(log.record.episode_floor, log.record.episodes)
    is_every_one = not others and episodes._selection is None and len(numbers) == log.record.live_episodes
    return numbers if is_every_one else episodes._keys(batches)


def _drop_pages(logs: Iterable[Log]) -> None:
    """Keep what has been read out of the resident size, which is what people and schedulers watch."""
    for log in logs:
        if not log.record.owned:  # a writer would only have to fault its pages in again
            for column in log.columns.values():
                column.drop_pages()


def _time_of(log: Log, row: int) -> float:
    return log.columns["stamps"].read(row, row + 1).item(0)


def _clock(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Some times, and how many steps the log had been given before the first of them and at each."""
    tail, head = log.record.tail, log.record.head
    counts = np.unique(np.linspace(tail, head, _CLOCK_READINGS + 1).astype(np.int64))
    times = [_time_of(log, count - 1) for count in counts[1:].tolist()]
    return np.maximum.accumulate(times), counts  # a computer's clock can be set back


def _count_at(clock: tuple[np.ndarray, np.ndarray], times: np.ndarray) -> np.ndarray:
    return clock[1][np.searchsorted(clock[0], times, "right")]
