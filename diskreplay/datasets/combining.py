"""`merge` and `filter_episodes`: new buffers made of other buffers' episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np

import diskreplay as dr
from diskreplay.destination import StrPath
from diskreplay.errors import InvalidInputError, NotEnoughDataError
from diskreplay.nested import KeyPath, flatten, label, unflatten
from diskreplay.progress import Progress, silent
from diskreplay.sampling.walking import Walk
from diskreplay.storage.codecs import Choice, as_codec, codec_for
from diskreplay.storage.schema import Field

from .annotations import give_labels
from .transfer import BufferLike, Transfer, new_buffer, path_of, write_from

_LABELS_AT_ONCE = 1024


def merge(
    sources: Iterable[BufferLike],
    destination: StrPath,
    *,
    compress: Choice = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> Transfer:
    """Copy every episode of the sources, in order and with its priorities and labels, into a new buffer.

    Args:
        sources: Buffers, or their folders, with the same fields.
        destination: The new buffer's folder.
        compress: As for `ReplayBuffer`, or "none" for raw. By default each field keeps its codec.
        overwrite: Replace an earlier result at `destination`.
        progress: Called with the steps done and the total.

    Returns:
        What was written. The metadata on which the sources agree is kept, and the notes name the rest.

    Raises:
        InvalidInputError: The sources' fields differ.
        NotEnoughDataError: They are empty.
        AlreadyExistsError: The destination exists.
    """
    if isinstance(sources, str | Path | dr.ReplayBuffer):
        raise InvalidInputError(f"sources must be a list of buffers, not {sources!r}")
    paths = [path_of(source) for source in sources]

    def write(draft: Path, *buffers: dr.ReplayBuffer) -> Transfer:
        filled = [(path, buffer) for path, buffer in zip(paths, buffers, strict=True) if len(buffer)]
        if not filled:
            raise NotEnoughDataError("there are no steps to merge")
        for other in filled[1:]:
            _check_same_fields(filled[0], other)
        parts = [(buffer, None) for _, buffer in filled]
        return _copy(parts, draft, Path(destination), compress, progress or silent)

    return write_from(paths, destination, write, overwrite=overwrite)


def filter_episodes(
    source: BufferLike,
    destination: StrPath,
    *,
    compress: Choice = None,
    overwrite: bool = False,
    progress: Progress | None = None,
    **conditions: Any,
) -> Transfer:
    """Copy the episodes that meet every condition, with their priorities and labels, into a new buffer.

    The conditions and their errors are those of `find_episodes`: `episodes`, `min_return`, `max_return`,
    `min_length`, `max_length`, `ending`, `env`, `task`, `label` and `where`. The other arguments and the
    result are as for `merge`. Raises NotEnoughDataError if no episode meets them.
    """
    path = path_of(source)

    def write(draft: Path, buffer: dr.ReplayBuffer) -> Transfer:
        if not len(buffer):
            raise NotEnoughDataError(f"{path} is empty")
        chosen = dr.find_episodes(buffer, **conditions)
        if not len(chosen):
            table = dr.episode_table(buffer)
            found = f"lengths from {table['length'].min()} to {table['length'].max()}"
            if dr.has_returns(buffer):
                found += f" and returns from {table['return'].min():g} to {table['return'].max():g}"
            raise NotEnoughDataError(
                f"no episode meets the conditions: the {len(table)} in {path} have {found}"
            )
        return _copy([(buffer, chosen)], draft, Path(destination), compress, progress or silent)

    return write_from([path], destination, write, overwrite=overwrite)


def _check_same_fields(first: tuple[Path, dr.ReplayBuffer], other: tuple[Path, dr.ReplayBuffer]) -> None:
    def described(buffer: dr.ReplayBuffer) -> dict[str, str]:
        fields = flatten(buffer.fields).items()
        return {label(key): f"{f.dtype_name} {f.shape}" for key, f in fields if key != ("has_next",)}

    expected, found = described(first[1]), described(other[1])
    for name in expected | found:
        if expected.get(name) != found.get(name):
            raise InvalidInputError(
                f"the field {name!r} is {expected.get(name, 'missing')} in {first[0]} "
                f"but {found.get(name, 'missing')} in {other[0]}"
            )


def _copy(
    parts: Sequence[tuple[dr.ReplayBuffer, np.ndarray | None]],
    draft: Path,
    destination: Path,
    compress: Choice,
    progress: Progress,
) -> Transfer:
    """With each buffer come the ascending indices of the episodes to copy, or None for all."""
    buffers, notes = [buffer for buffer, _ in parts], list[str]()
    frame_stack = buffers[0].frame_stack
    if any(buffer.frame_stack != frame_stack for buffer in buffers):
        frame_stack = None
        notes.append("the sources' frame stacks differ: stacks are stored whole")
    fields, encoded = _fields_of_copy(buffers, compress, notes)
    # Steps without a priority get the largest, as new steps do.
    default = max((buffer.max_priority for buffer in buffers if buffer.has_priorities), default=None)
    total = sum(len(buffer) if chosen is None else _count_steps(buffer, chosen) for buffer, chosen in parts)
    with new_buffer(draft, fields, frame_stack, compress, _common_metadata(buffers, notes)) as copy:
        for buffer, chosen in parts:
            stored, has_priorities, first = buffer.fields, buffer.has_priorities, len(copy.episodes)
            for batch in buffer.scan(order="episode", episodes=chosen, encoded=encoded):
                values = {name: value for name, value in batch.items() if name in stored}
                if "has_next" in fields:
                    values.setdefault("has_next", np.ones(len(batch["id"]), bool))
                priority = buffer.priorities(batch["id"]) if has_priorities else default
                copy.extend(**values, episode_end=batch["episode_end"], priority=priority)
                progress(len(copy), total)
            for part in batched(buffer.episodes._each_labelled(), _LABELS_AT_ONCE, strict=False):
                indices = np.array([index for index, _, _ in part], np.int64)
                places = indices if chosen is None else _places_in(chosen, indices)
                pairs = zip(places.tolist(), part, strict=True)
                give_labels(copy, {first + place: labels for place, (*_, labels) in pairs if place >= 0})
        return Transfer(destination, "diskreplay", len(copy), len(copy.episodes), notes)


def _places_in(chosen: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Where each index is among the chosen ones, or -1."""
    places = np.searchsorted(chosen, indices)
    return np.where(chosen.take(places, mode="clip") == indices, places, -1)


def _count_steps(buffer: dr.ReplayBuffer, chosen: np.ndarray) -> int:
    lengths = (
        group.table["length"][_places_in(chosen, group.indices) >= 0] for group in Walk(buffer.episodes)
    )
    return int(sum(each.sum() for each in lengths))


def _fields_of_copy(
    buffers: list[dr.ReplayBuffer], compress: Choice, notes: list[str]
) -> tuple[dict[str, Any], bool]:
    """The copy's fields, and whether JPEG images pass into it as they are, and so lose nothing more."""
    each = [flatten(buffer.fields) for buffer in buffers]
    fields: dict[KeyPath, Field] = {}
    for own in reversed(each):
        fields |= {key: field for key, field in own.items() if key[0] != "next_obs"}
    lossy = [{key: f.codec for key, f in own.items() if codec_for(f.codec).is_lossy} for own in each]
    encoded = all(
        codecs.keys() == lossy[0].keys()
        and buffer.frame_stack == buffers[0].frame_stack
        and (compress is None or set(codecs.values()) == {as_codec(compress)})
        for buffer, codecs in zip(buffers, lossy, strict=True)
    )
    for key, field in fields.items():
        if compress is not None:
            # JPEG is only for images, so the other fields keep their codecs.
            covered = not codec_for(compress).is_lossy or (field.dtype == np.uint8 and len(field.shape) > 1)
            keeps = not covered or (encoded and key in lossy[0])
        else:
            keeps = encoded or key not in lossy[0]
        fields[key] = field if keeps else replace(field, codec=None)
    if any(lossy) and not encoded and compress is None:
        notes.append("the sources store their images differently, so JPEG was decoded: see --compress")
    elif any(lossy) and not encoded and codec_for(compress).is_lossy:
        notes.append("images that were JPEG already were encoded again, which loses a little more")
    return unflatten(fields.items()), encoded


def _common_metadata(buffers: list[dr.ReplayBuffer], notes: list[str]) -> dict[str, Any]:
    first, *others = each = [buffer.metadata for buffer in buffers]
    common = {key: value for key, value in first.items() if all(key in o and o[key] == value for o in others)}
    if differing := sorted({key for metadata in each for key in metadata} - common.keys()):
        notes.append(f"left out the metadata in which the sources differ: {', '.join(differing)}")
    return common
