"""Listing episodes and their steps. An episode's key is its log's index above its number."""

import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from diskreplay.jit.compiling import kernel
from diskreplay.jit.operations import data_of, doubles, viewer, words
from diskreplay.storage.format.records import (
    ENDED,
    ENV_SHIFT,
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
    successor,
)
from diskreplay.storage.store import Store
from diskreplay.structs import Address, Record, record

SUMMARY_ROWS = 1 << 16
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
def _list_steps(store: Address, spans: int, span_count: int, ids: int, room: int) -> int:
    """List the live steps of (next id, last id) spans, advancing them. A finished one's last id is -1."""
    count = 0
    for index in range(span_count):
        span = words(data_of(spans) + 16 * index)
        log = log_of(as_store(store), span[1])
        row, last = live_row(log, span[0]), live_row(log, span[1])
        if last >= 0 and row < 0:
            row = first_live_row(log, last)
        # Where the steps lie in adjacent rows, as one environment's do, no link has to be followed.
        is_unbroken = 0 <= row <= last and link_of(log, last).step - link_of(log, row).step == last - row
        while 0 <= row <= last:
            if count == room:
                span[0] = id_of(log, row)
                return count
            words(data_of(ids))[count] = id_of(log, row)
            count += 1
            row = row + 1 if is_unbroken else successor(log, row, 0)
        span[1] = -1
    return count


def live_keys(store: Store, most: int = 1 << 62) -> np.ndarray:
    """The keys of the live episodes, in order. It leaves out all but the `most` latest of each log."""
    parts = []
    for log in store.logs:
        keys = np.empty(min(log.record.episodes - log.record.episode_floor, most), np.int64)
        parts.append(keys[_list_episodes(log.address, id(keys), len(keys)) :])
    if len(parts) == 1:
        return parts[0]
    keys = np.concatenate(parts)
    del parts  # sorting millions of episodes needs the memory
    return keys[np.argsort(table_of(store, keys, _STARTS)["started"], kind="stable")]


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


def steps_in_pieces(current: Callable[[], Store], table: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """The ids of these episodes' live steps. The store may be opened anew between two pieces."""
    spans = np.stack([table["first_id"], table["last_id"]], axis=1)
    while len(spans):
        ids = np.empty(size, np.int64)
        count = _list_steps(current().address, id(spans), len(spans), id(ids), size)
        while len(spans) and (done := np.count_nonzero(spans[:size, 1] < 0)):
            spans = spans[done:]
        if count:
            yield ids[:count]


def steps_of(store: Store, table: np.ndarray) -> np.ndarray:
    """The same in one piece."""
    size = max(int(table["length"].sum()), 1)
    return next(steps_in_pieces(lambda: store, table, size), np.empty(0, np.int64))
