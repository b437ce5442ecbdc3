"""Creating a buffer, and holding what an open asks for against what is stored."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from diskreplay.errors import AlreadyExistsError, InvalidInputError
from diskreplay.nested import KeyPath, label
from diskreplay.system import files

from .codecs import Choice
from .format import manifest, ownership
from .format.arrays import METADATA, describe_group
from .format.json_values import merged_metadata
from .format.records import MAX_LOGS
from .format.settings import Manifest
from .format.state import State, create_log, cursor_folder
from .schema import Field, FrameStack, Schema, compressed, earlier_run


@dataclass(frozen=True)
class Requested:
    """The stored settings that an open names. None leaves one as it is."""

    capacity: int | None
    fields: dict[KeyPath, Field]
    frame_stack: FrameStack | None
    shard_bytes: int | None
    compress: Choice = None
    metadata: dict[str, Any] | None = None


def create(root: Path, requested: Requested, *, exclusive: bool) -> None:
    """Create a buffer, unless there is one already."""
    if manifest.is_vacant(root):
        files.make_folder(root)
        files.subfolder(root, manifest.CONTROL).mkdir(exist_ok=True)
        with manifest.setting_up(root):
            if manifest.is_vacant(root):
                settings = Manifest(
                    requested.capacity,
                    requested.frame_stack,
                    requested.shard_bytes,
                    requested.fields,
                    requested.compress,
                    metadata=requested.metadata or {},
                )
                for folder in (root / manifest.CONTROL, root):
                    files.sync_folder(folder)  # the lock's file marks all that follows as ours to redo
                manifest.create_control(root)
                describe_group(files.subfolder(root, settings.data))
                create_log(settings.log_folder(root, 0), State())
                files.sync_tree(root)
                manifest.write(root, settings)
                return
    manifest.read(root)
    if exclusive:
        raise AlreadyExistsError(f"{root} holds a buffer already, and mode='x' only creates")


def check_requested(root: Path, settings: Manifest, requested: Requested) -> None:
    merged_metadata(root, settings.metadata, requested.metadata or {})
    schema = settings.schema
    if schema is None:
        return
    for path, field in requested.fields.items():
        stored = schema.fields.get(path) or settings.added.get(path)
        fits = stored is not None and field in (stored, replace(stored, codec=None))
        if not fits and (path[0] != "next_obs" or "next_obs" in schema.names):
            raise InvalidInputError(
                f"fields: got {field} for {label(path)}, expected {stored or 'none'}. {earlier_run(root)}"
            )
    if requested.frame_stack and not _allows(requested.frame_stack, schema):
        raise InvalidInputError(
            f"frame_stack: got {requested.frame_stack}, expected {settings.frame_stack}. {earlier_run(root)}"
        )
    if requested.compress and (
        settings.compress not in (None, requested.compress)
        or compressed(schema, requested.compress).fields != schema.fields
    ):
        raise InvalidInputError(
            f"compress: got {requested.compress}, but {root} was created with {settings.compress}: "
            "leave compress out, or make a copy with `diskreplay merge --compress`"
        )


def _allows(stack: FrameStack, schema: Schema) -> bool:
    """Whether these are the stored stacks. Of those that are only guessed, a first write drops some."""
    stored, wanted = (
        {leaf for leaf in each.leaves if leaf.depth > 1} for each in (schema, Schema(schema.fields, stack))
    )
    return stored == wanted or (bool(stored) and stored < wanted and not stack.is_explicit)


def register_writer(root: Path, name: str | None) -> int:
    """The index of a writer's log, which is created if the name is new."""
    with manifest.changing(root) as settings:
        # It gets bytes of its own now, since a map would keep showing the old file.
        os.close(files.open_to_overwrite(manifest.revision_path(root))[0])
        if name not in settings.writers:
            if len(settings.writers) == MAX_LOGS:
                raise InvalidInputError(
                    f"writer: {root} has {MAX_LOGS - 1} names already; reuse those of dead writers"
                )
            folder = files.subfolder(root, settings.data) / f"log-{len(settings.writers)}"
            ownership.check_free_group(folder)
            create_log(folder, State())  # over whatever an interrupted registration left
            files.sync_tree(cursor_folder(folder))
            files.sync_file(folder / METADATA)
            files.sync_folder(folder)
            files.sync_folder(folder.parent)
            settings.writers.append(name)
    return settings.writers.index(name)
