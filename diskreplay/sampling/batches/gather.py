"""The kernel that assembles a batch: it finds every address first, so that the memory or the disk can
work on all of them at once, and then copies."""

from diskreplay.jit.compiling import helper, kernel, subroutine
from diskreplay.jit.objects import list_item
from diskreplay.jit.operations import (
    LARGE_JOB_BYTES,
    copy,
    data_of,
    fill,
    local,
    prefetch,
    regain_gil,
    release_gil,
    words,
)
from diskreplay.sampling.eligibility import NEXT_UNLESS_TERMINAL
from diskreplay.storage.encodings.frames import join_frames
from diskreplay.storage.format.records import NO_ID, OBS_KEY, LogRecord, StoreRecord
from diskreplay.storage.log.lookup import (
    LEAF_BYTES,
    LINK_BYTES,
    as_column,
    as_leaf,
    as_link,
    as_log,
    as_store,
    cell,
    cell_in,
    find_frames,
    layout_of,
    link_of,
    log_of,
    row_of,
)
from diskreplay.structs import Address

from .cold import announce, await_row, request_pages, start_watching, stop_watching
from .computed import compute
from .request import (
    CHUNK_ROWS,
    LAST,
    NEXT_OBS,
    OBS,
    RETURN64,
    WIDE_BYTES,
    Output,
    Request,
    as_request,
    is_listed,
    output_of,
)
from .windows import window_end

DONE, FAULT = -1, -2  # any other outcome is the position of an id that is not live
_LISTING_BYTES = 128  # listing a row takes about as long as copying this many bytes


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
def _prefetch_row(source: Address, size: int) -> None:
    if size >= WIDE_BYTES:
        return
    prefetch(source)
    if size > 8:
        prefetch(source + min(size, 256) - 1)
        if size > 64:
            prefetch(source + 64)
            if size > 128:
                prefetch(source + 128)


@subroutine
def _find_sources(output: Output, logs: Address, rows: Address, count: int) -> None:
    kind, depth, size, sources, index = output.kind, output.depth, output.size, words(output.sources), 0
    while index < count:  # over runs of rows from one log, whose layout then stays in registers
        address = words(logs)[index]
        log = as_log(address)
        leaf, floor = as_leaf(log.leaves + output.leaf * LEAF_BYTES), log.floor
        column, links = layout_of(leaf.column), layout_of(log.links)
        while index < count and words(logs)[index] == address:
            row = holder = words(rows)[index]
            if row >= 0 and kind == OBS:  # the common case of find_frames, without its call
                link = as_link(cell_in(links, row))
                holder = row - link.back if not link.tag & OBS_KEY and 0 < link.back <= row - floor else -1
            if holder >= 0 and depth == 1:
                sources[index] = source = cell_in(column, holder)
                _prefetch_row(source, size)
            elif row >= 0 and find_frames(
                log, leaf, row, int(kind == NEXT_OBS), output.sources + 8 * index * depth
            ):
                _prefetch_row(sources[index * depth], size)
            else:
                sources[index * depth] = 0
            index += 1


@subroutine
def _copy_rows(output: Output, count: int) -> None:
    size, sources, target = output.size, words(output.sources), output.target
    for index in range(count):
        if sources[index]:
            _copy_small(target + index * size, sources[index], size)
        else:
            fill(target + index * size, 0, size)


@subroutine
def _copy_stacks(output: Output, logs: Address, start: int, stop: int, looks_ahead: bool) -> None:
    """A wide row counts as a stack of one. With `looks_ahead`, the next row is fetched meanwhile."""
    leaf, depth = as_leaf(as_log(words(logs)[0]).leaves + output.leaf * LEAF_BYTES), output.depth
    for index in range(start, stop):
        frames, target = output.sources + 8 * index * depth, output.target + index * output.size
        ahead = frames + 8 * depth if looks_ahead and words(frames)[depth] else 0
        if words(frames)[0]:
            join_frames(leaf, frames, target, ahead, output.kind == NEXT_OBS)
        else:
            fill(target, 0, output.size)


@helper
def _follows_on(link: Address) -> bool:
    """Whether a step's observation is the next_obs of the row before."""
    return as_link(link).back == 1 and not as_link(link).tag & OBS_KEY


@helper
def _run_length(request: Request, log: LogRecord, row: int, ids: Address, most: int) -> int:
    """How many of these ids, of which the first is this row's, have their values side by side."""
    length, most = 1, min(most, log.head - row, log.run - (row & (log.run - 1)))
    links = cell(log.links, row) if request.reads_links else 0
    if links and not (row & (log.run - 1) and _follows_on(links)):  # the row before may be in another shard
        return 1
    while length < most and words(ids)[length] == words(ids)[0] + length:
        if links and not _follows_on(links + length * LINK_BYTES):
            break
        length += 1
    # Ids jump where a writer was killed.
    return length if row >= log.break_row or row_of(log, words(ids)[length - 1]) == row + length - 1 else 1


@subroutine
def _copy_runs(request: Request, ids: Address, count: int) -> int:
    """Copy unstacked leaves a run of adjacent steps at a time, as suits sequences, offsets and scans."""
    logs, rows, lengths, runs, index = local(), local(), local(), 0, 0
    while index < count:
        identifier = words(ids)[index]
        log = log_of(as_store(request.store), identifier)
        row = row_of(log, identifier)
        if row < 0 and (identifier != NO_ID or not request.padded):
            return index
        words(logs)[runs], words(rows)[runs] = words(as_store(request.store).logs)[log.index], row
        words(lengths)[runs] = (
            1 if row < 0 else _run_length(request, log, row, ids + 8 * index, count - index)
        )
        runs, index = runs + 1, index + words(lengths)[runs]
    for number in range(request.output_count):
        output = output_of(request, number)
        if output.kind <= NEXT_OBS:
            _find_sources(output, logs, rows, runs)
    for number in range(request.output_count):
        output = output_of(request, number)
        if output.kind > NEXT_OBS:
            continue
        target, size, sources = output.target, output.size, words(output.sources)
        for run in range(runs):
            if sources[run]:
                _copy_small(target, sources[run], words(lengths)[run] * size)
            else:
                fill(target, 0, size)
            target += words(lengths)[run] * size
    return DONE


@subroutine
def _find_goals(request: Request, output: Output, logs: Address, rows: Address, count: int) -> None:
    """A relabelled row's own goal is not even prefetched."""
    kept, goal_ids = local(), words(request.goal_ids)
    for index in range(count):
        words(kept)[index] = words(rows)[index] | ~(goal_ids[index] >> 63)  # -1 where there is a goal id
    _find_sources(output, logs, kept, count)
    if output.goal_leaf < 0:
        return
    for index in range(count):
        log = log_of(as_store(request.store), goal_ids[index])
        row = row_of(log, goal_ids[index])
        if row >= 0:
            source = cell(as_leaf(log.leaves + (output.goal_leaf - 1) * LEAF_BYTES).column, row)
            words(output.sources)[index] = source
            _prefetch_row(source, output.size)


@subroutine
def _copy_scattered(request: Request, logs: Address, rows: Address, lasts: Address, count: int) -> None:
    for late in range(2):  # obs goes last, as it has to wait for the links
        for number in range(request.output_count):
            output = output_of(request, number)
            if output.kind <= RETURN64 and (output.kind == OBS) == late:
                holders = lasts if output.kind in (LAST, NEXT_OBS) else rows
                if output.goal_leaf:
                    _find_goals(request, output, logs, holders, count)
                else:
                    _find_sources(output, logs, holders, count)
    is_cold = as_store(request.store).cold
    if is_cold:
        request_pages(request, logs, rows, count)
    has_wide = False
    for number in range(request.output_count):
        output = output_of(request, number)
        if is_listed(request, output):
            copy(output.target, output.sources, 8 * count * output.depth)
        elif output.kind <= NEXT_OBS and output.size < WIDE_BYTES:
            if output.depth == 1:
                _copy_rows(output, count)
            else:
                _copy_stacks(output, logs, 0, count, False)
        has_wide |= output.size >= WIDE_BYTES
    if not has_wide or request.lists_from:
        return
    for index in range(count):  # row by row, so that shared frames are read once
        if is_cold:
            await_row(request, index)
        for number in range(request.output_count):
            output = output_of(request, number)
            if output.kind <= NEXT_OBS and output.size >= WIDE_BYTES:
                _copy_stacks(output, logs, index, index + 1, index + 1 < count and not is_cold)


@helper
def _gather_chunk(request: Request, store: StoreRecord, ids: Address, last_ids: Address, count: int) -> int:
    copies_runs = request.has_runs and not (store.cold or request.lists_from)
    if copies_runs and not request.reads_links and request.row_bytes < WIDE_BYTES:
        return _copy_runs(request, ids, count)
    logs, rows, lasts = local(), local(), local()
    adjacent, room, link = 0, 0, 0  # `room` rows after the last one are known to have the next ids
    for index in range(count):
        identifier = words(ids)[index]
        if room > 0 and identifier == words(ids)[index - 1] + 1:
            words(logs)[index], words(rows)[index] = words(logs)[index - 1], words(rows)[index - 1] + 1
            adjacent, room, link = adjacent + 1, room - 1, link + LINK_BYTES
            if request.reads_links:
                prefetch(link)
            continue
        log = log_of(store, identifier)
        row = row_of(log, identifier)
        words(logs)[index], words(rows)[index] = words(store.logs)[log.index], row
        room = log.head - 1 - row if row >= log.break_row and not store.cold else 0
        if row < 0:
            if identifier != NO_ID or not request.padded:
                return index
        elif request.reads_links:
            link = cell(log.links, row)
            prefetch(link)
            if log.depth > 1:  # where a stack's earlier steps are
                prefetch(link - 64)
                prefetch(link - 128)
            if request.n_step > 1:
                prefetch(link + 64)  # where one environment's next steps are
            if store.cold and as_column(log.links).sparse_reads:
                announce(link, link + 1)
    if request.n_step == 1:
        lasts = rows
    else:
        for index in range(count):
            log, row = as_log(words(logs)[index]), words(rows)[index]
            if row >= 0 and last_ids:
                row = max(row, row_of(log, words(last_ids)[index]))
            elif row >= 0:
                row = max(row, window_end(log, row, request.n_step - 1, NEXT_UNLESS_TERMINAL))
            words(lasts)[index] = row
    if copies_runs and (3 * adjacent > 2 * count or (count > 2 and words(ids)[2] - words(ids)[0] == 2)):
        _copy_runs(request, ids, count)
    else:
        _copy_scattered(request, logs, rows, lasts, count)
    if not request.computes:
        return FAULT if store.fault else DONE
    tags = local()
    for index in range(count):
        last = words(lasts)[index]
        words(tags)[index] = link_of(as_log(words(logs)[index]), last).tag if last >= 0 else 0
    for number in range(request.output_count):
        output = output_of(request, number)
        if output.kind > NEXT_OBS:
            compute(output, request.gamma, logs, rows, lasts, tags, count)
    return FAULT if store.fault else DONE


@kernel
def gather(address: Address, ids: int, last_ids: int, goal_ids: int, count: int, arrays: int) -> int:
    """Fill a list of arrays, one for each output. `last_ids`, unless 0, sets where the windows end."""
    request = as_request(address)
    store = as_store(request.store)
    for number in range(request.output_count):
        output_of(request, number).target = data_of(list_item(arrays, number))
    row_bytes = _LISTING_BYTES if request.lists_from else request.row_bytes
    thread = release_gil() if store.cold or count * row_bytes > LARGE_JOB_BYTES else 0
    (blocks, started), outcome = start_watching(store), DONE
    for start in range(0, count, CHUNK_ROWS):
        size = min(CHUNK_ROWS, count - start)
        lasts = data_of(last_ids) + 8 * start if last_ids else 0
        request.goal_ids = data_of(goal_ids) + 8 * start if goal_ids else 0
        outcome = _gather_chunk(request, store, data_of(ids) + 8 * start, lasts, size)
        if outcome != DONE:
            outcome += start if outcome >= 0 else 0
            break
        for number in range(request.output_count):
            output = output_of(request, number)
            output.target += size * (8 * output.depth if is_listed(request, output) else output.size)
    stop_watching(store, blocks, started)
    if thread:
        regain_gil(thread)
    return outcome
