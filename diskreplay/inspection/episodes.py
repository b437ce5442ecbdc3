"""Tables of a buffer's episodes, with what their steps and labels say about them."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.recfunctions import repack_fields

from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import InvalidInputError
from diskreplay.nested import Batch, flatten
from diskreplay.progress import Progress, silent
from diskreplay.sampling.walking import COLUMNS, Group, Walk
from diskreplay.statistics.fields import fields_to_read

from .measures import FieldCondition, Measure

ENDINGS = ("terminated", "truncated", "cut", "open")
_FLAGS = ("terminated", "truncated", "ended")  # the first that is set gives the ending; none means open
_TASK_NAMES = ("task", "language_instruction", "instruction", "mission", "prompt")
_SUCCESS_NAMES = ("success", "is_success")

# Is given each piece, and for each of its rows the episode's index and the step's among its live ones.
Visitor = Callable[[Batch, np.ndarray, np.ndarray], None]


def episode_table(buffer: ReplayBuffer, *, progress: Progress | None = None) -> np.ndarray:
    """`buffer.episodes.table()` with three more columns. Reads only the rewards.

    `index` is the row's place in `buffer.episodes`; `return` the plain sum of its live rewards, NaN in a
    buffer without a scalar reward; `ending` an index into `ENDINGS`. `progress` is told (done, total) steps.
    """
    reader = EpisodeReader(buffer, described=False)
    table = np.concatenate([np.empty(0, reader.dtype), *reader.tables(progress)])
    return repack_fields(table[[name for name in reader.dtype.names or () if name != "last_row"]])


def has_returns(buffer: ReplayBuffer) -> bool:
    """Whether it has a scalar reward."""
    return getattr(buffer.fields.get("reward"), "shape", None) == ()


def returns_between(
    buffer: ReplayBuffer, table: np.ndarray, low: float | None, high: float | None
) -> np.ndarray:
    """A mask of the rows of an episode table whose return is within the inclusive bounds (None for none).

    They are compared in the reward's dtype, so that a bound of 0.1 meets a float32 reward of 0.1.
    Raises InvalidInputError if the reward is not a scalar.
    """
    measure, returns = return_measure(buffer), table["return"]
    above = FieldCondition(measure, ">=", -math.inf if low is None else low).holds(returns)
    return above & FieldCondition(measure, "<=", math.inf if high is None else high).holds(returns)


def return_measure(buffer: ReplayBuffer) -> Measure:
    if not has_returns(buffer):
        hint = ": choose by a part of it, as in 'sum(reward[0]) > 1'" if "reward" in buffer.fields else ""
        raise InvalidInputError(f"{buffer.path} has no scalar reward, so its episodes have no return{hint}")
    return Measure("sum", ("reward",), buffer.fields["reward"])


def episode_records(table: np.ndarray, writers: Sequence[str | None]) -> list[dict[str, Any]]:
    """Rows of an episode table as dicts of plain values. `writers` is `buffer.writers`."""
    names = [name for name in table.dtype.names or () if name not in (*_FLAGS, "last_row")]
    records = [dict(zip(names, row, strict=True)) for row in table[names].tolist()]
    for record in records:
        record |= {"ending": ENDINGS[record["ending"]], "writer": writers[record["writer"]]}
        if "success" in record:
            record["success"] = None if math.isnan(record["success"]) else bool(record["success"])
    return records


class EpisodeReader:
    """One pass over a buffer that gives episode tables, a group of episodes at a time.

    Each of `measures` is a further column, under its own name. If `described`, so are these, where the
    buffer has them: `labels`, `task`, and `success` (1, 0, or NaN for unknown). The last two come from a
    label of that name or else from a field. `success` is a condition that takes the place of both.
    """

    def __init__(
        self,
        buffer: ReplayBuffer,
        measures: Iterable[Measure] = (),
        *,
        described: bool = True,
        success: str | None = None,
    ) -> None:
        self._fields, self.walk = buffer.fields, Walk(buffer.episodes)
        labelled = buffer.episodes._each_labelled() if described else ()
        self.label_names = {name for _, _, labels in labelled for name in labels}
        self._measures = {str(measure): measure for measure in measures}
        if has_returns(buffer):
            self._measures["return"] = return_measure(buffer)
        self.success_labels = [name for name in _SUCCESS_NAMES if name in self.label_names and not success]
        self._success = FieldCondition.parse(success, self._fields) if success else None
        if described:
            if task := _measure_named("first", _TASK_NAMES, self._fields, is_text=True):
                self._measures["task"] = task
            flag = _measure_named("max", _SUCCESS_NAMES, self._fields, is_text=False)
            if flag and not success:
                self._success = FieldCondition(flag, ">", 0)
        if self._success:
            self._measures["success"] = self._success.measure
        rules = [*(f"the label {name}" for name in self.success_labels), *filter(None, [self._success])]
        self.success_rule = ", or else ".join(map(str, rules))
        columns: dict[str, Any] = {"index": np.int64, "return": np.float64, "ending": np.uint8}
        columns |= {name: measure.dtype for name, measure in self._measures.items()}
        columns |= {"task": object} if "task" in self.label_names else {}
        columns |= {"success": np.float64} if rules else {}
        columns |= {"labels": object} if self.label_names else {}
        self.dtype = np.dtype([*COLUMNS.descr, *columns.items()])

    def tables(
        self, progress: Progress | None, fields: Iterable[str] = (), visit: Visitor | None = None
    ) -> Iterator[np.ndarray]:
        """The pass itself. It also reads `fields`, and shows each piece to `visit`."""
        paths = (measure.path for measure in self._measures.values())
        names, done = {*fields, *fields_to_read(self._fields, paths)}, 0
        for group in self.walk:
            count = len(group.table)
            results = {name: _unknown(count, measure.dtype) for name, measure in self._measures.items()}
            seen = {name: np.zeros(count, bool) for name in results}
            lengths = np.zeros(count, np.int64)
            for piece, places, steps in group.pieces(names):
                lengths += np.bincount(places, minlength=count)
                for name, measure in self._measures.items():
                    measure.update(results[name], seen[name], piece, places)
                if visit:
                    visit(piece, group.indices[places], steps - group.table["first_step"][places])
                done += len(places)
                (progress or silent)(done, max(done, self.walk.length))
            yield self._table(group, results, lengths)

    def _table(self, group: Group, results: dict[str, np.ndarray], lengths: np.ndarray) -> np.ndarray:
        table = np.empty(len(lengths), self.dtype)
        table[list(COLUMNS.names or ())] = group.table
        table["index"] = group.indices
        table["ending"] = np.select([table[flag] for flag in _FLAGS], range(len(_FLAGS)), len(_FLAGS))
        # A live writer may have evicted steps before the pass reached them.
        table["first_step"] += table["length"] - lengths
        table["length"] = lengths
        if self._success:
            values = results["success"]
            results["success"] = np.where(values == values, self._success.holds(values), np.nan)  # not NaN
        for name in {"return", "success", *results}.intersection(self.dtype.names or ()):
            table[name] = results.get(name, np.nan)
        if self.label_names:
            self._add_labels(table, group.labels())
        return table if lengths.all() else table[lengths > 0]

    def _add_labels(self, table: np.ndarray, all_labels: list[dict[str, Any]]) -> None:
        table["labels"] = all_labels
        for row, labels in enumerate(all_labels):
            if not labels:
                continue
            if labels.get("task") is not None and "task" in self.label_names:
                table["task"][row] = str(labels["task"])
            if (success := labelled_success(labels)) is not None and self.success_labels:
                table["success"][row] = success


def labelled_success(labels: Mapping[str, Any]) -> bool | None:
    values = (labels.get(name) for name in _SUCCESS_NAMES)
    return next((value > 0 for value in values if isinstance(value, int | float)), None)


def _unknown(count: int, dtype: np.dtype[Any]) -> np.ndarray:
    return np.full(count, None if dtype.hasobject else np.nan, dtype)


def _measure_named(
    kind: str, names: Sequence[str], fields: Mapping[str, Any], *, is_text: bool
) -> Measure | None:
    """Of the first field with one value a step whose name ends in one of `names`, as `info/success` does."""
    found = (
        Measure(kind, path, field)
        for name in names
        for path, field in flatten(fields).items()
        if re.split("[./]", path[-1])[-1].lower() == name
        and field.shape in ((), (1,))
        and field.is_text == is_text
    )
    return next(found, None)
