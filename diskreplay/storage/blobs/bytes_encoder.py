"""Encoding a leaf whose values come as bytes: text, arrays of varying length, or frames encoded already."""

from collections.abc import Iterator

import numpy as np

from diskreplay.storage.log import blob_array
from diskreplay.storage.log.blob_array import EMPTY_REFERENCE, form_of
from diskreplay.storage.schema import Leaf

from .call import Call
from .forms import Frames

_RECENT_BYTES = 16 << 20
_ENTRY_BYTES = 128  # what Python needs to remember a frame, beside its content


class BytesEncoder:
    """As `splitting` explains, the same frame must get the same reference wherever the log may share it."""

    def __init__(self, leaf: Leaf, call: Call) -> None:
        self._leaf, self._call = leaf, call
        # A frame that has a shape comes encoded.
        self._encode = leaf.codec.encoder(leaf.frame, None) if leaf.frame.shape is None else bytes
        self._head = -1  # the log's, when the last call began
        self.forget()

    def forget(self) -> None:
        """Drop what it knows of earlier calls."""
        # Each environment's last next_obs and its references: as the log has it, and as the call leaves it.
        self._stored: dict[int, tuple[Frames, list[bytes]]] = {}
        self._pending: dict[int, tuple[Frames, list[bytes]]] = {}
        self._prune_at = 64
        self._forget_recent()

    def _forget_recent(self) -> None:
        self._recent: dict[bytes, bytes] = {}
        self._recent_bytes, self._recent_start = 0, self._call.writer.blob_cells

    def encode(self, obs: Iterator[Frames] | None, values: Iterator[Frames]) -> tuple[np.ndarray, np.ndarray]:
        """The references of obs and next_obs, or twice those of another field."""
        self._settle()
        call, after = self._call, bytearray()
        before = after if obs is None else bytearray()
        if obs is None:
            for (frame,) in values:
                after += self._reference(frame)
        else:
            for env, frames, next_frames in zip(call.envs(), obs, values, strict=True):
                last = self._pending.get(env) or (self._stored.get(env) if call.is_open(env) else None)
                references = last[1] if last and last[0] == frames else list(map(self._reference, frames))
                before += b"".join(references)
                references = references[1:] if next_frames[:-1] == frames[1:] else []
                references += map(self._reference, next_frames[len(references) :])
                after += b"".join(references)
                self._pending[env] = next_frames, references
        shape = call.steps + self._leaf.stored.shape
        return np.ndarray(shape, np.int64, before), np.ndarray(shape, np.int64, after)

    def _settle(self) -> None:
        """Keep what the last call stored, unless it was refused. Only now is that sure, even after Ctrl-C."""
        if self._call.log.head > self._head:
            self._stored.update(self._pending)
        else:
            self._forget_recent()
        self._pending, self._head = {}, self._call.log.head
        if len(self._stored) > self._prune_at:
            self._stored = {env: last for env, last in self._stored.items() if self._call.is_open(env)}
            self._prune_at = 64 + 2 * len(self._stored)

    def _reference(self, frame: bytes) -> bytes:
        """A repeat is stored again only when it has fallen so far behind that it would keep old shards."""
        if (
            self._call.writer.blob_cells - self._recent_start > blob_array.WINDOW
            or self._recent_bytes > _RECENT_BYTES
        ):
            self._forget_recent()
        if (reference := self._recent.get(frame) if frame else EMPTY_REFERENCE) is None:
            reference = self._recent[frame] = self._call.store(self._encode(frame), form_of(len(frame)))
            self._recent_bytes += len(frame) + _ENTRY_BYTES
        return reference
