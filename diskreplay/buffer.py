"""ReplayBuffer: opening and closing a folder. Its other calls lie in `calls/`, a file for each kind."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from .arguments import check_optional_whole, check_seed
from .calls.adding import Adding
from .calls.checkpoints import Checkpoints
from .calls.editing import Editing
from .calls.view import Selecting
from .errors import InvalidInputError
from .handle import Handle
from .limiter import RateLimit
from .options import Options
from .sampling.episodes import Episodes
from .sampling.hindsight import Hindsight
from .sampling.samplers import Sampler, Uniform
from .storage import snapshot
from .storage.codecs import Choice, as_codec
from .storage.format import manifest
from .storage.format.json_values import MAX_METADATA_BYTES, as_json
from .storage.opening import Requested
from .storage.schema import FrameStack, declare

_UNIFORM = Uniform()


class ReplayBuffer(Adding, Selecting, Editing, Checkpoints):
    """A replay buffer in a folder, which this creates or resumes. Safe to use from several threads.

    The folder remembers `capacity`, `fields`, `frame_stack`, `compress`, `metadata`, `shard_bytes`, the
    priorities and the random state. The other settings belong to the program: pass them at each open.

    Args:
        path: The folder.
        capacity: How many steps to keep, oldest out first. None keeps all, or as many as the folder says.
        mode: "a" opens or creates, "x" only creates, and "r" only reads.
        fields: `Field`s, nested as the values are, for those that the first write should not decide.
        frame_stack: How many frames an observation stacks, or a `FrameStack`. Each frame is stored once.
        compress: "zstd" or a `Jpeg`, for the arrays that it suits.
        metadata: JSON that tells this experiment's folder from another's.
        sampler: How `sample` chooses steps.
        hindsight: Relabels the goals of sampled steps.
        n_step, gamma: How many rewards a sampled step sums, and their discount.
        min_size: `sample` is refused until this many steps can be drawn.
        seed: Starts the random stream, which then resumes with the folder.
        writer: A name under which to add beside other writers.
        limiter: Keeps adding and sampling in step.
        allow_cuts: Accept steps whose `obs` is seldom the previous `next_obs`.
        flush_interval: Seconds between background flushes. With None, only eviction causes one.
        shard_bytes: The size of the files, at creation.
        checkpoint: With mode "r", the name of the checkpoint to read.

    Raises:
        InvalidInputError: A setting is not allowed, or contradicts what the folder remembers.
        NotABufferError: The path holds something else or, with mode "r", nothing.
        AlreadyExistsError: Mode "x" finds a buffer.
        NotFoundError: There is no such checkpoint.
        LockedError: A writer of the same name, or a second one without a name, has the folder open.
        FormatError: The format is newer than this release or, as a DamagedError, a file is damaged.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        capacity: int | None = None,
        *,
        mode: Literal["a", "x", "r"] = "a",
        fields: Mapping[str, Any] | None = None,
        frame_stack: int | FrameStack | None = None,
        compress: Choice = None,
        metadata: Mapping[str, Any] | None = None,
        sampler: Sampler = _UNIFORM,
        hindsight: Hindsight | None = None,
        n_step: int = 1,
        gamma: float = 0.99,
        min_size: int = 0,
        seed: int | None = None,
        writer: str | None = None,
        limiter: RateLimit | None = None,
        allow_cuts: bool = False,
        flush_interval: float | None = 2.0,
        shard_bytes: int | None = None,
        checkpoint: str | None = None,
    ) -> None:
        if mode not in ("a", "x", "r"):
            raise InvalidInputError(f"mode: got {mode!r}, expected 'a', 'x' or 'r'")
        if checkpoint is not None and mode != "r":
            raise InvalidInputError("checkpoint= needs mode='r'; to write on from one, use restore or fork")
        if mode == "r" and (writer is not None or limiter is not None):
            raise InvalidInputError(
                "mode='r' takes no writer or limiter: a reader neither adds nor is counted"
            )
        root = Path(path).expanduser().absolute()
        if frame_stack is not None and not isinstance(frame_stack, FrameStack):
            frame_stack = FrameStack(frame_stack)
        requested = Requested(
            check_optional_whole("capacity", capacity),
            declare(fields or {}),
            frame_stack,
            check_optional_whole("shard_bytes", shard_bytes, 1 << 30),
            as_codec(compress),
            None if metadata is None else as_json("metadata", metadata, MAX_METADATA_BYTES),
        )
        options = Options(
            sampler, hindsight, n_step, gamma, min_size, writer, limiter, allow_cuts, flush_interval
        )
        if requested.capacity and options.min_size > requested.capacity:
            raise InvalidInputError(f"min_size: got {min_size}, expected at most the capacity, {capacity}")
        if checkpoint is not None:
            root = snapshot.checkpoint_path(root, checkpoint)
        self._attach(Handle(root, options))
        self._handle.open(mode, requested, seed)

    def _attach(self, handle: Handle) -> None:
        self._handle = handle
        self.episodes = Episodes(handle.access)
        handle.close_with(self.episodes)  # which may outlive the buffer, as in a scan

    def __reduce__(self) -> tuple[Any, ...]:
        """A buffer that is pickled into a worker becomes a reader there, opened when first used."""
        return _unpickle, (type(self), self.path, self._handle.options.for_reader())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        state = "closed" if self.closed else f"{len(self)} of {self.capacity or 'unlimited'} steps"
        return f"<ReplayBuffer {str(self.path)!r}, {state}>"

    def resize(self, capacity: int | None) -> None:
        """Change the capacity, evicting the oldest steps if need be. None keeps everything.

        Raises InvalidInputError for a capacity below 1, and ReadOnlyError in a reader or a named writer.
        """
        self._handle.resize(check_optional_whole("capacity", capacity))

    def clear(self) -> None:
        """Evict everything. Fields, settings and checkpoints stay, and `max_priority` returns to 1.

        Raises ReadOnlyError in a reader or a named writer.
        """
        self._handle.clear()

    def stats(self) -> dict[str, int]:
        """Counters over the buffer's whole life.

        Returns the numbers of steps `added`, `sampled`, `evicted` and `discarded`, of episodes `cut`, and of
        `stale_updates`, which came for steps that were no longer live.
        """
        return self._handle.stats()

    def flush(self) -> None:
        """Make everything durable against a power cut. Raises StorageError if the disk refuses."""
        self._handle.flush(keep_spares=True)

    def close(self) -> None:
        """Flush, end the open episodes and release the folder. Closing again does nothing.

        Raises StorageError if the flush fails. The folder is released all the same.
        """
        self._handle.close()

    def fork(
        self, path: str | os.PathLike[str], *, checkpoint: str | None = None, seed: int | None = None
    ) -> ReplayBuffer:
        """Start an independent buffer from this one, and return it open, with the same settings.

        Args:
            path: A new or empty folder. On the same file system, full shards are shared and not copied.
            checkpoint: Start from this checkpoint instead of the present state.
            seed: For the new buffer's random stream, which is fresh by default.

        Raises:
            AlreadyExistsError: There is something at `path`.
            NotFoundError: There is no such checkpoint.
        """
        check_seed(seed)
        target = Path(path).expanduser().absolute()
        if checkpoint is None:
            with self._handle.access(flush=True) as batches:
                snapshot.fork(batches.store, target, batches.store.manifest.capacity)
        else:
            with ReplayBuffer(self.path, mode="r", checkpoint=checkpoint) as source:
                snapshot.fork(source._handle.ready().store, target, manifest.read(self.path).capacity)
        return ReplayBuffer(path, seed=seed, **vars(self._handle.options.for_reader()))


def _unpickle(cls: type[ReplayBuffer], root: Path, options: Options) -> ReplayBuffer:
    buffer = cls.__new__(cls)
    buffer._attach(Handle(root, options))
    return buffer
