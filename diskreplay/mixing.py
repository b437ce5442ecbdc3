"""Sampling several buffers as one."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .arguments import check_number, check_seed, check_whole
from .buffer import ReplayBuffer
from .calls.view import View
from .errors import InvalidInputError
from .nested import Batch, KeyPath, flatten, label, unflatten
from .sampling.batches.contents import Fields, as_names, widened
from .sampling.batches.layout import as_ids
from .sampling.rowstate.priorities import as_priorities, check_priorities
from .sampling.samplers import Uniform
from .storage.format.records import ID_BITS, NO_ID

Source = ReplayBuffer | View

_MAX_SOURCES = 1 << (63 - ID_BITS)
# What a source means by not having one of these columns.
_DEFAULTS: dict[KeyPath, Any] = {
    ("terminated",): np.False_,
    ("truncated",): np.False_,
    ("has_next",): np.True_,
    ("relabeled",): np.False_,
    ("weight",): np.float32(1),
}


class Mix:
    """Batches with a fixed share from each buffer, drawn by that buffer's own sampler, in shuffled order.

    A batch has the fields that all the buffers have, and `source`, the index of each row's buffer.
    """

    def __init__(self, buffers: Iterable[Source], weights: Sequence[float] | None = None) -> None:
        self.buffers = tuple(buffers)
        if not 0 < len(self.buffers) <= _MAX_SOURCES or not all(
            isinstance(buffer, Source) for buffer in self.buffers
        ):
            raise InvalidInputError(
                f"buffers: got {self.buffers!r:.200}, expected 1 to {_MAX_SOURCES} ReplayBuffers or views"
            )
        self._lock = threading.Lock()
        self._order = np.random.default_rng(0)  # the rows are random already
        self.weights = [1.0] * len(self.buffers) if weights is None else weights

    def __reduce__(self) -> tuple[Any, ...]:
        return Mix, (self.buffers, self.weights)

    @property
    def weights(self) -> Sequence[float]:
        """The shares, which sum to 1. Assign to change them."""
        return tuple(self._shares.tolist())

    @weights.setter
    def weights(self, weights: Sequence[float]) -> None:
        shares = np.array([check_number("weights", weight) for weight in weights])
        if len(shares) != len(self.buffers) or not shares.sum():
            raise InvalidInputError(
                f"weights: got {list(weights)}, expected {len(self.buffers)}, not all zero"
            )
        with self._lock:
            self._shares, self._owed = shares / shares.sum(), np.zeros(len(shares))

    def __len__(self) -> int:
        return sum(map(len, self.buffers))

    def reseed(self, seed: int) -> None:
        """Start each buffer's random stream anew, from a seed of its own that follows from `seed`."""
        seeds = np.random.SeedSequence(check_seed(seed)).generate_state(len(self.buffers))
        for buffer, each in zip(self.buffers, seeds, strict=True):
            buffer.reseed(int(each))

    def can_sample(self, n: int = 1) -> bool:
        """Whether every buffer can supply its share of `n` steps."""
        n = max(check_whole("n", n, 0, 1 << 62), 1)
        counts = np.ceil(np.round(n * self._shares, 9)).astype(int)
        return all(
            buffer.can_sample(count) for buffer, count in zip(self.buffers, counts, strict=True) if count
        )

    def sample(self, n: int, beta: float | None = None, *, fields: Fields = None, **options: Any) -> Batch:
        """As `ReplayBuffer.sample`, with `offsets`, `fill` and `goals`. Goals stay within a buffer.

        It also raises InvalidInputError for `out`, and if the buffers' fields cannot go into one batch.
        """
        if options.get("out") is not None:
            raise InvalidInputError("out: a mix cannot fill it, since the dtypes of its buffers may differ")
        names = _names(fields)
        return self._draw(n, lambda buffer, count: buffer.sample(count, beta, fields=names, **options))

    def sample_sequences(
        self, n: int, length: int, *, fields: Iterable[str] | None = None, **options: Any
    ) -> Batch:
        """As `ReplayBuffer.sample_sequences`."""
        names = _names(fields)
        return self._draw(
            n, lambda buffer, count: buffer.sample_sequences(count, length, fields=names, **options)
        )

    def _counts(self, n: int) -> np.ndarray:
        """Each share rounded down. The rows left over go to whoever rounding has cost most so far."""
        counts, fractions = np.divmod(np.round(n * self._shares, 9), 1)
        self._owed += fractions
        most_owed_first = np.argsort(np.where(fractions > 0, -self._owed, np.inf), kind="stable")
        lucky = most_owed_first[: n - int(counts.sum())]
        counts[lucky] += 1
        self._owed[lucky] -= 1
        return counts.astype(int)

    def _draw(self, n: int, draw: Callable[[Source, int], Batch]) -> Batch:
        n = check_whole("n", n, 1)
        with self._lock:
            counts, order, shares = self._counts(n), self._order.permutation(n), self._shares
        parts = []
        for source in np.flatnonzero(shares).tolist():
            # A source whose share rounds to nothing still has its say in the batch's fields and dtypes.
            count = int(counts[source])
            part = flatten(draw(self.buffers[source], max(count, 1)))
            if not count:
                part = {path: array[:0] for path, array in part.items()}
            part["id",] |= source << ID_BITS  # leaves padding's -1 as it is
            part["source",] = np.full(count, source)
            parts.append(part)
        paths = dict.fromkeys(path for part in parts for path in part)
        shared = [path for path in paths if path in _DEFAULTS or all(path in part for part in parts)]
        if lost := {path[0] for path in paths} & {"obs", "action"} - {path[0] for path in shared}:
            raise InvalidInputError(f"{', '.join(sorted(lost))}: the buffers have no such array in common")
        return unflatten((path, joined(path, parts).take(order, 0)) for path in shared)

    def _largest_id(self) -> int:
        return len(self.buffers) << ID_BITS

    def _route(self, ids: np.ndarray) -> list[tuple[Source, np.ndarray, np.ndarray]]:
        """Each buffer that is named, with where its ids are and what it calls them."""
        sources = ids >> ID_BITS
        if len(unknown := ids[(sources >= len(self.buffers)) | (ids < NO_ID)]):
            raise InvalidInputError(f"ids: got {unknown[0]}, which this mix never gave out")
        return [
            (buffer, mask, ids[mask] - (source << ID_BITS))
            for source, buffer in enumerate(self.buffers)
            if (mask := sources == source).any()
        ]

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """As `ReplayBuffer.update_priorities`, for the ids of this mix's batches.

        Each priority goes to its row's buffer. A read-only one keeps it for this process alone.
        """
        ids = as_ids(ids, self._largest_id)
        values = as_priorities(priorities, ids.shape)
        check_priorities(values)
        for buffer, mask, own_ids in self._route(ids):
            if not (buffer.read_only and isinstance(buffer.sampler, Uniform)):  # which would never use it
                buffer.update_priorities(own_ids, values[mask])

    def priorities(self, ids: Any) -> np.ndarray:
        """As `ReplayBuffer.priorities`, for the ids of this mix's batches. Padding gives 0."""
        ids = as_ids(ids, self._largest_id)
        priorities = np.zeros(ids.shape)
        for buffer, mask, own_ids in self._route(ids):
            priorities[mask] = buffer.priorities(own_ids)
        return priorities


def mix(buffers: Iterable[Source], weights: Sequence[float] | None = None) -> Mix:
    """Return a `Mix`, which samples several buffers as one.

    Args:
        buffers: ReplayBuffers or views.
        weights: A number for each, in proportion to its share of a batch. By default the shares are equal.

    Raises:
        InvalidInputError: There are no buffers or too many, or the weights are negative, all zero or not one
            for each buffer.
    """
    return Mix(buffers, weights)


def _names(fields: Fields) -> list[str] | None:
    names = as_names(fields)
    return None if names is None else [name for name in names if name != "source"]


def joined(path: KeyPath, parts: list[dict[KeyPath, np.ndarray]]) -> np.ndarray:
    """One leaf of several flat batches, concatenated. A varying axis is padded to the longest."""
    lengths = (*path[:-1], "length")
    if path[-1] == "values" and all(
        lengths in part and part[lengths].ndim < part[path].ndim for part in parts
    ):
        arrays = widened([part[path] for part in parts], parts[0][lengths].ndim)
        parts = [part | {path: array} for part, array in zip(parts, arrays, strict=True)]
    if len({part[path].dtype.hasobject for part in parts if path in part}) > 1:
        raise InvalidInputError(f"{label(path)}: some of the buffers have text, and others numbers")
    shapes = {part[path].shape[1:] for part in parts if path in part}
    if len(shapes) > 1:
        raise InvalidInputError(f"{label(path)}: the buffers have shapes {sorted(shapes)}, expected one")
    shape = shapes.pop()
    return np.concatenate(
        [
            part[path] if path in part else np.full((len(part["source",]), *shape), _DEFAULTS[path])
            for part in parts
        ]
    )
