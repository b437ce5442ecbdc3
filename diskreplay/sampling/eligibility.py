"""Which rows a draw may return, uniform draws among them, and the random stream."""

from diskreplay.jit.compiling import helper, kernel, subroutine
from diskreplay.jit.operations import (
    data_of,
    folded_product,
    high_product,
    local,
    octets,
    prefetch,
    viewer,
    words,
    wrapping_sum,
)
from diskreplay.storage.format.records import (
    DISCARDED,
    ENDED,
    NO_ID,
    NO_NEXT,
    TERMINATED,
    LogRecord,
    StoreRecord,
)
from diskreplay.storage.log.following import oldest_log
from diskreplay.storage.log.lookup import (
    as_log,
    as_store,
    cell,
    episode_of,
    episode_state,
    id_of,
    is_discarded,
    last_row,
    link_of,
    log_of,
    row_of,
    successor,
)
from diskreplay.structs import Address, Record, record

# How much of next_obs a row must have.
ANY_ROW, NEXT_UNLESS_TERMINAL, NEXT_ALWAYS = range(3)

# A draw by rejection starts with this much patience, loses 1 for each rejected row and gains some for each
# accepted one. So it soon gives up where less than a third can be drawn, and hardly ever where half can.
PATIENCE, PATIENCE_GAINED = 32, 2
_ROUND_ROWS = 64


@record
class SelectionRecord(Record):
    """The episodes of a view."""

    logs: Address  # for each log: its first selected episode's number, and the length and address of a mask
    log_count: int
    # For each episode, in the order of their keys: the lowest id in it or a later one, and the highest id in
    # it or an earlier one.
    starts: Address
    reaches: Address
    count: int


@record
class Rule(Record):
    store: Address
    needs_next: int
    ended_only: int
    length: int  # how many steps must follow on from the row, itself included
    cross_episodes: int
    selection: Address  # a SelectionRecord, or 0 for all episodes


as_rule, as_selection = viewer(Rule), viewer(SelectionRecord)


@helper
def random_below(store: StoreRecord, bound: int) -> int:
    store.random = wrapping_sum(store.random, 0x2D358DCCAA6C78A5)
    return high_product(folded_product(store.random, store.random ^ -0x7446B4C769D15337), bound)


@helper
def random_unit(store: StoreRecord) -> float:
    return random_below(store, 1 << 53) * 2.0**-53


@helper
def lacks_next(log: LogRecord, row: int, needs_next: int) -> bool:
    if needs_next == ANY_ROW or log.nextless == 0:
        return False
    tag = link_of(log, row).tag
    return tag & NO_NEXT != 0 and (needs_next == NEXT_ALWAYS or not tag & TERMINATED)


@helper
def is_selective(log: LogRecord, rule: Rule) -> bool:
    """Whether the rule can refuse a row between tail and head."""
    may_be_open = rule.ended_only != 0 and log.open > 0
    return log.dead > 0 or log.nextless > 0 or may_be_open or rule.length > 1 or rule.selection != 0


@helper
def _is_selected(log: LogRecord, row: int, selection: SelectionRecord) -> bool:
    if log.index >= selection.log_count:
        return False
    entry = words(selection.logs + 24 * log.index)
    place = episode_of(log, row) - entry[0]
    return 0 <= place < entry[1] and octets(entry[2])[place] != 0


@helper
def first_above(values: Address, count: int, value: int) -> int:
    """How many of `count` ascending words are at most `value`."""
    low = 0
    while count > 1:
        half = count >> 1
        low += half * (words(values)[low + half - 1] <= value)
        count -= half
    return low + (count > 0 and words(values)[low] <= value)


@helper
def next_candidate(log: LogRecord, row: int, rule: Rule) -> int:
    """The first row from this one on that is not known to lie outside the rule's episodes, or the head."""
    if not rule.selection or row >= log.head:
        return row
    selection, identifier = as_selection(rule.selection), id_of(log, row)
    index = first_above(selection.reaches, selection.count, identifier - 1)
    found = row_of(log, max(words(selection.starts)[index], identifier)) if index < selection.count else -1
    return found if found >= 0 else log.head


@subroutine
def is_eligible(log: LogRecord, row: int, rule: Rule) -> bool:
    if rule.selection and not _is_selected(log, row, as_selection(rule.selection)):
        return False
    if is_discarded(log, row) or lacks_next(log, row, rule.needs_next):
        return False
    if rule.ended_only and episode_state(log, row) & (ENDED | DISCARDED) != ENDED:
        return False
    missing = rule.length
    while missing > 1:
        last = last_row(log, row)
        missing -= max(link_of(log, last).step - link_of(log, row).step, 0)
        if missing > 1:
            row = successor(log, last, 1) if rule.cross_episodes else -1
            if row < 0:
                return False
            missing -= 1
    return True


@helper
def rows_in_all_logs(store: StoreRecord) -> int:
    span = 0
    for index in range(store.log_count):
        log = as_log(words(store.logs)[index])
        span += log.head - log.tail
    return span


@helper
def at_offset(store: StoreRecord, offset: int) -> tuple[Address, int]:
    """The log and row that lie `offset` rows from the first tail, counting log after log."""
    index = 0
    while True:
        log = as_log(words(store.logs)[index])
        if offset < log.head - log.tail:
            return words(store.logs)[index], log.tail + offset
        offset -= log.head - log.tail
        index += 1


@kernel
def draw_uniform(rule_address: Address, ids: int, count: int) -> int:
    """Draw by rejection. Returns how many ids it has drawn, which is less than `count` if it gave up."""
    rule, out = as_rule(rule_address), words(data_of(ids))
    store, logs, rows = as_store(rule.store), words(local()), words(local())
    span, drawn, patience = rows_in_all_logs(store), 0, PATIENCE
    while span > 0 and drawn < count and patience > 0:
        size = min(_ROUND_ROWS, count - drawn)
        for index in range(size):
            logs[index], rows[index] = at_offset(store, random_below(store, span))
            prefetch(cell(as_log(logs[index]).links, rows[index]))
        for index in range(size):
            log, row = as_log(logs[index]), rows[index]
            if is_selective(log, rule) and not is_eligible(log, row, rule):
                patience -= 1
            else:
                out[drawn] = id_of(log, row)
                drawn, patience = drawn + 1, patience + PATIENCE_GAINED
    return drawn


@kernel
def ids_at(store_address: Address, offsets: int, count: int) -> None:
    """Turn offsets into ids, in place."""
    store, values = as_store(store_address), words(data_of(offsets))
    span = rows_in_all_logs(store)
    for index in range(count):
        if 0 <= values[index] < span:
            address, row = at_offset(store, values[index])
            values[index] = id_of(as_log(address), row)
        else:
            values[index] = NO_ID


@kernel
def mark_eligible(rule_address: Address, ids: int, count: int, marks: int) -> None:
    rule = as_rule(rule_address)
    for index in range(count):
        identifier = words(data_of(ids))[index]
        log = log_of(as_store(rule.store), identifier)
        row = row_of(log, identifier)
        octets(data_of(marks))[index] = row >= 0 and is_eligible(log, row, rule)


@kernel
def list_ids(rule_address: Address, positions: int, stops: int, ids: int, room: int) -> int:
    """List eligible ids, oldest first, moving each log's position towards its stop. Returns how many."""
    rule = as_rule(rule_address)
    store, rows, count = as_store(rule.store), words(data_of(positions)), 0
    for index in range(store.log_count):
        log = as_log(words(store.logs)[index])
        rows[index] = max(rows[index], log.tail)
        words(data_of(stops))[index] = min(words(data_of(stops))[index], log.head)
    while count < room:
        index = oldest_log(store, data_of(positions), data_of(stops))
        if index < 0:
            break
        log = as_log(words(store.logs)[index])
        if not is_selective(log, rule) or is_eligible(log, rows[index], rule):
            words(data_of(ids))[count] = id_of(log, rows[index])
            count += 1
            rows[index] += 1
        else:
            rows[index] = next_candidate(log, rows[index] + 1, rule)
    return count


@kernel
def random_seed(store: Address) -> int:
    return random_below(as_store(store), 1 << 62)
