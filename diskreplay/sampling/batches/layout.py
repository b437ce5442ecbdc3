"""Describing a batch to the gather kernel, and wrapping what it returns."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from diskreplay.errors import InvalidInputError, NotFoundError
from diskreplay.jit.compiling import compiled
from diskreplay.nested import Batch, KeyPath, nester, unflatten
from diskreplay.storage.blobs.decoding import Decoder
from diskreplay.storage.encodings.inputs import on_cpu
from diskreplay.storage.format.records import MAX_INT32, TERMINATED, TRUNCATED, LeafRecord
from diskreplay.storage.log.lookup import LEAF_BYTES
from diskreplay.storage.schema import Field, Schema
from diskreplay.storage.store import Store

from . import request
from .cold import COLD_BATCHES
from .direct import DirectReads
from .gather import DONE, gather
from .large import LARGE_BATCH_BYTES, LISTED_ROW_BYTES, Copies, Job, Recycler, itself

_FLAG_BITS = {("terminated",): TERMINATED, ("truncated",): TRUNCATED}
# What the links tell of a row. The names that could be a field's have a space, which a keyword's has not.
EXTRAS = {
    "discount": (request.DISCOUNT, Field((), np.float32)),
    "is_first": (request.IS_FIRST, Field((), bool)),
    "env": (request.ENV, Field((), np.int64)),
    " step": (request.STEP, Field((), np.int64)),
    " episode": (request.EPISODE, Field((), np.int64)),
}
_MAX_KEPT_BYTES = 31 << 20  # glibc adapts to blocks of up to 32 MiB
INT64, FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)
_empty = np.empty
# Pairs of a leaf that holds a goal, and the leaf of the goal's step to read in its place.
# With None, a relabelled row's value is not read at all.
Swaps = tuple[tuple[KeyPath, KeyPath | None], ...]


def check_n_step(schema: Schema, n_step: int) -> None:
    rewards = [field for path, field in schema.fields.items() if path[0] == "reward"]
    if n_step > 1 and any(field.dtype not in (np.float32, np.float64) for field in rewards):
        raise InvalidInputError(
            f"n_step sums rewards, so they must be float32 or float64, not {rewards[0].dtype}"
        )


class Layout:
    """One choice of outputs, ready to be gathered for any ids.

    With `encoded`, a lossy codec's frames come as its bytes. With `references`, no blob is read at all.
    """

    def __init__(
        self,
        store: Store,
        paths: tuple[KeyPath, ...],
        extras: tuple[str, ...] = (),
        n_step: int = 1,
        gamma: float = 1.0,
        padded: bool = False,
        swaps: Swaps = (),
        direct: DirectReads | None = None,
        encoded: bool = False,
        references: bool = False,
        recycler: Recycler | None = None,
    ) -> None:
        schema = store.manifest.schema
        assert schema is not None
        self._store, self._recycler = store, recycler or Recycler()
        self._is_large = self._met_disk = False
        self.paths = (*paths, *((name,) for name in extras))
        extra_fields = [EXTRAS[name][1] for name in extras]
        self.fields = [
            schema.stored.fields[path] for path in paths
        ] + extra_fields  # as the kernel gathers them
        self.row_bytes = sum(field.nbytes for field in [schema.fields[path] for path in paths] + extra_fields)
        has_blobs = not references and any(schema.fields[path].is_blob for path in paths)
        self._decoder = Decoder(store, self.paths, encoded) if has_blobs else None
        self._has_wide_references = any(  # as a deep stack of blobs has, which are decoded straight away
            schema.fields[path].is_blob and field.nbytes >= LISTED_ROW_BYTES
            for path, field in zip(paths, self.fields, strict=False)
        )
        self._nest = nester(self.paths)
        self._names = [path[0] for path in self.paths] if all(len(path) == 1 for path in self.paths) else None
        outputs = [_output(schema, path, n_step) for path in paths]
        for goal, achieved in swaps:
            outputs[paths.index(goal)].goal_leaf = schema.leaf_index[achieved] + 1 if achieved else -1
        outputs += [request.Output(kind=EXTRAS[name][0], depth=1) for name in extras]
        frames = sum(output.depth for output in outputs)
        self._sources = np.empty((2 * frames, request.CHUNK_ROWS), np.int64)
        self._spans = np.empty(frames * request.CHUNK_ROWS, np.dtype(request.Span))
        has_wide = any(leaf.frame_bytes >= request.WIDE_BYTES for leaf in schema.leaves)
        self._direct = direct if has_wide else None
        position = 0
        for output, field in zip(outputs, self.fields, strict=True):
            output.size, output.sources = field.nbytes, self._sources[position].ctypes.data
            position += output.depth
        self._outputs = (request.Output * len(outputs))(*outputs)
        self._request = request.Request(
            store.address,
            ctypes.addressof(self._outputs),
            len(outputs),
            sum(field.nbytes for field in self.fields),
            n_step,
            gamma,
            padded,
            has_runs=n_step == 1 and not swaps and position == len(outputs),
            reads_links=n_step > 1
            or any(
                each.depth > 1 or each.kind == request.OBS or each.kind > request.NEXT_OBS for each in outputs
            ),
            computes=any(each.kind > request.NEXT_OBS for each in outputs),
            spans=self._spans.ctypes.data,
            span_offset=self._sources.nbytes // 2,
        )
        self._address = self._request.address
        self._shape: tuple[int, ...] | None = None
        self._shapes: list[tuple[int, ...]] = []
        self._dtypes = [field.dtype for field in self.fields]

    def gather(
        self,
        ids: np.ndarray,
        last_ids: np.ndarray | None = None,
        goal_ids: np.ndarray | None = None,
        later: list[Job] | None = None,
    ) -> Batch:
        """The outputs for C-contiguous int64 ids of any shape. Large ones may be left to a job in `later`."""
        if ids.shape != self._shape:
            # Once it has freed a larger block, glibc keeps a batch's pages instead of faulting them in anew.
            _empty(min(2 * ids.size * self.row_bytes, _MAX_KEPT_BYTES), np.uint8)
            self._gather = compiled(gather)
            self._shapes, self._shape = [(*ids.shape, *field.shape) for field in self.fields], ids.shape
            self._is_large, self._request.lists_from = (
                ids.size * self._request.row_bytes >= LARGE_BATCH_BYTES,
                0,
            )
        if self._is_large:
            arrays, targets, copies = self._prepare_large(ids.size, later is not None)
        else:
            arrays = targets = [*map(_empty, self._shapes, self._dtypes)]
            copies = None
        if self._direct is not None and self._store.record.cold:
            self._direct.serve(self._request)
        outcome = self._gather(
            self._address,
            id(ids),
            0 if last_ids is None else id(last_ids),
            0 if goal_ids is None else id(goal_ids),
            ids.size,
            id(targets),
        )
        if outcome != DONE:
            self._store.raise_fault()
            raise not_live(ids.flat[outcome])
        if copies is not None or self._decoder is not None:
            return self._finish(arrays, [copies] if copies else [], later)
        if self._names is not None:
            return dict(zip(self._names, arrays))  # noqa: B905 (the keyword triples the cost of the call)
        return self._nest(arrays)

    def _finish(self, arrays: list[np.ndarray], jobs: list[Job], later: list[Job] | None) -> Batch:
        """A batch with large arrays to copy or blobs to decode, now or, if that is given, `later`."""
        leaves = zip(self.paths, arrays, strict=True)
        batch = unflatten(
            self._decoder.decode(arrays, self._recycler.empty, jobs) if self._decoder else leaves
        )
        if later is None:
            for job in jobs:
                job(itself)
        else:
            later += jobs
        return batch

    def _prepare_large(
        self, count: int, is_drawn: bool
    ) -> tuple[list[np.ndarray], list[np.ndarray], Copies | None]:
        """A large batch's arrays, what the gather fills in their place, and the job that finishes them."""
        arrays, record = [*map(self._recycler.empty, self._shapes, self._dtypes)], self._store.record
        if self._met_disk:
            self._met_disk, record.cold = False, COLD_BATCHES
        # Only the gather can ask the disk for many pages at once, or copy a scan's adjacent rows in one go.
        least = LISTED_ROW_BYTES if is_drawn else request.WIDE_BYTES
        listed = [
            position
            for position, output in enumerate(self._outputs)
            if output.kind <= request.NEXT_OBS and output.size >= least
        ]
        if record.cold or not listed or self._has_wide_references:
            self._request.lists_from = 0
            return arrays, arrays, None
        copies, targets = Copies(count, lambda: setattr(self, "_met_disk", True)), list(arrays)
        leaves = self._store.logs[0].record.leaves  # copied, since the log can be closed before the job runs
        for position in listed:
            output = self._outputs[position]
            leaf = LeafRecord.from_buffer_copy(LeafRecord.from_address(leaves + output.leaf * LEAF_BYTES))
            targets[position] = copies.add(leaf, arrays[position], output.kind == request.NEXT_OBS)
        self._request.lists_from = least
        return arrays, targets, copies


def not_live(identifier: int) -> NotFoundError:
    return NotFoundError(
        f"id {identifier} is not in the buffer: it was evicted or discarded, or never given out"
    )


def _output(schema: Schema, path: KeyPath, n_step: int) -> request.Output:
    index = schema.leaf_index[path]
    leaf = schema.leaves[index]
    if path in _FLAG_BITS:  # the link has them too, and is read anyway
        return request.Output(kind=request.FLAG, leaf=_FLAG_BITS[path], depth=1)
    if path == ("has_next",):
        kind = request.HAS_NEXT
    elif path[0] == "reward" and n_step > 1:
        kind = request.RETURN32 if leaf.field.dtype == np.float32 else request.RETURN64
    elif leaf.shared:
        kind = request.OBS if path[0] == "obs" else request.NEXT_OBS
    else:
        kind = request.LAST if path[0] == "next_obs" else request.FIRST
    return request.Output(kind=kind, leaf=index, depth=leaf.depth)


def as_ids(ids: Any, largest: Callable[[], int] = lambda: 0) -> np.ndarray:
    """A caller's ids as a C-contiguous int64 array. `largest` bounds the ids that were given out."""
    array = np.asarray(ids if type(ids) is np.ndarray else on_cpu(ids), order="C")
    if array.dtype is not INT64:
        if array.size and (array.dtype.kind not in "iu"):
            raise InvalidInputError(
                f"ids: got dtype {array.dtype}, expected the integers of a batch's id column"
            )
        if array.size and array.itemsize < 8 and largest() > MAX_INT32:
            raise InvalidInputError(
                f"ids: got {array.dtype}, which is too narrow for these ids, expected int64: "
                "keep the batch's NumPy id column, since JAX cuts integers to 32 bits"
            )
        array = array.astype(np.int64)
    return array
