"""One value for each episode, taken from a stored field, and conditions on such values and on labels."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInputError
from diskreplay.nested import Batch, KeyPath, label, select_leaves
from diskreplay.statistics.distribution import as_real
from diskreplay.statistics.fields import item_shape, real_values
from diskreplay.storage.schema import Field

from .wording import typed_value

_FOLDS = {"sum": np.add, "min": np.minimum, "max": np.maximum}
_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "<=": operator.le,
    ">=": operator.ge,
    "!=": operator.ne,
    "==": operator.eq,
    "=": operator.eq,
    "<": operator.lt,
    ">": operator.gt,
}
_COMPARISON = rf"\s*(?:({'|'.join(_OPERATORS)})\s*(.*))?"


@dataclass(frozen=True)
class Measure:
    """An episode's first, last, smallest, largest or summed value of a field, or of one `item` of it."""

    kind: str
    path: KeyPath
    field: Field
    item: int | None = None

    @property
    def subject(self) -> str:
        return label(self.path) + ("" if self.item is None else f"[{self.item}]")

    def __str__(self) -> str:
        return f"{self.kind}({self.subject})"

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.field.is_text else np.float64)

    def update(self, results: np.ndarray, seen: np.ndarray, piece: Batch, places: np.ndarray) -> None:
        """Take in a piece whose rows belong, in order, to the episodes at `places` of `results`.

        `seen` marks the episodes that have had a value, and is kept up to date.
        """
        values, rows = real_values(piece, self.path)
        if not len(rows):
            return
        values = as_real(values).reshape(len(rows), -1)
        values = values if self.item is None else values[:, [self.item]]
        places = places[rows]
        starts = np.flatnonzero(np.diff(places, prepend=-1) != 0)
        episodes = places[starts]
        earlier = results[episodes]
        if self.kind == "last":
            found = joined = values[np.append(starts[1:], len(rows)) - 1, 0]
        elif self.kind == "first":
            found, joined = values[starts, 0], earlier
        else:
            fold = _FOLDS[self.kind]
            with np.errstate(over="ignore", invalid="ignore"):
                found = fold.reduceat(fold.reduce(values, axis=1, dtype=np.float64), starts)
                joined = fold(earlier, found)
        results[episodes] = np.where(seen[episodes], joined, found)
        seen[episodes] = True


@dataclass(frozen=True)
class FieldCondition:
    """A comparison of a measure, such as `max(success) > 0`."""

    measure: Measure
    symbol: str
    value: float | str

    @classmethod
    def parse(cls, text: str, fields: Mapping[str, Any]) -> FieldCondition:
        match = re.fullmatch(rf"\s*(first|last|min|max|sum)\((.+?)(?:\[(\d{{1,9}})\])?\){_COMPARISON}", text)
        if not match:
            raise InvalidInputError(
                f"got the condition {text!r}, expected first, last, min, max or sum of a field and a "
                "comparison, such as 'max(success) > 0' or 'last(obs/state[2]) <= 0.5'"
            )
        kind, name, item, symbol, value = match.groups()
        measure = _checked_measure(kind, name, None if item is None else int(item), fields)
        if measure.field.is_text:
            if kind not in ("first", "last") or symbol not in ("=", "==", "!="):
                raise InvalidInputError(f"{name} is text: expected first({name}) or last({name}), = or !=")
            return cls(measure, symbol, value)
        try:
            number = float({"true": 1, "false": 0}.get(value.strip().lower(), value)) if symbol else 0.0
        except ValueError:
            raise InvalidInputError(f"{text!r}: got {value!r}, expected a number, true or false") from None
        return cls(measure, symbol or ">", number)

    def __str__(self) -> str:
        return f"{self.measure} {self.symbol} {self.value:{'' if isinstance(self.value, str) else 'g'}}"

    def holds(self, values: np.ndarray) -> np.ndarray:
        """Numbers are compared in the field's precision, so that 0.1 equals a float32's 0.1."""
        if isinstance(self.value, str):
            return _OPERATORS[self.symbol](values, np.array(self.value, object))
        stored = np.dtype(self.measure.field.dtype)
        dtype = np.dtype(np.float64) if stored.kind in "biuc" else stored
        if self.measure.kind == "sum" and dtype.itemsize < 4:  # a sum outgrows the narrowest floats
            dtype = np.dtype(np.float32)
        with np.errstate(over="ignore", invalid="ignore"):
            return _OPERATORS[self.symbol](values.astype(dtype), np.array(self.value).astype(dtype))


def _checked_measure(kind: str, name: str, item: int | None, fields: Mapping[str, Any]) -> Measure:
    leaves = select_leaves(fields, name)
    if len(leaves) > 1:
        raise InvalidInputError(f"{name} is a dict: name one of {', '.join(map(label, leaves))}")
    [(path, field)] = leaves.items()
    size = int(np.prod(item_shape(field)))
    if (item or 0) >= size or (item is None and size > 1 and kind not in _FOLDS):
        raise InvalidInputError(
            f"{name} has shape {field.shape}: choose a number, from {kind}({name}[0]) to [{size - 1}]"
        )
    return Measure(kind, path, field, item)


@dataclass(frozen=True)
class LabelCondition:
    """A comparison of a label, such as `quality >= 3`. A bare name asks whether the label is true."""

    name: str
    symbol: str | None
    text: str
    value: Any  # what the text stands for

    @classmethod
    def parse(cls, text: str) -> LabelCondition:
        match = re.fullmatch(rf"\s*([^<>=]+?){_COMPARISON}", text, re.DOTALL)
        if not match:
            raise InvalidInputError(f"label: got {text!r}, expected such as 'success' or 'quality >= 3'")
        return cls(match[1], match[2], match[3] or "", typed_value(match[3] or ""))

    def holds(self, labels: Mapping[str, Any]) -> bool:
        """A label that the episode lacks is null."""
        stored, value = labels.get(self.name), self.value
        if self.symbol is None:
            return bool(stored)
        if isinstance(stored, str) and not isinstance(value, str) and value is not None:
            value = self.text  # the text "7" is typed as the number is
        try:
            return bool(_OPERATORS[self.symbol](stored, value))
        except TypeError:  # values of different kinds have no order
            return False
