"""Which of a log's steps a rewrite keeps, and which it loses."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from diskreplay.jit.compiling import helper, kernel
from diskreplay.jit.operations import data_of, int32s, octets
from diskreplay.storage.format.records import DISCARDED, LAST_SHIFT, NEXT_KEY, OBS_KEY, LogRecord
from diskreplay.storage.log import bookkeeping, following
from diskreplay.storage.log.checking import FRAME, KEYFRAME, LINK, STAMP, Audit, as_audit, harm_of
from diskreplay.storage.log.lookup import as_log, cell, link_of, widen
from diskreplay.storage.log.view import DERIVED, UNLIMITED, Log, room_of
from diskreplay.structs import Address

from .log_survey import LogSurvey
from .survey import Survey

# A row's fate. Without its link, it is unknown whether it was even live. KEPT_LAST ends an episode.
UNKNOWN, DROPPED, LOST, KEPT, KEPT_LAST = range(5)


@dataclass
class Losses:
    kept_steps: int = 0
    steps: int = 0
    episodes: int = 0  # those of which no step is left
    ids: list[list[int]] = field(default_factory=list)  # inclusive ranges
    shards: set[Path] = field(default_factory=set)  # those that hold a part of a lost step


@helper
def _has_frames(audit: Audit, log: LogRecord, row: int, of_next: int) -> bool:
    """Whether all that `find_frames` reads for the deepest stack can be trusted."""
    missing = log.depth
    while missing:
        link, harm = link_of(log, row), harm_of(audit, row)
        if of_next and log.depth == 1:
            return not harm & FRAME
        if harm & LINK or (of_next and harm & FRAME):
            return False
        missing -= of_next
        if (of_next and link.tag & NEXT_KEY) or (missing and link.tag & OBS_KEY):
            last_keyframe = widen(link.keyframe, log.key_floor) + (link.tag & 3 == 3)
            return not harm & KEYFRAME and last_keyframe < log.keyframes
        if missing and not 0 < link.back <= row - log.floor:
            return False
        row, of_next = row - link.back, 1
    return True


@helper
def _fate(audit: Audit, log: LogRecord, row: int) -> int:
    harm, episode = harm_of(audit, row), widen(link_of(log, row).episode, log.episode_floor)
    if harm & LINK:
        return UNKNOWN
    if octets(audit.episodes)[min(episode, log.episodes) - log.episode_floor] & DISCARDED:
        return DROPPED
    if harm & ~STAMP or not (_has_frames(audit, log, row, 0) and _has_frames(audit, log, row, 1)):
        return LOST
    return KEPT


@kernel
def _judge(address: Address, start: int, stop: int, fates: int) -> None:
    audit = as_audit(address)
    log = as_log(audit.log)
    for row in range(start, stop):
        fate, following = _fate(audit, log, row), row + int32s(cell(log.forward, row))[0]
        if fate == KEPT and (
            following == row or link_of(log, following).step == 0 or _fate(audit, log, following) != KEPT
        ):
            fate = KEPT_LAST
        octets(data_of(fates))[row - start] = fate


def fates(survey: LogSurvey) -> Iterator[tuple[int, np.ndarray]]:
    """The fates of the rows from the tail on, in pieces, each with its first row."""
    for start, stop in survey.pieces(survey.record.tail):
        piece = np.empty(stop - start, np.uint8)
        _judge(survey.audit.address, start, stop, id(piece))
        yield start, piece


def evict(survey: Survey) -> None:
    """Evict what an open would, so that those steps are neither brought back nor counted as lost."""
    store = survey.store
    for each in survey.logs:
        if not each.harm.any() or not (each.claims.state or each.claims.published):
            each.record.dead = each.audit.dead
    for log, serial in zip(store.logs, store.manifest.first_live, strict=False):
        bookkeeping.evict_to(log.address, log.first_row_from(serial))
    store.record.capacity, store.record.fault = store.manifest.capacity or UNLIMITED, 0
    following.refresh(store.address)
    store.record.fault = 0  # damaged rows that were evicted


def count_losses(survey: LogSurvey) -> Losses:
    record, losses = survey.record, Losses()
    totals = np.zeros(KEPT_LAST + 1, np.int64)
    episode_fates = np.zeros(record.episodes - record.episode_floor + 1, np.uint8)
    for start, piece in fates(survey):
        episodes, keyframes = survey.episodes_and_keyframes(start, start + len(piece))
        np.maximum.at(episode_fates, episodes, piece)
        totals += np.bincount(piece, minlength=len(totals))
        if len(rows := start + np.flatnonzero((piece == LOST) | (piece == UNKNOWN))):
            _add_ranges(losses.ids, survey.log.ids_of(rows))
            losses.shards.update(_shards_of(survey.log, rows, keyframes[piece == LOST]))
    # The counts tell how many rows without a link were discarded, and the table which episodes they hid.
    unknown, dropped, lost = totals[:KEPT].tolist()
    losses.kept_steps = int(totals[KEPT:].sum())
    losses.steps = lost + unknown - min(max(record.dead - dropped, 0), unknown)
    hidden = _live_episodes(survey) if unknown else 0
    losses.episodes = max(int((episode_fates >= LOST).sum()), hidden) - int((episode_fates >= KEPT).sum())
    return losses


def _shards_of(log: Log, rows: np.ndarray, keyframes: np.ndarray) -> Iterator[Path]:
    """The files that hold these rows, these keyframes, and the blobs that the rows refer to."""
    entries = {"row_room": rows, "key_room": keyframes}
    for name, column in log.columns.items():
        if name not in DERIVED and room_of(name) in entries:
            yield from map(column.path, np.unique(entries[room_of(name)] >> column.spec.shift).tolist())
    if blobs := log.blobs:
        cells = np.concatenate(list(blobs.cells_needed_by(rows)))
        cells = cells.clip(log.record.blob_floor, log.record.blob_cells)  # damage can point anywhere
        for first, last in np.unique((cells - (0, 1)) >> blobs.column.spec.shift, axis=0).tolist():
            yield from map(blobs.column.path, range(first, last + 1))


def _live_episodes(survey: LogSurvey) -> int:
    """By the table if it is whole, since eviction cannot tell that a row without a link ends an episode."""
    record = survey.record
    if survey.arrays["episodes"].rows_left:
        return record.live_episodes
    states = survey.log.columns["episodes"].read(record.episode_floor, record.episodes)[:, 1]
    last_rows = states[states & DISCARDED == 0] >> LAST_SHIFT
    return int(np.count_nonzero((record.tail <= last_rows) & (last_rows < record.head)))


def _add_ranges(ranges: list[list[int]], ids: np.ndarray) -> None:
    for run in np.split(ids, np.flatnonzero(np.diff(ids) != 1) + 1):
        if ranges and ranges[-1][1] + 1 == run[0]:
            ranges[-1][1] = int(run[-1])
        else:
            ranges.append([int(run[0]), int(run[-1])])
