"""When a Stable-Baselines3 buffer touches its folder.

`Model.load` builds a buffer even for evaluation, and `load_replay_buffer` unpickles one while its
predecessor is alive. So a folder is only read until the first write, which alone creates, locks or restores.
"""

import os
import uuid
import weakref
from pathlib import Path
from typing import Any

from diskreplay import ReplayBuffer, describe
from diskreplay.errors import LockedError, NotABufferError, NotFoundError
from diskreplay.integrations.opening import create_or_resume

CHECKPOINT_PREFIX = "sb3-"

_writers: "weakref.WeakValueDictionary[tuple[int, Path], Folder]" = weakref.WeakValueDictionary()


class Folder:
    """A buffer's folder, opened on first use. `checkpoint` names the state that it is to start from."""

    def __init__(self, path: Path, checkpoint: str | None = None) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self.writer: ReplayBuffer | None = None
        self._reader: ReplayBuffer | None = None
        self._replaced = False

    def summary(self) -> dict[str, Any] | None:
        """What `describe` says, or `None` while there is no buffer."""
        try:
            return describe(self.path)
        except NotABufferError:
            if self.checkpoint is None:
                return None
            raise NotABufferError(
                f"the saved replay buffer refers to checkpoint {self.checkpoint!r} of {self.path}, where "
                "there is no buffer. If the folder has moved, set `model.replay_buffer.path`."
            ) from None

    def is_missing(self) -> bool:
        return self.writer is None and self._reader is None and self.summary() is None

    def __len__(self) -> int:
        if self.writer is not None:
            return len(self.writer)
        summary = self.summary()
        if summary is None:
            return 0
        return (summary if self.checkpoint is None else self._checkpoint_in(summary))["length"]

    def _checkpoint_in(self, summary: dict[str, Any]) -> dict[str, Any]:
        for checkpoint in summary["checkpoints"]:
            if checkpoint["name"] == self.checkpoint:
                return checkpoint
        raise NotFoundError(
            f"the saved buffer refers to checkpoint {self.checkpoint!r}, which {self.path} does not have"
        )

    def read(self, **options: Any) -> ReplayBuffer:
        if self.writer is not None:
            return self.writer
        if self._reader is None:
            self._reader = ReplayBuffer(self.path, mode="r", checkpoint=self.checkpoint, **options)
        return self._reader

    def write(self, capacity: int, **options: Any) -> ReplayBuffer:
        """Become the writer, in place of an earlier model of this process, and return to the checkpoint."""
        if self._replaced:
            raise LockedError(f"a newer model has taken over {self.path}; give each run a path of its own")
        if self.checkpoint is not None:
            len(self)  # a missing folder or checkpoint is refused before anything is created or taken over
        key = (os.getpid(), self.path)
        earlier = _writers.get(key)
        if earlier is not None and earlier.writer is not None:
            earlier.close()
            earlier._replaced = True
        self.close()
        if self.checkpoint is not None:
            with ReplayBuffer(self.path) as buffer:
                buffer.restore(self.checkpoint)
            self.checkpoint = None
        self.writer = create_or_resume(self.path, capacity, **options)
        _writers[key] = self
        return self.writer

    def save(self, buffer: ReplayBuffer, keep: int | None) -> str:
        """Name a checkpoint of `buffer`. The random part keeps an old pickle from finding another run's."""
        name = f"{CHECKPOINT_PREFIX}{buffer.stats()['added']}-{uuid.uuid4().hex[:8]}"
        buffer.checkpoint(name)
        if keep is not None and buffer is self.writer:
            for old in [name for name in buffer.checkpoints if name.startswith(CHECKPOINT_PREFIX)][:-keep]:
                buffer.delete_checkpoint(old)
        return name

    def close(self) -> None:
        for buffer in (self.writer, self._reader):
            if buffer is not None:
                buffer.close()
        self.writer = self._reader = None
