"""`import_dataset`: other people's datasets into a new buffer."""

import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.arguments import check_flag, check_whole
from diskreplay.destination import StrPath, staged
from diskreplay.errors import FormatError, InvalidInputError, NotABufferError
from diskreplay.nested import KeyPath, label, unflatten
from diskreplay.progress import Progress, silent
from diskreplay.storage.codecs import Choice, as_codec

from ..annotations import give_labels
from ..columns import BLOCK_BYTES, TEXT, Rows, naming, row_count
from ..keys import KeyMap
from ..transfer import Transfer, new_buffer
from ..transitions import HAS_NEXT, REWARD
from .adjusting import Adjustments
from .layouts import LAYOUTS
from .reading import TableReader
from .recognising import recognise

# For each value of `boundaries`, the flags that end nothing and are kept as plain fields.
_PLAIN_FLAGS = {
    None: (),
    "flags": (),
    "timeouts": ("terminated", "done"),
    "none": ("terminated", "truncated", "done"),
}
_SMALL_BLOCKS = 16  # more than this many to BLOCK_BYTES are joined, since each `extend` has a fixed cost


def import_dataset(
    source: StrPath,
    destination: StrPath,
    *,
    format: str | None = None,
    keys: Mapping[str, str] | None = None,
    drop: Iterable[str] = (),
    episodes: slice | Sequence[int] | None = None,
    boundaries: str | None = None,
    max_episode_steps: int | None = None,
    float32: bool = False,
    cast: Mapping[str, Any] | None = None,
    resize: int | tuple[int, int] | None = None,
    compress: Choice = None,
    frame_stack: Any = None,
    skip_damaged: bool = False,
    allow_pickle: bool = False,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Transfer:
    """Stream a dataset into a new buffer, which appears only once it is whole.

    Args:
        source: The dataset's file or folder.
        destination: The new buffer's folder.
        format: One of the layouts in docs/datasets.md. By default it is recognised from the contents.
        keys: The source's key for each of some fields, such as `{"obs/image": "img"}`.
        drop: Keys of the source to leave out.
        episodes: The episodes to keep, as a slice or a list of indices.
        boundaries: For a flat table, which flags end an episode: "flags", "timeouts" or "none".
        max_episode_steps: For a flat table without timeouts, the step limit, or 0 for none.
        float32: Round float64 arrays to float32.
        cast: A dtype for each of some fields, which must hold their values exactly.
        resize: The (height, width) that every image gets.
        compress: As for `ReplayBuffer`. By default LeRobot's videos and JPEG images are stored as JPEG, and
            all else raw. With "none", everything is raw.
        frame_stack: As for `ReplayBuffer`.
        skip_damaged: Leave out episodes whose files are damaged or missing, and note each.
        allow_pickle: Admit a Stable-Baselines3 pickle, whose code then runs.
        overwrite: Replace an earlier result at `destination`.
        progress: Called with the steps done and an estimate of the total.

    Returns:
        What was written, with notes on whatever was left out or changed.

    Raises:
        InvalidInputError: An argument is wrong, or the contents can be read in two ways. The message names
            the option that settles it.
        FormatError: The source is damaged or in no known format.
        AlreadyExistsError: The destination exists.
    """
    path = Path(source).expanduser()
    if format is not None and (format := format.lower()) not in LAYOUTS:
        raise InvalidInputError(f"format is {format!r}, not one of {', '.join(LAYOUTS)}")
    if boundaries not in _PLAIN_FLAGS:
        raise InvalidInputError(f"boundaries is {boundaries!r}, not one of flags, timeouts, none")
    limit = None if max_episode_steps is None else check_whole("max_episode_steps", max_episode_steps)
    float32, skip_damaged = check_flag("float32", float32), check_flag("skip_damaged", skip_damaged)
    allow_pickle, overwrite = check_flag("allow_pickle", allow_pickle), check_flag("overwrite", overwrite)
    episodes = episodes if episodes is None or isinstance(episodes, slice) else list(episodes)
    adjustments = Adjustments.checked(cast or {}, resize, compress, bool(frame_stack))
    if not (path.is_file() or path.is_dir()):
        raise NotABufferError(f"there is no file or folder at {path}")
    blame = f"cannot import {path}"  # begins the message of every failure to read it
    with ExitStack() as stack:
        draft = stack.enter_context(staged(destination, overwrite=overwrite, sources=[path]))
        with naming(blame):
            name = format or recognise(path)
            layout = LAYOUTS[name]
            if name == "sb3" and not allow_pickle:
                raise InvalidInputError(
                    "it is a pickle, and loading one runs code: if you trust it, pass --allow-pickle"
                )
            if not layout.free_form and (boundaries or limit):
                raise InvalidInputError(
                    f"{name} marks its own episodes: --boundaries and --max-episode-steps do not apply"
                )
            dataset = stack.enter_context(layout.read(path))
            if skip_damaged and not dataset.fragile:
                raise InvalidInputError("--skip-damaged is for LeRobot, and for a folder of episodes")
        dropped = [drop] if isinstance(drop, str) else drop
        reader = TableReader(
            dataset,
            name,
            KeyMap(keys or {}, dropped, layout.plain + _PLAIN_FLAGS[boundaries], layout.not_obs),
            adjustments,
            boundaries,
            limit,
            float32,
            skip_damaged,
            maybe_ogbench=name == "npz" and format is None and boundaries is None and limit is None,
            room=math.inf if frame_stack or as_codec(compress) else shutil.disk_usage(draft.parent).free,
        )
        blocks = reader.blocks(episodes)
        steps, count = _write(reader, blocks, blame, draft, frame_stack, progress or silent)
    chosen_for_user = format is None and not (keys and "truncated" in keys)
    reading = [reader.layout.note] if reader.layout.note and chosen_for_user else []
    return Transfer(Path(destination), reader.name, steps, count, [*reading, *dataset.notes, *reader.notes])


def _write(
    reader: TableReader, blocks: Iterator[Rows], blame: str, draft: Path, frame_stack: Any, progress: Progress
) -> tuple[int, int]:
    """Fill the new buffer, reading one group of blocks ahead on a thread. Returns its steps and episodes."""

    def read_group() -> list[Rows]:
        with naming(blame):
            return _next_group(blocks, reader)

    group = read_group()
    if not group:
        raise FormatError(f"{blame}: " + "; ".join(["it holds no steps", *reader.notes][:3]))
    with naming(blame):
        metadata = reader.source.metadata({name: reader.plan[name] for name in reader.columns})
        buffer = new_buffer(
            draft, _declared(reader, group[0]), frame_stack, reader.adjustments.compress, metadata
        )
    unknown = 0
    with buffer, ThreadPoolExecutor(1) as thread:
        while group:
            following = thread.submit(read_group)
            for rows in group:
                with naming(blame):
                    buffer.extend(**unflatten(rows.items()))
                unknown += int((~rows[HAS_NEXT]).sum()) if HAS_NEXT in rows else 0
            progress(len(buffer), reader.estimate)
            group = following.result()
        kept = reader.kept or range(len(buffer.episodes))
        if (extra := len(buffer.episodes) - len(kept)) > 0:
            reader.notes[f"flags or gaps within its episodes split them, into {extra:,} more"] = None
            if reader.source.labels:
                reader.notes["left out the labels, since the episodes are no longer the same"] = None
        else:
            with naming(blame):
                labels = reader.source.labels
                give_labels(buffer, {new: labels[old] for new, old in enumerate(kept) if labels.get(old)})
        if unknown:
            reader.notes[f"{unknown:,} episodes have no final observation (has_next is False there)"] = None
        return len(buffer), len(buffer.episodes)


def _declared(reader: TableReader, first: Rows) -> dict[str, Any]:
    """The fields that a buffer would not infer from the first rows."""
    fields: dict[KeyPath, dr.Field] = {}
    if REWARD in first:
        fields[REWARD] = dr.Field(first[REWARD].shape[1:], first[REWARD].dtype)
    for name, column in reader.columns.items():
        if name in first and (column.codec or column.dtype == TEXT):
            fields[name] = dr.Field(column.shape[1:], column.dtype, codec=column.codec)
    encoded = [label(name) for name, field in fields.items() if field.codec and name[0] != "next_obs"]
    if encoded and reader.adjustments.compress is None:
        reader.notes[f"stored {', '.join(encoded)} as JPEG: --compress none or zstd keeps every pixel"] = None
    return unflatten(fields.items())


def _next_group(blocks: Iterator[Rows], reader: TableReader) -> list[Rows]:
    group, size = [], 0
    for rows in blocks:
        group.append(rows)
        step_bytes = sum(column.row_bytes for column in reader.columns.values())
        # Observations come twice, and tiny blocks weigh more than their bytes.
        size += 2048 + 2 * row_count(rows) * step_bytes
        if size >= BLOCK_BYTES:
            break
    if len(group) > _SMALL_BLOCKS:
        return [{key: np.concatenate([rows[key] for rows in group]) for key in group[0]}]
    return group
