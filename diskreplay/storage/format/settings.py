"""What a manifest says: a buffer's settings, fields, writers and checkpoints, and their JSON form."""

import json
import re
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from diskreplay.nested import KeyPath
from diskreplay.storage.codecs import Choice, as_codec
from diskreplay.storage.schema import DTYPES, MAX_LEAVES, Field, FrameStack, Schema, check_fields
from diskreplay.system import files

from . import documents, ownership
from .arrays import ArraySpec, group_metadata
from .documents import whole
from .json_values import MAX_METADATA_BYTES, as_json
from .ownership import Inventory
from .records import BLOBS, CELL_BYTES, MAX_LOGS

FORMAT = 2  # a superset of format 1: each key that it adds has a default
FOLDER_NAME = re.compile(r"(data|checkpoint)-(\d{1,15}|n\d{1,15}-[0-9a-f]{8})")

# Shards of 16 MB or more keep a terabyte within the kernel's 65,530 maps, whatever the first capacity.
_MIN_SHARD_BYTES, _MAX_SHARD_BYTES, _MAX_SHIFT = 16 << 20, 64 << 20, 22

MAX_COPIES = 3
_OVERLAY_NAME = re.compile(r"(updates|state)\.[A-Za-z0-9_%.-]{0,229}[A-Za-z0-9_-]")


class OverlaySize(NamedTuple):
    """The files of values that can be written again for each row: see `sampling/rowstate/overlays.py`."""

    value_bytes: int
    shift: int
    copies: int


def copy_name(overlay: str, number: int) -> str:
    """The folder of one copy of an overlay: "updates.reward", then "updates-2.reward" and so on."""
    return overlay.replace(".", f"-{number + 1}.", 1) if number else overlay


@dataclass
class Manifest:
    capacity: int | None = None
    frame_stack: FrameStack | None = None
    shard_bytes: int | None = None
    declared: dict[KeyPath, Field] = field(default_factory=dict)
    compress: Choice = None  # the first write gives it to the fields that it suits
    schema: Schema | None = None  # fixed by the first write
    shifts: dict[str, int] = field(default_factory=dict)  # log2 of each array's rows in a shard
    data: str = "data-0"  # the folder of the logs; a restore switches it
    folders: int = 1  # how many numbered folders have been handed out
    writers: list[str | None] = field(default_factory=lambda: [None])
    first_live: list[int] = field(default_factory=list)  # for each log, the serial below which all is evicted
    first_unused: list[int] = field(default_factory=list)  # for each log, the serial to go on from at least
    checkpoints: list[dict[str, Any]] = field(default_factory=list)
    # Folders that we made and that do not count, or not yet. They are deleted as soon as that is possible.
    leftovers: dict[str, Inventory] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)  # the user's
    added: dict[KeyPath, Field] = field(default_factory=dict)  # fields that the logs do not have
    overlays: dict[str, OverlaySize] = field(default_factory=dict)
    format: int = FORMAT  # as it was read. `write` always makes it the newest

    def log_folder(self, root: Path, index: int) -> Path:
        return files.subfolder(root, f"{self.data}/log-{index}")

    def listed_folders(self) -> set[str]:
        return {self.data, *(entry["folder"] for entry in self.checkpoints)}

    def copies(self) -> list[str]:
        """The folders of the overlays, which must all exist."""
        return [
            copy_name(name, number) for name, size in self.overlays.items() for number in range(size.copies)
        ]

    def inventory(self, root: Path) -> Inventory:
        """What is ours in the data folder."""
        arrays = list(self.arrays(0))
        return Inventory(
            len(self.writers), arrays, ownership.states_in(root / self.data, arrays, self.copies())
        )

    def fix_schema(self, schema: Schema) -> None:
        self.schema, self.frame_stack, self.declared = schema, schema.frame_stack, {}
        self.added = {path: field for path, field in self.added.items() if path not in schema.fields}
        for name, (shape, dtype) in self._row_types(0).items():
            row_bytes = ArraySpec(shape, dtype, 0).row_bytes
            fitting = _MAX_SHARD_BYTES if self.capacity is None else self.capacity * row_bytes // 16
            if name.startswith("keyframes") or name in ("episodes", "discards"):
                fitting //= 16  # there are far fewer of these than steps
            elif name == BLOBS:
                fitting *= sum(leaf.frame.nbytes for leaf in schema.leaves if leaf.field.codec) // 256 + 1
            self.shifts[name] = self._shift_for(row_bytes, fitting)

    def _shift_for(self, row_bytes: int, fitting: int) -> int:
        size = self.shard_bytes or min(max(fitting, _MIN_SHARD_BYTES), _MAX_SHARD_BYTES)
        return min(((size - 1) // row_bytes).bit_length(), _MAX_SHIFT)

    def new_overlay(self, value_bytes: int) -> OverlaySize:
        fitting = _MAX_SHARD_BYTES if self.capacity is None else self.capacity * value_bytes // 16
        return OverlaySize(value_bytes, self._shift_for(8 + value_bytes, fitting), 0)

    def whole_schema(self) -> Schema | None:
        """The fields as users see them: those of the logs, in the same order, and then the added ones."""
        if self.schema is None or not self.added:
            return self.schema
        return Schema(self.schema.fields | self.added, self.schema.frame_stack, self.shifts)

    def _row_types(self, log: int) -> dict[str, tuple[tuple[int, ...], str]]:
        if self.schema is None:
            return {}
        types: dict[str, tuple[tuple[int, ...], str]] = {
            "links": ((8,), "int32"),
            "stamps": ((2 if log else 1,), "float64"),  # the time and, from a named writer, a priority
            "forward": ((), "int32"),
            "episodes": ((2,), "int64"),
            "discards": ((4,), "int64"),
        }
        for leaf in self.schema.leaves:
            types[f"fields/{leaf.name}"] = (leaf.frame_shape, leaf.dtype)
            if leaf.shared:
                types[f"keyframes/{leaf.name}"] = ((leaf.depth, *leaf.frame_shape), leaf.dtype)
        if self.schema.has_blobs:
            types[BLOBS] = ((CELL_BYTES,), "uint8")
        return types

    def arrays(self, log: int) -> dict[str, ArraySpec]:
        """The arrays of a log, by their paths in its folder."""
        return {name: ArraySpec(*row, self.shifts[name]) for name, row in self._row_types(log).items()}

    def encode(self) -> bytes:
        content = {name: value for name, value in vars(self).items() if name != "schema"}
        content |= {
            "frame_stack": self.frame_stack and asdict(self.frame_stack),
            "compress": self.compress and str(self.compress),
            "declared": _fields_to_json(self.declared),
            "added": _fields_to_json(self.added),
            "leftovers": {name: asdict(inventory) for name, inventory in self.leftovers.items()},
            "arrays": [  # for readers that have only Zarr
                {key: getattr(leaf, key) for key in ("path", "name", "shared", "depth", "axis")}
                for leaf in (self.schema.leaves if self.schema else ())
            ],
            "fields": self.schema and _fields_to_json(self.schema.fields),
        }
        return group_metadata({"diskreplay": documents.seal(content)})


def _fields_to_json(fields: dict[KeyPath, Field]) -> list[Any]:
    return [{"path": path} | field.to_json() for path, field in fields.items()]


def _fields_from_json(entries: list[Any]) -> dict[KeyPath, Field]:
    if not all(DTYPES.fullmatch(entry["dtype"]) for entry in entries):
        raise ValueError("a field has an unknown dtype")
    fields = {
        tuple(entry["path"]): Field(entry["shape"], entry["dtype"], entry["mutable"], entry.get("codec"))
        for entry in entries
    }
    check_fields(fields)
    return fields


def _folder_name(name: str) -> str:
    if not FOLDER_NAME.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not one of a buffer's own folders")
    return name


def _overlay(entry: tuple[str, list[int]]) -> tuple[str, OverlaySize]:
    name, (value_bytes, shift, copies) = entry
    if not _OVERLAY_NAME.fullmatch(name):
        raise ValueError(f"{name!r:.80} is not the name of an overlay")
    size = OverlaySize(whole(value_bytes, 1), whole(shift, 0, _MAX_SHIFT), whole(copies, 1, MAX_COPIES))
    whole((8 + value_bytes) << shift, 1, 1 << 32)
    return name, size


@lru_cache(maxsize=4)
def _stack_and_schema(text: str) -> tuple[FrameStack | None, Schema | None]:
    """An open reads the manifest several times, and these are most of the work."""
    stack, entries, arrays = json.loads(text)
    stack, fields = FrameStack(**stack) if stack else None, _fields_from_json(entries or [])
    return stack, Schema(fields, stack, arrays) if fields else None


def decode(content: dict[str, Any]) -> Manifest:
    stack, schema = _stack_and_schema(
        json.dumps([content[key] for key in ("frame_stack", "fields", "shifts")])
    )
    manifest = Manifest(
        capacity=None if content["capacity"] is None else whole(content["capacity"], 1),
        frame_stack=stack,
        shard_bytes=None if content["shard_bytes"] is None else whole(content["shard_bytes"], 1, 1 << 30),
        declared=_fields_from_json(content["declared"]),
        compress=as_codec(content.get("compress")),
        schema=schema,
        shifts={name: whole(shift, 0, _MAX_SHIFT) for name, shift in content["shifts"].items()},
        data=_folder_name(content["data"]),
        folders=whole(content["folders"]),
        metadata=as_json("metadata", content.get("metadata", {}), MAX_METADATA_BYTES),
        added=_fields_from_json(content.get("added", [])),
        overlays=dict(map(_overlay, content.get("overlays", {}).items())),
        format=whole(content["format"], 1, FORMAT),
        writers=[None, *map(str, content["writers"][1:])],
        first_live=[whole(serial) for serial in content["first_live"]],
        first_unused=[whole(serial) for serial in content["first_unused"]],
        checkpoints=[
            {
                "name": str(entry["name"]),
                "folder": _folder_name(entry["folder"]),
                "time": float(entry["time"]),
                "length": whole(entry["length"]),
            }
            for entry in content["checkpoints"]
        ],
    )
    for name in content.get("leftovers", {}).keys() - manifest.listed_folders():
        manifest.leftovers[_folder_name(name)] = Inventory.decode(content["leftovers"][name])
    whole(len(manifest.writers), 1, MAX_LOGS)
    whole(len(manifest.overlays), 0, 2 * MAX_LEAVES)
    if manifest.schema and manifest.added.keys() & manifest.schema.fields.keys():
        raise ValueError("an added field is in the logs too")
    manifest.whole_schema()  # which checks the added fields
    for spec in manifest.arrays(0).values():
        whole(spec.data_bytes, 1, 1 << 31)
    return manifest
