"""The episodes that a view draws from, and counting the steps of episodes."""

from typing import Any

import numpy as np

from diskreplay.jit.compiling import kernel
from diskreplay.jit.operations import data_of, words
from diskreplay.storage.format.records import ENDED, NO_ID, SERIAL_BITS, SERIAL_MASK
from diskreplay.storage.log.lookup import (
    as_store,
    episode_state,
    first_live_row,
    id_of,
    last_live_row,
    link_of,
    log_of,
)
from diskreplay.structs import Address

from .batches.windows import row_at_step
from .eligibility import SelectionRecord, as_rule, lacks_next

SPANS = np.dtype([("first_id", np.int64), ("last_id", np.int64), ("length", np.int32), ("ended", bool)])


class Selection:
    """Some episodes, by their keys. It belongs to no handle, and so crosses a fork or a pickle.

    `data` names the buffer's data folder, in which alone the keys hold. `spans` has a row for each key.
    """

    def __init__(self, data: str, keys: np.ndarray, spans: np.ndarray) -> None:
        self.data, self.keys, self._spans = data, keys, spans
        self.steps = int(spans["length"].sum(dtype=np.int64))  # as of when it was made
        if (keys[:-1] > keys[1:]).any():  # as with several writers
            order = np.argsort(keys, kind="stable")
            keys, spans = keys[order], spans[order]
        later_logs = np.arange(1, 1 + (keys.max(initial=0) >> SERIAL_BITS))
        logs = np.split(keys & SERIAL_MASK, np.searchsorted(keys >> SERIAL_BITS, later_logs))
        self._marks, self._logs = [], np.zeros((len(logs), 3), np.int64)
        for index, numbers in enumerate(logs):
            if len(numbers):
                self._marks.append(marks := np.zeros(numbers[-1] + 1 - numbers[0], bool))
                marks[numbers - numbers[0]] = True
                self._logs[index] = numbers[0], len(marks), marks.ctypes.data
        last_ids = np.where(spans["ended"], spans["last_id"], spans["last_id"] | SERIAL_MASK)
        self._reaches = np.maximum.accumulate(last_ids, out=last_ids)
        # With eviction under way, an episode that began earlier can have the later first live step.
        self._starts = np.minimum.accumulate(spans["first_id"][::-1])[::-1].copy()
        self.record = SelectionRecord(
            self._logs.ctypes.data, len(logs), self._starts.ctypes.data, self._reaches.ctypes.data, len(keys)
        )
        # Whoever has the record keeps what it points to alive, even past this selection.
        vars(self.record)["arrays"] = self._logs, self._marks, self._starts, self._reaches

    def __reduce__(self) -> tuple[Any, ...]:
        return Selection, (self.data, self.keys, self._spans)


@kernel
def measure(
    rule_address: Address, keys: int, count: int, skip_last: int, last_ids: int, lengths: int
) -> None:
    """For each episode, how many steps the rule admits before its last `skip_last`, and the last such step.

    The rule's length must be 1.
    """
    rule = as_rule(rule_address)
    for index in range(count):
        key, last_id, length = words(data_of(keys))[index], NO_ID, 0
        log = log_of(as_store(rule.store), key)
        last = last_live_row(log, key & SERIAL_MASK) if key >> SERIAL_BITS == log.index else -1
        if last >= 0 and (not rule.ended_only or episode_state(log, last) & ENDED):
            first = first_live_row(log, last)
            step = link_of(log, last).step - max(skip_last, int(lacks_next(log, last, rule.needs_next)))
            length = min(max(step + 1 - link_of(log, first).step, 0), last + 1 - first)
            last_id = id_of(log, row_at_step(log, last, step))
        words(data_of(last_ids))[index], words(data_of(lengths))[index] = last_id, length
