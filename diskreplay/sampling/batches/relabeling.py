"""Hindsight while sampling: it reads the rows of the goals, and changes nothing stored."""

import math
from typing import cast

import numpy as np

from diskreplay.errors import InvalidInputError
from diskreplay.jit.compiling import compiled, kernel
from diskreplay.jit.operations import LOCAL_WORDS, copy, data_of, local, octets, prefetch, viewer, words
from diskreplay.nested import Batch, KeyPath, flatten, map_leaves, unflatten
from diskreplay.sampling.eligibility import NEXT_ALWAYS
from diskreplay.sampling.hindsight import Hindsight
from diskreplay.storage.format.records import NO_ID
from diskreplay.storage.log.lookup import LEAF_BYTES, as_leaf, as_store, cell, log_of, row_of
from diskreplay.storage.schema import Schema
from diskreplay.structs import Address, Record, record

from .goals import GoalChooser, check_strategy
from .layout import INT64, Swaps
from .reading import Reader
from .windows import Window


def check_schema(hindsight: Hindsight, schema: Schema) -> None:
    hindsight.find(schema.fields)
    if any(
        path[0] == "reward" and (len(path) > 1 or field.shape not in ((), (1,)))
        for path, field in schema.fields.items()
    ):
        raise InvalidInputError("hindsight needs one reward a step, or none")


def _swaps(hindsight: Hindsight, schema: Schema) -> Swaps:
    """Where a goal is a whole stored array, the gather reads it straight from the goal's step."""
    (achieved, *_), desired = hindsight.find(schema.fields)
    by_key = isinstance(hindsight.achieved_goal, str) and isinstance(hindsight.desired_goal, str)
    leaves = [schema.leaves[schema.leaf_index[path]] for path in (achieved, *desired)]
    # A goal in a field of its own may have been rewritten, which is laid over the gather's result.
    if by_key and all(leaf.shared and leaf.field == leaves[0].field and leaf.depth == 1 for leaf in leaves):
        return tuple((path, achieved) for path in desired)
    return ()


@kernel
def _list_relabeled(goal_ids: int, count: int, marks: int, rows: int) -> int:
    """Mark the rows that have a new goal, and list them. Returns how many do."""
    listed = 0
    for index in range(count):
        has_goal = words(data_of(goal_ids))[index] >= 0
        octets(data_of(marks))[index], words(data_of(rows))[listed] = has_goal, index
        listed += has_goal
    return listed


@record
class Slices(Record):
    """Where the goals lie in a flat observation, in bytes."""

    store: Address
    leaf: int
    row_bytes: int
    achieved: int
    desired: int
    size: int


as_slices = viewer(Slices)


@kernel
def _place_goals(
    address: Address, goal_ids: int, rows: int, count: int, obs: int, next_obs: int, pairs: int
) -> None:
    """Copy the new goals into these rows of a batch. `pairs` gets their achieved goals, then the new ones."""
    slices, sources = as_slices(address), words(local())
    size, places = slices.size, words(data_of(rows))
    for start in range(0, count, LOCAL_WORDS):
        for index in range(start, min(start + LOCAL_WORDS, count)):
            goal_id = words(data_of(goal_ids))[places[index]]
            log = log_of(as_store(slices.store), goal_id)
            column = as_leaf(log.leaves + slices.leaf * LEAF_BYTES).column
            sources[index - start] = source = (
                cell(column, max(row_of(log, goal_id), log.tail)) + slices.achieved
            )
            prefetch(source)
        for index in range(start, min(start + LOCAL_WORDS, count)):
            goal, offset = sources[index - start], places[index] * slices.row_bytes
            copy(data_of(obs) + offset + slices.desired, goal, size)
            copy(data_of(next_obs) + offset + slices.desired, goal, size)
            copy(data_of(pairs) + index * size, data_of(next_obs) + offset + slices.achieved, size)
            copy(data_of(pairs) + (count + index) * size, goal, size)


def _slices(hindsight: Hindsight, reader: Reader) -> Slices | None:
    """The record for `_place_goals`, if it can do the work. NumPy is slow at such short, strided rows."""
    schema, places = reader.schema, (hindsight.achieved_goal, hindsight.desired_goal)
    if not all(isinstance(place, slice) for place in places) or ("obs",) not in schema.fields:
        return None
    field, index = schema.fields["obs",], schema.leaf_index["obs",]
    if field.is_blob or len(field.shape) != 1 or schema.leaves[index].depth > 1:
        return None
    achieved, desired = (range(field.shape[0])[cast(slice, place)] for place in places)
    if achieved.step != 1 or desired.step != 1 or not 0 < len(achieved) == len(desired):
        return None
    numbers = (field.shape[0], achieved.start, desired.start, len(achieved))
    return Slices(reader.store.address, index, *(number * field.dtype.itemsize for number in numbers))


class Relabeler:
    def __init__(self, hindsight: Hindsight, reader: Reader) -> None:
        self._hindsight, self._reader, fields = hindsight, reader, reader.schema.fields
        chance = 1.0 if hindsight.k == math.inf else hindsight.k / (hindsight.k + 1)
        shares = check_strategy("strategy", hindsight.strategy)
        self.goals = GoalChooser(reader.store.address, shares, reader.gamma, chance)
        self._achieved, self._desired = hindsight.find(fields)
        swaps = _swaps(hindsight, reader.schema)
        self._gathers_goals, self._slices = bool(swaps), _slices(hindsight, reader)
        # A relabelled row's stored reward is about to be replaced, so a cache miss can be saved.
        is_logged = ("reward",) in fields and ("reward",) not in reader.store.manifest.added
        skips_reward = is_logged and "reward" not in hindsight.info and reader.n_step == 1
        self.swaps = (*swaps, (("reward",), None)) if skips_reward else swaps
        self._list_relabeled = compiled(_list_relabeled)
        self._window = Window(reader.store, np.arange(reader.n_step), NEXT_ALWAYS)
        self.changed_fields = {path[0] for path in self._desired} | {"reward", "terminated"}
        if reader.n_step > 1:  # a new goal can end a window sooner
            self.changed_fields |= {"next_obs", "truncated", "has_next"}
        # What judging a step takes, whichever fields the caller asks for.
        self._needed = tuple(
            path
            for path in fields
            if path in (*self._achieved, *self._desired)
            or path[0] in ("reward", "terminated", *hindsight.info)
        )

    def read(
        self, paths: tuple[KeyPath, ...], extras: tuple[str, ...], ids: np.ndarray, goal_ids: np.ndarray
    ) -> Batch:
        """These leaves of live rows, or of padded windows, each relabelled with the goal in `goal_ids`."""
        if ids.ndim > 1:
            step_goal_ids = np.where(ids >= 0, goal_ids[:, None], NO_ID)
            steps = self.read(paths, extras, ids.reshape(-1), step_goal_ids.reshape(-1))
            return map_leaves(lambda array: array.reshape(*ids.shape, *array.shape[1:]), steps)
        reader = self._reader
        is_whole = len(paths) == len(reader.schema.fields)
        read = (
            paths if is_whole else tuple(p for p in reader.schema.fields if p in paths or p in self._needed)
        )
        if reader.n_step > 1:
            batch = self._over_windows(read, extras, ids, goal_ids)
        else:
            batch = self._with_goals(read, extras, ids, goal_ids)
        if is_whole:
            return batch
        unwanted = set(read) - set(paths)
        return unflatten(
            (path, leaf) for path, leaf in flatten(batch).items() if not unwanted & {path, path[:-1]}
        )

    def _with_goals(
        self,
        paths: tuple[KeyPath, ...],
        extras: tuple[str, ...],
        ids: np.ndarray,
        goal_ids: np.ndarray,
        last_ids: np.ndarray | None = None,
    ) -> Batch:
        """Steps with their new goals. Unless they are windows that end at `last_ids`, they are judged too."""
        steps = self._reader.read(
            paths,
            ids,
            extras,
            n_step=last_ids is not None,
            padded=True,
            last_ids=last_ids,
            swaps=self.swaps,
            goal_ids=goal_ids,
        )
        return self.finish(steps, ids, goal_ids, judges=last_ids is None)

    def finish(self, steps: Batch, ids: np.ndarray, goal_ids: np.ndarray, judges: bool = True) -> Batch:
        """Complete the relabelling of steps that were gathered with `swaps`."""
        relabeled, rows, pairs = np.empty(len(ids), bool), np.empty(len(ids), INT64), None
        steps["relabeled"] = relabeled
        rows = rows[: self._list_relabeled(id(goal_ids), len(ids), id(relabeled), id(rows))]
        if self._slices is not None and not self._reader.store.record.cold:  # cold reads need the gather
            obs, next_obs = steps["obs"], steps["next_obs"]
            pairs = np.empty((2, len(rows), self._slices.size // obs.itemsize), obs.dtype)
            _place_goals(
                self._slices.address, id(goal_ids), id(rows), len(rows), id(obs), id(next_obs), id(pairs)
            )
        elif not self._gathers_goals and len(rows):
            goals = self._hindsight.achieved(self._reader.read(self._achieved, goal_ids[rows])["next_obs"])
            self._hindsight.set_goals(steps, self._desired, rows, goals)
        if judges:
            if "reward" not in steps:  # then every real row needs one
                rows, pairs = np.flatnonzero(ids >= 0), None
            self._hindsight.judge(steps, self._desired[0], rows, pairs)
            if self._hindsight.compute_terminated not in (None, "keep") and "discount" in steps:
                steps["discount"][...] = np.where(steps["terminated"] | (ids < 0), 0.0, self._reader.gamma)
        return steps

    def _over_windows(
        self, paths: tuple[KeyPath, ...], extras: tuple[str, ...], ids: np.ndarray, goal_ids: np.ndarray
    ) -> Batch:
        """Judge every step of each n-step window by its one goal, and stop the window where that ends it."""
        count, gamma = len(ids), self._reader.gamma
        windows, is_pad, _ = self._window.around(ids)
        inside = ~is_pad
        steps = self._with_goals(self._needed, (), windows[inside], goal_ids[inside.nonzero()[0]])
        rewards, ends = np.zeros(windows.shape), np.zeros(windows.shape, bool)
        rewards[inside], ends[inside] = steps["reward"].reshape(-1), steps.get("terminated", False)
        inside[:, 1:] &= ~np.logical_or.accumulate(ends, axis=1)[:, :-1]
        lengths = inside.sum(axis=1)
        last = (np.arange(count), lengths - 1)
        batch = self._with_goals(paths, extras, ids, goal_ids, windows[last])
        returns = np.where(inside, rewards, 0.0) @ gamma ** np.arange(windows.shape[1])
        batch.setdefault("reward", np.empty(count, np.float32)).reshape(count)[...] = returns
        if "terminated" in steps:
            batch["terminated"] = ends[last]
        batch["discount"][...] = np.where(ends[last] | (ids < 0), 0.0, gamma**lengths)
        return batch
