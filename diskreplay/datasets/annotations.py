"""A buffer's metadata and its episodes' labels, on their way through a copy or a dataset."""

import json
from collections.abc import Mapping
from typing import Any

from diskreplay.buffer import ReplayBuffer
from diskreplay.calls.drawing import Drawing
from diskreplay.errors import FormatError

Labels = dict[int, dict[str, Any]]  # by the episode's index


def labels_of(buffer: Drawing) -> Labels:
    return {index: labels for index, _, labels in buffer.episodes._each_labelled()}


def give_labels(buffer: ReplayBuffer, labels: Labels) -> None:
    alike: dict[str, list[int]] = {}  # a call costs as much for many episodes as for one
    for index, each in labels.items():
        alike.setdefault(json.dumps(each), []).append(index)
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
