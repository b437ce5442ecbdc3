"""What a caller asks a batch to hold: `fields`, `offsets`, `fill` and `goals`, checked against the schema."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from diskreplay.errors import InvalidInputError
from diskreplay.nested import Batch, KeyPath, label, leaf_at, map_leaves, unflatten
from diskreplay.sampling.eligibility import ANY_ROW, NEXT_ALWAYS, NEXT_UNLESS_TERMINAL
from diskreplay.storage.format.records import MAX_INT32
from diskreplay.storage.schema import Schema

from .goals import STRATEGIES, GoalChooser, Strategy, check_strategy
from .layout import Layout
from .reading import Reader
from .windows import Window

Fields = Iterable[str] | None
Offsets = Mapping[str, Any] | None
Fill = Literal["edge", "zeros"]
Goals = Mapping[str, Strategy] | None

MAX_OFFSETS = 1 << 20
_COLUMNS = ("id", "discount", "weight", "relabeled", "mask", "is_first")


class Wanted(NamedTuple):
    """A drawing call's arguments, as they came. `fields` has been through `as_names`."""

    fields: tuple[str, ...] | None = None
    offsets: Offsets = None
    fill: Fill = "edge"
    goals: Goals = None

    def key(self) -> Hashable:
        """Equal for equal arguments, so that they are checked once."""
        return self.fields, _frozen(self.offsets), str(self.fill), _frozen(self.goals)


def _frozen(value: Any) -> Hashable:
    if value is None or type(value) in (range, str, float):
        return value
    if type(value) in (list, tuple) and set(map(type, value)) == {int}:
        return tuple(value)
    if type(value) is dict or isinstance(value, Mapping):
        return (*value, None, *map(_frozen, value.values()))
    array = np.asarray(value, None if hasattr(value, "dtype") else object)
    return str(array.dtype), array.shape, repr(array.tolist()) if array.dtype.hasobject else array.tobytes()


def as_names(fields: Fields) -> tuple[str, ...] | None:
    if fields is None:
        return None
    names: tuple[Any, ...] = (
        tuple(fields) if hasattr(fields, "__iter__") and not isinstance(fields, str) else (fields,)
    )
    for name in names:
        if not isinstance(name, str):
            raise InvalidInputError(f"fields: got {name!r:.80}, expected a name such as 'obs' or 'obs/state'")
    return names


def _names_of(path: KeyPath) -> list[str]:
    """The names that cover a leaf, from its own to its field's: `obs/image`, then `obs`."""
    return [label(path[:length]) for length in range(len(path), 0, -1)]


def select(schema: Schema, fields: Fields, columns: Iterable[str] = ()) -> tuple[KeyPath, ...]:
    """The leaves that a caller names. Naming a batch's own column, or one of `columns`, is harmless."""
    if (names := as_names(fields)) is None:
        return tuple(schema.fields)
    wanted, known = set(names), {name for path in schema.fields for name in _names_of(path)}
    if unknown := wanted - known - {*_COLUMNS, *columns}:
        raise InvalidInputError(f"fields: got {sorted(unknown)}, expected some of {sorted(known)!s:.2000}")
    return tuple(path for path in schema.fields if wanted.intersection(_names_of(path)))


def _check_mapping(name: str, value: Any, example: str) -> Mapping[str, Any]:
    if value is not None and not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise InvalidInputError(f"{name}: got {value!r:.80}, expected a dict such as {example}")
    return value or {}


def _check_offsets(name: str, offsets: Any) -> tuple[int, ...]:
    try:
        array = np.asarray(offsets if 0 < len(offsets) <= MAX_OFFSETS else None)
    except TypeError, ValueError, OverflowError:
        array = np.asarray(None)
    if array.ndim != 1 or array.dtype.kind not in "iu" or np.abs(array.astype(float)).max() > MAX_INT32:
        raise InvalidInputError(
            f"offsets[{name!r}]: got {offsets!r:.80}, expected 1 to {MAX_OFFSETS} whole numbers of steps, "
            "such as [-1, 0] or range(16)"
        )
    return tuple(array.tolist())


@dataclass
class Timed:
    """Leaves that are read together at the same offsets, and the names under which they were asked for."""

    window: Window
    is_relabeled: bool
    paths: tuple[KeyPath, ...]
    names: tuple[str, ...]
    plain: Layout | None = None  # set where one gather reads them


class Contents:
    """`relabeled` has the fields that hindsight can change, if it applies."""

    def __init__(self, reader: Reader, wanted: Wanted, relabeled: Iterable[str] = ()) -> None:
        offsets = _check_mapping("offsets", wanted.offsets, "{'action': range(16)}")
        goals = _check_mapping("goals", wanted.goals, "{'actor': 'future'}")
        if not isinstance(wanted.fill, str) or wanted.fill not in ("edge", "zeros"):
            raise InvalidInputError(f"fill: got {wanted.fill!r:.80}, expected 'edge' or 'zeros'")
        if goals and relabeled:
            raise InvalidInputError("goals cannot be combined with hindsight, which chooses goals itself")
        columns = ["is_pad"] * bool(offsets) + ["goal", "goal_steps"] * bool(goals)
        self.reader, self.paths = reader, select(reader.schema, wanted.fields, columns)
        if taken := [path[0] for path in self.paths if path[0] in columns]:
            raise InvalidInputError(
                f"{taken[0]}: this call makes a column of that name; leave the field out with fields="
            )
        self.timed = self._group(offsets, wanted.fill == "edge", set(relabeled))
        parts = {path: part for part, timed in enumerate(self.timed, 1) for path in timed.paths}
        self.untimed = tuple(path for path in self.paths if path not in parts)
        # A batch is read in parts: 0 is the untimed one. Most calls take each whole field from one of them.
        self._leaf_parts = [(path, parts.get(path, 0)) for path in self.paths]
        self._field_parts = list(dict.fromkeys((path[0], part) for path, part in self._leaf_parts))
        self._splits_fields = len(self._field_parts) > len(dict(self._field_parts))
        self.no_pads = dict.fromkeys(offsets)
        self.goals = self._choosers(goals) if goals else {}
        self.plain: Layout | None = None  # set where one gather reads the untimed leaves

    def joined(self, parts: list[Batch]) -> Batch:
        """The fields in the order of the schema, and then the untimed part's other columns."""
        if self._splits_fields:
            fields = unflatten((path, leaf_at(parts[part], path)) for path, part in self._leaf_parts)
        else:
            fields = {name: parts[part][name] for name, part in self._field_parts}
        return fields | parts[0] | fields  # the first sets the order, and the last the values

    def _group(self, offsets: Mapping[str, Any], repeats_edge: bool, relabeled: set[str]) -> list[Timed]:
        steps = {name: _check_offsets(name, value) for name, value in offsets.items()}
        groups: dict[tuple[tuple[int, ...], int], dict[KeyPath, str]] = {}
        for path in self.paths:
            if name := next((name for name in _names_of(path) if name in offsets), None):
                # A window of next_obs ends before a placeholder, as an n-step window does.
                has_gaps = path[0] == "next_obs" and ("has_next",) in self.reader.schema.fields
                needs_next = (
                    NEXT_ALWAYS if path[0] in relabeled else NEXT_UNLESS_TERMINAL if has_gaps else ANY_ROW
                )
                groups.setdefault((steps[name], needs_next), {})[path] = name
        if unused := offsets.keys() - {name for group in groups.values() for name in group.values()}:
            raise InvalidInputError(
                f"offsets: got {sorted(unused)}, expected names that apply to some of the batch's fields, "
                f"{list(map(label, self.paths))!s:.2000}"
            )
        return [
            Timed(
                Window(self.reader.store, each, needs_next, repeats_edge=repeats_edge),
                needs_next == NEXT_ALWAYS,
                tuple(group),
                tuple(set(group.values())),
            )
            for (each, needs_next), group in groups.items()
        ]

    def _choosers(self, goals: Mapping[str, Strategy]) -> dict[str, GoalChooser]:
        reader, fields = self.reader, self.reader.schema.fields
        self._obs = tuple(path for path in self.paths if path[0] == "obs")
        self._obs = self._obs or tuple(path for path in fields if path[0] == "obs")
        if not self._obs:
            raise InvalidInputError("goals are observations, but this buffer has no field named obs")
        self._goal_field = "next_obs" if "next_obs" in reader.schema.names else "obs"
        self._goal_paths = tuple((self._goal_field, *path[1:]) for path in self._obs)
        return {
            name: GoalChooser(
                reader.store.address,
                check_strategy(f"goals[{name!r}]", strategy, STRATEGIES),
                reader.gamma,
                reads_next=self._goal_field == "next_obs",
            )
            for name, strategy in goals.items()
        }

    def read_goals(self, ids: np.ndarray, random_steps: Callable[[int], np.ndarray]) -> Batch:
        """The columns `goal` and `goal_steps` for these live steps."""
        goals, steps = {}, {}
        for name, chooser in self.goals.items():
            steps[name] = np.empty(len(ids), np.int64)
            goal_ids = chooser.choose(ids, random_steps, steps[name])
            goals[name] = self.reader.read(self._goal_paths, goal_ids, padded=True)[self._goal_field]
            if len(rows := (goal_ids < 0).nonzero()[0]):  # an episode's first state is no step's next_obs
                own = self.reader.read(self._obs, ids[rows])["obs"]
                goals[name] = map_leaves(
                    lambda whole, part, rows=rows: _put(whole, rows, part), goals[name], own
                )
        return {"goal": goals, "goal_steps": steps}


def _put(whole: np.ndarray, rows: np.ndarray, part: np.ndarray) -> np.ndarray:
    if whole.shape[1:] != part.shape[1:]:  # values of varying length, each padded to its own longest
        whole, part = widened([whole, part], 1)
    whole[rows] = part
    return whole


def widened(arrays: list[np.ndarray], axis: int) -> list[np.ndarray]:
    """The arrays, padded with zeros along an axis to the longest of them."""
    longest = max(array.shape[axis] for array in arrays)
    return [
        np.pad(array, [(0, longest - size if each == axis else 0) for each, size in enumerate(array.shape)])
        for array in arrays
    ]
