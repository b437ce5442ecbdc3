"""Other people's arrays, read block by block so that their size does not matter."""

import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import DiskReplayError, FormatError, InvalidInputError, NotFoundError
from diskreplay.nested import KeyPath, label

BLOCK_BYTES = 8 << 20
MAX_BAND_BYTES = 64 << 20
MAX_STEP_BYTES = 256 << 20
MAX_WHOLE_BYTES = 1 << 30
MAX_COLUMNS = 4096
MAX_DEPTH = 16

_TEXT_BYTES = 128  # a guess, to size blocks by
_LFS_START = b"version https://git-lfs"
TEXT = np.dtype(str)  # a column of this dtype gives blocks of Python strings

Rows = dict[KeyPath, np.ndarray]


@dataclass(frozen=True)
class Pictures:
    """Images that take work to get: `render` makes one of each of the `items`, and may run on any thread."""

    items: Callable[[], Iterator[Any]]
    render: Callable[[Any], Any]
    are_jpeg: bool = False  # the items are JPEG files, which a buffer can keep as they are
    lossy: bool = False  # they were stored with loss, and are too large to be stored raw by default


@dataclass(frozen=True)
class Column:
    """An array of a source. `blocks(n)` reads it from its start, about n rows at a time."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    blocks: Callable[[int], Iterator[np.ndarray]]
    refusal: str | None = None  # why reading it would be unsafe
    damage: str | None = None  # why it cannot be read, which matters only if it is not dropped
    pictures: Pictures | None = None  # the same rows one at a time, if they are images that need decoding
    codec: Any = None  # if there is one, its blocks are not arrays of this dtype, but of encoded rows

    @classmethod
    def of(cls, array: Any, chunk_rows: int = 1) -> Column:
        """A column over anything that can be sliced, and is stored in chunks of `chunk_rows` rows."""
        shape, dtype = tuple(array.shape or ()), np.dtype(array.dtype)

        def blocks(rows: int) -> Iterator[np.ndarray]:
            row_bytes = math.prod(shape[1:]) * dtype.itemsize
            # A chunk that two blocks share is decoded twice, so follow the chunks as far as memory allows.
            parts = max(1, math.ceil(chunk_rows * row_bytes / MAX_BAND_BYTES))
            step = max(rows - rows % chunk_rows, math.ceil(chunk_rows / parts))
            for start in range(0, shape[0], step):
                yield array[start : start + step]

        return cls(shape, dtype, blocks)

    @classmethod
    def flags(cls, count: int, marked: Any) -> Column:
        """`count` bools, which are true at the ascending row numbers `marked`."""
        marked = np.asarray(marked, np.int64)

        def blocks(rows: int) -> Iterator[np.ndarray]:
            for start in range(0, count, rows):
                block = np.zeros(min(rows, count - start), bool)
                first, last = np.searchsorted(marked, [start, start + len(block)])
                block[marked[first:last] - start] = True
                yield block

        return cls((count,), np.dtype(bool), blocks)

    @property
    def rows(self) -> int:
        return self.shape[0] if self.shape else 0

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * (_TEXT_BYTES if self.dtype == TEXT else self.dtype.itemsize)

    @property
    def is_scalar(self) -> bool:
        """Whether each row is one real number."""
        return self.dtype.kind in "biuf" and self.row_bytes == self.dtype.itemsize

    def numbered_blocks(self, rows: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each of `blocks(rows)` with the number of its first row."""
        offset = 0
        for block in self.blocks(rows):
            yield offset, block
            offset += len(block)

    def blank(self) -> Any:
        """What stands for an unknown row in its blocks."""
        if self.codec:
            return self.codec.encode(np.zeros(self.shape[1:], self.dtype))
        return "" if self.dtype == TEXT else 0

    def between(self, start: int, stop: int) -> Column:
        """Only the rows from `start` up to `stop`."""

        def blocks(rows: int) -> Iterator[np.ndarray]:
            for offset, block in self.numbered_blocks(rows):
                yield block[max(start - offset, 0) : max(stop - offset, 0)]

        return replace(self, shape=(stop - start, *self.shape[1:]), blocks=blocks, pictures=None)

    def without(self, marked: np.ndarray) -> Column:
        """All but the rows with these ascending numbers."""

        def blocks(rows: int) -> Iterator[np.ndarray]:
            for offset, block in self.numbered_blocks(rows):
                first, last = np.searchsorted(marked, [offset, offset + len(block)])
                yield np.delete(block, marked[first:last] - offset, axis=0)

        return replace(self, shape=(self.rows - len(marked), *self.shape[1:]), blocks=blocks, pictures=None)

    def mapped(
        self, change: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], dtype: Any
    ) -> Column:
        """With each block changed into one whose rows have this shape and dtype."""
        return Column((self.rows, *shape), np.dtype(dtype), lambda rows: map(change, self.blocks(rows)))

    def whole(self) -> np.ndarray:
        """All rows at once, for the small arrays that describe episodes."""
        if self.refusal or self.rows * self.row_bytes > MAX_WHOLE_BYTES:
            raise FormatError(f"an array that describes its episodes {self.refusal or 'is too large'}")
        return np.concatenate([np.empty((0, *self.shape[1:]), self.dtype), *self.blocks(max(1, self.rows))])


@dataclass(frozen=True)
class Table:
    """Columns with a row for each step. The observations may have one more, for the final one."""

    name: str
    columns: dict[KeyPath, Column]
    steps: int | None = None  # where the format states their number


@dataclass(frozen=True)
class Source:
    """An open dataset. Each of `tables` opens one, which can be read until the next is opened."""

    tables: Sequence[Callable[[], Table]]
    episodic: bool = False  # each table is one episode
    fragile: bool = False  # some tables may fail to open, with a FormatError, while the others are whole
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    # The buffer's metadata, given the source's key for each field.
    metadata: Callable[[Mapping[KeyPath, KeyPath]], dict[str, Any]] = lambda _: {}
    labels: dict[int, dict[str, Any]] = field(default_factory=dict)  # by the episode's number


def row_count(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def side_by_side(streams: list[Iterator[Rows]], most: int) -> Iterator[Rows]:
    """Join equally long streams whose blocks need not line up, without copying, `most` rows at a time."""
    streams = [filter(row_count, stream) for stream in streams]
    heads = [next(stream, None) for stream in streams]
    while all(heads):
        blocks = [head for head in heads if head]
        count = min(most, *map(row_count, blocks))
        yield {key: array[:count] for block in blocks for key, array in block.items()}
        heads = [
            {key: array[count:] for key, array in block.items()}
            if row_count(block) > count
            else next(stream, None)
            for block, stream in zip(blocks, streams, strict=True)
        ]
    if any(heads):
        short = next(key for head in heads if head for key in head)
        raise FormatError(f"{label(short)!r} holds more rows than the other arrays")


def check_size(columns: int, depth: int = 0) -> None:
    if columns > MAX_COLUMNS or depth > MAX_DEPTH:
        raise FormatError(f"a step may have up to {MAX_COLUMNS} arrays, nested up to {MAX_DEPTH} deep")


def episode_mask(count: int, episodes: slice | Iterable[int | slice] | None) -> np.ndarray:
    """Which of `count` episodes a slice, or a list of indices and slices, chooses. None chooses all."""
    if episodes is None:
        return np.ones(count, bool)
    chosen = np.zeros(count, bool)
    for index in [episodes] if isinstance(episodes, slice) else episodes:
        if isinstance(index, bool | np.bool_):
            raise InvalidInputError("episodes takes indices, not a mask: pass np.flatnonzero(mask)")
        if not isinstance(index, slice) and not -count <= operator.index(index) < count:
            raise NotFoundError(f"there is no episode {index}: there are {count}")
        chosen[index] = True
    return chosen


@contextmanager
def naming(part: str) -> Iterator[None]:
    """Name this part of a dataset in every failure to read it."""
    try:
        yield
    except FormatError as error:
        raise FormatError(f"{part}: {error}") from error
    except InvalidInputError as error:
        raise InvalidInputError(f"{part}: {error}") from error
    except DiskReplayError:
        raise
    except Exception as error:  # each file library has many errors of its own
        raise FormatError(f"{part}: {type(error).__name__}: {error!s:.300}") from error


def check_contained(folder: Path) -> None:
    """Refuse a dataset whose links would pull in files from elsewhere on this machine."""
    root = folder.resolve()
    # In Hugging Face's cache, each file of datasets--NAME/snapshots/REVISION is a link into a blobs folder.
    cached = [parent.parent / "blobs" for parent in root.parents if parent.match("datasets--*/snapshots")]
    for parent, folders, files in os.walk(root):
        for name in (*folders, *files):
            path = os.path.join(parent, name)
            if os.path.islink(path) and not any(map(Path(path).resolve().is_relative_to, (root, *cached))):
                raise FormatError(
                    f"{path} links to outside the dataset: if you trust it, import a copy made with `cp -rL`"
                )


def contained_file(folder: Path, name: str) -> Path:
    """The file that a dataset names, which must lie in its folder. `check_contained` sees to links."""
    if Path(name).anchor or ".." in Path(name).parts:
        raise FormatError("it lies outside the dataset")
    if not (path := folder / name).is_file():
        raise FormatError("there is no such file")
    check_not_pointer(path)
    return path


def check_not_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_START)) == _LFS_START:
            raise FormatError("it is a Git LFS pointer, not the data: run `git lfs pull`")
