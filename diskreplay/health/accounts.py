"""Checking a log's two states and its cursor against each other, and against the files that they count."""

import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..errors import DamagedError
from ..storage import files
from ..storage.arrays import ArraySpec
from ..storage.log import extent
from ..storage.records import (
    COUNT_WORDS,
    CURSOR_ROW,
    CURSOR_SEQUENCE,
    CURSOR_SESSION,
    Counts,
)
from ..storage.state import (
    COPIES,
    CURSOR,
    CURSOR_SPEC,
    State,
    cursor_rows,
    encode_state,
    read_copy,
    read_cursor,
    slot_check,
)
from .findings import Findings, Remedy, rewriting

# Each missing shard costs a map, of which a process has 65,530.
MAX_MISSING_SHARDS = 20_000
_READ_ATTEMPTS = 3  # a live writer can be caught in the middle of a copy


@dataclass
class Accounts:
    has_writer: bool
    session: int | None = None  # None if the cursor cannot be read
    state: State | None = None
    published: Counts | None = None

    @property
    def is_settled(self) -> bool:
        """Whether the last writer let go in good order, so that nothing can be half written."""
        return not self.has_writer and not (self.session or 0) & 1


def read_session(findings: Findings, folder: Path) -> int | None:
    rows = _read_cursor_rows(Findings(findings.root), folder)
    return None if rows is None else rows[0][CURSOR_SESSION]


def _read_cursor_rows(findings: Findings, folder: Path) -> list[list[int]] | None:
    path = folder / CURSOR / CURSOR_SPEC.shard_name(0)
    with findings.checking(path):
        findings.check_shard(path, CURSOR_SPEC)
    with findings.checking(path), files.opened(findings.reach(path)) as descriptor:
        CURSOR_SPEC.check_size(descriptor, path)
        content = os.pread(descriptor, CURSOR_SPEC.data_bytes, 0)
        return np.frombuffer(content, np.int64).reshape(-1, CURSOR_ROW).tolist()
    return None


def shards_on_disk(findings: Findings, folder: Path, spec: ArraySpec) -> list[int]:
    try:
        findings.reach(folder / spec.shard_name(0))
    except DamagedError:
        return []
    return spec.shards_in(folder)


def check_accounts(findings: Findings, folder: Path, specs: dict[str, ArraySpec]) -> Accounts:
    cursor = folder / CURSOR / CURSOR_SPEC.shard_name(0)
    rows = _read_cursor_rows(findings, folder)  # the session is read first, so that any later change shows
    findings.check_lock(cursor.with_name("custody.lock"))
    accounts = Accounts(
        findings.check_lock(cursor.with_name("writer.lock")), rows and rows[0][CURSOR_SESSION]
    )
    findings.check_metadata(folder)
    findings.check_metadata(cursor.parent, CURSOR_SPEC)

    def check_extent(path: Path, counts: Counts) -> None:
        if counts.head and not specs:
            raise DamagedError(path, "it counts rows, but the buffer has no fields")
        missing = sum(
            len(spec.shards(*extent(name, counts))) - len(shards_on_disk(findings, folder / name, spec))
            for name, spec in specs.items()
        )
        if missing > MAX_MISSING_SHARDS:
            raise DamagedError(path, f"it counts rows in {missing} shards that do not exist")

    states = {}
    paths = [cursor.with_name(name) for name in COPIES]
    for _ in range(_READ_ATTEMPTS):
        failures = Findings(findings.root)
        for path in paths:
            with failures.checking(path):
                state = read_copy(findings.reach(path))
                check_extent(path, state.counts)
                states[path] = state
        if states:
            accounts.state = max(states.values(), key=lambda state: state.serial)
            break
    for path, reason in failures.reasons.items():
        if not (states and path in paths and not accounts.is_settled and _may_be_torn(findings, path)):
            findings.add(path, reason, failures.remedies.get(path))
            if accounts.state and path in paths:
                findings.remedies[path] = rewriting(encode_state(accounts.state), "restore it from its twin")

    if rows is not None:
        with findings.checking(cursor):
            published = read_cursor(folder)[0]
            if published is None:
                raise DamagedError(cursor, "its checksum does not match")
            check_extent(cursor, published)
            accounts.published = published
            if accounts.is_settled:
                _check_idle_cursor(cursor, rows)
    if cursor in findings.reasons and accounts.state:
        findings.remedies[cursor] = _cursor_remedy(accounts.state, accounts.published)
    return accounts


def _may_be_torn(findings: Findings, path: Path) -> bool:
    """A crash can mix a copy's old and new pages, but leaves it a file of whole pages."""
    try:
        size = len(files.read_document(findings.reach(path)))
    except DamagedError:
        return False
    return size > 0 and size % 4096 == 0


def _check_idle_cursor(path: Path, rows: list[list[int]]) -> None:
    if any(slot[COUNT_WORDS] != slot_check(slot[:COUNT_WORDS]) for slot in rows[1:3]):
        raise DamagedError(path, "its checksum does not match")
    counts = Counts(*rows[1 + rows[0][CURSOR_SEQUENCE] % 2][:COUNT_WORDS])
    if rows[0][:CURSOR_SEQUENCE] != [counts.tail, counts.head, counts.key_floor]:
        raise DamagedError(path, "the live range that it gives Zarr's readers is wrong")


def _cursor_remedy(state: State, published: Counts | None) -> Remedy:
    action = "write it again"
    if published is None and not state.clean:
        action += " as of the last flush; any steps added after that flush are lost, and cannot be counted"
    content = cursor_rows(state, published if published and not state.clean else state.counts)
    return Remedy(action, lambda path: CURSOR_SPEC.write_shard(path, content))
