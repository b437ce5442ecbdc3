"""The steps of a batch: a sampler selects rows, windows find the steps around them, and those are read."""

from weakref import WeakKeyDictionary

import numpy as np

from diskreplay.errors import DamagedError, InvalidInputError, NotEnoughDataError, NotFoundError
from diskreplay.nested import Batch, KeyPath, label
from diskreplay.sampling.hindsight import Hindsight
from diskreplay.sampling.rows import Rows, Scope
from diskreplay.sampling.rowstate.follower import RowStates, StateRule
from diskreplay.sampling.samplers import BUILT_IN, Sampler, Uniform
from diskreplay.sampling.selection import Selection
from diskreplay.storage.schema import Schema

from . import relabeling
from .contents import Contents, Fields, Fill, Offsets, Wanted, as_names
from .large import Job
from .layout import Layout, as_ids, check_n_step, not_live
from .output import Outline, outline_of
from .reading import Reader
from .windows import Window

_DISCOUNT, _SEQUENCE_EXTRAS = ("discount",), ("discount", "is_first")
_SEQUENCE_ATTEMPTS = 20
_MAX_CONTENTS = 64


class Batches:
    """Call with the buffer's lock held and its store refreshed."""

    def __init__(
        self, state: RowStates, sampler: Sampler, hindsight: Hindsight | None, n_step: int, gamma: float
    ) -> None:
        self.state, self.store = state, state.store
        self.hindsight, self.n_step, self.gamma = hindsight, n_step, gamma
        self._reset()
        state.on_reset = self._reset
        self.set_sampler(sampler)

    def _reset(self) -> None:
        self._reader: Reader | None = None
        self._plain: Layout | None = None  # set when one gather reads a whole batch
        self._relabeler: relabeling.Relabeler | None = None
        self._contents: dict[object, Contents] = {}
        self._outlined: tuple[Contents, Outline] | None = None
        self._sequence: tuple[tuple[int, bool], Window] | None = None  # the last length and kind asked for
        self._whole = Scope(self.state, self.get, self.hindsight is not None, None)
        self._views: WeakKeyDictionary[Selection, Scope] = WeakKeyDictionary()
        self.live, self.drawable = self._whole.live, self._whole.drawable
        self.state.live_rows = self.live

    def scope(self, selection: Selection | None) -> Scope:
        """The rows of a view or, for None, of the whole buffer."""
        if selection is None:
            return self._whole
        if (scope := self._views.get(selection)) is None:
            if selection.data != self.store.manifest.data:
                raise NotFoundError(
                    f"{self.store.root} was restored or replaced after this view was made: select again"
                )
            scope = self._views[selection] = Scope(
                self.state, self.get, self.hindsight is not None, selection
            )
        return scope

    def set_sampler(self, sampler: Sampler) -> None:
        if not isinstance(sampler, Sampler):
            raise InvalidInputError(
                f"sampler: got {sampler!r}, expected an instance such as dr.Prioritized()"
            )
        if schema := self.store.manifest.whole_schema():
            _check_sampler(sampler, schema)
        if not isinstance(rule := sampler.row_state, StateRule | None):
            raise InvalidInputError(f"row_state: got {rule!r:.80}, expected a dr.RowState")
        self.state.use(rule)
        self.sampler, self._is_trusted = sampler, type(sampler) in BUILT_IN
        self.gives_weights = type(sampler) is not Uniform if self._is_trusted else None  # None: not known

    def check_schema(self, schema: Schema) -> None:
        """Refuse fields that this handle's settings cannot work with. Added ones count too."""
        if added := self.store.manifest.added:
            schema = Schema(added | schema.fields, schema.frame_stack)
        check_settings(schema, self.sampler, self.hindsight, self.n_step)

    def schema(self) -> Schema:
        return self.reader().schema

    def reader(self) -> Reader:
        if self._reader is None:
            schema = self.store.manifest.whole_schema()
            if schema is None:
                raise NotEnoughDataError(f"{self.store.root} is empty")
            self.check_schema(schema)
            reader = Reader(self.state, schema, self.n_step, self.gamma)
            if self.hindsight is not None:
                self._relabeler = relabeling.Relabeler(self.hindsight, reader)
            if not self._relabeler or self.n_step == 1:
                swaps = self._relabeler.swaps if self._relabeler else ()
                self._plain = reader.plain_layout(tuple(schema.fields), _DISCOUNT, swaps=swaps)
            self._reader = reader
        return self._reader

    def contents(self, wanted: Wanted | None, *, relabels: bool = True) -> Contents:
        """The checked form of a call's arguments. Without `relabels`, hindsight does not apply."""
        key = (wanted and wanted.key(), relabels)
        if (contents := self._contents.get(key)) is None:
            if len(self._contents) >= _MAX_CONTENTS:
                self._contents.clear()
            reader = self.reader()
            changed = self._relabeler.changed_fields if relabels and self._relabeler else ()
            contents = self._contents[key] = Contents(reader, wanted or Wanted(), changed)
            if relabels and not self._relabeler:
                contents.plain = reader.plain_layout(contents.untimed, _DISCOUNT)
                for timed in contents.timed:
                    timed.plain = reader.plain_layout(timed.paths, (), padded=True)
        return contents

    def get(
        self,
        ids: np.ndarray,
        fields: Fields,
        extras: tuple[str, ...] = (),
        offsets: Offsets = None,
        fill: Fill = "edge",
    ) -> Batch:
        """The rows of a caller's ids, which must be live."""
        if any(log.record.dead for log in self.store.logs) and not (live := self.live.drawable(ids)).all():
            raise not_live(ids[~live].flat[0])
        return self.get_listed(ids, fields, extras, offsets, fill)

    def get_listed(
        self,
        ids: np.ndarray,
        fields: Fields,
        extras: tuple[str, ...] = (),
        offsets: Offsets = None,
        fill: Fill = "edge",
        encoded: bool = False,
    ) -> Batch:
        """The rows of ids that were live a moment ago. Another writer may have discarded them since."""
        if self.store.manifest.schema is None:
            if ids.size:
                raise not_live(ids.flat[0])
            return {"id": ids.copy()}
        contents = self.contents(Wanted(as_names(fields), offsets, fill), relabels=False)
        batch = self.reader().read(
            contents.untimed, ids, extras, n_step="discount" in extras, encoded=encoded
        )
        if contents.timed:
            batch = self._with_windows(batch, contents, extras, ids, None)
        batch["id"] = ids.copy()
        return batch

    def _draw(self, rows: Rows, n: int, beta: float | None) -> tuple[np.ndarray, np.ndarray | None]:
        ids, weights = self.sampler.draw(rows, n, beta)
        if self._is_trusted and not self.store.closed:
            return ids, weights
        ids, name = as_ids(ids).copy(), type(self.sampler).__name__
        weights = None if weights is None else np.array(weights, np.float32)
        if ids.shape != (n,) or (weights is not None and weights.shape != (n,)):
            raise InvalidInputError(f"{name}.draw must return ids and weights (or None) of shape ({n},)")
        if not (drawable := rows.drawable(ids)).all():
            self.store.raise_fault()
            raise InvalidInputError(
                f"{name}.draw returned id {ids[~drawable][0]}, which is not `rows.drawable`"
            )
        return ids, weights

    def _relabel(self, ids: np.ndarray, scope: Scope) -> np.ndarray | None:
        """Under hindsight, the id of the step that gives each of these a new goal, or NO_ID."""
        return self._relabeler.goals.choose(ids, scope.goals.uniform) if self._relabeler else None

    def _read(
        self,
        paths: tuple[KeyPath, ...],
        extras: tuple[str, ...],
        ids: np.ndarray,
        goal_ids: np.ndarray | None,
        later: list[Job] | None = None,
    ) -> Batch:
        """Rows or windows as they are sampled: with n-step returns, and with hindsight's goals if given."""
        if goal_ids is None:
            return self.reader().read(paths, ids, extras, n_step=True, padded=True, later=later)
        assert self._relabeler is not None
        return self._relabeler.read(paths, extras, ids, goal_ids)

    def _with_windows(
        self,
        batch: Batch,
        contents: Contents,
        extras: tuple[str, ...],
        ids: np.ndarray,
        goal_ids: np.ndarray | None,
        later: list[Job] | None = None,
    ) -> Batch:
        """The batch with the fields that have offsets, all in the order of the schema, and with `is_pad`."""
        parts, pads = [batch], contents.no_pads.copy()
        for timed in contents.timed:
            steps, is_pad, _ = timed.window.around(ids)
            if timed.plain:
                part = timed.plain.gather(steps, None, None, later)
            elif timed.is_relabeled:
                part = self._read(timed.paths, extras, steps, goal_ids)
            else:
                part = self.reader().read(
                    timed.paths, steps, n_step="discount" in extras, padded=True, later=later
                )
            parts.append(part)
            for name in timed.names:
                pads[name] = is_pad if name == timed.names[0] else is_pad.copy()
        batch = contents.joined(parts)
        batch["is_pad"] = pads
        return batch

    def assemble(self, contents: Contents, ids: np.ndarray, scope: Scope, later: list[Job]) -> Batch:
        """All of a sampled batch but its ids and weights."""
        if contents.plain:
            batch, goal_ids = contents.plain.gather(ids, None, None, later), None
        else:
            goal_ids = self._relabel(ids, scope)
            batch = self._read(contents.untimed, _DISCOUNT, ids, goal_ids, later)
        if contents.timed:
            batch = self._with_windows(batch, contents, _DISCOUNT, ids, goal_ids, later)
        if contents.goals:
            batch |= contents.read_goals(ids, scope.goals.uniform)
        if self.store.record.fault:
            self.store.raise_fault()
        return batch

    def sample(
        self, n: int, beta: float | None, wanted: Wanted | None, selection: Selection | None, later: list[Job]
    ) -> Batch:
        scope = self._whole if selection is None else self.scope(selection)
        if self._plain is not None and wanted is None:
            ids, weights = self._draw(scope.drawable, n, beta)
            if (relabeler := self._relabeler) is None:
                batch = self._plain.gather(ids, None, None, later)
            else:
                goal_ids = relabeler.goals.choose(ids, scope.goals.uniform)
                batch = relabeler.finish(self._plain.gather(ids, None, goal_ids), ids, goal_ids)
        else:
            contents = self.contents(wanted)
            ids, weights = self._draw(scope.drawable, n, beta)
            batch = self.assemble(contents, ids, scope, later)
        batch["id"] = ids
        if weights is not None:
            batch["weight"] = weights
        self.state.tally.sampled += n
        return batch

    def outline(self, wanted: Wanted | None, selection: Selection | None) -> Outline:
        """What `sample` would give, but for `weight`, found by a trial that changes nothing."""
        contents, record = self.contents(wanted), self.store.record
        if self._outlined is None or self._outlined[0] is not contents:
            if varying := [path for path in contents.paths if self.schema().fields[path].is_varying]:
                raise InvalidInputError(
                    f"out: {label(varying[0])} varies in length, so leave it out with fields="
                )
            scope, stream = self.scope(selection), record.random
            try:
                ids = scope.drawable.uniform(1)
                self._outlined = contents, outline_of(self.assemble(contents, ids, scope, []) | {"id": ids})
            finally:
                record.random = stream
        return self._outlined[1]

    def sample_sequences(
        self,
        n: int,
        length: int,
        cross_episodes: bool,
        pad: bool,
        beta: float | None,
        fields: tuple[str, ...] | None,
        selection: Selection | None,
        later: list[Job],
    ) -> Batch:
        if cross_episodes and self.hindsight is not None:
            raise InvalidInputError(
                "cross_episodes cannot be combined with hindsight: a goal belongs to one episode"
            )
        if cross_episodes and selection is not None:
            raise InvalidInputError(
                "cross_episodes cannot be used on a view: the next episode may lie outside it"
            )
        paths, scope = self.contents(None if fields is None else Wanted(fields)).paths, self.scope(selection)
        if self._sequence is None or self._sequence[0] != (length, cross_episodes):
            window = Window(self.store, np.arange(length), cross_episodes=cross_episodes)
            self._sequence = (length, cross_episodes), window
        rows, window = scope.starts(1 if pad else length, cross_episodes), self._sequence[1]
        for _ in range(_SEQUENCE_ATTEMPTS):  # another writer's discard or recovery can cut a sequence short
            starts, weights = self._draw(rows, n, beta)
            ids, is_pad, padded = window.around(starts)
            if pad or not padded:
                break
        else:
            raise DamagedError(self.store.root / self.store.manifest.data, "its forward links end early")
        # A sequence has one goal, chosen from its last step.
        goal_ids = self._relabel(ids.max(axis=1), scope) if self._relabeler else None
        batch = self._read(paths, _SEQUENCE_EXTRAS, ids, goal_ids, later)
        batch["id"], batch["mask"] = ids, ~is_pad
        if weights is not None:
            batch["weight"] = weights
        self.state.tally.sampled += n
        return batch


def check_settings(schema: Schema, sampler: Sampler, hindsight: Hindsight | None, n_step: int) -> None:
    """Refuse settings that have no meaning for these fields."""
    _check_sampler(sampler, schema)
    check_n_step(schema, n_step)
    if hindsight is not None:
        relabeling.check_schema(hindsight, schema)


def _check_sampler(sampler: Sampler, schema: Schema) -> None:
    if isinstance(rule := sampler.row_state, StateRule):
        rule.check(schema, type(sampler).__name__)
