"""Batches as PyTorch tensors, a loader that brings them to a device, and a buffer as a dataset."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from diskreplay.arguments import check_flag
from diskreplay.calls.drawing import Drawing
from diskreplay.errors import InvalidInputError, require
from diskreplay.mixing import Mix
from diskreplay.nested import Batch, flatten, map_leaves
from diskreplay.prefetching import Prefetcher, items_of
from diskreplay.sampling.batches.large import allocator

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "torch")


def as_tensor(array: np.ndarray) -> Any:
    """A tensor that shares the array's memory. Text has no tensor, and stays as it is."""
    try:
        return torch.from_numpy(array)
    except TypeError:
        if isinstance(array, torch.Tensor) or array.dtype.hasobject:
            return array
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        raise


def to_torch(batch: Batch, device: torch.device | str | None = None) -> Batch:
    """The batch with tensors on `device` in place of its arrays. Text stays an array of strings.

    On the CPU, the default, the tensors share the batch's memory. To a GPU they go through pinned memory,
    and the call does not wait for the transfer.
    """
    if device is None:
        return map_leaves(as_tensor, batch)
    target = torch.device(device)

    def convert(array: np.ndarray) -> Any:
        tensor = as_tensor(array)
        if not isinstance(tensor, torch.Tensor):
            return tensor
        if target.type == "cuda" and tensor.is_cpu:
            # PyTorch's pinned allocator holds a block of its own back until the copy has finished.
            return tensor.pin_memory().to(target, non_blocking=True)
        return tensor.to(target)

    return map_leaves(convert, batch)


class DeviceLoader(Prefetcher[Batch]):
    """Batches of tensors on `device`, which a thread prepares up to `depth` ahead. Use it in `with`.

    `source` is a function that draws a batch, such as `lambda: buffer.sample(256)`, or batches to iterate
    over, such as `buffer.epoch(256)`. For a CUDA device, a large batch is gathered straight into pinned
    memory, and each is transferred on a side stream while the one before it trains. A batch is ready
    for the stream that is current when it is taken. The source's errors are raised in their batches' places.
    """

    def __init__(
        self,
        source: Callable[[], Batch] | Iterable[Batch],
        device: torch.device | str | int,
        depth: int = 2,
    ) -> None:
        batches, target = items_of(source), torch.device(device)
        self._stream = torch.cuda.Stream(target) if target.type == "cuda" else None
        if self._stream is None:
            super().__init__(map(partial(to_torch, device=target), batches), depth)
        else:
            super().__init__(iter(partial(_transfer_next, batches, self._stream), None), depth)

    def __next__(self) -> Batch:
        batch = super().__next__()
        if self._stream is not None:
            # Or else the next transfer could reuse a dropped tensor's memory while kernels still read it.
            consumer = torch.cuda.current_stream(self._stream.device)
            for leaf in flatten(batch).values():
                if isinstance(leaf, torch.Tensor):
                    leaf.record_stream(consumer)
        return batch


def _transfer_next(batches: Iterator[Batch], stream: torch.cuda.Stream) -> Batch:
    """Runs in the loader's thread, so the allocator and the current stream that it sets affect no other."""
    allocator.set(_pinned_bytes)
    with torch.cuda.stream(stream):
        arrays = next(batches)
        tensors = to_torch(arrays, stream.device)
    stream.synchronize()  # `arrays` keeps the pinned memory from being reused until here
    return tensors


def _pinned_bytes(size: int) -> np.ndarray:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()


class ReplayDataset(torch.utils.data.IterableDataset[Batch]):
    """Whole batches of tensors, for `DataLoader(dataset, batch_size=None)`.

    An epoch is `batches` batches, shared among the workers, or endless. With `length` they are sequences.
    `options` go to `sample` or `sample_sequences`. Each worker follows the writer as a reader, with a random
    stream from PyTorch's seed. It cannot see priority updates, so under workers a sampler with priorities
    is refused unless `frozen_priorities` says that those on disk will do.
    """

    def __init__(
        self,
        buffer: Drawing | Mix,
        batch_size: int,
        *,
        batches: int | None = None,
        length: int | None = None,
        frozen_priorities: bool = False,
        **options: Any,
    ) -> None:
        self.buffer, self.batch_size, self.batches, self.length = buffer, batch_size, batches, length
        self.frozen_priorities, self.options = check_flag("frozen_priorities", frozen_priorities), options
        self._worker_seed: int | None = None

    def __len__(self) -> int:
        if self.batches is None:
            raise TypeError("an endless ReplayDataset has no length: pass batches=")
        return self.batches

    def __iter__(self) -> Iterator[Batch]:
        first, stride = 0, 1
        if (worker := torch.utils.data.get_worker_info()) is not None:
            self._start_worker(worker.seed)
            first, stride = worker.id, worker.num_workers
        for _ in itertools.count() if self.batches is None else range(first, self.batches, stride):
            if self.length is None:
                yield to_torch(self.buffer.sample(self.batch_size, **self.options))
            else:
                yield to_torch(self.buffer.sample_sequences(self.batch_size, self.length, **self.options))

    def _start_worker(self, seed: int) -> None:
        for buffer in self.buffer.buffers if isinstance(self.buffer, Mix) else [self.buffer]:
            if buffer.sampler.row_state is not None and not self.frozen_priorities:
                raise InvalidInputError(
                    f"{type(buffer.sampler).__name__} under DataLoader workers would never see the "
                    "priority updates: use num_workers=0 with dr.prefetch, or pass frozen_priorities=True"
                )
        if seed != self._worker_seed:  # a persistent worker keeps its seed, and must not repeat its epoch
            self._worker_seed = seed
            self.buffer.reseed(seed)
