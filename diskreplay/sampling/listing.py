"""Listing episodes and their steps. An episode's key is its log's index above its number."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diskreplay.jit.compiling import kernel
from diskreplay.jit.operations import data_of, doubles, octets, viewer, words
from diskreplay.storage.format.records import (
    ENDED,
    ENV_SHIFT,
    LAST_SHIFT,
    SERIAL_BITS,
    SERIAL_MASK,
    TERMINATED,
    TRUNCATED,
)
from diskreplay.storage.log.lookup import (
    as_column,
    as_episode,
    as_log,
    as_store,
    cell,
    episode_of,
    episode_state,
    first_live_row,
    id_of,
    last_live_row,
    link_of,
    live_row,
    log_of,
    row_of,
    successor,
)
from diskreplay.storage.store import Store
from diskreplay.structs import Address, Record, record

SUMMARY_ROWS = 1 << 13
TABLE = np.dtype(
    [
        *((name, np.int32) for name in ("writer", "env", "length", "first_step")),
        *((name, bool) for name in ("ended", "terminated", "truncated")),
        *((name, np.int64) for name in ("first_id", "last_id")),
        ("time", np.float64),
        ("id", np.int64),
    ]
)
_STARTS = np.dtype([("started", np.float64)])
LENGTHS = np.dtype([("length", np.int32)])


@record
class Summary(Record):
    writer: int
    env: int
    length: int
    first_step: int
    ended: int
    terminated: int
    truncated: int
    id: int
    first_id: int
    last_id: int
    last_row: int
    time: float
    started: float


as_summary = viewer(Summary)
_SUMMARY, _SUMMARY_BYTES = np.dtype(Summary), ctypes.sizeof(Summary)


@kernel
def _list_episodes(address: Address, keys: int, room: int) -> int:
    """Fill `keys` from its end with the latest live episodes. Returns how many places stay empty."""
    log = as_log(address)
    if not log.episode_table:  # a buffer has no arrays until its first write
        return room
    number, shard_mask = log.episodes - 1, (1 << as_column(log.episode_table).shift) - 1
    while room and number >= log.episode_floor:
        if last_live_row(log, number) >= 0:
            room -= 1
            words(data_of(keys))[room] = (log.index << SERIAL_BITS) + number
        elif number & shard_mask == shard_mask and not as_episode(cell(log.episode_table, number)).state:
            number -= shard_mask  # the whole shard was evicted behind an endless episode, and thinned away
        number -= 1
    return room


@kernel
def _find_keys(store: Address, ids: int, count: int) -> None:
    values = words(data_of(ids))
    for index in range(count):
        log = log_of(as_store(store), values[index])
        row = live_row(log, values[index])
        values[index] = (log.index << SERIAL_BITS) + episode_of(log, row) if row >= 0 else -1


@kernel
def _summarize(store: Address, keys: int, count: int, summaries: int) -> None:
    """Fill in the summaries of listed episodes. One that has gone since keeps a length of 0."""
    for index in range(count):
        key, summary = words(data_of(keys))[index], as_summary(data_of(summaries) + index * _SUMMARY_BYTES)
        log = log_of(as_store(store), key)
        last = last_live_row(log, key & SERIAL_MASK)
        if last < 0:
            continue
        first, link = first_live_row(log, last), link_of(log, last)
        summary.writer, summary.env = log.index, link.tag >> ENV_SHIFT
        summary.first_step = link_of(log, first).step
        summary.length = min(max(link.step + 1 - summary.first_step, 1), last + 1 - first)
        summary.ended = episode_state(log, last) & ENDED
        summary.terminated, summary.truncated = link.tag & TERMINATED, link.tag & TRUNCATED
        summary.first_id, summary.last_id, summary.last_row = id_of(log, first), id_of(log, last), last
        # An episode's id is that of its first step. Ids jump only at a restart, which no episode spans.
        start = min(as_episode(cell(log.episode_table, key & SERIAL_MASK)).first, first)
        summary.id, summary.time = summary.last_id - (last - start), doubles(cell(log.stamps, last))[0]
        summary.started = doubles(cell(log.stamps, max(start, log.tail)))[0]


@kernel
def _list_steps(
    store: Address, keys: int, key_count: int, heads: int, cursor: int, ids: int, room: int
) -> int:
    """List these episodes' live steps below `heads`. The cursor is a key's place, and the id to go on at."""
    count, reached = 0, words(data_of(cursor))
    for index in range(reached[0], key_count):
        key = words(data_of(keys))[index]
        log = log_of(as_store(store), key)
        last = last_live_row(log, key & SERIAL_MASK)
        row = live_row(log, reached[1]) if index == reached[0] else -1
        if last >= 0 and row < 0:
            row = first_live_row(log, last)
        # Where the steps lie in adjacent rows, as one environment's do, no link has to be followed.
        is_unbroken = 0 <= row <= last and link_of(log, last).step - link_of(log, row).step == last - row
        stop = min(last + 1, words(data_of(heads))[log.index])
        while 0 <= row < stop:
            if count == room:
                reached[0], reached[1] = index, id_of(log, row)
                return count
            words(data_of(ids))[count] = id_of(log, row)
            count += 1
            row = row + 1 if is_unbroken else successor(log, row, 0)
    reached[0] = key_count
    return count


@kernel
def _mark_last(store: Address, ids: int, count: int, heads: int, marks: int) -> None:
    for index in range(count):
        log = log_of(as_store(store), words(data_of(ids))[index])
        row, head = row_of(log, words(data_of(ids))[index]), words(data_of(heads))[log.index]
        last = episode_state(log, row) >> LAST_SHIFT if row >= 0 else row
        octets(data_of(marks))[index] = last == row or (
            last >= head and not 0 <= successor(log, row, 0) < head
        )


def live_keys(store: Store, most: int = 1 << 62) -> np.ndarray:
    """The keys of the live episodes, in order. It leaves out all but the `most` latest of each log."""
    parts = []
    for log in store.logs:
        keys = np.empty(min(log.record.episodes - log.record.episode_floor, most), np.int64)
        parts.append(keys[_list_episodes(log.address, id(keys), len(keys)) :])
    keys = parts[0] if len(parts) == 1 else np.concatenate(parts)
    del parts  # sorting millions of episodes needs the memory
    return by_their_starts(store, keys)


def by_their_starts(store: Store, keys: np.ndarray) -> np.ndarray:
    """Ascending keys in the order in which their episodes began."""
    if len(store.logs) == 1:
        return keys
    return keys[np.argsort(table_of(store, keys, _STARTS)["started"], kind="stable")]


class Places:
    """Finds keys in a list of distinct ones."""

    def __init__(self, keys: np.ndarray) -> None:
        self.keys, self._order = keys, None if (keys[:-1] < keys[1:]).all() else np.argsort(keys)

    def of(self, keys: np.ndarray) -> np.ndarray:
        """One that is not in the list gets another's place."""
        places = np.minimum(np.searchsorted(self.keys, keys, sorter=self._order), len(self.keys) - 1)
        return places if self._order is None else self._order[places]


def keys_of(store: Store, ids: Any) -> np.ndarray:
    """The keys of the episodes of these steps, along one axis. A step that is not live gives -1."""
    keys = np.array(ids, np.int64).reshape(-1)
    _find_keys(store.address, id(keys), len(keys))
    return keys


def table_of(store: Store, keys: np.ndarray, columns: np.dtype[Any] = TABLE) -> np.ndarray:
    """These columns of `Summary`, with a row for each episode's key."""
    table = np.empty(len(keys), columns)
    for start in range(0, len(keys), SUMMARY_ROWS):
        part = keys[start : start + SUMMARY_ROWS]
        summaries = np.zeros(len(part), _SUMMARY)
        _summarize(store.address, id(part), len(part), id(summaries))
        store.raise_fault()
        for name in columns.names or ():
            table[name][start : start + SUMMARY_ROWS] = summaries[name]
    return table


def steps_in_pieces(
    current: Callable[[], Store], keys: np.ndarray, heads: np.ndarray, size: int
) -> Iterator[np.ndarray]:
    """The ids of these episodes' live steps below `heads`. The store may be opened anew between pieces."""
    cursor = np.array([0, -1], np.int64)
    while cursor[0] < len(keys):
        ids = np.empty(size, np.int64)
        if count := _list_steps(current().address, id(keys), len(keys), id(heads), id(cursor), id(ids), size):
            yield ids[:count]


def steps_of(store: Store, keys: np.ndarray) -> np.ndarray:
    """The same in one piece, as of now."""
    size = max(int(table_of(store, keys, LENGTHS)["length"].sum()), 1)
    return next(steps_in_pieces(lambda: store, keys, store.heads(), size), np.empty(0, np.int64))


def are_last(store: Store, ids: np.ndarray, heads: np.ndarray) -> np.ndarray:
    """For each of these live steps, whether it is its episode's last below `heads`."""
    marks = np.empty(len(ids), bool)
    _mark_last(store.address, id(ids), len(ids), id(heads), id(marks))
    store.raise_fault()
    return marks
