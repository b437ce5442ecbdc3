"""Minari datasets in HDF5, Arrow and Parquet.

Minari's own reader is not used: it holds whole episodes in memory, and where the metadata has no spaces it
imports and runs the environment that the metadata names.
"""

import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.errors import FormatError, require
from diskreplay.nested import KeyPath, label

from .. import pictures
from ..columns import TEXT, Column, Source, Table, check_contained, check_size
from . import arrow, hdf5

Shapes = dict[KeyPath, tuple[int, ...]]

MAIN_FILE = "main_data.hdf5"
TUPLE_PREFIX = "_index_"


def data_folder(path: Path) -> Path | None:
    """The folder with the episodes, given the dataset's folder, that folder or a file in it."""
    names = (MAIN_FILE, "metadata.json")
    folders = [path.parent] if path.name in names else [path / "data", path]
    return next((folder for folder in folders for name in names if (folder / name).is_file()), None)


@contextmanager
def read_minari(path: Path) -> Iterator[Source]:
    folder = data_folder(path)
    storage, listed, shapes = "hdf5", 0, None
    if folder:
        check_contained(path if path.is_dir() else folder)
    if folder and (folder / "metadata.json").is_file():
        storage, listed, shapes = _read_metadata(folder / "metadata.json")
    if folder and storage in ("arrow", "parquet"):
        names = sorted((child.name for child in folder.iterdir() if child.name.isdecimal()), key=int)
        yield _source(listed, names, lambda name: _arrow_columns(folder / name, storage, shapes or {}))
    elif storage == "hdf5":
        with hdf5.open_hdf5(folder / MAIN_FILE if folder else path) as file:
            # Before version 0.5, Minari kept its metadata in the file.
            known, listed = shapes or _shapes(file.attrs), listed or int(file.attrs.get("total_episodes", 0))
            yield _source(
                listed, hdf5.numbered(file, "episode"), lambda name: _hdf5_columns(file[name], known)
            )
    else:
        raise FormatError(f"its data_format is {storage!r}, not hdf5, arrow or parquet")


def _read_metadata(path: Path) -> tuple[str, int, Shapes]:
    """The storage format, the number of episodes and the shapes of the spaces."""
    try:
        metadata = json.loads(path.read_bytes())
        return metadata.get("data_format", "hdf5"), int(metadata.get("total_episodes", 0)), _shapes(metadata)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise FormatError(
            f"{path.name}, or a space in it, is not JSON as Minari writes it: {error}"
        ) from error


def _source(listed: int, names: list[str], read: Callable[[str], dict[KeyPath, Column]]) -> Source:
    if len(names) < listed:
        raise FormatError(f"it holds {len(names)} of the {listed} episodes that it lists")
    return Source([partial(_episode, name, read) for name in names], episodic=True)


def _episode(name: str, read: Callable[[str], dict[KeyPath, Column]]) -> Table:
    columns = read(name)
    if ("rewards",) not in columns:
        raise FormatError(f"{name} has no rewards, which every episode of Minari's has")
    steps = columns["rewards",].rows
    for key, column in columns.items():
        if key[0] == "infos" and column.rows == steps + 1:  # the first came with the reset, not with a step
            columns[key] = column.between(1, steps + 1)
    if ("infos", "has_next") in columns:  # written by our own export
        columns["has_next",] = columns.pop(("infos", "has_next"))
    return Table(name, columns)


def _shapes(metadata: Any) -> Shapes:
    """The shape of each array among the observations and actions."""

    def visit(space: dict[str, Any], key: KeyPath) -> Shapes:
        check_size(0, len(key))
        parts = space.get("subspaces")
        if parts is None:
            size = space.get("n", ()) if space["type"] == "MultiBinary" else np.shape(space.get("nvec", 0))
            return {key: tuple(np.atleast_1d(space.get("shape", size)).tolist())}
        named = parts if isinstance(parts, dict) else {str(i): part for i, part in enumerate(parts)}
        return {k: shape for name, part in named.items() for k, shape in visit(part, (*key, name)).items()}

    shapes: Shapes = {}
    for name in ("observation", "action"):
        if f"{name}_space" in metadata:
            shapes |= visit(json.loads(metadata[f"{name}_space"]), (f"{name}s",))
    return shapes


def _hdf5_columns(episode: Any, shapes: Shapes) -> dict[KeyPath, Column]:
    # A tuple's parts are "0", "1" and so on, as in Minari's Arrow files and in what the recorder stores.
    stored = hdf5.columns_of(episode).items()
    columns = {tuple(part.removeprefix(TUPLE_PREFIX) for part in key): column for key, column in stored}
    for key, shape in shapes.items():
        column = columns.get(key)
        # JPEG bytes are of variable length, or a matrix when every frame happens to take as many.
        if column and len(shape) > 1 and len(column.shape) <= 2 and column.dtype in (np.uint8, object):
            columns[key] = pictures.decoded(column, shape)
    return columns


def _arrow_columns(folder: Path, storage: str, shapes: Shapes) -> dict[KeyPath, Column]:
    pyarrow = require("pyarrow", "minari")
    names = [name for name in os.listdir(folder) if name.endswith(f".{storage}") and name[0] not in "._"]
    if len(names) != 1:
        raise FormatError(f"episode {folder.name} has {len(names)} {storage} files, not one")
    schema, count, batches = (_open_arrow if storage == "arrow" else _open_parquet)(folder / names[0])

    def blocks(key: KeyPath, shape: tuple[int, ...], rows: int) -> Iterator[np.ndarray]:
        for batch in batches(key, rows):
            values = batch.column(key[0])
            for name in key[1:]:
                values = values.field(name)
            if pyarrow.types.is_fixed_size_list(values.type):
                values = values.flatten()
            yield values.to_numpy(zero_copy_only=False).reshape(len(batch), *shape)

    columns: dict[KeyPath, Column] = {}
    pending: list[tuple[KeyPath, Any]] = [((field.name,), field) for field in schema]
    for key, field in pending:
        check_size(len(pending), len(key))
        kind = field.type
        if pyarrow.types.is_struct(kind):
            pending.extend(((*key, part.name), part) for part in kind)
            continue
        shape: tuple[int, ...] = ()
        if pyarrow.types.is_fixed_size_list(kind):
            noted = (field.metadata or {}).get(b"shape", b"%d" % kind.list_size)
            shape = shapes.get(key, tuple(int(size) for size in noted.split(b",") if size))
            if math.prod(shape) != kind.list_size:
                raise FormatError(f"{label(key)!r} has {kind.list_size} values a step, not the shape {shape}")
            kind = kind.value_type
        column = Column((count, *shape), _dtype_of(kind), partial(blocks, key, shape))
        if pyarrow.types.is_binary(kind) and len(shapes.get(key, ())) > 1:
            column = pictures.decoded(column, shapes[key])
        padded = key[0] not in ("observations", "infos")
        columns[key] = column.between(0, count - 1) if padded else column
    return columns


@lru_cache  # it is asked for each column of each episode
def _dtype_of(kind: Any) -> np.dtype[Any]:
    pyarrow = require("pyarrow", "minari")
    if arrow.is_number(kind):
        return pyarrow.array([], kind).to_numpy(zero_copy_only=False).dtype
    return TEXT if pyarrow.types.is_string(kind) else np.dtype(object)


def _open_arrow(path: Path) -> tuple[Any, int, Callable[[KeyPath, int], Any]]:
    pyarrow = require("pyarrow", "minari")
    with pyarrow.memory_map(str(path)) as file:
        table = pyarrow.ipc.open_file(file).read_all()
    table.validate(full=True)  # offsets come from the file
    return table.schema, table.num_rows, lambda _, rows: table.to_batches(rows)


def _open_parquet(path: Path) -> tuple[Any, int, Callable[[KeyPath, int], Any]]:
    file = arrow.open_parquet(path)

    def batches(key: KeyPath, rows: int) -> Any:
        # Decoding takes several times the memory of its result.
        return file.iter_batches(max(1, rows // 4), columns=[".".join(key)], use_threads=False)

    return file.schema_arrow, file.metadata.num_rows, batches
