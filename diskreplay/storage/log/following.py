"""Following the other writers: taking over the counts that they publish, and evicting across all logs."""

from diskreplay.jit.compiling import helper, kernel
from diskreplay.jit.operations import (
    doubles,
    fence,
    local,
    viewer,
    words,
)
from diskreplay.storage.format.records import (
    CHECK_WORD,
    COUNT_WORDS,
    CURSOR_ROW,
    CURSOR_SEQUENCE,
    CURSOR_SESSION,
    FIRST_FLOOR,
    Counts,
    StoreRecord,
)
from diskreplay.structs import Address
from diskreplay.system.clock import monotonic_ns

from .bookkeeping import evict_below, publish
from .lookup import (
    as_log,
    as_store,
    cell,
)

as_counts = viewer(Counts)


@helper
def _follow(address: Address) -> bool:
    """Take over what a log's writer has published. Returns False if Python must map or reload first."""
    log = as_log(address)
    cursor, incoming = words(log.cursor), words(log.incoming)
    if not log.following or cursor[CURSOR_SEQUENCE] == log.sequence:
        return cursor[CURSOR_SESSION] == log.session
    while True:
        sequence = cursor[CURSOR_SEQUENCE]
        fence()
        for index in range(COUNT_WORDS):
            incoming[index] = cursor[CURSOR_ROW * (1 + (sequence & 1)) + index + (index >= CHECK_WORD)]
        fence()
        if cursor[CURSOR_SEQUENCE] == sequence:
            break
    counts = as_counts(log.incoming)
    if (
        cursor[CURSOR_SESSION] != log.session
        or not log.floor <= counts.tail <= counts.head <= log.row_room
        or counts.head < log.head
        or counts.keyframes > log.key_room
        or counts.episodes > log.episode_room
        or counts.discards > log.discard_room
        or counts.blob_cells > log.blob_room
    ):
        return False
    tail = log.tail  # this view may have evicted more than the writer has
    for index in range(FIRST_FLOOR):
        words(address)[index] = incoming[index]
    log.blob_cells = counts.blob_cells
    if tail > log.tail and log.dead == 0 and log.nextless == 0:
        log.tail, log.open = tail, min(log.open, log.head - tail)
    evict_below(log, tail)
    log.sequence = sequence
    as_store(log.store).version += 1
    return True


@helper
def oldest_log(store: StoreRecord, rows: Address, stops: Address) -> int:
    """Which log's row in `rows` was added first, among those before their stops, or -1."""
    oldest, oldest_time = -1, 0.0
    for index in range(store.log_count):
        if words(rows)[index] < words(stops)[index]:
            added = doubles(cell(as_log(words(store.logs)[index]).stamps, words(rows)[index]))[0]
            if oldest < 0 or added < oldest_time:
                oldest, oldest_time = index, added
    return oldest


NEEDS_RELOAD, CHORES_DUE = -1, -2


@kernel
def refresh(address: Address) -> int:
    """Follow the other writers. Returns the live rows, or a negative call for Python's help."""
    store = as_store(address)
    excess, has_others = -store.capacity, False
    for index in range(store.log_count):
        log = as_log(words(store.logs)[index])
        if not log.owned:
            has_others = True
            if not _follow(words(store.logs)[index]):
                return NEEDS_RELOAD
        excess += log.head - log.tail - log.dead
    if words(store.revision_cell)[0] != store.revision or store.fault:
        return NEEDS_RELOAD
    if excess > 0:
        tails, heads = local(), local()
        for index in range(store.log_count):
            log = as_log(words(store.logs)[index])
            words(tails)[index], words(heads)[index] = log.tail, log.head
        while excess > 0:
            index = oldest_log(store, tails, heads)
            if index < 0:
                break
            log = as_log(words(store.logs)[index])
            dead = log.dead
            evict_below(log, log.tail + 1)
            words(tails)[index] = log.tail
            excess -= log.dead == dead
        store.version += 1
        for index in range(store.log_count):
            if as_log(words(store.logs)[index]).owned:
                publish(words(store.logs)[index])
    if has_others and monotonic_ns() > store.next_chores:
        return CHORES_DUE
    return excess + store.capacity
