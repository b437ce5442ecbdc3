"""The rows that a sampler chooses among."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from diskreplay.arguments import check_flag, check_number
from diskreplay.errors import InvalidInputError, NotEnoughDataError
from diskreplay.nested import Batch
from diskreplay.storage.format.records import MAX_LOGS

from . import ages, eligibility
from .batches.layout import FLOAT32, INT64, as_ids, not_live
from .eligibility import ANY_ROW, NEXT_ALWAYS, NEXT_UNLESS_TERMINAL, Rule, draw_uniform
from .rowstate import tree_kernels
from .rowstate.drawable_tree import DrawableTree
from .rowstate.follower import RowStates
from .rowstate.sampler_state import SamplerState
from .rowstate.sumtree import Sums, SumTree
from .selection import Selection, measure

_LIST_ROWS = 1 << 16
_MAX_SEQUENCE_RULES = 4  # each may keep a tree in memory


class Rows:
    """What a sampler sees of the buffer during one draw.

    Some rows cannot be drawn: discarded ones, those outside a view, those of open episodes under hindsight,
    those too near an episode's end to start a sequence. `uniform` and `proportional` never return them.
    """

    def __init__(self, state: RowStates, rule: Rule, get: Callable[..., Batch]) -> None:
        self._state, self._store, self._get = state, state.store, get
        self.rule, self._address = rule, rule.address
        self._trees: dict[bool, DrawableTree] = {}  # without masses, and with them

    def __len__(self) -> int:
        """The number of offsets that `at` takes."""
        return sum(log.record.head - log.record.tail for log in self._store.logs)

    @property
    def rng(self) -> np.random.Generator:
        """A generator seeded from the buffer's own stream, which resumes with it."""
        return np.random.default_rng(eligibility.random_seed(self._store.address))

    def uniform(self, n: int) -> np.ndarray:
        """The ids of n drawable rows, each equally likely."""
        ids = np.empty(n, INT64)
        drawn = draw_uniform(self._address, id(ids), n)
        return ids if drawn == n else self._complete(ids, drawn, None, True)

    def proportional(self, n: int, replace: bool = True) -> np.ndarray:
        """The ids of n drawable rows, in proportion to their masses: stratified, or else distinct."""
        replace = replace is True or check_flag("replace", replace)
        tree, ids = self._state.tree(), np.empty(n, INT64)
        drawn = self._draw_from(tree, ids, 0, True, replace)
        return ids if drawn == n else self._complete(ids, drawn, tree, replace)

    def _draw_from(self, tree: Sums, ids: np.ndarray, drawn: int, stratified: int, replace: bool) -> int:
        if replace:
            return tree_kernels.draw(tree.address, self._address, id(ids), drawn, len(ids), int(stratified))
        taken = np.empty(len(ids))
        return tree_kernels.draw_distinct(tree.address, self._address, id(ids), drawn, len(ids), id(taken))

    def _drawable_tree(self, source: SumTree | None) -> DrawableTree:
        tree = self._trees.pop(source is not None, None)  # so that one which fails to catch up is dropped
        if tree is None or not tree.can_follow(source):
            tree = DrawableTree(self._store, self.rule, source)
        tree.catch_up()
        if self._store.record.fault:
            self._store.raise_fault()
        self._trees[source is not None] = tree
        return tree

    def _complete(self, ids: np.ndarray, drawn: int, source: SumTree | None, replace: bool) -> np.ndarray:
        """Finish a draw that rejected too many rows."""
        self._store.raise_fault()
        is_new = False
        while len(self):
            tree, before = self._drawable_tree(source), drawn
            drawn = self._draw_from(tree, ids, drawn, source is not None, replace)
            if drawn == len(ids):
                return ids
            if not tree.total or (drawn == before and is_new):
                break
            self._trees, is_new = {}, True  # another process may have discarded rows a moment ago
        needs = {
            "a positive priority": source is not None,
            "an episode of the view": self.rule.selection,
            "an ended episode": self.rule.ended_only,
            f"{self.rule.length} steps in a row": self.rule.length > 1,
        }
        reasons = " and ".join(need for need, applies in needs.items() if applies)
        raise NotEnoughDataError(
            f"cannot draw {len(ids)}{'' if replace else ' distinct'} from {self._store.root}: {drawn} of "
            f"its {sum(map(len, self._store.logs))} steps can be drawn"
            + (f" (each needs {reasons})" if reasons else "")
        )

    def drawable_mass(self, *, weighted: bool) -> float:
        """The sum of the drawable rows' masses or, unless `weighted`, their number."""
        return self._drawable_tree(self._state.tree() if weighted else None).total

    def drawable_counts(self) -> np.ndarray:
        """How many rows of each writer are drawable."""
        return self._drawable_tree(None).totals().astype(INT64)

    def drawable_at(self, offsets: np.ndarray) -> np.ndarray:
        """As `at`, but counting only drawable rows. The offsets must be in range."""
        points, ids = offsets + 0.5, np.empty(len(offsets), INT64)
        tree_kernels.ids_at_points(self._drawable_tree(None).address, id(points), len(ids), id(ids))
        return ids

    def measure(self, keys: np.ndarray, skip_last: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """For each episode, the last drawable step before its last `skip_last`, and the count up to there."""
        last_ids, lengths = np.empty(len(keys), INT64), np.empty(len(keys), INT64)
        measure(self._address, id(keys), len(keys), skip_last, id(last_ids), id(lengths))
        self._store.raise_fault()
        return last_ids, lengths

    def count(self) -> int:
        """How many rows are drawable, if they need not start sequences."""
        total, rule = 0, self.rule
        for log in self._store.logs:
            record = log.record
            lacking = (0, record.blind, record.nextless)[rule.needs_next]
            total += max(len(log) - lacking - rule.ended_only * record.open, 0)
        return total

    def masses(self, ids: Any) -> np.ndarray:
        """Each row's unnormalised chance in `proportional`."""
        return self._state.tree().masses(as_ids(ids))

    @property
    def total_mass(self) -> float:
        """The sum over all live rows, drawable or not."""
        return self._state.tree().total

    @property
    def smallest_mass(self) -> float:
        """The smallest positive mass among live rows if the sampler's rule keeps it, or else 0."""
        return self._state.tree().smallest

    def importance_weights(self, ids: Any, beta: float) -> np.ndarray:
        """(smallest mass / mass) ** beta, with the buffer's smallest if that is kept, or else the batch's."""
        if type(beta) is not float:  # `draw` gets None unless the caller gave one
            beta = check_number("beta", beta)
        tree, ids = self._state.tree().address, as_ids(ids)
        masses, weights = np.empty(ids.shape), np.empty(ids.shape, FLOAT32)
        position = tree_kernels.importance_weights(tree, id(ids), ids.size, beta, id(masses), id(weights))
        if position >= 0:
            raise not_live(ids.flat[position])
        return weights

    def _own_state(self) -> tuple[SamplerState, SumTree]:
        tree = self._state.tree()
        if not isinstance(tree.source, SamplerState):
            raise InvalidInputError(
                "this sampler keeps no state of its own: give it a row_state = dr.RowState(...)"
            )
        return tree.source, tree

    def state(self, ids: Any) -> np.ndarray:
        """The sampler's `RowState` of these steps, as float64 of shape (*ids.shape, *its shape).

        Raises NotFoundError unless all the steps are live.
        """
        return self._own_state()[0].read(as_ids(ids))

    def set_state(self, ids: Any, values: Any) -> None:
        """Store the sampler's `RowState` of these steps, and update their masses.

        `values` has a state for each id, or one for all. The last of repeated ids wins, and ids that are no
        longer live are dropped. Raises InvalidInputError, and changes nothing, for a wrong shape or a mass
        that is negative or not finite.
        """
        state, tree = self._own_state()
        state.write(as_ids(ids), values, tree)

    def ages(self, ids: Any) -> np.ndarray:
        """How many steps all writers have added since each of these. An evicted one gives -1."""
        found = as_ids(ids).copy()
        ages.ages_of_ids(self._store.address, id(found), found.size)
        return found

    def by_age(self, wanted: Any) -> np.ndarray:
        """The ids of the steps of these ages, from 0 for the newest to `len(rows) - 1`. Others give -1."""
        ids = as_ids(wanted).copy()
        ages.ids_of_ages(self._store.address, id(ids), ids.size)
        return ids

    def after_draw(self, ids: Any) -> None:
        """Tell a built-in sampler's state that these rows were drawn."""
        tree = self._state.tree()
        tree.source.after_draw(as_ids(ids), tree)

    def at(self, offsets: Any) -> np.ndarray:
        """The ids at these offsets from the oldest row, writer after writer. Out of range gives -1."""
        ids = as_ids(offsets).copy()
        eligibility.ids_at(self._store.address, id(ids), ids.size)
        return ids

    def at_mass(self, points: Any) -> np.ndarray:
        """The ids at these points from 0 to `total_mass`, drawable or not. Where there is no row, -1."""
        tree, points = self._state.tree(), np.array(points, np.float64, order="C")
        ids = np.full(points.shape, -1, INT64)
        if tree.total > 0:
            tree_kernels.ids_at_points(tree.address, id(points), points.size, id(ids))
        return ids

    def drawable(self, ids: Any) -> np.ndarray:
        """For each id, whether this draw may return it."""
        ids = as_ids(ids)
        marks = np.empty(ids.shape, bool)
        eligibility.mark_eligible(self._address, id(ids), ids.size, id(marks))
        return marks

    def get(self, ids: Any, *, fields: Iterable[str] | None = None) -> Batch:
        """These live steps, as the buffer's own `get` gives them."""
        return self._get(as_ids(ids), fields)

    def all(self) -> np.ndarray:
        """The ids of all drawable rows, oldest first. This scans the buffer."""
        return np.concatenate([np.empty(0, INT64), *self.in_pieces(_LIST_ROWS)])

    def in_pieces(self, size: int, current: Callable[[], Rows] | None = None) -> Iterator[np.ndarray]:
        """The same in pieces. The buffer may change between them: new rows are left out.

        If it may be opened anew between them, `current` gives what then stands for these rows.
        """
        positions, stops = np.zeros(MAX_LOGS, INT64), self._store.heads()

        def pieces() -> Iterator[np.ndarray]:
            while True:
                ids = np.empty(size, INT64)
                rows = self if current is None else current()
                count = eligibility.list_ids(rows._address, id(positions), id(stops), id(ids), size)
                if not count:
                    return
                yield ids[:count]

        return pieces()


class ViewRows(Rows):
    """The rows of a view. A small one does not even try to draw by rejection."""

    def __init__(
        self, state: RowStates, rule: Rule, get: Callable[..., Batch], keys: np.ndarray, steps: int
    ) -> None:
        super().__init__(state, rule, get)
        self._keys, self._steps = keys, steps
        self._counted = (-1, 0)  # the store's version, and the count as of then

    def uniform(self, n: int) -> np.ndarray:
        if 4 * self._steps >= len(self):
            return super().uniform(n)
        return self._complete(np.empty(n, INT64), 0, None, True)

    def proportional(self, n: int, replace: bool = True) -> np.ndarray:
        if 4 * self._steps >= len(self):
            return super().proportional(n, replace)
        return self._complete(np.empty(n, INT64), 0, self._state.tree(), check_flag("replace", replace))

    def count(self) -> int:
        if self._counted[0] != (version := self._store.record.version):
            self._counted = version, int(self.measure(self._keys)[1].sum())
        return self._counted[1]


class Scope:
    """The rows of a buffer, or of a view of it, under each rule that a call can have."""

    def __init__(
        self, state: RowStates, get: Callable[..., Batch], relabels: bool, selection: Selection | None
    ) -> None:
        self._state, self._get, self._relabels = state, get, relabels
        # It must not refer to the selection itself, or it would outlive the view.
        self._view = selection and (selection.keys, selection.steps)
        self._record = selection.record if selection else None
        self.live = self._rows(ANY_ROW)
        self.drawable = self._rows(NEXT_ALWAYS, True) if relabels else self._rows(NEXT_UNLESS_TERMINAL)
        self.goals = self._rows(NEXT_ALWAYS)
        self._starts: dict[tuple[int, bool], Rows] = {}

    def _rows(self, needs_next: int, ended_only: bool = False, length: int = 1, cross: bool = False) -> Rows:
        selection = 0 if self._record is None else self._record.address
        rule = Rule(self._state.store.address, needs_next, ended_only, length, cross, selection)
        vars(rule)["selection_record"] = self._record  # a caller may keep the rows longer than the view
        return (
            ViewRows(self._state, rule, self._get, *self._view)
            if self._view
            else Rows(self._state, rule, self._get)
        )

    def starts(self, length: int, cross_episodes: bool) -> Rows:
        """The rows from which `length` steps follow on."""
        if (rows := self._starts.get((length, cross_episodes))) is None:
            if len(self._starts) >= _MAX_SEQUENCE_RULES:
                del self._starts[next(iter(self._starts))]
            rows = self._rows(
                NEXT_ALWAYS if self._relabels else ANY_ROW, self._relabels, length, cross_episodes
            )
            self._starts[length, cross_episodes] = rows
        return rows
