"""Everything that `diskreplay stats` says about a buffer, from one streaming pass."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from diskreplay.arguments import check_number
from diskreplay.buffer import ReplayBuffer
from diskreplay.errors import NotFoundError
from diskreplay.nested import Batch, KeyPath, label, select_leaves
from diskreplay.progress import Progress
from diskreplay.sampling.autoreset import ADVICE, looks_like_autoreset
from diskreplay.sampling.walking import Walk
from diskreplay.statistics.distribution import Distribution, as_real
from diskreplay.statistics.fields import fields_to_read, real_values
from diskreplay.storage.schema import Field

from .episodes import EpisodeReader, has_returns
from .figures import spread_of
from .outcomes import Outcomes, reward_parts

_AUTORESET_EPISODES = 8192  # enough for several endings in each of a few thousand environments


def summarize(
    buffer: ReplayBuffer,
    *,
    fields: Iterable[str] | None = None,
    alpha: float = 0.6,
    success: str | None = None,
    progress: Progress | None = None,
) -> dict[str, Any]:
    """Figures on the fields, episodes and priorities, as a JSON-ready dict: what `stats --json` prints.

    `fields` picks some by name (`"reward"`, `"obs/image"`). The effective sample size is that of drawing
    in proportion to priority ** `alpha`. `success` says which episodes succeeded, as in
    `"last(info/solved) > 0"`, where a label or a field named success does not. `progress` is told
    (done, total) steps.

    Raises NotFoundError for an unknown field, and InvalidInputError for a bad `alpha` or `success`.
    """
    return summarize_with_episodes(buffer, fields, alpha, success, progress)[0]


def summarize_with_episodes(
    buffer: ReplayBuffer,
    fields: Iterable[str] | None,
    alpha: float,
    success: str | None,
    progress: Progress | None,
) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """The summary, and the notable episodes."""
    alpha, leaves = check_number("alpha", alpha), select_leaves(buffer.fields, fields)
    parts = reward_parts(buffer.fields)
    reader = EpisodeReader(buffer, parts, success=success)
    outcomes = Outcomes(reader, parts, has_returns(buffer))
    summaries = {path: _FieldSummary(path, field, reader.walk) for path, field in leaves.items()}
    priorities = _PrioritySummary(alpha) if buffer.has_priorities else None

    def visit(piece: Batch, episodes: np.ndarray, steps: np.ndarray) -> None:
        for summary in summaries.values():
            summary.add(piece, episodes, steps)
        if priorities:
            priorities.add(piece["priority"])

    names, has_autoreset = fields_to_read(buffer.fields, leaves), False
    for table in reader.tables(progress, [*names, "priority"] if priorities else names, visit):
        outcomes.add(table)
        with suppress(NotFoundError):  # a live writer has evicted these steps
            has_autoreset = has_autoreset or bool(looks_like_autoreset(buffer, table[-_AUTORESET_EPISODES:]))
    episodes = outcomes.result()
    summary = {
        "length": outcomes.steps,
        "added": reader.walk.added,
        "fields": {label(path): summary.result() for path, summary in summaries.items()},
        "episodes": episodes,
        "priorities": priorities.result() if priorities else None,
        "warnings": [ADVICE] if has_autoreset else [],
    }
    return summary, outcomes.notable()


class _FieldSummary:
    """The spread of all of a field's numbers together, and the first step where one is not finite."""

    def __init__(self, path: KeyPath, field: Field, walk: Walk) -> None:
        self._path, self._field, self._walk = path, field, walk
        self._distribution, self._texts = Distribution(with_std=False), 0
        self._first_bad: tuple[float, int, int, int] | None = None  # its time, id, episode and step

    def add(self, piece: Batch, episodes: np.ndarray, steps: np.ndarray) -> None:
        values, rows = real_values(piece, self._path)
        if self._field.is_text:
            self._texts += len(rows)
            return
        finite_before = self._distribution.finite.item()
        self._distribution.add(values)
        if self._distribution.finite.item() - finite_before < values.size:
            bad = rows[~np.isfinite(as_real(values)).reshape(len(rows), -1).all(axis=1)]
            time, place = self._walk.earliest(piece["id"][bad])
            row = bad[place]
            found = (time, int(piece["id"][row]), int(episodes[row]), int(steps[row]))
            self._first_bad = min(found, self._first_bad or found)

    def result(self) -> dict[str, Any]:
        spread, bad = spread_of(self._distribution), self._first_bad
        return {
            "shape": list(self._field.shape),
            "dtype": self._field.dtype_name,
            **spread,
            "count": spread["count"] + self._texts,
            "first_bad": bad and dict(zip(("time", "id", "episode", "step"), bad, strict=True)),
        }


class _PrioritySummary:
    """The spread of the priorities, and Kish's effective sample size: (sum of m)^2 / sum of m^2."""

    def __init__(self, alpha: float) -> None:
        self._distribution, self._alpha = Distribution(with_std=False), alpha
        # Masses are relative to the largest priority so far, so that their squares cannot overflow.
        self._largest = self._masses = self._squares = 0.0

    def add(self, priorities: np.ndarray) -> None:
        self._distribution.add(priorities)
        largest = max(self._largest, float(priorities.max(initial=0)))
        if largest > 0:
            shrink = (self._largest / largest) ** self._alpha
            masses = (priorities.astype(np.float64) / largest) ** self._alpha
            self._masses = self._masses * shrink + float(masses.sum())
            self._squares = self._squares * shrink**2 + float(np.square(masses).sum())
            self._largest = largest

    def result(self) -> dict[str, Any]:
        result = spread_of(self._distribution, allow_log=True)
        is_uniform = self._alpha == 0 or self._largest == 0
        size = float(result["count"]) if is_uniform else self._masses**2 / self._squares
        return result | {"alpha": self._alpha, "effective_sample_size": size}
