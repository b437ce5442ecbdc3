"""Storing the `info` dicts that `compute_reward` is given, without a pickle.

The numbers and arrays of the first step's `info` get a field each. Whatever a step has beyond or instead of
those goes into one text field, as JSON.
"""

import json
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from diskreplay import Field
from diskreplay.errors import InvalidInputError

Info = Mapping[str, Any]

REST = "(other entries)"
_ARRAY = "(array)"
# Stable-Baselines3's wrappers add these to an episode's last info only.
_ENDING_KEYS = {"terminal_observation", "episode", "TimeLimit.truncated"}


def fields_for(info: Info) -> dict[str, Field]:
    """The fields for a buffer whose first `info` is this one."""
    numbers = {
        key: np.asarray(value)
        for key, value in info.items()
        if key and isinstance(key, str) and key not in _ENDING_KEYS and _is_numeric(value)
    }
    return {key: Field(array.shape, array.dtype) for key, array in numbers.items()} | {REST: Field((), str)}


def _is_numeric(value: Any) -> bool:
    is_plain = isinstance(value, int | float | np.generic | np.ndarray)
    return is_plain and np.asarray(value).dtype.kind in "biuf" and np.size(value) > 0


def named_columns(infos: Sequence[Info], keys: Sequence[str]) -> dict[str, np.ndarray]:
    """Only these entries, which each step must have."""
    try:
        return {key: np.array([info[key] for info in infos]) for key in keys}
    except KeyError as error:
        raise InvalidInputError(
            f"this step's info lacks {error}, which is stored with every step. "
            "Name the entries that compute_reward needs in info_keys."
        ) from None


def whole_columns(infos: Sequence[Info], fields: Mapping[str, Field]) -> dict[str, Any]:
    """Everything but `terminal_observation`, which is the step's `next_obs`."""
    columns = {key: np.zeros((len(infos), *field.shape), field.dtype) for key, field in fields.items()}
    for row, info in enumerate(infos):
        held = {key for key in fields.keys() & info.keys() if _fits(info[key], fields[key])}
        for key in held:
            columns[key][row] = info[key]
        others = {key: value for key, value in info.items() if key not in {*held, "terminal_observation"}}
        unused = [key for key in fields if key not in held and key != REST]
        columns[REST][row] = _as_json(others, unused)
    return columns


def _fits(value: Any, field: Field) -> bool:
    return _is_numeric(value) and (np.shape(value), np.asarray(value).dtype) == (field.shape, field.dtype)


def _as_json(others: dict[Any, Any], unused: list[str]) -> str:
    entries = []
    for key, value in others.items():
        try:
            if isinstance(key, tuple):  # JSON would give it back as a list, which cannot be a key
                raise TypeError
            entries.append(json.dumps([key, value], default=_encode_array))
        except TypeError, ValueError:
            message = f"info[{key!r}], a {type(value).__name__}, cannot be stored for compute_reward"
            warnings.warn(message, stacklevel=1)
    return f"[[{','.join(entries)}],{json.dumps(unused)}]"


def _encode_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.kind not in "biuf":
        raise TypeError
    return {_ARRAY: [value.dtype.name, value.shape, value.ravel().tolist()]}


def _decode_array(entry: dict[str, Any]) -> Any:
    if _ARRAY not in entry:
        return entry
    dtype, shape, values = entry[_ARRAY]
    return np.array(values, Field((), dtype).dtype).reshape(shape)[()]


_DECODER = json.JSONDecoder(object_hook=_decode_array)


def as_dicts(columns: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """The `info` of each row of a batch."""
    infos = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if REST in columns:
        for info in infos:
            others, unused = _DECODER.decode(info.pop(REST))
            for key in unused:
                del info[key]
            info.update(others)
    return infos
