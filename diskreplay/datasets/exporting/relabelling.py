"""Episodes followed by their hindsight copies, for tools that do not relabel."""

from collections.abc import Iterable, Iterator

import numpy as np

import diskreplay as dr
from diskreplay.nested import Batch, flatten, map_leaves, unflatten

from ..columns import Rows, row_count
from ..transitions import EPISODE_END, HAS_NEXT, TERMINATED, discontinuities, episode_pieces


def relabelled(
    blocks: Iterable[Rows],
    buffer: dr.ReplayBuffer,
    hindsight: dr.Hindsight,
    gamma: float,
    rng: np.random.Generator,
) -> Iterator[Rows]:
    pieces: list[Rows] = []
    for piece in episode_pieces(blocks):
        pieces.append(piece)
        if not piece[EPISODE_END][-1]:
            continue
        episode = {key: np.concatenate([rows[key] for rows in pieces]) for key in piece if key != EPISODE_END}
        pieces = []
        known = episode.pop(HAS_NEXT, np.ones(row_count(episode), bool))  # else its achieved goal is unknown
        if length := int(known.sum()):
            steps = unflatten((key, array[:length]) for key, array in episode.items())
            copies = hindsight.relabel_episode(
                steps, rng, gamma=gamma, random_states=lambda count: _random_states(buffer, count)
            )
            yield _with_ends(flatten(copies), length)


def _with_ends(rows: Rows, length: int) -> Rows:
    """Mark where relabelled rows stop being one trajectory: at a copy's end, or where the goal changes."""
    ends = discontinuities(rows) | rows.get(TERMINATED, False)
    ends[length - 1 :: length] = True
    return rows | {EPISODE_END: ends}


def _random_states(buffer: dr.ReplayBuffer, count: int) -> Batch | np.ndarray:
    fields = [name for name in ("next_obs", "has_next") if name in buffer.fields]
    drawn = buffer.sample(count, fields=fields)
    while "has_next" in drawn and (blank := np.flatnonzero(~drawn["has_next"])).size:
        again = buffer.sample(len(blank), fields=fields)
        map_leaves(lambda kept, new, rows=blank: kept.__setitem__(rows, new), drawn, again)
    return drawn["next_obs"]
