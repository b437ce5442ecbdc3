"""The last step of a batch: reading the fields of rows whose ids are known."""

from typing import Any

import numpy as np

from diskreplay.nested import Batch, KeyPath, flatten, leaf_at
from diskreplay.sampling.eligibility import NEXT_UNLESS_TERMINAL
from diskreplay.sampling.rowstate.follower import RowStates
from diskreplay.sampling.rowstate.updates import blank, laid_over
from diskreplay.storage.log.blob_array import size_bounds_of
from diskreplay.storage.schema import Schema

from .direct import DirectReads
from .large import LISTED_ROW_BYTES, Job, Recycler
from .layout import Layout, Swaps
from .windows import Window

_MAX_LAYOUTS = 64


class Reader:
    """It serves one schema, and keeps a `Layout` for each choice of fields."""

    def __init__(self, state: RowStates, schema: Schema, n_step: int, gamma: float) -> None:
        self.state, self.store, self.schema = state, state.store, schema
        self.n_step, self.gamma = n_step, gamma
        self._direct, self._recycler = DirectReads(self.store), Recycler()
        self._layouts: dict[object, Layout] = {}
        self._added = set(self.store.manifest.added)  # the logs do not have these
        self._window: Window | None = None

    def plain_layout(
        self, paths: tuple[KeyPath, ...], extras: tuple[str, ...], *, padded: bool = False, swaps: Swaps = ()
    ) -> Layout | None:
        """The layout whose gather gives all that `read` would for drawn rows, if there is one."""
        if any(path in self._added or path in self.state.overlays_to_read() for path in paths):
            return None
        return Layout(
            self.store,
            paths,
            extras,
            self.n_step,
            self.gamma,
            padded,
            swaps,
            direct=self._direct,
            recycler=self._recycler,
        )

    def count_fitting(self, paths: tuple[KeyPath, ...], ids: np.ndarray, limit: int) -> int:
        """How many rows, from the first on, keep these texts and padded arrays within about `limit` bytes."""
        logged, overlays = (
            tuple(path for path in paths if path not in self._added),
            self.state.overlays_to_read(),
        )
        references = flatten(Layout(self.store, logged, references=True).gather(ids))
        longest: Any = sum(np.maximum.accumulate(size_bounds_of(each)) for each in references.values())
        longest += sum(overlays[path][-1].size.value_bytes for path in paths if path in overlays)
        return max(int(np.count_nonzero(longest * np.arange(1, len(ids) + 1) <= limit)), 1)

    def read(
        self,
        paths: tuple[KeyPath, ...],
        ids: np.ndarray,
        extras: tuple[str, ...] = (),
        *,
        n_step: bool = False,
        padded: bool = False,
        last_ids: np.ndarray | None = None,
        swaps: Swaps = (),
        goal_ids: np.ndarray | None = None,
        encoded: bool = False,
        later: list[Job] | None = None,
    ) -> Batch:
        """These leaves, and columns of `layout.EXTRAS`, for ids of any shape.

        With `n_step`, each row starts an n-step window, which `last_ids` can end early. With `padded`, NO_ID
        gives a row of zeros. A row with an id in `goal_ids` reads the leaves of `swaps` from that step.
        A caller that will not look at the values gives `later`, and runs its jobs after releasing the lock.
        """
        key = (paths, extras, n_step, padded, swaps, encoded)
        if (layout := self._layouts.get(key)) is None:
            if len(self._layouts) >= _MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[key] = Layout(
                self.store,
                tuple(path for path in paths if path not in self._added),
                extras,
                self.n_step if n_step else 1,
                self.gamma,
                padded,
                swaps,
                self._direct,
                encoded,
                recycler=self._recycler,
            )
        overlays = self.state.overlays_to_read()
        if not (overlays or self._added):
            return layout.gather(ids, last_ids, goal_ids, later)
        fields = {path: self.schema.fields[path] for path in paths if path in overlays or path in self._added}
        # A job that is left for later would put the values as they were added over the rewritten ones.
        is_in_job = any(
            field.is_blob or field.nbytes >= LISTED_ROW_BYTES
            for path, field in fields.items()
            if path not in self._added
        )
        batch = layout.gather(ids, last_ids, goal_ids, None if is_in_job else later)
        for path, field in fields.items():
            branch = batch
            for name in path[:-1]:
                branch = branch.setdefault(name, {})
            values = blank(field, ids.shape) if path in self._added else branch[path[-1]]
            if path in overlays and n_step and self.n_step > 1 and path[0] == "reward":
                values[...] = self._returns(path, ids, last_ids)
            elif path in overlays:
                values = laid_over(field, overlays[path], ids, values)
            branch[path[-1]] = values
        return batch

    def _returns(self, path: KeyPath, ids: np.ndarray, last_ids: np.ndarray | None) -> np.ndarray:
        """The n-step sums of a reward that has been rewritten."""
        self._window = self._window or Window(self.store, np.arange(self.n_step), NEXT_UNLESS_TERMINAL)
        steps = self._window.around(ids)[0]
        steps[..., 0] = ids  # a step without a next_obs has its own reward, though no window
        if last_ids is not None:
            steps[steps > np.maximum(last_ids, ids)[..., None]] = -1
        rewards = leaf_at(self.read((path,), steps, padded=True), path)
        return np.moveaxis(rewards, ids.ndim, -1) @ self.gamma ** np.arange(self.n_step, dtype=float)
