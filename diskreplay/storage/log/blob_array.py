"""A log's array of blobs: values that are compressed or vary in size, and that rows hold references to.

    rows     | ref | ref | ref | ref |        a stack of frames is a stack of references
                \\     \\___/     |
    blobs    | dictionary | frame | text | ...    appended in cells of 16 bytes, and evicted by whole shards

A reference is two words. From its lowest bit on, the first has the kind (2 bits), the bit length of the
decoded size (6), the blob's first cell (44) and the log's index. The second has the blob's length in bytes
(32) and its checksum. The row's own checksum covers the reference, and so the blob.
"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from diskreplay.errors import DamagedError
from diskreplay.jit.compiling import helper, kernel
from diskreplay.jit.operations import (
    LARGE_JOB_BYTES,
    copy,
    data_of,
    int32s,
    prefetch,
    regain_gil,
    release_gil,
    words,
)
from diskreplay.storage.column import Column
from diskreplay.storage.format.records import (
    BLOBS,
    CELL_BYTES,
    NEXT_KEY,
    OBS_KEY,
    SERIAL_BITS,
    SERIAL_MASK,
    Link,
    LogRecord,
)
from diskreplay.storage.schema import Leaf
from diskreplay.structs import Address
from diskreplay.system.linux.paging import announce, blocks_read

from .checksum import digest
from .lookup import as_column, cell

if TYPE_CHECKING:
    from .view import Log

# The kinds of reference. A blob WITH_DICTIONARY starts with a reference to it.
EMPTY, PLAIN, WITH_DICTIONARY = range(3)
_KIND_BITS, PLACE_SHIFT = 2, 8
KIND_MASK = (1 << _KIND_BITS) - 1
EMPTY_REFERENCE = bytes(CELL_BYTES)
# A dictionary, or a value that is repeated, is referred to from at most this many cells (4 MiB) on.
# Older ones are stored again, and so can be evicted.
WINDOW = 1 << 18

_PIECE_ROWS, _PIECE_BYTES = 1 << 16, 16 << 20
LOW_HALF = 0xFFFFFFFF
_COLD_CALLS = 4
_LINK = np.dtype(Link)


def cells_of(size: Any) -> Any:
    return (size + CELL_BYTES - 1) // CELL_BYTES


def kinds_of(references: np.ndarray) -> np.ndarray:
    return references[:, 0] & KIND_MASK


def size_bounds_of(references: np.ndarray) -> np.ndarray:
    """From one to two times the bytes that each decodes to. It is only a hint, for choosing batch sizes."""
    return 1 << np.minimum((references[:, 0] & ((1 << PLACE_SHIFT) - 1)) >> _KIND_BITS, 31)


def starts_of(references: np.ndarray) -> np.ndarray:
    return (references[:, 0] >> PLACE_SHIFT) & SERIAL_MASK


def lengths_of(references: np.ndarray) -> np.ndarray:
    return references[:, 1] & LOW_HALF


@helper
def put_blob(
    log: LogRecord, column: Address, start: int, blob: Address, size: int, form: int, target: Address
) -> None:
    """Write a blob to reserved cells, and its reference to `target`."""
    _move(column, start, blob, size, True)
    words(target)[0] = ((log.index << SERIAL_BITS) + start) << PLACE_SHIFT | form
    int32s(target)[2], int32s(target)[3] = size, digest(blob, size, size)


def form_of(decoded_size: int, has_dictionary: bool = False) -> int:
    """The lowest byte of a reference."""
    return decoded_size.bit_length() << _KIND_BITS | (WITH_DICTIONARY if has_dictionary else PLAIN)


@helper
def _move(column: Address, start: int, address: Address, size: int, is_write: bool) -> None:
    """Copy to or from the cells from `start` on, which may lie in several shards."""
    shard_cells, stop = 1 << as_column(column).shift, address + size
    while address < stop:
        part = min(stop - address, (shard_cells - start % shard_cells) * CELL_BYTES)
        if is_write:
            copy(cell(column, start), address, part)
        else:
            copy(address, cell(column, start), part)
        start, address = start + part // CELL_BYTES, address + part


@helper
def _announce(column: Address, start: int, size: int) -> None:
    """Have the disk start on a blob. A fault would fetch it one page at a time."""
    shard_cells = 1 << as_column(column).shift
    while size > 0:
        part = min(size, (shard_cells - start % shard_cells) * CELL_BYTES)
        announce(cell(column, start), cell(column, start) + part)
        start, size = start + part // CELL_BYTES, size - part


@kernel
def _lay_out(references: int, count: int, low: int, high: int, limit: int, places: int) -> int:
    """Give each blob that lies between two places, and is within the limit, room in a copy of them all."""
    given, total = words(data_of(references)), 0
    for index in range(count):
        start, length = given[2 * index] >> PLACE_SHIFT, given[2 * index + 1] & LOW_HALF
        cells, kind = (length + CELL_BYTES - 1) // CELL_BYTES, given[2 * index] & KIND_MASK
        fits = low <= start <= high - cells and CELL_BYTES * (kind - PLAIN) < length <= limit
        words(data_of(places))[index] = total if fits and PLAIN <= kind <= WITH_DICTIONARY else -1
        total += cells * fits
    return total


@kernel
def _fetch(
    column: Address, disk: int, references: int, count: int, places: int, target: int, cells: int
) -> int:
    """Copy the blobs to their places, and make the place of a damaged one -1. Returns how many have none.

    `disk` is an array of one word: for how many more calls the blobs are expected to come from the disk.
    """
    given, wanted, failures = words(data_of(references)), words(data_of(places)), 0
    copies, cold, blocks = data_of(target), words(data_of(disk)), blocks_read()
    thread = release_gil() if cold[0] or cells * CELL_BYTES > LARGE_JOB_BYTES else 0
    for index in range(count):
        start = (given[2 * index] >> PLACE_SHIFT) & SERIAL_MASK
        if wanted[index] >= 0 and cold[0]:
            _announce(column, start, given[2 * index + 1] & LOW_HALF)
        elif wanted[index] >= 0:
            prefetch(cell(column, start))
    for index in range(count):
        if wanted[index] >= 0:
            address, length = copies + wanted[index] * CELL_BYTES, given[2 * index + 1] & LOW_HALF
            _move(column, (given[2 * index] >> PLACE_SHIFT) & SERIAL_MASK, address, length, False)
            if digest(address, length, length) != (given[2 * index + 1] >> 32) & LOW_HALF:
                wanted[index] = -1
        failures += wanted[index] < 0
    cold[0] = _COLD_CALLS if blocks_read() > blocks else max(cold[0] - 1, 0)
    if thread:
        regain_gil(thread)
    return failures


@kernel
def _read_cells(column: Address, starts: int, count: int, cells: int) -> None:
    for index in range(count):
        copy(data_of(cells) + index * CELL_BYTES, cell(column, words(data_of(starts))[index]), CELL_BYTES)


class Fetched(NamedTuple):
    cells: np.ndarray  # a copy of the blobs, as pairs of words
    places: np.ndarray  # the cell at which each starts there, or -1 for one that is damaged
    failures: int


class References(NamedTuple):
    """Those that some rows hold for one leaf."""

    leaf: Leaf
    references: np.ndarray
    rows: np.ndarray
    in_keyframe: np.ndarray


class BlobArray:
    def __init__(self, log: Log, columns: dict[str, Column], leaves: list[Leaf]) -> None:
        self._record, self._columns, self._folder = log.record, columns, log.folder
        self.column = columns[BLOBS]
        self.column.record.sparse_reads = True
        self._disk = np.ones(1, np.int64)
        self._address = self.column.record.address
        self._leaves = [leaf for leaf in leaves if leaf.field.is_blob]
        self._base = log.index << SERIAL_BITS
        # Pairs of a row and a cell, both rising: no row from this one on needs a shard below that cell's.
        self._needs = np.array(log.state.blob_needs, np.int64).reshape(-1, 2)
        self._noted = log.state.counts.head
        self.dictionaries: dict[int, Any] = {}  # those that have been loaded, by a reference's second word

    def fetch(self, references: np.ndarray, limit: int, stop: int | None = None) -> Fetched:
        """Copy and check the blobs of C-contiguous references. None is trusted, and none may be EMPTY."""
        count, places = len(references), np.empty(len(references), np.int64)
        low, high = self._record.blob_floor, self._record.blob_cells if stop is None else stop
        total = _lay_out(id(references), count, self._base + low, self._base + high, limit, id(places))
        cells = np.empty((total, 2), np.int64)
        failures = _fetch(self._address, id(self._disk), id(references), count, id(places), id(cells), total)
        return Fetched(cells, places, failures)

    def damage(
        self, leaf: Leaf, reference: np.ndarray, reason: str = "does not match its checksum"
    ) -> DamagedError:
        start = (int(reference[0]) >> PLACE_SHIFT) - self._base
        if not self._record.blob_floor <= start < self._record.blob_cells:
            return DamagedError(self._folder / "fields" / leaf.name, "a reference points outside the blobs")
        return DamagedError(
            self.column.path_of_row(start), f"the blob of {leaf.name} at cell {start} {reason}"
        )

    def references(self, start: int, stop: int, key_stop: int) -> Iterator[References]:
        """Every reference that these rows and their keyframes hold, but for the EMPTY ones."""
        key_floor = self._record.key_floor
        for first in range(start, stop, _PIECE_ROWS):
            rows = np.arange(first, min(first + _PIECE_ROWS, stop))
            links = self._columns["links"].read(first, first + len(rows)).view(_LINK)[:, 0]
            of_obs, of_next = links["tag"] & OBS_KEY != 0, links["tag"] & NEXT_KEY != 0
            keys = key_floor + ((links["keyframe"].astype(np.int64) - key_floor) & LOW_HALF)
            keys = np.concatenate([keys[of_obs], (keys + of_obs)[of_next]])
            owners = np.concatenate([rows[of_obs], rows[of_next]])[keys < key_stop]
            keys = keys[keys < key_stop]
            for leaf in self._leaves:
                found, holders = self._columns[f"fields/{leaf.name}"].read(first, first + len(rows)), rows
                if leaf.shared and len(keys):
                    stacks = self._columns[f"keyframes/{leaf.name}"].read(
                        int(keys.min()), int(keys.max()) + 1
                    )
                    found = np.concatenate([found, stacks[keys - keys.min()].reshape(-1, 2)])
                    holders = np.concatenate([rows, np.repeat(owners, leaf.depth)])
                kept = np.flatnonzero(found[:, 0])
                yield References(leaf, found[kept], holders[kept], kept >= len(rows))

    def culprits(self, found: References, stop: int | None = None) -> np.ndarray:
        """For each reference, zeros if its value is whole, or else that of the damaged blob or dictionary."""
        distinct, inverse = np.unique(found.references, axis=0, return_inverse=True)
        culprits, limit = np.zeros_like(distinct), found.leaf.blob_limit
        sizes = np.cumsum(np.minimum(lengths_of(distinct), limit)) // _PIECE_BYTES
        for piece in np.split(np.arange(len(distinct)), np.flatnonzero(np.diff(sizes)) + 1):
            cells, places, _ = self.fetch(distinct[piece], limit, stop)
            culprits[piece[places < 0]] = distinct[piece[places < 0]]
            users = (places >= 0) & (kinds_of(distinct[piece]) == WITH_DICTIONARY)
            dictionaries, which = np.unique(cells[places[users]], axis=0, return_inverse=True)
            for index, dictionary in enumerate(dictionaries):
                if self.fetch(dictionaries[index : index + 1], limit, stop).failures:
                    culprits[piece[users][which.reshape(-1) == index]] = dictionary | (not dictionary[0])
        return culprits[inverse.reshape(-1)]

    def first_broken_row(self, start: int, stop: int, key_stop: int, cell_stop: int) -> int:
        """The first of these rows whose blobs are not all whole, or `stop`. Cells end at `cell_stop`."""
        for found in self.references(start, stop, key_stop):
            stop = int(found.rows[self.culprits(found, cell_stop)[:, 0] != 0].min(initial=stop))
        return stop

    def take_in_rows(self, start: int) -> None:
        """Count the blobs of the rows from `start` on, which recovery has just entered."""
        record = self._record
        for found in self.references(start, record.head, record.keyframes):
            stops = starts_of(found.references) + cells_of(lengths_of(found.references))
            record.blob_cells = int(stops.max(initial=record.blob_cells))

    def cells_needed_by(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Ranges of the cells that these rising rows, or those to come, refer to."""
        record = self._record
        yield np.array([[max(record.blob_cells - WINDOW, 0), record.blob_cells]])
        if not len(rows):
            return
        for found in self.references(int(rows[0]), int(rows[-1]) + 1, record.keyframes):
            references = found.references[np.isin(found.rows, rows)]
            starts = starts_of(references[kinds_of(references) == WITH_DICTIONARY])
            starts = starts[(starts >= record.blob_floor) & (starts < record.blob_cells)]
            dictionaries = np.empty((len(starts), 2), np.int64)
            _read_cells(self._address, id(starts), len(starts), id(dictionaries))
            for each in references, dictionaries:
                yield starts_of(each)[:, None] + cells_of(lengths_of(each))[:, None] * (0, 1)

    def needs(self) -> list[list[int]]:
        """What `State.blob_needs` keeps, for the rows up to the head."""
        record, shift = self._record, self.column.spec.shift
        while self._noted < record.head:
            start, stop = self._noted, min(self._noted + _PIECE_ROWS, record.head)
            lows = np.full(stop - start + 1, record.blob_cells)  # the last stands for the rows to come
            for found in self.references(start, stop, record.keyframes):
                reach = WINDOW * (kinds_of(found.references) == WITH_DICTIONARY)
                np.minimum.at(lows, found.rows - start, np.maximum(starts_of(found.references) - reach, 0))
            earlier = self._needs[self._needs[:, 0] < start]
            rows = np.concatenate([earlier[:, 0], np.arange(start, stop + 1)])
            lows = np.minimum.accumulate(np.concatenate([earlier[:, 1], lows >> shift << shift])[::-1])[::-1]
            rises = np.flatnonzero(np.diff(lows, prepend=-1))
            self._needs, self._noted = np.stack([rows[rises], lows[rises]], axis=1), stop
        self._needs = self._needs[max(np.count_nonzero(self._needs[:, 0] <= record.floor) - 1, 0) :]
        return self._needs.tolist()

    def raise_floor(self) -> None:
        """Call after raising the floor of the rows. Those to come may need the last WINDOW cells."""
        record, needs = self._record, self.needs()
        if needs and needs[0][0] <= record.floor:
            record.blob_floor = max(record.blob_floor, min(needs[0][1], record.blob_cells - WINDOW))
