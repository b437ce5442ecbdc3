"""TorchRL's memory-mapped storage, and a plain `np.memmap` of the same file.

A row holds a transition's five frames together, which is the layout that needs the fewest reads.
"""

import logging
from pathlib import Path

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, ReplayBuffer

from ..memory import files_under, load_into_cache
from . import frames
from .reading import BATCH, TRANSITION_BYTES, Turn, cold_turn

logging.getLogger("torchrl").setLevel(logging.WARNING)


class MappedPeers:
    def __init__(self, pool: Path, folder: Path, size: int) -> None:
        stacks = frames.load(pool)
        rows = np.concatenate([stacks[:, :-1], stacks[:, 1:, -1:]], axis=2)
        episodes = [TensorDict({"frames": game, **frames.other_fields()}, [frames.EPISODE]) for game in rows]
        count = -(-size // (frames.EPISODE * TRANSITION_BYTES))
        self._folder = folder
        self._storage = LazyMemmapStorage(count * frames.EPISODE, scratch_dir=folder)
        buffer = ReplayBuffer(storage=self._storage)
        torch.set_num_threads(1)  # its prefetching threads do the work side by side
        for index in range(count):
            buffer.extend(episodes[index % len(episodes)])

    def frame_files(self) -> list[Path]:
        return [self._folder / "frames.memmap"]

    def torchrl(self, prefetch: int, seconds: float) -> Turn:
        load_into_cache(set(files_under(self._folder)) - set(self.frame_files()))
        buffer = ReplayBuffer(storage=self._storage, batch_size=BATCH, prefetch=prefetch)
        turn = cold_turn(buffer.sample, self.frame_files(), seconds)
        buffer.shutdown()  # or its threads would read on into the next turn
        return turn

    def memmap(self, seconds: float) -> Turn:
        rows = np.memmap(self.frame_files()[0], np.uint8, "r").reshape(-1, TRANSITION_BYTES)
        rng = np.random.default_rng()
        return cold_turn(lambda: rows[rng.integers(len(rows), size=BATCH)], self.frame_files(), seconds)
