"""The bookkeeping of a log: its counts and derived columns, as rows come, end and go.

Adding and recovery share all of it, so a recovered log is the log that was written.
"""

from diskreplay.jit.compiling import helper, kernel, subroutine
from diskreplay.jit.operations import (
    data_of,
    fence,
    fill,
    int32s,
    words,
    wrapping_product,
)
from diskreplay.storage.format.records import (
    BAD_LINK,
    CHECK_WORD,
    COUNT_WORDS,
    CURSOR_ROW,
    CURSOR_SEQUENCE,
    DISCARDED,
    ENDED,
    ENDS_EPISODE,
    LAST_SHIFT,
    NEXT_KEY,
    NO_NEXT,
    OBS_KEY,
    SLOT_MULTIPLIER,
    TERMINATED,
    LogRecord,
)
from diskreplay.structs import Address

from .checksum import digest
from .lookup import (
    LINK_BYTES,
    as_discard,
    as_episode,
    as_link,
    as_log,
    as_store,
    cell,
    cell_in,
    episode_of,
    episode_state,
    fault,
    first_live_row,
    id_of,
    keyframes_in,
    last_live_row,
    layout_of,
    link_of,
    widen,
)


@helper
def publish(address: Address) -> None:
    """Commit: show the log's counts to other processes, and to recovery after a kill."""
    log = as_log(address)
    cursor, total = words(log.cursor), 1
    log.sequence += 1
    slot = words(log.cursor + 8 * CURSOR_ROW * (1 + (log.sequence & 1)))
    fence()
    for index in range(COUNT_WORDS):
        slot[index + (index >= CHECK_WORD)] = count = words(address)[index]
        total += (2 * index + 1) * count
    slot[CHECK_WORD] = wrapping_product(total, SLOT_MULTIPLIER)
    fence()
    cursor[CURSOR_SEQUENCE] = log.sequence
    fence()
    cursor[0], cursor[1] = log.tail, log.head  # in the order of CURSOR_RANGE
    cursor[2], cursor[3], cursor[4] = log.key_floor, log.episode_floor, log.floor
    as_store(log.store).version += 1


@subroutine
def _live_steps(log: LogRecord, last: int) -> int:
    """How many live rows the episode of this last row has."""
    first = first_live_row(log, last)
    live = link_of(log, last).step + 1 - link_of(log, first).step
    if not 1 <= live <= last + 1 - first:
        fault(log, BAD_LINK, first)
        live = 1
    return live


@subroutine
def close_episode(log: LogRecord, last: int) -> bool:
    """End the episode of this last row. Returns False if it had ended already."""
    if episode_state(log, last) & ENDED:
        return False
    log.open -= _live_steps(log, last)
    log.open_episodes -= 1
    as_episode(cell(log.episode_table, episode_of(log, last))).state |= ENDED
    return True


@helper
def cut_episode(log: LogRecord, last: int) -> None:
    log.cut += close_episode(log, last)


@subroutine
def enter_rows(log: LogRecord, count: int) -> None:
    """Count and index a block of rows at the head, whose links are written."""
    head, block, floor, reach = log.head, cell(log.links, log.head), log.episode_floor, log.reach
    forward, episodes = layout_of(log.forward), layout_of(log.episode_table)
    fill(cell_in(forward, head), 0, 4 * count)
    log.head += count
    log.open += count
    for row in range(head, head + count):
        link = as_link(block + (row - head) * LINK_BYTES)
        back, starts, tag = link.back, link.step == 0, link.tag
        episode = as_episode(cell_in(episodes, widen(link.episode, floor)))
        if starts:
            if back:
                cut_episode(log, row - back)
            episode.first = row
            log.episodes += 1
            log.live_episodes += 1
            log.open_episodes += 1
        elif back > reach and not tag & OBS_KEY:
            log.reach = reach = back
        int32s(cell_in(forward, row - back))[0] = back
        episode.state = row << LAST_SHIFT
        if tag & (OBS_KEY | NEXT_KEY | ENDS_EPISODE):
            log.keyframes += keyframes_in(tag)
            if tag & ENDS_EPISODE:
                close_episode(log, row)
                log.nextless += tag & NO_NEXT != 0
                log.blind += tag & (NO_NEXT | TERMINATED) == NO_NEXT


@helper
def _evict_inner_rows(log: LogRecord, stop: int) -> None:
    """Evict up to the first row that ends its episode or is odd in any way. Most are neither."""
    row, block, still_open = log.tail, cell(log.links, log.tail), 0
    stop = min(stop, (row | (log.run - 1)) + 1)
    while row < stop:
        link = as_link(block + (row - log.tail) * LINK_BYTES)
        number = widen(link.episode, log.episode_floor)
        if number >= log.episodes:
            break
        state = as_episode(cell(log.episode_table, number)).state
        if (state & DISCARDED) | (link.tag & NO_NEXT) or not row < state >> LAST_SHIFT < log.head:
            break
        still_open += (state & ENDED == 0) & (number >= log.closed)
        row += 1
    log.tail = row
    log.open -= still_open


@helper
def _evict_row(log: LogRecord) -> None:
    row = log.tail
    state, tag = episode_state(log, row), link_of(log, row).tag
    log.tail += 1
    if state & DISCARDED:
        log.dead = max(log.dead - 1, 0)
        return
    log.nextless -= tag & NO_NEXT != 0
    log.blind -= tag & (NO_NEXT | TERMINATED) == NO_NEXT
    log.open -= not state & ENDED
    if state >> LAST_SHIFT == row:
        log.live_episodes -= 1
        if log.owned and not state & ENDED:  # its environment has paused for a whole buffer's length
            as_episode(cell(log.episode_table, episode_of(log, row))).state |= ENDED
            log.open_episodes -= 1


@subroutine
def evict_below(log: LogRecord, stop: int) -> None:
    stop = min(stop, log.head)
    while log.tail < stop:
        _evict_inner_rows(log, stop)
        if log.tail < stop:
            _evict_row(log)
    log.dead = min(log.dead, log.head - log.tail)  # only damage makes it more


@helper
def evict_excess(log: LogRecord) -> None:
    while log.head - log.tail - log.dead > log.capacity:
        evict_below(log, log.head - log.dead - log.capacity)


@subroutine
def _discard(log: LogRecord, last: int) -> None:
    """Discard an open or an ended episode. After a crash, the table may say so of an ended one already."""
    live, tag, number = _live_steps(log, last), link_of(log, last).tag, episode_of(log, last)
    if not episode_state(log, last) & ENDED:
        log.open -= live
        log.open_episodes -= 1
    if number >= 0:
        as_episode(cell(log.episode_table, number)).state |= ENDED | DISCARDED
    log.nextless -= tag & NO_NEXT != 0
    log.blind -= tag & (NO_NEXT | TERMINATED) == NO_NEXT
    log.dead = min(log.dead + live, log.head - log.tail)
    log.discarded += live
    log.live_episodes -= 1
    log.discards += 1


@subroutine
def discard_check(log: LogRecord, event: Address, place: int) -> int:
    """It is seeded with the id of the row before the head, since a crash moves the id of the head itself."""
    return digest(event, 24, id_of(log, as_discard(event).head - 1) + 1 + place)


@subroutine
def _write_discard(log: LogRecord, place: int, episode: int) -> None:
    event = as_discard(cell(log.discard_table, place))
    event.episode, event.head, event.tail = episode, log.head, log.tail
    event.check = discard_check(log, cell(log.discard_table, place), place)


@kernel
def end_episode(address: Address, last_row_cell: Address, discard: int) -> None:
    """Cut or discard an environment's episode, if it is open."""
    log, last = as_log(address), words(last_row_cell)[0]
    if last < log.tail or episode_state(log, last) & ENDED:
        return
    if discard:
        _write_discard(log, log.discards, episode_of(log, last))
        _discard(log, last)
        words(last_row_cell)[0] = -1  # nothing links to discarded steps
    else:
        cut_episode(log, last)
    publish(address)


@kernel
def commit(address: Address) -> None:
    publish(address)


@kernel
def evict_to(address: Address, row: int) -> None:
    log = as_log(address)
    evict_below(log, row)
    as_store(log.store).version += 1


@kernel
def raise_floors(address: Address) -> None:
    log = as_log(address)
    log.floor = max(log.floor, log.tail - log.depth * log.reach)
    if log.floor == log.head:
        log.key_floor = log.keyframes
    elif widen(link_of(log, log.floor).keyframe, log.key_floor) <= log.keyframes:
        log.key_floor = widen(link_of(log, log.floor).keyframe, log.key_floor)
    while (
        log.episode_floor < log.episodes
        and as_episode(cell(log.episode_table, log.episode_floor)).state >> LAST_SHIFT < log.floor
    ):
        log.episode_floor += 1
    while (
        log.discard_floor < log.discards
        and as_discard(cell(log.discard_table, log.discard_floor)).head < log.floor
    ):
        log.discard_floor += 1


@kernel
def find_open_episodes(address: Address, last_rows: int, count: int, numbers: int) -> None:
    """For each last row, the number of its episode if that is open, or else -1."""
    log = as_log(address)
    for index in range(count):
        row = words(data_of(last_rows))[index]
        words(data_of(numbers))[index] = -1 if episode_state(log, row) & ENDED else episode_of(log, row)


@kernel
def rewind_row(address: Address, row: int, was_open: int) -> None:
    """Take back what rows after the last flush wrote about an environment's last row before it."""
    log = as_log(address)
    int32s(cell(log.forward, row))[0] = 0
    number = episode_of(log, row)
    if was_open and number >= 0:
        as_episode(cell(log.episode_table, number)).state = row << LAST_SHIFT


@helper
def _replay_discards(log: LogRecord, stop: int) -> bool:
    """Apply the discards made at the head. Returns False if one of those up to `stop` was lost."""
    while log.discards < stop:
        address = cell(log.discard_table, log.discards)
        event = as_discard(address)
        if event.check != discard_check(log, address, log.discards):
            return False
        if event.head > log.head:
            break
        if not log.episode_floor <= event.episode < log.episodes:
            return False
        last = as_episode(cell(log.episode_table, event.episode)).state >> LAST_SHIFT
        evict_below(log, event.tail)  # not by the capacity, which may have changed since
        if not log.tail <= last < log.head:
            return False
        _discard(log, last)
    return True


@kernel
def write_drops(address: Address, numbers: int, count: int) -> int:
    """Write, but do not yet count, the discards of those episodes that are live. Returns their end."""
    log = as_log(address)
    stop = log.discards
    for index in range(count):
        if last_live_row(log, words(data_of(numbers))[index]) >= 0:
            _write_discard(log, stop, words(data_of(numbers))[index])
            stop += 1
    return stop


@kernel
def count_drops(address: Address, stop: int) -> None:
    _replay_discards(as_log(address), stop)
    publish(address)


@kernel
def replay(address: Address, stop: int, key_stop: int, discard_stop: int) -> None:
    """Enter the rows up to `stop`, which have passed their checksums, and the discards among them."""
    log = as_log(address)
    while _replay_discards(log, discard_stop) and log.head < stop:
        link = link_of(log, log.head)
        number = widen(link.episode, log.episode_floor)
        keyframes = log.keyframes + keyframes_in(link.tag)
        fits = number == log.episodes < log.episode_room if link.step == 0 else number < log.episodes
        if not fits or not 0 <= link.back <= log.head - log.tail or keyframes > key_stop:
            break  # a checksum proves that a row was written whole, not that this library wrote it
        enter_rows(log, 1)
    evict_excess(log)
