"""When a Stable-Baselines3 buffer touches its folder.

`Model.load` builds a buffer even for evaluation, and `load_replay_buffer` unpickles one while its
predecessor is alive. So a folder is only read until the first write, which alone creates, locks or restores.
"""

import copy
import os
import re
import uuid
import weakref
from pathlib import Path
from typing import Any

from diskreplay import ReplayBuffer, describe, staged
from diskreplay.errors import NotABufferError, NotEnoughDataError, NotFoundError
from diskreplay.integrations.opening import create_or_resume, global_seed
from diskreplay.storage.format.manifest import is_vacant

SAVED_PREFIX = "sb3-"
REPLACED_PREFIX = "replaced-"
NAME_ENDING = r"\d+-[0-9a-f]{8}"  # a checkpoint that we made has this after its prefix; "sb3-best" does not
_REPLACED_KEPT = 3

# By process and path. The buffer is what holds the lock, and a program may keep it longer than its model.
_writers: weakref.WeakValueDictionary[tuple[int, Path], ReplayBuffer] = weakref.WeakValueDictionary()


class Folder:
    """A buffer's folder, opened on first use. `checkpoint` names the state that it is to start from.

    While there is no buffer at `path`, that checkpoint is read from `origin`, and the first write forks it.
    """

    origin: Path | None = None  # older pickles lack it

    def __init__(self, path: Path, checkpoint: str | None = None, origin: Path | None = None) -> None:
        self.path = path
        self.checkpoint = checkpoint
        self.origin = origin
        self.writer: ReplayBuffer | None = None
        self._reader: ReplayBuffer | None = None

    def at(self, path: Path) -> Folder:
        """One that starts from the same checkpoint, and writes to `path`."""
        return Folder(path, self.checkpoint, None if self.checkpoint is None else self._source())

    def _source(self) -> Path:
        return self.origin if self.origin is not None and is_vacant(self.path) else self.path

    def _stored_length(self) -> int | None:
        """The steps to start from, or `None` while there is no buffer. Raises if the checkpoint is gone."""
        try:
            about = describe(self._source())
        except NotABufferError:
            if self.checkpoint is None:
                return None
            raise NotABufferError(
                f"the saved replay buffer refers to checkpoint {self.checkpoint!r} of {self._source()}, "
                "where there is no buffer. If the folder has moved, set `model.replay_buffer.path`."
            ) from None
        if self.checkpoint is None:
            return about["length"]
        for checkpoint in about["checkpoints"]:
            if checkpoint["name"] == self.checkpoint:
                return checkpoint["length"]
        raise NotFoundError(
            f"the saved buffer refers to checkpoint {self.checkpoint!r}, which {self._source()} does not "
            "have: it was deleted, or that folder holds another run. A branch needs a path of its own."
        )

    def is_missing(self) -> bool:
        return self.writer is None and self._reader is None and self._stored_length() is None

    def __len__(self) -> int:
        return (self._stored_length() or 0) if self.writer is None else len(self.writer)

    def read(self, **options: Any) -> ReplayBuffer:
        if self.is_missing():
            raise NotEnoughDataError(f"nothing has been added to {self.path} yet")
        if self._reader is None:
            self._reader = ReplayBuffer(self._source(), mode="r", checkpoint=self.checkpoint, **options)
        return self._reader

    def write(self, capacity: int, keep: int | None, **options: Any) -> ReplayBuffer:
        """Become the writer, in place of an earlier model of this process, and return to the checkpoint."""
        self._stored_length()  # refuses a checkpoint that is gone, before anything is created or taken over
        key = (os.getpid(), self.path)
        earlier = _writers.get(key)
        if earlier is not None and not earlier.closed and not earlier.read_only:
            _turn_into_reader(earlier)
        self._reader = None  # left open for whoever has kept it
        if self.checkpoint is not None:
            self._start_from(self.checkpoint, keep)
            self.checkpoint = self.origin = None
        self.writer = create_or_resume(self.path, capacity, **options)
        _writers[key] = self.writer
        return self.writer

    def _start_from(self, checkpoint: str, keep: int | None) -> None:
        if (source := self._source()) == self.path:
            with ReplayBuffer(self.path) as buffer:
                _make_checkpoint(buffer, REPLACED_PREFIX)  # `restore` keeps only the latest replaced state
                buffer.restore(checkpoint)
                _prune(buffer, REPLACED_PREFIX, keep or _REPLACED_KEPT)
            return
        with (
            staged(self.path, sources=[source]) as draft,
            ReplayBuffer(source, mode="r") as original,
            original.fork(draft, checkpoint=checkpoint, seed=global_seed()) as branch,
        ):
            branch.checkpoint(checkpoint)  # so that the same script can be run again

    def save(self, buffer: ReplayBuffer, keep: int | None) -> str:
        """Make a checkpoint of `buffer` for a pickle to refer to, and return its name."""
        name = _make_checkpoint(buffer, SAVED_PREFIX)
        if not buffer.read_only:
            _prune(buffer, SAVED_PREFIX, keep)
        return name

    def close(self) -> None:
        for buffer in (self.writer, self._reader):
            if buffer is not None:
                buffer.close()
        self.writer = self._reader = None


def _turn_into_reader(buffer: ReplayBuffer) -> None:
    """Release the folder, but leave the object usable: a copy of a buffer is a reader of its folder."""
    reader = copy.copy(buffer)
    buffer.close()
    vars(buffer).update(vars(reader))


def _make_checkpoint(buffer: ReplayBuffer, prefix: str) -> str:
    """Returns its name, whose random part keeps an old pickle from finding another run's."""
    name = f"{prefix}{buffer.stats()['added']}-{uuid.uuid4().hex[:8]}"
    buffer.checkpoint(name)
    return name


def _prune(buffer: ReplayBuffer, prefix: str, keep: int | None) -> None:
    if keep is not None:
        is_ours = re.compile(prefix + NAME_ENDING).fullmatch
        for old in list(filter(is_ours, buffer.checkpoints))[:-keep]:
            buffer.delete_checkpoint(old)
