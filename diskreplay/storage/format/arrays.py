"""The Zarr side of a column: its metadata, and the layout of a shard that can be mapped.

A shard of uncompressed chunks with its index at the end is just the rows in C order,
followed by an index that never changes. The last shard of a closed array is *short*: it ends with the chunk
of its last row, so that tools which know nothing of sparse files copy no more than the data.
"""

import json
import math
import os
import re
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from diskreplay.errors import DamagedError
from diskreplay.system import files

from . import documents

METADATA = "zarr.json"
_CHUNK_BYTES = 1 << 16
_NO_CHUNK = b"\xff" * 16  # an entry of an index
# What the first axis counts, by the array's folder or its group's. In all others it counts steps.
_FIRST_AXES = {
    "keyframes": "keyframe",
    "episodes": "episode",
    "discards": "discard",
    "blobs": "cell",
    "tree": "block",
    "cursor": "line",
}


@dataclass(frozen=True)
class ArraySpec:
    shape: tuple[int, ...]  # of one row
    dtype: str
    shift: int  # log2 of the rows in a shard
    rows: int = 0  # how many it has, if that never changes

    @cached_property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    @cached_property
    def data_bytes(self) -> int:
        return self.row_bytes << self.shift

    @cached_property
    def chunk_shift(self) -> int:
        return min(self.shift, (_CHUNK_BYTES // self.row_bytes).bit_length())

    @cached_property
    def file_bytes(self) -> int:
        return self.data_bytes + (16 << (self.shift - self.chunk_shift))

    @cached_property
    def index(self) -> bytes:
        """Each chunk's offset and size."""
        size = self.row_bytes << self.chunk_shift
        offsets = np.arange(0, self.data_bytes, size)
        return np.stack([offsets, np.full_like(offsets, size)], axis=1).astype("<u8").tobytes()

    def shard_name(self, shard: int) -> str:
        return f"c.{shard}" + ".0" * len(self.shape)

    def shards(self, start: int, stop: int) -> range:
        """The shards to keep for the rows from `start` to `stop`."""
        return range(start >> self.shift, -(-stop >> self.shift))

    def shards_in(self, folder: Path) -> list[int]:
        """The shards that have a file."""
        shard_name = re.compile(rf"c\.(0|[1-9][0-9]*)(\.0){{{len(self.shape)}}}")
        return sorted(int(match[1]) for match in map(shard_name.fullmatch, files.names_in(folder)) if match)

    def format(self, descriptor: int) -> None:
        """Make an open file a shard, sparse where it has no rows yet."""
        files.write_at(descriptor, self.index, self.data_bytes)

    def _short_form(self, rows: int, *, is_first: bool) -> tuple[int, bytes]:
        """The rows that a shard keeps room for if it is to hold these, and its index."""
        if is_first and rows <= (1 << self.chunk_shift) // 2:  # the whole array is then one smaller shard
            smaller = replace(self, shift=(rows - 1).bit_length())
            return 1 << smaller.shift, smaller.index
        chunks = -(-rows >> self.chunk_shift)
        missing = len(self.index) // 16 - chunks
        return chunks << self.chunk_shift, self.index[: 16 * chunks] + _NO_CHUNK * missing

    def _form_of(self, size: int) -> tuple[int, bytes]:
        """The same for a file of this size. It has room for no rows if no shard has that size."""
        if size == self.file_bytes:
            return 1 << self.shift, self.index
        for is_first, index_bytes in ((True, 16), (False, len(self.index))):
            rows = (size - index_bytes) // self.row_bytes
            if 0 < rows < 1 << self.shift:
                room, index = self._short_form(rows, is_first=is_first)
                if room * self.row_bytes + len(index) == size:
                    return room, index
        return 0, b""

    def has_index(self, descriptor: int) -> bool:
        room, index = self._form_of(os.fstat(descriptor).st_size)
        return room > 0 and files.read_at(descriptor, len(index), room * self.row_bytes) == index

    def check_size(self, file: int | os.stat_result, path: Path | bytes, rows: int | None = None) -> int:
        """Refuse a file that is too short for `rows` rows, by default a whole shard's. Returns its room."""
        size = (os.fstat(file) if isinstance(file, int) else file).st_size
        room = self._form_of(size)[0]
        if not room or room < min(1 << self.shift if rows is None else rows, 1 << self.shift):
            raise DamagedError(files.as_path(path), f"it has {size} bytes instead of {self.file_bytes}")
        return room

    def lengthen(self, descriptor: int) -> None:
        """Give a short shard its whole length again."""
        room, index = self._form_of(os.fstat(descriptor).st_size)
        files.write_at(descriptor, bytes(len(index)), room * self.row_bytes)
        files.sync(descriptor)  # or after a power cut, the old index could pass for the state of new rows
        files.set_size(descriptor, self.file_bytes)  # in one step, so that no reader meets a size in between
        self.format(descriptor)

    def shorten(self, path: Path, rows: int, *, durably: bool = False, as_copy: bool = False) -> None:
        """Cut the last shard of an array of this length short, if that halves it.

        Reading a map beyond the end of its file is a crash. Where a reader might, `as_copy` spares its file.
        """
        last, remainder = divmod(rows, 1 << self.shift)
        if not remainder:
            return
        room, index = self._short_form(remainder, is_first=not last)
        size = room * self.row_bytes + len(index)
        # Windows refuses to shorten a file that a reader has mapped, and it is as good at full length.
        with suppress(FileNotFoundError, PermissionError):
            if 2 * room <= self._form_of(path.lstat().st_size)[0]:
                files.unshare(path)
                with (
                    files.changing_a_copy(path) if as_copy else nullcontext(path) as shortened,
                    files.opened(shortened, os.O_RDWR) as descriptor,
                ):
                    os.ftruncate(descriptor, size)
                    if durably:  # the index lies where rows would, until the new size is on the disk
                        files.sync(descriptor)
                    files.write_at(descriptor, index, size - len(index))

    def finish(self, folder: Path, rows: int, *, durably: bool = False, as_copy: bool = False) -> None:
        """Fit an array's last shard and its metadata to its length."""
        self.shorten(folder / self.shard_name(rows >> self.shift), rows, durably=durably, as_copy=as_copy)
        self.describe(folder, rows)

    def write_shard(self, path: Path, rows: bytes = b"") -> None:
        with files.created(path) as descriptor:
            self.format(descriptor)
            files.write_at(descriptor, rows)

    def copy_shard(self, source: Path, target: int, rows: int) -> None:
        """Copy a shard's first `rows` rows into an open file."""
        with files.opened(source) as descriptor:
            room = self.check_size(descriptor, source, 1)
            self.format(target)  # first, since its index is what shows a half-made copy to be ours
            files.copy_data(descriptor, target, min(rows, room) * self.row_bytes)

    def _shift_on_disk(self, folder: Path, rows: int) -> int:
        """Its shift, or a smaller one if the whole array is one smaller shard."""
        if not 0 < rows <= 1 << self.shift:
            return self.shift
        room = 0
        with suppress(OSError):
            room = self._form_of((folder / self.shard_name(0)).lstat().st_size)[0]
        room = room or self._short_form(rows, is_first=True)[0]  # as `repair` will write a lost shard
        return room.bit_length() - 1 if room < 1 << self.chunk_shift else self.shift

    def describe(self, folder: Path, rows: int | None = None) -> None:
        """Make `folder` a Zarr array of this kind, with this many rows."""
        _describe(folder, self.metadata(folder, self.rows if rows is None else rows))

    def is_described(self, folder: Path, rows: int) -> bool:
        """Whether Zarr is told the truth about the array, and of at least this many rows."""
        with documents.parsing(folder / METADATA):
            found, expected = documents.read_json(folder / METADATA), json.loads(self.metadata(folder, rows))
            if "dimension_names" not in found:  # format 1 declared every array endless, and never shortened
                found["dimension_names"], expected["storage_transformers"] = expected["dimension_names"], []
                for codec in found["codecs"][0]["configuration"]["codecs"]:
                    codec.setdefault("configuration", {"endian": "little"})
            expected["shape"][0] = max(found["shape"][0], rows)
            return bool(found == expected)

    def dimension_names(self, folder: PurePath) -> list[str]:
        group = folder.parent.name
        first_axis = _FIRST_AXES.get(folder.name if group.startswith("log-") else group, "step")
        return [first_axis, *(f"{folder.name}_{axis}" for axis in range(len(self.shape)))]

    def metadata(self, folder: Path, rows: int) -> bytes:
        """It is renewed with every new shard, which is too often to have Zarr work it out."""
        shift = self._shift_on_disk(folder, rows)
        plain = [{"name": "bytes", "configuration": {"endian": "little"}}]
        chunk = [1 << min(shift, self.chunk_shift), *self.shape]
        sharding = {"chunk_shape": chunk, "codecs": plain, "index_codecs": plain, "index_location": "end"}
        document = {
            "shape": [rows, *self.shape],
            "zarr_format": 3,
            "node_type": "array",
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": [1 << shift, *self.shape]}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": {"b": False, "c": [0.0, 0.0], "f": 0.0}.get(np.dtype(self.dtype).kind, 0),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": self.dimension_names(folder),
            "attributes": {},
        }
        return json.dumps(document).encode()


def group_metadata(attributes: dict[str, Any]) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attributes}, indent=1).encode()


def describe_group(folder: Path) -> None:
    _describe(folder, group_metadata({}))


def _describe(folder: Path, metadata: bytes) -> None:
    """Overwriting in place needs no room on the disk, and leaves no moment without metadata."""
    folder.mkdir(exist_ok=True)
    path = folder / METADATA
    try:
        present = documents.read_document(path)
    except DamagedError:
        return files.write_new(path, metadata)
    if present.rstrip() != metadata:
        files.unshare(path)
        with files.opened(path, os.O_WRONLY) as descriptor:
            files.write_at(descriptor, metadata.ljust(len(present)))
