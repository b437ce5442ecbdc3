"""The root document of an archive: the buffer's settings and extent, and a checksum for every other file.

It gives no path for an array: names, types and rows follow from the settings, as they do in a buffer.
It lies below `archive` because `destination` reads it too, to replace an archive and nothing beside it.
"""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from diskreplay.errors import DamagedError, FormatError
from diskreplay.sampling.rowstate.registry import kinds
from diskreplay.sampling.rowstate.side_arrays import checked_progress
from diskreplay.storage.format import documents, manifest
from diskreplay.storage.format.arrays import METADATA, ArraySpec, group_metadata
from diskreplay.storage.format.manifest import ARCHIVE_ATTRIBUTE, Manifest
from diskreplay.storage.format.ownership import SAMPLING
from diskreplay.storage.format.records import BLOBS, Counts
from diskreplay.storage.format.state import (
    State,
    check_counts,
    counts_from_json,
    counts_to_json,
    decode_state,
    encode_state,
)
from diskreplay.storage.labels import LABELS
from diskreplay.storage.log.view import extent
from diskreplay.system.files import DRAFT

FORMAT = 2
LEVEL = 3
# A grown buffer sends each array's last chunk again, so chunks are small in both bytes and rows.
_CHUNK_BYTES, _MAX_CHUNK_SHIFT = 4 << 20, 14
_DIGEST = re.compile(r"[0-9a-f]{32}")
_LABEL_FILE = re.compile(rf"{LABELS}/log-(0|[1-9][0-9]{{0,3}})/(0|[1-9][0-9]{{0,14}})\.jsonl")


class NotAnArchiveError(FormatError):
    """The root document describes other Zarr data."""


def digest(content: bytes | bytearray) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def pending_names(key: str, checksum: str) -> tuple[str, str]:
    """Where a file's new content waits while the earlier archive needs the old: now, and in format 1."""
    return f"{key}{DRAFT}-{checksum}", f"{key}.{checksum}"


@dataclass(frozen=True)
class Array:
    """The rows from `start` to `stop` of one array. A chunk never straddles two of the buffer's shards."""

    name: str  # its path in the archive, and in the buffer's data folder
    spec: ArraySpec
    start: int
    stop: int
    durable: range  # the rows whose shards have to exist; a crash may have lost the others

    @cached_property
    def shift(self) -> int:
        fitting = max((_CHUNK_BYTES // self.spec.row_bytes).bit_length() - 1, 0)
        # Blobs are stored in rows of a few bytes, of which one step may have thousands.
        is_blobs = self.name.partition("/")[2] == BLOBS
        return min(self.spec.shift, fitting, fitting if is_blobs else _MAX_CHUNK_SHIFT)

    @property
    def chunk_bytes(self) -> int:
        return self.spec.row_bytes << self.shift

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.spec.row_bytes

    @property
    def chunks(self) -> range:
        return range(self.start >> self.shift, -(-self.stop >> self.shift)) if self.nbytes else range(0)

    def rows(self, chunk: int) -> range:
        return range(max(self.start, chunk << self.shift), min(self.stop, (chunk + 1) << self.shift))

    def used_bytes(self, chunk: int) -> slice:
        """Where a chunk's rows lie in its content. The rest is zeros."""
        rows, first, size = self.rows(chunk), chunk << self.shift, self.spec.row_bytes
        return slice((rows.start - first) * size, (rows.stop - first) * size)

    def key(self, chunk: int) -> str:
        return f"{self.name}/{self.spec.shard_name(chunk)}"

    def locate(self, data: Path, row: int) -> tuple[Path, int]:
        """The shard that holds a row in a buffer's data folder, and the row's offset in it."""
        shard, offset = divmod(row, 1 << self.spec.shift)
        return data / self.name / self.spec.shard_name(shard), offset * self.spec.row_bytes

    def metadata(self) -> bytes:
        import zarr  # slow to import, and needed only to pack
        from zarr.codecs import ZstdCodec

        store: dict[str, Any] = {}
        first_axis, *axes = self.spec.dimension_names(path := PurePosixPath(self.name))
        if path.parts[0] == SAMPLING:  # the writers' arrays share a group there, and differ in length
            first_axis = f"{path.name}_{first_axis}"
        zarr.create_array(
            store,
            shape=(self.stop, *self.spec.shape),
            dtype=self.spec.dtype,
            chunks=(1 << self.shift, *self.spec.shape),
            compressors=ZstdCodec(level=LEVEL),
            chunk_key_encoding={"name": "default", "separator": "."},
            attributes={"first_row": self.start},
            dimension_names=[first_axis, *axes],
        )
        return bytes(store[METADATA].to_bytes())


def state_specs(settings: Manifest) -> dict[str, ArraySpec]:
    """The kinds of row state that an archive keeps."""
    return {name: kind.spec for name, kind in kinds(settings).items() if not kind.derived}


@dataclass
class Catalogue:
    settings: Manifest
    logs: list[tuple[State, Counts]]  # each log's last flush, and how far its rows reach
    notes: dict[str, dict[str, Any]]  # the progress note of each kind of row state that exists
    origin: str  # tells the folder that was packed from any other
    labels: dict[str, int] = field(default_factory=dict)  # the size of each file of labels, by its path
    last_rows: dict[str, str] = field(default_factory=dict)  # checksums by which a grown buffer is known
    digests: dict[str, str] = field(default_factory=dict)  # of each file's content before compression

    @cached_property
    def arrays(self) -> dict[str, Array]:
        arrays = []
        for index, (state, counts) in enumerate(self.logs):
            for name, spec in self.settings.arrays(index).items():
                start, flushed = extent(name, state.counts)
                stop = max(flushed, extent(name, counts)[1])
                arrays.append(Array(f"log-{index}/{name}", spec, start, stop, range(start, flushed)))
            for name, spec in state_specs(self.settings).items():
                if name in self.notes:
                    marks = self.notes[name]["marks"]
                    tail, head = marks[index][:2] if index < len(marks) else (counts.tail, 0)
                    start = max(min(tail, counts.tail), state.counts.floor)
                    durable = range(max(tail, counts.tail), min(head, counts.head))
                    path = f"{SAMPLING}/{name}/log-{index}"
                    arrays.append(Array(path, spec, min(start, counts.head), counts.head, durable))
        return {array.name: array for array in arrays}

    @property
    def groups(self) -> list[str]:
        """Parents come before their children."""
        return sorted({str(parent) for name in self.arrays for parent in PurePosixPath(name).parents} - {"."})

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays.values()) + sum(self.labels.values())

    def chunks(self) -> Iterator[tuple[Array, int]]:
        return ((array, chunk) for array in self.arrays.values() for chunk in array.chunks)

    def keys(self) -> Iterator[str]:
        yield from (f"{name}/{METADATA}" for name in (*self.groups, *self.arrays))
        yield from (array.key(chunk) for array, chunk in self.chunks())
        if self.labels:
            yield from (f"{LABELS}/{METADATA}", *self.labels)

    def encode(self) -> bytes:
        content = {
            "format": FORMAT,
            "manifest": json.loads(self.settings.encode())["attributes"]["diskreplay"],
            "logs": [
                {"state": json.loads(encode_state(state)), "counts": counts_to_json(counts)}
                for state, counts in self.logs
            ],
            "stamps": self.notes,
            "origin": self.origin,
            "labels": self.labels,
            "last_rows": self.last_rows,
            "digests": [self.digests[key] for key in self.keys()],
        }
        document = group_metadata({ARCHIVE_ATTRIBUTE: documents.seal(content)})
        if len(document) > documents.MAX_DOCUMENT_BYTES:
            raise FormatError(f"the buffer makes {len(self.digests):,} files, too many for one archive")
        return document

    @classmethod
    def decode(cls, document: bytes, archive: str) -> Catalogue:
        path = Path(METADATA)
        try:
            with documents.parsing(path):
                sealed = json.loads(document).get("attributes", {}).get(ARCHIVE_ATTRIBUTE)
                versions = sealed and (
                    documents.whole(sealed["format"]),
                    documents.whole(sealed["manifest"]["format"]),
                )
            if not sealed:
                raise NotAnArchiveError(f"{archive} is not an archive made by `diskreplay pack`")
            if versions[0] > FORMAT or versions[1] > manifest.FORMAT:
                raise FormatError(f"{archive} has a newer format than this release reads: upgrade diskreplay")
            with documents.parsing(path):
                return cls._from_content(documents.unseal(sealed, path), path)
        except DamagedError as error:
            raise damaged(archive, METADATA, error.reason) from None

    @classmethod
    def _from_content(cls, content: dict[str, Any], path: Path) -> Catalogue:
        settings = manifest.decode(documents.unseal(content["manifest"], path))
        settings.data, settings.folders, settings.checkpoints, settings.leftovers = Manifest.data, 1, [], {}
        logs = []
        for _, entry in zip(settings.writers, content["logs"], strict=True):
            counts = counts_from_json(entry["counts"])
            check_counts(counts)
            logs.append((decode_state(entry["state"], path), counts))
        notes = {
            name: checked_progress(note)
            for name in state_specs(settings)
            if (note := content["stamps"].get(name))
        }
        catalogue = cls(settings, logs, notes, str(content["origin"]), last_rows=dict(content["last_rows"]))
        for key, size in content.get("labels", {}).items():
            match = _LABEL_FILE.fullmatch(key)
            if not match or int(match[1]) >= len(logs):
                raise ValueError(f"{key!r:.80} is not a file of labels")
            catalogue.labels[key] = documents.whole(size, 0, documents.MAX_DOCUMENT_BYTES)
        if not all(map(_DIGEST.fullmatch, content["digests"])):
            raise ValueError("a checksum is not hexadecimal")
        catalogue.digests = dict(zip(catalogue.keys(), content["digests"], strict=True))
        return catalogue


def damaged(archive: str, key: str, reason: str) -> FormatError:
    """Not a DamagedError, whose advice is to repair a buffer."""
    return FormatError(f"the archive {archive} is damaged at {key}: {reason}")
