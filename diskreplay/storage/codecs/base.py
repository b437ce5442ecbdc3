"""What a codec has to provide."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

SMALL_FRAME_BYTES = 1 << 15  # up to this size, a Python call for each frame costs more than a copy of it

Encoder = Callable[[bytes | memoryview], bytes]


class Frame(NamedTuple):
    """What is encoded at a time: a step's value, or one frame of a stack."""

    shape: tuple[int, ...] | None  # None for text and for arrays of varying length
    dtype: np.dtype[Any]
    nbytes: int  # the exact size or, without a shape, the limit


class Blobs:
    """Blobs that lie in one block of memory. `spans` has each one's first byte and its length, as int64."""

    def __init__(self, content: memoryview, spans: np.ndarray) -> None:
        self.content, self.spans = content, spans

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[memoryview]:
        return (self.content[start : start + length] for start, length in self.spans.tolist())

    def __getitem__(self, part: slice) -> Blobs:
        return Blobs(self.content, self.spans[part])


@dataclass(frozen=True)
class Codec:
    """This one keeps the bytes as they are. A subclass's fields are its settings, which are whole numbers.

    Several threads may decode at once. Blobs are not trusted: raise ValueError for one that is malformed.
    """

    is_lossy: ClassVar[bool] = False  # if so, frames may also be added, and copied, as they are encoded
    job_bytes: ClassVar[int] = 1 << 20  # decoding this many is worth waking a thread for

    def __str__(self) -> str:
        return ":".join(map(str, (type(self).__name__.lower(), *astuple(self))))

    def suits(self, frame: Frame) -> bool:
        """Whether `compress=` applies it to such frames."""
        return False

    def check(self, frame: Frame) -> None:
        """Raise ValueError, saying what it expects, if it cannot encode such frames."""

    def check_encoded(self, frame: Frame, blob: bytes) -> None:
        """Raise ValueError unless a caller's blob holds such a frame. Only a lossy codec is asked."""

    def encoder(self, frame: Frame, dictionary: bytes | None) -> Encoder:
        """A function from a frame's bytes, in C order, to its blob. One thread uses it at a time."""
        return bytes

    def decoded_size(self, blob: memoryview) -> int:
        """The bytes that a blob decodes to. It is asked only of frames without a shape."""
        return len(blob)

    def decode(self, frame: Frame, dictionary: Any, blobs: Blobs, targets: Sequence[memoryview]) -> None:
        """Fill each target exactly. `dictionary` is None, or what `load_dictionary` gave."""
        for blob, target in zip(blobs, targets, strict=True):
            target[:] = blob

    def decode_many(self, frame: Frame, dictionary: Any, blobs: Blobs) -> Sequence[Any]:
        """The same for frames that have a shape, into memory of its own choosing: a buffer for each."""
        targets = [np.empty(frame.nbytes, np.uint8).data for _ in range(len(blobs))]
        self.decode(frame, dictionary, blobs, targets)
        return targets

    def samples_wanted(self, frame: Frame) -> int:
        """How many frames `train` should get, or 0 if it has no use for a dictionary."""
        return 0

    def train(self, frame: Frame, samples: list[bytes], current: bytes | None) -> bytes | None:
        """The dictionary to encode later frames with: a new one, the `current` one, or None for none."""

    def load_dictionary(self, blob: memoryview) -> Any:
        raise ValueError("this codec has no dictionaries")
