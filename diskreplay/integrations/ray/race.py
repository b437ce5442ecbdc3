"""Sharing a batch among shards exactly as one buffer would.

Each drawable row rings at random times, at a rate equal to its mass, and the first n rings of all shards
are the batch. A shard finds its own rings by letting all its rows ring and ignoring those that cannot be
drawn, so nobody needs the sum of the drawable masses, which only a scan could give.
"""

from collections.abc import Mapping

import numpy as np

from diskreplay.sampling.rows import Rows

_MAX_TRIES_AT_ONCE = 1 << 16


def first_rings(rows: Rows, n: int, *, weighted: bool) -> np.ndarray:
    """The times of a shard's first n rings, or none if it has nothing to draw."""
    rng, total = rows.rng, rows.total_mass if weighted else len(rows)
    rings, now, size, tries_left = np.empty(0), 0.0, n, len(rows) // 8 + 64 * n
    while total > 0 and len(rings) < n and tries_left > 0:
        points = rng.random(size) * total
        ids = rows.at_mass(points) if weighted else rows.at(points.astype(np.int64))
        times = now + np.cumsum(rng.exponential(1 / total, size))
        rings = np.append(rings, times[rows.drawable(ids)])
        now, size, tries_left = times[-1], min(2 * size, _MAX_TRIES_AT_ONCE), tries_left - size
    if len(rings) < n:  # so little is drawable that a scan is quicker
        ids = rows.all()
        if (mass := rows.masses(ids).sum() if weighted else len(ids)) > 0:
            rings = np.append(rings, now + np.cumsum(rng.exponential(1 / mass, n)))
    return rings[:n]


def winners(rings: Mapping[int, np.ndarray], n: int) -> np.ndarray:
    """For each place in the batch, the shard that fills it."""
    shards = np.repeat(list(rings), [len(times) for times in rings.values()])
    return shards[np.argsort(np.concatenate(list(rings.values())))[:n]]
