"""Views of some of a buffer's episodes, and the calls that make them."""

from typing import Any

import numpy as np

from diskreplay.arguments import check_number, check_whole
from diskreplay.errors import NotEnoughDataError
from diskreplay.sampling.batches.pipeline import Batches
from diskreplay.sampling.episodes import Episodes
from diskreplay.sampling.listing import LENGTHS, by_their_starts, table_of
from diskreplay.sampling.selection import SPANS, Selection

from .drawing import MAX_SEED, Drawing


class Selecting(Drawing):
    def select(self, episodes: Any) -> View:
        """A view of the episodes that `episodes` names: indices, a mask, or rows of `episodes.table()`.

        Nothing is copied. The view has each episode once, in the order of their starts.

        Raises NotFoundError for an index that is out of range or a mask of another length.
        """
        with self._handle.access() as batches:
            chosen = self.episodes._chosen(batches, episodes)
            if self._selection is None:
                return self._view(batches, by_their_starts(batches.store, np.unique(chosen)))
            keys = self.episodes._keys(batches)  # rows of a table can name any episode of the buffer
            return self._view(batches, keys[np.isin(keys, chosen)])

    def split(self, fraction: float, seed: int = 0) -> tuple[View, View]:
        """Two views: the rest, and `fraction` of the episodes, which `seed` picks at random.

        Unless `fraction` is 0 or 1, each gets at least one episode. The same episodes and seed give the same
        split in every process, and few episodes change sides when others are added or evicted.

        Raises InvalidInputError unless `fraction` is from 0 to 1, and NotEnoughDataError if two episodes are
        needed and there are fewer.
        """
        fraction, seed = check_number("fraction", fraction, 0, 1), check_whole("seed", seed, 0, MAX_SEED)
        with self._handle.access() as batches:
            keys = self.episodes._keys(batches)
            count = round(fraction * len(keys))
            if 0 < fraction < 1:
                if len(keys) < 2:
                    raise NotEnoughDataError(
                        f"cannot split {len(keys)} episodes of {self.path}: it takes two"
                    )
                count = min(max(count, 1), len(keys) - 1)
            chosen = np.zeros(len(keys), bool)
            if count:
                chosen[np.argpartition(_lots(keys, seed), count - 1)[:count]] = True
            return self._view(batches, keys[~chosen]), self._view(batches, keys[chosen])

    def _view(self, batches: Batches, keys: np.ndarray) -> View:
        buffer = self.buffer if isinstance(self, View) else self
        store = batches.store
        return View(buffer, Selection(store.manifest.data, keys, table_of(store, keys, SPANS)))


def _lots(keys: np.ndarray, seed: int) -> np.ndarray:
    """A random number for each episode, which depends on nothing but its key and the seed (SplitMix64)."""
    lots = keys.astype(np.uint64) + np.random.SeedSequence(seed).generate_state(1, np.uint64)
    for factor, shift in ((0x9E3779B97F4A7C15, 30), (0xBF58476D1CE4E5B9, 27), (0x94D049BB133111EB, 31)):
        lots *= np.uint64(factor)
        lots ^= lots >> np.uint64(shift)
    return lots


class SelectedEpisodes(Episodes):
    """Those of a view's episodes that still have live steps."""

    _selection: Selection

    def __init__(self, whole: Episodes, selection: Selection) -> None:
        super().__init__(whole._access)
        self._whole, self._selection = whole, selection  # the buffer stays open while `whole` lives

    def _list_keys(self, batches: Batches) -> np.ndarray:
        batches.scope(self._selection)  # which refuses keys from before a restore
        keys = self._selection.keys
        return keys[table_of(batches.store, keys, LENGTHS)["length"] > 0]


class View(Selecting):
    """Some episodes of `buffer`, from `select` or `split`, with all of its calls that draw and read.

    It shares the buffer's sampler, priorities and random stream, and follows its episodes as they grow, are
    evicted or are dropped. Goals, too, come from these episodes alone. It can go into `mix`, and be pickled
    to a worker. After the buffer's `restore`, its calls raise NotFoundError.
    """

    def __init__(self, buffer: Any, selection: Selection) -> None:
        self.buffer, self._handle, self._selection = buffer, buffer._handle, selection
        self.episodes = SelectedEpisodes(buffer.episodes, selection)

    def __reduce__(self) -> tuple[Any, ...]:
        return View, (self.buffer, self._selection)

    def __repr__(self) -> str:
        return f"<View of {self.buffer!r}>"

    def __len__(self) -> int:
        with self._handle.access() as batches:
            return batches.scope(self._selection).live.count()

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """As `ReplayBuffer.update_priorities`."""
        self.buffer.update_priorities(ids, priorities)

    def priorities(self, ids: Any) -> np.ndarray:
        """As `ReplayBuffer.priorities`."""
        return self.buffer.priorities(ids)
