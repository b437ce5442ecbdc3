"""A buffer's steps as arrays of a fixed shape and an ordinary dtype, which is all that datasets hold."""

from collections.abc import Iterable, Iterator

import numpy as np

import diskreplay as dr
from diskreplay.errors import InvalidInputError
from diskreplay.nested import KeyPath, flatten, label
from diskreplay.progress import Progress

from ..columns import BLOCK_BYTES, Rows, row_count
from ..keys import as_obs
from ..transitions import EPISODE_END


def plain_blocks(buffer: dr.ReplayBuffer, notes: list[str], progress: Progress) -> Iterator[Rows]:
    """The stored fields and `episode_end`, episode after episode. Text stays an array of objects."""
    stored, done = buffer.fields, 0
    fields, longest = flatten(stored), _longest(buffer)
    widened = [key for key, field in fields.items() if field.dtype.name == "bfloat16"]
    notes.extend(f"{label(key)} is written as float32, which holds every bfloat16" for key in widened)
    notes.extend(
        f"{label(key)} is written as its values, padded with zeros to {size}, and their length"
        for key, size in longest.items()
    )
    padded_bytes = sum(size * fields[key].nbytes for key, size in longest.items())
    for batch in buffer.scan(order="episode"):
        whole = flatten({name: value for name, value in batch.items() if name in stored})
        whole[EPISODE_END] = batch["episode_end"]
        step = max(1, BLOCK_BYTES // padded_bytes) if longest else row_count(whole)
        for start in range(0, row_count(whole), step):
            rows = {key: array[start : start + step] for key, array in whole.items()}
            for key, size in longest.items():
                values = rows[(*key, "values")]
                padded = np.zeros((len(values), size, *values.shape[2:]), values.dtype)
                padded[:, : values.shape[1]] = values
                rows[(*key, "values")] = padded
            for key in widened:
                array_key = (*key, "values") if key in longest else key
                rows[array_key] = rows[array_key].astype(np.float32)
            yield rows
        done += row_count(whole)
        progress(done, len(buffer))


def _longest(buffer: dr.ReplayBuffer) -> dict[KeyPath, int]:
    """For each field whose length varies. An observation and its successor must get the same."""
    varying = [key for key, field in flatten(buffer.fields).items() if field.is_varying]
    longest = dict.fromkeys(map(as_obs, varying), 1)
    if varying:
        for batch in map(flatten, buffer.scan(fields=list(map(label, varying)))):
            for key in varying:
                longest[as_obs(key)] = max(longest[as_obs(key)], int(batch[(*key, "length")].max()))
    return {key: longest[as_obs(key)] for key in varying}


def without_nul(blocks: Iterable[Rows], format: str) -> Iterator[Rows]:
    """For formats that take the character NUL for the end of a text."""
    for rows in blocks:
        for key, array in rows.items():
            if array.dtype.hasobject and any("\0" in text for text in set(array.tolist())):
                raise InvalidInputError(
                    f"{label(key)} has a text with a NUL, which {format} cannot hold: use zarr"
                )
        yield rows
