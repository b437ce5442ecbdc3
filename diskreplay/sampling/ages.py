"""A row's age: how many rows have been added since, by all writers.

Rows of different logs are in the order of their times, and of their logs if the times are equal.
"""

from diskreplay.jit.compiling import helper, kernel, subroutine
from diskreplay.jit.operations import data_of, doubles, local, words
from diskreplay.storage.format.records import NO_ID, LogRecord, StoreRecord
from diskreplay.storage.log.lookup import as_log, as_store, cell, id_of, log_of, row_of
from diskreplay.structs import Address

from .eligibility import rows_in_all_logs


@helper
def _whole_logs(store: StoreRecord, lows: Address, highs: Address) -> None:
    for index in range(store.log_count):
        log = as_log(words(store.logs)[index])
        words(lows)[index], words(highs)[index] = log.tail, log.head


@subroutine
def _age(store: StoreRecord, own: LogRecord, row: int, lows: Address, highs: Address, firsts: Address) -> int:
    """Also notes each log's first newer row in `firsts`, which is known to lie from `lows` to `highs`."""
    time, age = doubles(cell(own.stamps, row))[0], 0
    for index in range(store.log_count):
        log, low, high = as_log(words(store.logs)[index]), words(lows)[index], words(highs)[index]
        if index == own.index:
            low = high = row + 1
        while low < high:
            middle = (low + high) >> 1
            other = doubles(cell(log.stamps, middle))[0]
            if other > time or (other == time and index > own.index):
                high = middle
            else:
                low = middle + 1
        words(firsts)[index] = low
        age += log.head - low
    return age


@subroutine
def _id_of_age(store: StoreRecord, age: int) -> int:
    """A binary search in all logs at once: the row stays between `lows` and `highs`."""
    lows, highs, firsts, left = local(), local(), local(), rows_in_all_logs(store)
    _whole_logs(store, lows, highs)
    while True:
        index, offset = 0, left >> 1
        while offset >= words(highs)[index] - words(lows)[index]:
            offset -= words(highs)[index] - words(lows)[index]
            index += 1
        log, row = as_log(words(store.logs)[index]), (words(lows)[index] + words(highs)[index]) >> 1
        found, left = _age(store, log, row, lows, highs, firsts), 0
        if found == age:
            return id_of(log, row)
        words(firsts)[index] = row + (found > age)
        for index in range(store.log_count):
            words(lows if found > age else highs)[index] = words(firsts)[index]
            left += words(highs)[index] - words(lows)[index]


@kernel
def ids_of_ages(address: Address, ages: int, count: int) -> None:
    """Turn ages into ids, in place."""
    store, values = as_store(address), words(data_of(ages))
    span, first = rows_in_all_logs(store), as_log(words(store.logs)[0])
    for index in range(count):
        if not 0 <= values[index] < span:
            values[index] = NO_ID
        elif store.log_count == 1:
            values[index] = id_of(first, first.head - 1 - values[index])
        else:
            values[index] = _id_of_age(store, values[index])


@kernel
def ages_of_ids(address: Address, ids: int, count: int) -> None:
    """Turn ids into ages, in place. An id that has been evicted gives -1."""
    store, values, lows, highs, firsts = as_store(address), words(data_of(ids)), local(), local(), local()
    _whole_logs(store, lows, highs)
    for index in range(count):
        log = log_of(store, values[index])
        row = row_of(log, values[index])
        values[index] = _age(store, log, row, lows, highs, firsts) if row >= 0 else -1
