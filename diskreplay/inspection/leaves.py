"""Fields by the names that people type and read: `obs/image`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from diskreplay.buffer import ReplayBuffer
from diskreplay.nested import label, leaf_at, select_leaves


def read_fields(buffer: ReplayBuffer, ids: np.ndarray, names: Iterable[str] | None = None) -> dict[str, Any]:
    """`buffer.get(ids)` as a flat dict by such names, of all the fields or those under `names`.

    Raises NotFoundError for an unknown name or id.
    """
    leaves = select_leaves(buffer.fields, names)
    batch = buffer.get(ids, fields=list(map(label, leaves)))
    return {label(path): leaf_at(batch, path) for path in leaves}
