"""Checking one kind of row state, such as the priorities, with that kind's own test of its cells."""

from pathlib import Path
from typing import Any

import numpy as np

from diskreplay.sampling.rowstate.side_arrays import Kind, read_progress
from diskreplay.storage.format import documents, ownership
from diskreplay.storage.format.arrays import METADATA, group_metadata

from .damaged_shards import read_remains, shard_ranges
from .findings import REMOVE, Findings, Remedy, replacing
from .log_survey import LogSurvey

_PIECE_BYTES = 2 << 20


def blank_note(kind: Kind) -> bytes:
    """A progress note that vouches for nothing, so that the next open takes the cells as it finds them."""
    note: dict[str, object] = {"name": kind.name, "settings": None, "clean": False, "marks": []}
    return group_metadata({"diskreplay": documents.seal(note)})


class StateSurvey:
    """Making one checks the state."""

    def __init__(
        self, findings: Findings, folder: Path, kind: Kind, logs: list[LogSurvey], *, must_exist: bool
    ) -> None:
        self._findings, self.folder, self.kind = findings, folder, kind
        self.note: dict[str, Any] | None = None
        self.has_files, path = must_exist, folder / METADATA
        with findings.checking(path, REMOVE if kind.restarts else replacing(blank_note(kind))):
            findings.confined(path)
            self.has_files = must_exist or ownership.has_state_arrays(folder, len(logs))
            self.note = note = read_progress(folder)
            if not kind.restarts and self.has_files and (note is None or note["settings"] is not None):
                self.note = None
                findings.add(
                    path, "it has settings" if note else "it is missing", replacing(blank_note(kind))
                )
        if kind.restarts and (self.note is None or (kind.derived and not self.note["clean"])):
            return  # it starts again when it is next needed
        for each in logs:
            # A crash may tear a cell, or leave one of a row that was lost. Readers pass over those.
            has_crashed = any(
                not log.state.clean or log.record.break_offset for log in (logs[0].log, each.log)
            )
            with findings.checking(path, REMOVE), documents.parsing(path):  # the test reads its settings
                self._check(each, tests_cells=not (kind.may_tear and has_crashed))

    def _check(self, survey: LogSurvey, *, tests_cells: bool) -> None:
        findings, spec, shift, record = self._findings, self.kind.spec, self.kind.block_shift, survey.record
        folder, marks = self.folder / survey.log.folder.name, self.note["marks"] if self.note else []
        tail, head = marks[survey.log.index][:2] if survey.log.index < len(marks) else (0, 0)
        tail, head = max(tail, record.tail), min(head, record.head)
        # Only the files that the note vouches for must exist.
        vouched = {
            shard for shard, _, _ in shard_ranges(spec, tail >> shift, -(-head >> shift)) if tail < head
        }
        if vouched and self.note and self.note["clean"]:
            findings.check_metadata(folder, spec, -(-head >> shift))
        with findings.checking(folder, REMOVE):
            findings.confined(folder / METADATA)
        present = set() if self.kind.derived else set(findings.shards_in(folder, spec))
        last = head if self.kind.derived else record.head
        for shard, start, stop in shard_ranges(spec, record.tail >> shift, -(-last >> shift)):
            path = folder / spec.shard_name(shard)
            if shard in vouched:
                with findings.checking(path):
                    needed = -(-head >> shift) - (shard << spec.shift)
                    findings.check_shard(path, spec, needed, closed=bool(self.note and self.note["clean"]))
            if shard in vouched | present:
                lost = 0
                for first in range(start, stop, piece := max(_PIECE_BYTES // spec.row_bytes, 1)):
                    _, wrong, missing = self.read(survey, first, min(first + piece, stop))
                    if tests_cells and wrong.any():
                        findings.add(
                            path, f"{self.kind.fault}, first at row {(first + wrong.argmax()) << shift}"
                        )
                    lost += int(wrong.sum()) + missing
                if path in findings.reasons:
                    findings.remedies[path] = self._remedy(survey, start, stop, lost)
                    if not self.kind.restarts:
                        findings.renew_metadata(folder, spec, record.head)

    def read(self, survey: LogSurvey, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, int]:
        """Cells, with zeros for the wrong and the missing; which are wrong; and how many are missing."""
        spec, missing = self.kind.spec, stop - start
        cells = np.zeros((stop - start, *spec.shape), spec.dtype)
        for shard, low, high in shard_ranges(spec, start, stop):
            path = self.folder / survey.log.folder.name / spec.shard_name(shard)
            target = cells[low - start : high - start].data
            missing -= read_remains(self._findings, path, spec, target, low % (1 << spec.shift))
        wrong = self.kind.is_wrong(
            cells, survey.log.ids_of(np.arange(start, stop)), self.note and self.note["settings"]
        )
        cells[wrong] = 0
        return cells, wrong, missing

    def _remedy(self, survey: LogSurvey, start: int, stop: int, lost: int) -> Remedy:
        if self.kind.restarts:
            return REMOVE
        spec = self.kind.spec

        def write(path: Path) -> None:
            evicted = bytes(start % (1 << spec.shift) * spec.row_bytes)
            spec.write_shard(path, evicted + self.read(survey, start, stop)[0].tobytes())

        return Remedy(f"write it again; {lost} of its steps {self.kind.if_lost}", write)

    def is_damaged(self) -> bool:
        return any(path.is_relative_to(self.folder) for path in self._findings.reasons)

    def restart(self) -> None:
        """Without its note, the state is made anew when it is next needed."""
        if self.note:
            self._findings.remedies[self.folder / METADATA] = Remedy(
                f"remove it; the steps {self.kind.if_lost}"
            )
