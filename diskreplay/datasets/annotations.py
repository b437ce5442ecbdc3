"""A buffer's metadata and its episodes' labels, on their way through a copy or a dataset."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from diskreplay.buffer import ReplayBuffer
from diskreplay.calls.drawing import Drawing
from diskreplay.errors import FormatError

Labels = dict[int, dict[str, Any]]  # by the episode's index


def labels_of(buffer: Drawing) -> Labels:
    by_id = buffer.episodes.labelled()
    ids = buffer.episodes.table()["id"].tolist() if by_id else []
    return {index: by_id[each] for index, each in enumerate(ids) if each in by_id}


def give_labels(buffer: ReplayBuffer, labels: Labels, kept: Iterable[int], start: int = 0) -> None:
    """Label the episodes from `start` on, which are copies of those with the indices `kept`."""
    alike: dict[str, list[int]] = {}  # a call costs as much for many episodes as for one
    for index, original in enumerate(kept, start):
        if labels.get(original):
            alike.setdefault(json.dumps(labels[original]), []).append(index)
    for text, indices in alike.items():
        buffer.episodes.label(indices, **json.loads(text))


def to_json(metadata: Mapping[str, Any], labels: Labels) -> dict[str, Any]:
    return {"metadata": dict(metadata), "labels": {str(index): each for index, each in labels.items()}}


def from_json(stored: Any) -> tuple[dict[str, Any], Labels]:
    try:
        labels = {int(index): dict(each) for index, each in stored.get("labels", {}).items()}
        return dict(stored.get("metadata", {})), labels
    except (AttributeError, TypeError, ValueError) as error:
        raise FormatError(f"its metadata or labels are not as diskreplay exports them: {error}") from error
