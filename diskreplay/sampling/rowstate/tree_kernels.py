"""The kernels of the sum-tree. It holds a mass for each row, and knows nothing of what masses are made from.

Each block of 32,768 rows has a tree of sums with eight children to a node, so that siblings fill one cache
line. Its nodes lie in an array, level after level: node i's children are 8i+1 to 8i+8, and the last level
has the masses. A tree of minima stands above the same leaves, and a small tree in memory, the top, joins the
blocks' roots. Parents are always recomputed from their children, so no rounding error builds up.
"""

import numpy as np

from diskreplay.jit.compiling import helper, kernel, subroutine
from diskreplay.jit.operations import LOCAL_WORDS, data_of, doubles, local, prefetch, singles, viewer, words
from diskreplay.sampling.eligibility import (
    PATIENCE,
    PATIENCE_GAINED,
    Rule,
    as_rule,
    is_eligible,
    is_selective,
    random_below,
    random_unit,
)
from diskreplay.storage.format.records import BAD_TREE, LAST_SHIFT, NO_ID, SERIAL_BITS, LogRecord
from diskreplay.storage.log.lookup import (
    as_discard,
    as_episode,
    as_log,
    as_store,
    cell,
    fault,
    id_of,
    is_discarded,
    log_of,
    row_of,
)
from diskreplay.structs import Address, Record, record

from .side_arrays import marks_of

BLOCK_DEPTH = 5
BLOCK_SHIFT = 3 * BLOCK_DEPTH
BLOCK_ROWS = 1 << BLOCK_SHIFT
FIRST_LEAF = (BLOCK_ROWS - 1) // 7
ROOT_WORD = 7  # this aligns each node's children to a cache line
MINIMA_WORD = 2 * ROOT_WORD + FIRST_LEAF + BLOCK_ROWS
BLOCK_WORDS = MINIMA_WORD + FIRST_LEAF
_MINIMA = 8 * (MINIMA_WORD - ROOT_WORD)  # bytes from a block's sums to its minima
_MAX_MASS = 1e290  # leaves room for a sum of any number of rows
JOURNAL_ROWS = 1 << 17


@record
class Tree(Record):
    store: Address
    blocks: Address  # the Marks of the tree's own columns
    keeps_minima: int
    top: Address
    top_minima: Address
    top_depth: int
    top_first_leaf: int
    slot_count: int
    slots: Address  # for each leaf of the top: its block's sums, log and first row
    first_slots: Address  # for each log, the slot that its block 0 would have
    journal: Address  # 0, or a ring of the last rows whose masses changed, each with its log's index above it
    changes: int  # how many the journal has been given


as_tree = viewer(Tree)


@helper
def _sums_of(tree: Tree, log: LogRecord, row: int) -> Address:
    return cell(marks_of(tree.blocks, log).column, row >> BLOCK_SHIFT) + 8 * ROOT_WORD


@helper
def _leaf_of(tree: Tree, log: LogRecord, row: int) -> Address:
    return _sums_of(tree, log, row) + 8 * (FIRST_LEAF + (row & (BLOCK_ROWS - 1)))


@helper
def mass_at(tree: Tree, log: LogRecord, row: int) -> float:
    return doubles(_leaf_of(tree, log, row))[0]


@helper
def prefetch_mass(tree: Tree, log: LogRecord, row: int) -> None:
    """Start fetching what `put_mass` and `mend_rows` will need, while the mass is worked out."""
    sums, node = _sums_of(tree, log, row), FIRST_LEAF + (row & (BLOCK_ROWS - 1))
    prefetch(sums + 8 * node)
    prefetch(sums + 8 * ((node - 1) >> 3))


@helper
def put_mass(tree: Tree, log: LogRecord, row: int, mass: float) -> None:
    """Store a row's mass. `follow` or `mend_rows` then brings the sums above it up to date."""
    doubles(_leaf_of(tree, log, row))[0] = min(mass, _MAX_MASS)
    if tree.journal and row < marks_of(tree.blocks, log).head:
        words(tree.journal)[tree.changes & (JOURNAL_ROWS - 1)] = (log.index << SERIAL_BITS) + row
        tree.changes += 1


@helper
def _add_up(sums: Address, node: int) -> None:
    child = doubles(sums + 64 * node + 8)
    doubles(sums)[node] = ((child[0] + child[1]) + (child[2] + child[3])) + (
        (child[4] + child[5]) + (child[6] + child[7])
    )


@helper
def _find_minimum(minima: Address, children: Address, node: int) -> None:
    """The smallest positive child, where 0 stands for none."""
    smallest = 2 * _MAX_MASS
    for index in range(8 * node + 1, 8 * node + 9):
        value = doubles(children)[index]
        smallest = min(smallest, value if value > 0 else smallest)
    doubles(minima)[node] = smallest if smallest <= _MAX_MASS else 0.0


@helper
def _mend(tree: Tree, sums: Address, node: int) -> None:
    _add_up(sums, node)
    if tree.keeps_minima:
        _find_minimum(sums + _MINIMA, sums if 8 * node + 1 >= FIRST_LEAF else sums + _MINIMA, node)


@subroutine
def _mend_top(tree: Tree, first_slot: int, last_slot: int) -> None:
    first, last = tree.top_first_leaf + first_slot, tree.top_first_leaf + last_slot
    for slot in range(first_slot, last_slot + 1):
        sums = words(tree.slots)[3 * slot]
        doubles(tree.top)[tree.top_first_leaf + slot] = doubles(sums)[0]
        if tree.keeps_minima:
            doubles(tree.top_minima)[tree.top_first_leaf + slot] = doubles(sums + _MINIMA)[0]
    while first > 0:
        first, last = (first - 1) >> 3, (last - 1) >> 3
        for node in range(first, last + 1):
            _add_up(tree.top, node)
            if tree.keeps_minima:
                _find_minimum(tree.top_minima, tree.top_minima, node)


@helper
def _slot_of(tree: Tree, log: LogRecord, row: int) -> int:
    return words(tree.first_slots)[log.index] + (row >> BLOCK_SHIFT)


@subroutine
def mend_range(tree: Tree, log: LogRecord, start: int, stop: int) -> None:
    """Take the mass from the evicted and discarded rows of a range, and recompute all above the range."""
    start = max(start, log.tail >> BLOCK_SHIFT << BLOCK_SHIFT)
    while start < stop:
        end = min(stop, (start | (BLOCK_ROWS - 1)) + 1)
        sums, first = _sums_of(tree, log, start), FIRST_LEAF + (start & (BLOCK_ROWS - 1))
        last = first + end - 1 - start
        for row in range(start, end if log.dead else min(end, log.tail)):  # only these can have gone
            if row < log.tail or is_discarded(log, row):
                doubles(sums)[first + row - start] = 0.0
        while first > 0:
            first, last = (first - 1) >> 3, (last - 1) >> 3
            for node in range(first, last + 1):
                _mend(tree, sums, node)
        _mend_top(tree, _slot_of(tree, log, start), _slot_of(tree, log, start))
        start = end


@helper
def first_new_row(tree: Tree, log: LogRecord) -> int:
    """The rows from this one to the log's head have no mass yet."""
    return max(marks_of(tree.blocks, log).head, log.tail)


@subroutine
def follow(tree: Tree, log: LogRecord) -> None:
    """Take in a log's evictions and discards, and its new rows, whose masses have been put."""
    marks = marks_of(tree.blocks, log)
    if marks.tail < log.tail:
        mend_range(tree, log, 0 if marks.tail == log.floor else marks.tail, log.tail)
    mend_range(tree, log, first_new_row(tree, log), log.head)
    for number in range(max(marks.discards, log.discard_floor), log.discards):
        event = as_discard(cell(log.discard_table, number))
        if log.episode_floor <= event.episode < log.episodes:
            episode = as_episode(cell(log.episode_table, event.episode))
            stop = min((episode.state >> LAST_SHIFT) + 1, log.head)
            mend_range(tree, log, max(episode.first, log.tail), stop)
    marks.head, marks.tail, marks.discards = log.head, log.tail, log.discards


@kernel
def rebuild_top(address: Address) -> None:
    tree = as_tree(address)
    if tree.slot_count:
        _mend_top(tree, 0, tree.slot_count - 1)


@subroutine
def mend_rows(tree: Tree, logs: Address, rows: Address, count: int) -> None:
    """Recompute all above up to LOCAL_WORDS live rows, level by level so that the cache misses overlap."""
    blocks, nodes = words(local()), words(local())
    for index in range(count):
        log, row = as_log(words(logs)[index]), words(rows)[index]
        blocks[index], nodes[index] = _sums_of(tree, log, row), FIRST_LEAF + (row & (BLOCK_ROWS - 1))
        prefetch(blocks[index] + 8 * ((nodes[index] - 1) >> 3))
    for _ in range(BLOCK_DEPTH):
        for index in range(count):
            nodes[index] = (nodes[index] - 1) >> 3
            _mend(tree, blocks[index], nodes[index])
    if 0 < tree.slot_count < 8 * count:
        _mend_top(tree, 0, tree.slot_count - 1)
        return
    for index in range(count):
        slot = _slot_of(tree, as_log(words(logs)[index]), words(rows)[index])
        _mend_top(tree, slot, slot)


@helper
def _step_down(sums: Address, nodes: Address, targets: Address, index: int) -> None:
    node, target = words(nodes)[index], doubles(targets)[index]
    children, below, total, child = doubles(sums + 64 * node + 8), doubles(local()), 0.0, 1
    below[1] = 0.0  # the mass below each child is looked up, since a choice would become a costly branch
    for sibling in range(7):
        below[sibling + 2] = total = total + children[sibling]
        child += total <= target
    words(nodes)[index], doubles(targets)[index] = 8 * node + child, target - below[child]
    prefetch(sums + 64 * (8 * node + child) + 8)


@subroutine
def _descend(tree: Tree, targets: Address, count: int, logs: Address, rows: Address) -> None:
    """The rows at these points of the total mass. Rounding can lead to none, which is row -1."""
    nodes, blocks, store = local(), words(local()), as_store(tree.store)
    for index in range(count):
        words(nodes)[index] = 0
    for _ in range(tree.top_depth):
        for index in range(count):
            _step_down(tree.top, nodes, targets, index)
    for index in range(count):
        slot = words(tree.slots + 24 * min(words(nodes)[index] - tree.top_first_leaf, tree.slot_count - 1))
        blocks[index], words(logs)[index], words(rows)[index] = slot[0], words(store.logs)[slot[1]], slot[2]
        words(nodes)[index] = 0
    for _ in range(BLOCK_DEPTH):
        for index in range(count):
            _step_down(blocks[index], nodes, targets, index)
    for index in range(count):
        log, row = as_log(words(logs)[index]), words(rows)[index] + words(nodes)[index] - FIRST_LEAF
        words(rows)[index] = (
            row if doubles(blocks[index])[words(nodes)[index]] > 0 and log.tail <= row < log.head else -1
        )
        if words(rows)[index] >= 0:
            prefetch(cell(log.links, row))


@subroutine
def set_mass(tree: Tree, log: LogRecord, row: int, mass: float) -> None:
    """Store one live row's mass, and recompute all above it."""
    put_mass(tree, log, row, mass)
    sums, node = _sums_of(tree, log, row), FIRST_LEAF + (row & (BLOCK_ROWS - 1))
    while node > 0:
        node = (node - 1) >> 3
        _mend(tree, sums, node)
    _mend_top(tree, _slot_of(tree, log, row), _slot_of(tree, log, row))


@helper
def _admits(rule: Rule, log: Address, row: int) -> bool:
    return row >= 0 and (not is_selective(as_log(log), rule) or is_eligible(as_log(log), row, rule))


@helper
def _has_mass(tree: Tree) -> bool:
    total = doubles(tree.top)[0]
    if not 0 <= total < 1e308:
        fault(as_log(words(as_store(tree.store).logs)[0]), BAD_TREE, -1)
    return 0 < total < 1e308


@kernel
def draw(address: Address, rule_address: Address, ids: int, drawn: int, count: int, stratified: int) -> int:
    """Draw in proportion to mass until `ids`, which has `drawn` already, has `count`.

    Returns how many it has, which is fewer if too many rows were rejected.
    """
    tree, rule, out = as_tree(address), as_rule(rule_address), words(data_of(ids))
    store, targets, logs, rows = as_store(tree.store), local(), local(), local()
    if not _has_mass(tree):
        return drawn
    wanted, total, patience = count - drawn, doubles(tree.top)[0], PATIENCE
    width = total / wanted if stratified else total
    for start in range(0, wanted, LOCAL_WORDS):
        size = min(LOCAL_WORDS, wanted - start)
        for index in range(size):
            doubles(targets)[index] = ((start + index) * stratified + random_unit(store)) * width
        _descend(tree, targets, size, logs, rows)
        for index in range(size):  # every slice has its try, even without patience, or the first would gain
            is_admitted = _admits(rule, words(logs)[index], words(rows)[index])
            while not is_admitted and patience > 0:
                patience -= 1
                doubles(targets)[0] = random_unit(store) * total
                _descend(tree, targets, 1, logs + 8 * index, rows + 8 * index)
                is_admitted = _admits(rule, words(logs)[index], words(rows)[index])
            if is_admitted:
                out[drawn] = id_of(as_log(words(logs)[index]), words(rows)[index])
                drawn, patience = drawn + 1, patience + PATIENCE_GAINED
    if stratified:
        for index in range(drawn):  # shuffled, so that any part of a batch is a fair sample
            other = random_below(store, index + 1)
            out[index], out[other] = out[other], out[index]
    return drawn


@kernel
def draw_distinct(
    address: Address, rule_address: Address, ids: int, drawn: int, count: int, taken: int
) -> int:
    """The same by successive draws. Meanwhile, the masses of the rows drawn lie in the array `taken`.

    Each round makes independent draws together and drops the repeats, which leaves successive draws.
    """
    tree, rule, out, masses = (
        as_tree(address),
        as_rule(rule_address),
        words(data_of(ids)),
        doubles(data_of(taken)),
    )
    store, targets, logs, rows = as_store(tree.store), local(), local(), local()
    for index in range(drawn):
        log = log_of(store, out[index])
        masses[index] = mass_at(tree, log, row_of(log, out[index]))
        set_mass(tree, log, row_of(log, out[index]), 0.0)
    mended, patience = drawn, PATIENCE  # the sums leave out the first `mended` rows drawn
    while drawn < count and patience > 0 and _has_mass(tree):
        size, kept = min(LOCAL_WORDS, count - drawn), 0
        for index in range(size):
            doubles(targets)[index] = random_unit(store) * doubles(tree.top)[0]
        _descend(tree, targets, size, logs, rows)
        for index in range(size):
            log, row = as_log(words(logs)[index]), words(rows)[index]
            if not _admits(rule, words(logs)[index], row):
                patience -= 1
            elif mass_at(tree, log, row) > 0:
                out[drawn], masses[drawn] = id_of(log, row), mass_at(tree, log, row)
                words(logs)[kept], words(rows)[kept] = words(logs)[index], row
                put_mass(tree, log, row, 0.0)
                drawn, kept, patience = drawn + 1, kept + 1, patience + PATIENCE_GAINED
        if drawn < count:
            mend_rows(tree, logs, rows, kept)
            mended = drawn
    for start in range(0, drawn, LOCAL_WORDS):
        size = min(LOCAL_WORDS, drawn - start)
        for index in range(size):
            log = log_of(store, out[start + index])
            words(logs)[index], words(rows)[index] = (
                words(store.logs)[log.index],
                row_of(log, out[start + index]),
            )
            put_mass(tree, log, words(rows)[index], masses[start + index])
        if start < mended:
            mend_rows(tree, logs, rows, size)
    return drawn


@kernel
def ids_at_points(address: Address, points: int, count: int, ids: int) -> None:
    """The ids at these points of the total mass, which are used up."""
    tree, logs, rows = as_tree(address), local(), local()
    for start in range(0, count, LOCAL_WORDS):
        size = min(LOCAL_WORDS, count - start)
        _descend(tree, data_of(points) + 8 * start, size, logs, rows)
        for index in range(size):
            row = words(rows)[index]
            words(data_of(ids))[start + index] = NO_ID if row < 0 else id_of(as_log(words(logs)[index]), row)


@helper
def _read_masses(tree: Tree, ids: int, count: int, masses: int) -> int:
    for index in range(count):
        identifier = words(data_of(ids))[index]
        log = log_of(as_store(tree.store), identifier)
        row = row_of(log, identifier)
        if row < 0:
            return index
        doubles(data_of(masses))[index] = mass_at(tree, log, row)
    return -1


@kernel
def read_masses(address: Address, ids: int, count: int, masses: int) -> int:
    """Returns the position of an id that is not live, or -1."""
    return _read_masses(as_tree(address), ids, count, masses)


@kernel
def importance_weights(address: Address, ids: int, count: int, beta: float, masses: int, weights: int) -> int:
    """(smallest mass / mass) ** beta, by way of the array `masses`. It returns what `read_masses` does."""
    tree, values = as_tree(address), doubles(data_of(masses))
    position, smallest = _read_masses(tree, ids, count, masses), doubles(tree.top_minima)[0]
    if position >= 0:
        return position
    if smallest == 0:  # the tree keeps no minima
        smallest = _MAX_MASS
        for index in range(count):
            smallest = min(smallest, values[index])
    for index in range(count):
        ratio = smallest / values[index]
        # A weight has single precision, in which a power takes a third of the time.
        singles(data_of(weights))[index] = (
            np.float32(ratio) ** np.float32(beta) if ratio > 1e-30 else ratio**beta
        )
    return -1
