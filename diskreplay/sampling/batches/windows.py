"""The one way to walk an episode. n-step returns, sequences, offsets and goals all find their steps here."""

from collections.abc import Sequence

import numpy as np

from diskreplay.jit.compiling import compiled, helper, kernel, subroutine
from diskreplay.jit.operations import LOCAL_WORDS, data_of, fill, local, octets, prefetch, viewer, words
from diskreplay.sampling.eligibility import ANY_ROW, lacks_next
from diskreplay.storage.format.records import NO_ID, LogRecord
from diskreplay.storage.log.lookup import (
    as_link,
    as_store,
    cell_in,
    earlier_row,
    id_of,
    last_row,
    layout_of,
    link_of,
    log_of,
    row_of,
    successor,
)
from diskreplay.storage.store import Store
from diskreplay.structs import Address, Record, record

_FEW_OFFSETS = 8


@helper
def likely_row(log: LogRecord, row: int, step: int) -> int:
    """Where a step of this row's episode lies if the environments step together. It is a row of the log."""
    link = link_of(log, row)
    return min(max(row + (step - link.step) * max(link.back, 1), log.tail), log.head - 1)


@subroutine
def _search(log: LogRecord, row: int, step: int) -> int:
    distance = step - link_of(log, row).step
    if distance == 1:
        return max(successor(log, row, 0), row)
    return earlier_row(log, last_row(log, row) if distance > 0 else row, max(step, 0))


@helper
def row_at_step(log: LogRecord, row: int, step: int) -> int:
    """The row of a step of this row's episode. If that step is not live, it is the nearest that is."""
    guess = likely_row(log, row, step)
    if link_of(log, guess).step == step and link_of(log, guess).episode == link_of(log, row).episode:
        return guess
    return _search(log, row, step)


@helper
def window_end(log: LogRecord, row: int, offset: int, needs_next: int) -> int:
    """The row `offset` steps on, or the episode's last. One that lacks a needed next_obs is passed over."""
    last = row_at_step(log, row, link_of(log, row).step + offset)
    return _search(log, last, link_of(log, last).step - 1) if lacks_next(log, last, needs_next) else last


@record
class WindowRule(Record):
    store: Address
    offsets: Address
    length: int
    lowest: int  # the lowest and the highest of the offsets and 0
    highest: int
    needs_next: int
    repeats_edge: int
    cross_episodes: int  # only with the offsets 0, 1, 2...


as_window_rule = viewer(WindowRule)


@subroutine
def _list_unbroken(rule: WindowRule, starts: Address, count: int, ids: Address, others: Address) -> int:
    """List the windows whose steps are all live and in adjacent rows, and so have adjacent ids, as most do.

    Returns how many do not, and puts their places among the starts into `others`.
    """
    lowest, highest, length, offsets = rule.lowest, rule.highest, rule.length, words(rule.offsets)
    firsts, lasts, other_count = words(local()), words(local()), 0
    for index in range(count):
        log = log_of(as_store(rule.store), words(starts)[index])
        row, links, first, last = row_of(log, words(starts)[index]), layout_of(log.links), 0, 0
        is_inside = row + lowest >= log.tail and 0 <= row < log.head - highest
        if is_inside and not lacks_next(log, row + highest, rule.needs_next):
            first, last = cell_in(links, row + lowest), cell_in(links, row + highest)
            prefetch(first)
            prefetch(last)
        firsts[index], lasts[index] = first, last
    if length < _FEW_OFFSETS:  # the longer loop is quicker as the inner one
        for place in range(length):
            offset = offsets[place]
            for index in range(count):
                words(ids)[index * length + place] = words(starts)[index] + offset
    else:
        for index in range(count):
            start, window = words(starts)[index], words(ids + 8 * index * length)
            for place in range(length):
                window[place] = start + offsets[place]
    for index in range(count):
        is_whole = firsts[index] != 0
        if is_whole:
            begin, end = as_link(firsts[index]), as_link(lasts[index])
            is_whole = (begin.episode == end.episode) & (end.step - begin.step == highest - lowest)
        words(others)[other_count] = index
        other_count += not is_whole
    return other_count


@kernel
def _list_windows(address: Address, starts: int, count: int, ids: int, pads: int) -> int:
    """Fill `ids` and `pads` with a window for each start. Returns how many places are padding."""
    rule = as_window_rule(address)
    store, offsets, length, padded = as_store(rule.store), words(rule.offsets), rule.length, 0
    # For each start: its row and step, and the lowest and highest offsets at which its episode has a step.
    rows, steps, lows, highs, others = words(local()), words(local()), words(local()), words(local()), local()
    fill(data_of(pads), 0, count * length)
    for first in range(0, count, LOCAL_WORDS):
        part, windows = data_of(starts) + 8 * first, data_of(ids) + 8 * first * length
        identifiers, out, is_pad = words(part), words(windows), octets(data_of(pads) + first * length)
        scattered = 0  # those that lie among other rows move to the front of `others`, to be walked below
        for other in range(_list_unbroken(rule, part, min(LOCAL_WORDS, count - first), windows, others)):
            index = words(others)[other]
            start, log = identifiers[index], log_of(store, identifiers[index])
            low, high, repeats_edge, row = 1, 0, 0, row_of(log, start)
            if row >= 0:
                steps[index] = step = link_of(log, row).step
                begin = row_at_step(log, row, step + rule.lowest) if rule.lowest else row
                end = window_end(log, row, rule.highest, rule.needs_next)
                if not lacks_next(log, end, rule.needs_next):
                    low, high = link_of(log, begin).step - step, link_of(log, end).step - step
                    repeats_edge = rule.repeats_edge
                    if end - begin != high - low or (rule.cross_episodes and high < rule.highest):
                        rows[index], lows[index], highs[index] = row, low, high
                        words(others)[scattered], scattered = index, scattered + 1
                        continue
            for place in range(length):
                inside = low <= offsets[place] <= high
                nearest = start + min(max(offsets[place], low), high)
                out[index * length + place] = nearest if inside or repeats_edge else NO_ID
                is_pad[index * length + place] = not inside
                padded += not inside
        for place in range(length if scattered else 0):  # all abreast, so that their cache misses overlap
            for other in range(scattered):
                index = words(others)[other]
                log, row, offset = log_of(store, identifiers[index]), rows[index], offsets[place]
                inside = lows[index] <= offset <= highs[index]
                if inside or not rule.cross_episodes:
                    row = row_at_step(log, row, steps[index] + min(max(offset, lows[index]), highs[index]))
                else:
                    following = successor(log, row, 1)
                    row, inside = max(following, row), following >= 0
                rows[index] = row
                out[index * length + place] = id_of(log, row) if inside or rule.repeats_edge else NO_ID
                is_pad[index * length + place] = not inside
                padded += not inside
    return padded


class Window:
    """The steps at some offsets from a step, within its episode."""

    def __init__(
        self,
        store: Store,
        offsets: Sequence[int] | np.ndarray,
        needs_next: int = ANY_ROW,
        *,
        repeats_edge: bool = False,
        cross_episodes: bool = False,
    ) -> None:
        self._store, self._offsets = store, np.array(offsets, np.int64)
        self._rule = WindowRule(
            store.address,
            self._offsets.ctypes.data,
            len(offsets),
            self._offsets.min(initial=0),
            self._offsets.max(initial=0),
            needs_next,
            repeats_edge,
            cross_episodes,
        )
        self._address, self._list = self._rule.address, compiled(_list_windows)

    def around(self, starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, int]:
        """The windows' ids, on a new last axis; which of them are padding; and how many are.

        Padding has the id of the nearest step if the window repeats its edge, and otherwise NO_ID.
        """
        shape = (*starts.shape, len(self._offsets))
        ids, is_pad = np.empty(shape, np.int64), np.empty(shape, bool)
        padded = self._list(self._address, id(starts), starts.size, id(ids), id(is_pad))
        if self._store.record.fault:
            self._store.raise_fault()
        return ids, is_pad, padded
