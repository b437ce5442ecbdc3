"""The kernel that assembles a batch: it finds every address first, so that the memory or the disk can
work on all of them at once, and then copies."""

import ctypes
import mmap
import resource
import time

from numba import types

from ..storage.frames import join_frames
from ..storage.native import (
    LARGE_JOB_BYTES,
    copy,
    data_of,
    doubles,
    external,
    fill,
    helper,
    kernel,
    local,
    nanoseconds,
    octets,
    prefetch,
    regain_gil,
    release_gil,
    singles,
    viewer,
    words,
)
from ..storage.records import (
    ENV_SHIFT,
    NO_ID,
    NO_NEXT,
    OBS_KEY,
    SERIAL_BITS,
    TERMINATED,
    Address,
    LogRecord,
    Record,
    StoreRecord,
    record,
)
from ..storage.rows import (
    LEAF_BYTES,
    as_column,
    as_leaf,
    as_log,
    as_store,
    cell,
    episode_of,
    find_frames,
    id_of,
    link_of,
    live_row,
    log_of,
    successor,
)
from .eligibility import NEXT_UNLESS_TERMINAL, lacks_next

# Outputs that are copied: a leaf at the first or last row of the n-step window, or an observation.
FIRST, LAST, OBS, NEXT_OBS = range(4)
# Outputs that are computed.
RETURN32, RETURN64, FLAG, HAS_NEXT, DISCOUNT, IS_FIRST, STEP, ENV, EPISODE = range(4, 13)

DONE, FAULT = -1, -2  # any other outcome is the position of an id that is not live
CHUNK_ROWS = 256
_WIDE_BYTES = 2048
_SLOW_NANOSECONDS = 100_000
_COLD_BATCHES = 4
_MONOTONIC, _PAGE, _WILLNEED, _THREAD = (
    time.CLOCK_MONOTONIC,
    mmap.PAGESIZE,
    mmap.MADV_WILLNEED,
    resource.RUSAGE_THREAD,
)
_BLOCKS_READ = 11  # the word of struct rusage that is ru_inblock


@record
class Output(Record):
    kind: int
    leaf: int  # or, for FLAG, the link's bit
    size: int  # bytes a row
    depth: int
    sources: Address  # scratch for the addresses of a chunk's frames
    target: Address


@record
class Request(Record):
    store: Address
    outputs: Address
    output_count: int
    row_bytes: int
    n_step: int
    gamma: float
    padded: int  # whether NO_ID stands for a row of zeros


as_output = viewer(Output)
as_request = viewer(Request)
_OUTPUT_BYTES = ctypes.sizeof(Output)
_list_item = external("PyList_GetItem")
_madvise = external("madvise", types.int32)
_getrusage = external("getrusage", types.int32)


@helper
def _blocks_read() -> int:
    usage = local()
    _getrusage(_THREAD, usage)
    return words(usage)[_BLOCKS_READ]


@helper
def _announce(start: Address, stop: Address) -> None:
    if stop > start:
        _madvise(start & -_PAGE, stop - (start & -_PAGE), _WILLNEED)


@helper
def _announce_sources(request: Request, logs: Address, count: int) -> None:
    """Ask the disk for all of a chunk's pages together. A row's obs and next_obs mostly make one range."""
    start = stop = 0
    for index in range(count):
        for number in range(request.output_count):
            output = as_output(request.outputs + number * _OUTPUT_BYTES)
            if output.kind > NEXT_OBS:
                continue
            leaf = as_leaf(as_log(words(logs)[index]).leaves + output.leaf * LEAF_BYTES)
            for frame in range(output.depth if as_column(leaf.column).sparse_reads else 0):
                source = words(output.sources)[index * output.depth + frame]
                if source and not start <= source <= stop:
                    _announce(start, stop)
                    start = stop = source
                if source:
                    stop = max(stop, source + leaf.frame_bytes)
    _announce(start, stop)


@helper
def _copy_small(target: Address, source: Address, size: int) -> None:
    # Two overlapping moves of a known size beat a call.
    if size > 64:
        if size > 128:
            copy(target, source, size)
        else:
            copy(target, source, 64)
            copy(target + size - 64, source + size - 64, 64)
    elif size >= 32:
        copy(target, source, 32)
        copy(target + size - 32, source + size - 32, 32)
    elif size >= 16:
        copy(target, source, 16)
        copy(target + size - 16, source + size - 16, 16)
    elif size >= 8:
        copy(target, source, 8)
        copy(target + size - 8, source + size - 8, 8)
    elif size == 4:
        copy(target, source, 4)
    else:
        copy(target, source, size)


@helper
def _find_sources(output: Output, logs: Address, rows: Address, count: int) -> None:
    kind, depth, sources, reach = output.kind, output.depth, words(output.sources), min(output.size, 256) - 1
    for index in range(count):
        log, row = as_log(words(logs)[index]), words(rows)[index]
        leaf, source = as_leaf(log.leaves + output.leaf * LEAF_BYTES), 0
        if row < 0:
            fill(output.sources + 8 * index * depth, 0, 8 * depth)
            continue
        if kind == OBS and depth == 1:  # the common case of find_frames, without its call
            link = link_of(log, row)
            source = (
                cell(leaf.column, row - link.back)
                if not link.tag & OBS_KEY and 0 < link.back <= row - log.floor
                else 0
            )
        elif depth == 1:
            source = cell(leaf.column, row)
        if source:
            sources[index] = source
        elif find_frames(log, leaf, row, int(kind == NEXT_OBS), output.sources + 8 * index * depth):
            source = sources[index * depth]
        for offset in range(0, reach, 64):
            prefetch(source + offset)
        prefetch(source + reach)


@helper
def _copy_rows(output: Output, logs: Address, start: int, stop: int) -> None:
    size, depth, sources, target = output.size, output.depth, words(output.sources), output.target
    for index in range(start, stop):
        source = sources[index * depth]
        if source == 0:
            fill(target + index * size, 0, size)
        elif depth == 1:
            _copy_small(target + index * size, source, size)
        else:
            leaf = as_leaf(as_log(words(logs)[index]).leaves + output.leaf * LEAF_BYTES)
            join_frames(leaf, output.sources + 8 * index * depth, target + index * size)


@helper
def _write_return(output: Output, log: LogRecord, row: int, last: int, gamma: float, target: Address) -> None:
    column = as_leaf(log.leaves + output.leaf * LEAF_BYTES).column
    for number in range(output.size >> (2 if output.kind == RETURN32 else 3)):
        total, factor, step = 0.0, 1.0, row
        while step >= 0:
            reward = cell(column, step)
            total += factor * (
                singles(reward)[number] if output.kind == RETURN32 else doubles(reward)[number]
            )
            factor *= gamma
            step = successor(log, step, 0) if step < last else -1
        if output.kind == RETURN32:
            singles(target)[number] = total
        else:
            doubles(target)[number] = total


@helper
def _compute(output: Output, gamma: float, logs: Address, rows: Address, lasts: Address, count: int) -> None:
    kind, target = output.kind, output.target
    for index in range(count):
        log, row, last = as_log(words(logs)[index]), words(rows)[index], words(lasts)[index]
        if row < 0:
            fill(target + index * output.size, 0, output.size)
            continue
        link = link_of(log, last)
        if kind == FLAG:
            octets(target)[index] = link.tag & output.leaf != 0
        elif kind == DISCOUNT:
            discount = gamma if last == row else gamma ** (link.step - link_of(log, row).step + 1)
            singles(target)[index] = 0.0 if link.tag & TERMINATED else discount
        elif kind == HAS_NEXT:
            octets(target)[index] = link.tag & NO_NEXT == 0
        elif kind == IS_FIRST:
            octets(target)[index] = link_of(log, row).step == 0
        elif kind == STEP:
            words(target)[index] = link.step
        elif kind == ENV:
            words(target)[index] = link.tag >> ENV_SHIFT
        elif kind == EPISODE:
            words(target)[index] = (log.index << SERIAL_BITS) + episode_of(log, row)
        else:
            _write_return(output, log, row, last, gamma, target + index * output.size)


@helper
def _window_end(log: LogRecord, row: int, steps: int) -> int:
    for _ in range(steps - 1):
        following = successor(log, row, 0)
        if following < 0 or lacks_next(log, following, NEXT_UNLESS_TERMINAL):
            break
        row = following
    return row


@helper
def _gather_chunk(request: Request, store: StoreRecord, ids: Address, last_ids: Address, count: int) -> int:
    logs, rows, lasts = local(), local(), local()
    for index in range(count):
        identifier = words(ids)[index]
        log = log_of(store, identifier)
        row = live_row(log, identifier)
        words(logs)[index], words(rows)[index] = words(store.logs)[log.index], row
        if row >= 0:
            link = cell(log.links, row)
            prefetch(link)
            if request.n_step > 1:
                prefetch(cell(log.forward, row))
            if store.cold and as_column(log.links).sparse_reads:
                _announce(link, link + 1)
        elif identifier != NO_ID or not request.padded:
            return index
    if request.n_step == 1:
        lasts = rows
    for index in range(count if request.n_step > 1 else 0):
        log, row = as_log(words(logs)[index]), words(rows)[index]
        if row >= 0:
            row = (
                max(row, live_row(log, words(last_ids)[index]))
                if last_ids
                else _window_end(log, row, request.n_step)
            )
        words(lasts)[index] = row
    for late in range(2):  # obs goes last, as it has to wait for the links
        for number in range(request.output_count):
            output = as_output(request.outputs + number * _OUTPUT_BYTES)
            if output.kind <= NEXT_OBS and (output.kind == OBS) == late:
                _find_sources(output, logs, rows if output.kind == FIRST or late else lasts, count)
    if store.fault:
        return FAULT
    if store.cold:
        _announce_sources(request, logs, count)
    has_wide = False
    for number in range(request.output_count):
        output = as_output(request.outputs + number * _OUTPUT_BYTES)
        if output.kind > NEXT_OBS:
            _compute(output, request.gamma, logs, rows, lasts, count)
        elif output.size < _WIDE_BYTES:
            _copy_rows(output, logs, 0, count)
        else:
            has_wide = True
    for index in range(count if has_wide else 0):  # row by row, so that shared frames are read once
        for number in range(request.output_count):
            output = as_output(request.outputs + number * _OUTPUT_BYTES)
            if output.kind <= NEXT_OBS and output.size >= _WIDE_BYTES:
                _copy_rows(output, logs, index, index + 1)
    return FAULT if store.fault else DONE


@kernel
def gather(address: Address, ids: int, last_ids: int, count: int, arrays: int) -> int:
    """Fill a list of arrays, one for each output. `last_ids`, unless 0, sets where the windows end."""
    request = as_request(address)
    store = as_store(request.store)
    for number in range(request.output_count):
        as_output(request.outputs + number * _OUTPUT_BYTES).target = data_of(_list_item(arrays, number))
    thread = release_gil() if store.cold or count * request.row_bytes > LARGE_JOB_BYTES else 0
    # Announcing is wasted on resident rows, so it is on only while batches are seen to read from disk.
    watching = store.cold or store.slow
    blocks, started, outcome = _blocks_read() if watching else 0, nanoseconds(_MONOTONIC), DONE
    for start in range(0, count, CHUNK_ROWS):
        size = min(CHUNK_ROWS, count - start)
        lasts = data_of(last_ids) + 8 * start if last_ids else 0
        outcome = _gather_chunk(request, store, data_of(ids) + 8 * start, lasts, size)
        if outcome != DONE:
            outcome += start if outcome >= 0 else 0
            break
        for number in range(request.output_count):
            output = as_output(request.outputs + number * _OUTPUT_BYTES)
            output.target += size * output.size
    if watching:
        store.cold = _COLD_BATCHES if _blocks_read() > blocks else max(store.cold - 1, 0)
    store.slow = (
        _COLD_BATCHES if nanoseconds(_MONOTONIC) - started > _SLOW_NANOSECONDS else max(store.slow - 1, 0)
    )
    if thread:
        regain_gil(thread)
    return outcome


@kernel
def follow_on(
    address: Address, starts: int, count: int, length: int, cross: int, needs_next: int, ids: int
) -> int:
    """Write the ids of `length` steps from each start, padded with NO_ID. Returns how many were padded."""
    store, out, padded = as_store(address), words(data_of(ids)), 0
    for index in range(count):
        identifier = words(data_of(starts))[index]
        log = log_of(store, identifier)
        row = live_row(log, identifier)
        for position in range(index * length, (index + 1) * length):
            out[position] = id_of(log, row) if row >= 0 else NO_ID
            padded += row < 0
            if row >= 0:
                row = successor(log, row, cross)
                row = -1 if row < 0 or lacks_next(log, row, needs_next) else row
    return padded
