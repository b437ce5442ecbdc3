"""Choosing episodes: the one set of conditions behind `episodes`, `filter`, `label` and `drop`."""

import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.datasets.columns import episode_mask
from diskreplay.errors import InvalidInputError, NotFoundError
from diskreplay.progress import Progress

from .episodes import ENDINGS, EpisodeReader, episode_records, return_measure, returns_between
from .measures import FieldCondition, LabelCondition


def find_episodes(buffer: ReplayBuffer, *, progress: Progress | None = None, **conditions: Any) -> np.ndarray:
    """The indices in `buffer.episodes` of the episodes that meet every condition.

    The conditions are `episodes` (a slice, or a list of indices and slices), `min_return`, `max_return`,
    `min_length`, `max_length` (all inclusive), `ending`, `env`, `task`, `label` (such as `"success"` or
    `"quality >= 3"`) and `where` (such as `"max(success) > 0"`). The last two also take lists. Only the
    steps that are still stored count. `progress` is told (done, total) steps.

    Raises InvalidInputError for a condition that has no meaning in this buffer, and NotFoundError for an
    episode, field or label that it lacks.
    """
    found = [table["index"].copy() for table in Selection(**conditions).tables(buffer, progress)]
    return np.concatenate([np.empty(0, np.int64), *found])


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The conditions of `find_episodes`."""

    episodes: slice | Iterable[int | slice] | None = None
    min_return: float | None = None
    max_return: float | None = None
    min_length: int | None = None
    max_length: int | None = None
    ending: str | None = None
    env: int | None = None
    task: str | None = None
    label: str | Iterable[str] | None = None
    where: str | Iterable[str] | None = None

    def tables(self, buffer: ReplayBuffer, progress: Progress | None) -> Iterator[np.ndarray]:
        """The chosen rows of each of an `EpisodeReader`'s tables."""
        on_fields = [FieldCondition.parse(text, buffer.fields) for text in _as_list(self.where)]
        on_labels = [LabelCondition.parse(text) for text in _as_list(self.label)]
        reader = EpisodeReader(buffer, [condition.measure for condition in on_fields])
        self._check(buffer, reader, on_labels)
        chosen = episode_mask(reader.walk.episode_count, self.episodes)
        ending = None if self.ending is None else ENDINGS.index(self.ending)
        comparisons = [
            ("length", operator.ge, self.min_length),
            ("length", operator.le, self.max_length),
            ("ending", operator.eq, ending),
            ("env", operator.eq, self.env),
            ("task", operator.eq, None if self.task is None else np.array(self.task, object)),
        ]
        for table in reader.tables(progress):
            keep = chosen[table["index"]]
            for column, compare, value in comparisons:
                if value is not None:
                    keep &= compare(table[column], value)
            if self._bounds_returns:
                keep &= returns_between(buffer, table, self.min_return, self.max_return)
            for on_field in on_fields:
                keep &= on_field.holds(table[str(on_field.measure)])
            for on_label in on_labels:
                keep &= np.fromiter(map(on_label.holds, table["labels"]), bool)
            yield table[keep]

    @property
    def _bounds_returns(self) -> bool:
        return (self.min_return, self.max_return) != (None, None)

    def _check(self, buffer: ReplayBuffer, reader: EpisodeReader, on_labels: list[LabelCondition]) -> None:
        """Refuse before the long pass. A mistyped label would otherwise choose no episode, or every one."""
        if self._bounds_returns:
            return_measure(buffer)
        if self.ending not in (None, *ENDINGS):
            raise InvalidInputError(f"ending: got {self.ending!r}, expected one of {', '.join(ENDINGS)}")
        if self.task is not None and "task" not in (reader.dtype.names or ()):
            raise InvalidInputError(f"{buffer.path} has no tasks: no text field or label is named task")
        for condition in on_labels:
            if condition.name not in reader.label_names:
                known = ", ".join(sorted(reader.label_names)) or "none yet"
                raise NotFoundError(
                    f"no episode has the label {condition.name!r}; the labels are: {known}. "
                    f"For a stored field, use --where 'max({condition.name}) > 0' (where=)"
                )

    def listing(
        self,
        buffer: ReplayBuffer,
        progress: Progress | None,
        sort: str = "index",
        reverse: bool = False,
        limit: int | None = None,
    ) -> tuple[int, list[dict[str, Any]]]:
        """How many episodes are chosen, and the records of the first `limit` in the order of a column."""
        if sort == "return":
            return_measure(buffer)
        count, kept = 0, []

        def leading(tables: list[np.ndarray]) -> np.ndarray:
            table = np.concatenate(tables)
            # Negated, not flipped, so that NaN returns stay last.
            return table[np.argsort(-table[sort] if reverse else table[sort], kind="stable")[:limit]]

        for table in self.tables(buffer, progress):
            count += len(table)
            kept.append(leading([table]))
        return count, episode_records(leading(kept), buffer.writers) if kept else []


def _as_list(conditions: str | Iterable[str] | None) -> list[str]:
    listed: list[Any] = [conditions] if isinstance(conditions, str | dict) else list(conditions or ())
    if not all(isinstance(condition, str) for condition in listed):
        raise InvalidInputError(
            f"got {conditions!r:.80}, expected conditions as text, such as 'quality >= 3'"
        )
    return listed
