"""The calls that read and change what is kept beside stored steps: priorities and rewritten fields."""

from typing import Any

import numpy as np

from diskreplay.sampling.batches.layout import FLOAT32, as_ids
from diskreplay.sampling.rewriting import add_fields, conformed, rewrite
from diskreplay.sampling.rowstate.priorities import as_priorities
from diskreplay.storage.format.json_values import MAX_METADATA_BYTES, as_json
from diskreplay.storage.schema import declare

from .properties import Properties


class Editing(Properties):
    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set raw priorities. In a reader or a named writer, they count for that handle's draws only.

        Args:
            ids: Step ids, of any shape. Evicted ids are dropped; the last of repeated ids wins.
            priorities: A number for each id, or one for all.

        Raises:
            InvalidInputError: A priority is NaN, infinite or negative, or an id was never given out.
        """
        handle, values = self._handle, priorities
        ids = as_ids(ids, handle.largest_id)
        # A learner's errors are taken as they are, since converting them costs a tenth of the call.
        is_plain = type(values) is np.ndarray and values.dtype is FLOAT32 and values.shape == ids.shape
        if not (is_plain and values.flags.c_contiguous):
            values = as_priorities(values, ids.shape)
        with handle.lock:
            batches = handle.batches or handle.ready()
            batches.store.refresh()
            if ids.size:
                batches.reader()  # which refuses an empty buffer
                batches.state.update_priorities(ids, values)

    def priorities(self, ids: Any) -> np.ndarray:
        """The raw priorities of these ids, before any exponent, as float64 in the shape of `ids`.

        Raises NotFoundError unless all are live.
        """
        ids = as_ids(ids, self._handle.largest_id)
        with self._handle.access() as batches:
            batches.get(ids, fields=())  # which refuses ids that are not live
            return batches.state.read_priorities(ids)

    def masses(self, ids: Any) -> np.ndarray:
        """The sampler's unnormalised chance of drawing each id, as float64 in the shape of `ids`.

        Raises NotFoundError unless all are live.
        """
        ids = as_ids(ids, self._handle.largest_id)
        with self._handle.access() as batches:
            batches.get(ids, fields=())
            return batches.sampler.masses_of(batches.live, ids) if ids.size else np.ones(ids.shape)

    @property
    def max_priority(self) -> float:
        """The largest raw priority so far, which new steps get."""
        with self._handle.access() as batches:
            if batches.store.manifest.schema and batches.state.has_priorities:
                batches.state.priorities()
            return max(batches.state.tally.max_priority, 1.0)

    def update(self, ids: Any, **fields: Any) -> None:
        """Rewrite fields of stored steps. Once this returns, the values survive the process.

        Args:
            ids: Step ids, of any shape. Padding and evicted ids are dropped; the last of repeated ids wins.
            **fields: A value for each id, or one text for all. Any field will do but the observations and
                the flags. In a dict, only the keys that are given change.

        Raises:
            InvalidInputError: A field is unknown or cannot be rewritten, or a value does not fit it.
            ReadOnlyError: This is a reader or a named writer.
            StorageError: There is no room for the rewritten values.
        """
        ids = as_ids(ids, self._handle.largest_id)
        with self._handle.access() as batches:
            self._handle.owner("update")
            rewrite(batches.state, ids, conformed(batches.schema(), fields, ids.shape))

    def add_field(self, name: str, field: Any) -> None:
        """Give every step one more field, which reads as zeros until `update` or `add` gives it a value.

        Args:
            name: A new name. Adding a field that is there already, as it is, does nothing.
            field: A `Field` without a codec, or a dict of them.

        Raises:
            InvalidInputError: The name is taken or reserved, or the field has a codec.
            ReadOnlyError: This is a reader or a named writer.
        """
        added = declare({name: field})
        with self._handle.access() as batches:
            add_fields(self._handle.owner("add a field"), added, batches.check_schema)

    def add_metadata(self, /, **metadata: Any) -> None:
        """Store more keys in `metadata`, as opening the folder with them would. It is durable at once.

        Raises:
            InvalidInputError: A value is not JSON, a key is stored with another value, or the whole
                would exceed 1 MiB.
            ReadOnlyError: This handle only reads.
        """
        values = as_json("metadata", metadata, MAX_METADATA_BYTES)
        with self._handle.access():
            self._handle.writable("add metadata").add_metadata(values)
