"""One writer's log, read in spite of damage, with a verdict on every row."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from diskreplay.errors import DamagedError
from diskreplay.storage.format.records import BLOBS, DISCARDED, Counts
from diskreplay.storage.format.state import COPIES, CURSOR_SPEC, State, cursor_rows
from diskreplay.storage.log import checking
from diskreplay.storage.log.blob_array import cells_of, lengths_of, starts_of
from diskreplay.storage.log.checking import EVERYTHING, FRAME, KEYFRAME, VALUE
from diskreplay.storage.log.checksum import checksum_errors
from diskreplay.storage.log.view import DERIVED, Log, extent, room_of
from diskreplay.storage.store import Store
from diskreplay.system.mapping import Access

from .damaged_shards import SalvagedColumn, shard_ranges
from .findings import Findings, Remedy
from .lost_counts import counts_on_disk, find_breaks
from .state_and_cursor import check_claims, cursor_file

_PIECE_ROWS = 1 << 18
_PIECE_BYTES = 64 << 20
_WIDE_ROW_BYTES = 4096
_MISMATCH = "its checksum does not match"


class LogSurvey:
    """Making one checks the log. No file is changed."""

    def __init__(self, findings: Findings, store: Store, index: int) -> None:
        self._findings, self._store, self._index = findings, store, index
        folder, specs = findings.root / store.manifest.data / f"log-{index}", store.manifest.arrays(index)
        self.claims = claims = check_claims(findings, folder, specs)
        claimed = claims.published or counts_on_disk(findings, folder, specs, claims.state)
        state = claims.state or State(claimed)
        self.needs_rewrite = claims.state is None  # whether the damage is beyond mending file by file
        if state.described:
            for name, spec in specs.items():
                if state.clean:  # a writer renews the metadata as it goes, and after a crash
                    findings.check_metadata(folder / name, spec, extent(name, state.counts)[1])
            for group in {name.partition("/")[0] for name in specs if "/" in name}:
                findings.check_metadata(folder / group)
        latest = state.counts if state.clean or claimed.head < state.counts.head else claimed
        self._check(state, latest, recovers=not claims.has_writer)
        # A recovery stops at the first damaged row, as if a power cut had lost all the later ones.
        if self.needs_rewrite and not (state.clean or claims.has_writer):
            self._check(state, latest, recovers=False)
        if not self.needs_rewrite:
            self._add_remedies()

    def _check(self, state: State, latest: Counts, *, recovers: bool) -> None:
        """Load the log, as an open would recover it or else up to the `latest` counts, and check it."""
        store, certain = self._store, state.counts if recovers else latest
        self.log = log = Log(store.root, store.manifest, self._index, store.record, Access.PRIVATE, state)
        self.record, self.arrays = log.record, {}
        for name, column in log.columns.items():
            access = Access.PRIVATE if name in DERIVED else Access.READ
            self.arrays[name] = SalvagedColumn(column, self._findings, is_closed=state.clean)
            self.arrays[name].map(*extent(name, certain), extent(name, latest)[1], access)
        log.set_counts(certain)
        if recovers:
            try:
                log.recover(Access.PRIVATE, latest)
            except DamagedError as error:
                self._findings.add(Path(str(error.path)), error.reason)
                self.needs_rewrite = True
                return
        record = log.record
        self.harm = np.zeros(record.head - record.floor, np.uint8)  # pages of zeros take no memory
        self._episodes = np.zeros(record.episodes - record.episode_floor + 1, np.uint8)
        self.audit = checking.Audit(log.address, self.harm.ctypes.data, self._episodes.ctypes.data)
        if log.columns:
            if self.claims.state is None:
                find_breaks(log, store.manifest.first_unused[self._index : self._index + 1])
            self._check_discards()
            for start, stop in self.pieces(record.floor):
                self._check_rows(start, stop)
                self._check_blobs(start, stop)
            if not self.claims.has_writer:  # a live writer is ahead of this view of them
                self._check_derived()

    def pieces(self, start: int) -> Iterator[tuple[int, int]]:
        """The rows from `start` on, in ranges that each lie in one shard of the links."""
        columns, record = self.log.columns, self.record
        row_bytes = sum(each.spec.row_bytes for name, each in columns.items() if room_of(name) == "row_room")
        size = min(
            _PIECE_ROWS, 1 << (_PIECE_BYTES // row_bytes).bit_length(), 1 << columns["links"].spec.shift
        )
        keyframe = record.key_floor
        while start < record.head:
            stop = min((start | (size - 1)) + 1, record.head)
            yield start, stop
            reached = min(self.episodes_and_keyframes(stop - 1, stop)[1][0], record.keyframes)
            for name, array in self.arrays.items():
                array.drop_pages(*(keyframe, reached) if room_of(name) == "key_room" else (start, stop))
            start, keyframe = stop, reached

    def episodes_and_keyframes(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """What the rows' links name. Episodes are counted from their floor, and keyframes from 0."""
        floors = np.array([self.record.episode_floor, self.record.key_floor])
        episodes, keyframes = ((self.log.columns["links"].read(start, stop)[:, 4:6] - floors) & 0xFFFFFFFF).T
        return np.minimum(episodes, len(self._episodes) - 1), keyframes + floors[1]

    def _check_discards(self) -> None:
        record, events, table = self.record, self.log.columns["discards"], self.log.columns["episodes"]
        is_whole = True
        for _, start, stop in shard_ranges(events.spec, record.discard_floor, record.discards):
            sound = np.empty(stop - start, bool)
            checking.check_discards(self.log.address, start, stop, id(sound))
            episodes = events.read(start, stop)[sound, 0] - record.episode_floor
            self._episodes[episodes[(episodes >= 0) & (episodes < len(self._episodes) - 1)]] = DISCARDED
            if not sound.all():
                self._findings.add(
                    events.path_of_row(start), f"{_MISMATCH}, first at entry {start + sound.argmin()}"
                )
                self.needs_rewrite, is_whole = True, False
        if not is_whole:  # the table of episodes has a second record of them
            states = table.read(record.episode_floor, record.episodes)[:, 1]
            self._episodes[:-1] |= (states & DISCARDED).astype(np.uint8)

    def _check_rows(self, start: int, stop: int) -> None:
        assert self._store.manifest.schema
        rows, errors = np.arange(start, stop), np.empty(stop - start, np.int64)
        # Wide rows that are gone are not summed as zeros, since a manifest can make them absurdly wide.
        if any(
            (name == "links" or array.column.spec.row_bytes > _WIDE_ROW_BYTES) and array.is_gone(start, stop)
            for name, array in self.arrays.items()
            if room_of(name) == "row_room"
        ):
            return self._harm(rows, EVERYTHING)
        if checksum_errors(self.log.address, start, stop, self.record.keyframes, id(errors)) == stop:
            return
        episodes, keyframes = self.episodes_and_keyframes(start, stop)
        unexplained, is_reported = errors != 0, np.zeros(stop - start, bool)
        # The values of discarded steps may have been given back to the disk, but never their links.
        is_dead = (self._episodes[episodes] != 0) & (self.log.columns["links"].read(start, stop)[:, 6] != 0)
        for name, harm, explained in checking.blame(self._store.manifest.schema, errors):
            entries, array = keyframes if harm == KEYFRAME else rows, self.arrays[name]
            explained &= unexplained & (~is_dead | (name in ("links", "stamps")))
            unexplained &= ~explained
            self._harm(rows[explained], harm)
            self._report(name, entries[explained], rows[explained], _MISMATCH)
            is_reported |= np.isin(entries >> array.column.spec.shift, list(array.rows_left))
        self._harm(rows[unexplained & ~is_dead], EVERYTHING)
        rows = rows[unexplained & ~is_dead & ~is_reported]
        self._report("links", rows, rows, f"{_MISMATCH} (or several arrays are damaged)")

    def _check_blobs(self, start: int, stop: int) -> None:
        """Only references that are sound themselves are followed."""
        if (blobs := self.log.blobs) is None:
            return
        record, is_live = self.record, self._episodes[self.episodes_and_keyframes(start, stop)[0]] == 0
        for found in blobs.references(start, stop, record.keyframes):
            harms = np.where(found.in_keyframe, KEYFRAME, FRAME if found.leaf.shared else VALUE)
            is_due = is_live[found.rows - start] & (self.harm[found.rows - record.floor] & harms == 0)
            culprits = blobs.culprits(found._replace(references=found.references[is_due]))
            wrong = culprits[:, 0] != 0
            rows, starts = found.rows[is_due][wrong], starts_of(culprits[wrong])
            self._harm(rows, harms[is_due][wrong])
            # A blob can reach into the next shard. Unless one is known to be damaged, either may be.
            ends = np.stack([starts, starts + cells_of(lengths_of(culprits[wrong])) - 1])
            ends = ends.clip(record.blob_floor, record.blob_cells - 1)
            is_new = ~np.isin(ends >> blobs.column.spec.shift, list(self.arrays[BLOBS].rows_left)).any(axis=0)
            for cells in ends[:, is_new]:
                self._report(
                    BLOBS, cells, rows[is_new], f"a blob of {found.leaf.name} does not match its checksum"
                )
        blobs.column.drop_pages()

    def _harm(self, rows: np.ndarray, harm: int | np.ndarray) -> None:
        np.bitwise_or.at(self.harm, rows - self.record.floor, np.asarray(harm, np.uint8))
        self.needs_rewrite |= len(rows) > 0

    def _report(self, name: str, entries: np.ndarray, rows: np.ndarray, reason: str) -> None:
        """Name the files of these entries of an array, which belong to these rows."""
        column = self.log.columns[name]
        for shard, position in zip(*np.unique(entries >> column.spec.shift, return_index=True), strict=True):
            self._findings.add(column.path(shard), f"{reason}, first at row {rows[position]}")

    def _check_derived(self) -> None:
        """Mend `forward` and `episodes` in memory. Where the links are sound, any change shows damage."""
        audit, record, links = self.audit, self.record, self.arrays["links"]
        for _, start, stop in reversed(list(shard_ranges(links.column.spec, record.floor, record.head))):
            audit.wrong_forward = audit.wrong_episodes = -1
            checking.mend_derived(audit.address, start, stop)
            links.drop_pages(start, stop)
            for name, entry in zip(DERIVED, (audit.wrong_forward, audit.wrong_episodes), strict=True):
                if entry >= 0 and not self.needs_rewrite:
                    path = self.log.columns[name].path_of_row(entry)
                    self._findings.add(path, f"its entry {entry} disagrees with the links")
        wrong = [name for name in checking.RECOUNTED if getattr(record, name) != getattr(audit, name)]
        if wrong and not (self.needs_rewrite or self._has_wrong_derived()):
            self.needs_rewrite = True
            for path in map(cursor_file(self.log.folder).with_name, COPIES):
                self._findings.add(path, f"its count of {wrong[0]} disagrees with the rows")

    def _has_wrong_derived(self) -> bool:
        folders = [self.log.folder / name for name in DERIVED]
        return any(path.parent in folders and path.suffix != ".json" for path in self._findings.reasons)

    def _add_remedies(self) -> None:
        """With every row intact, a file can be written again from what is in memory."""
        remedies, cursor = self._findings.remedies, cursor_file(self.log.folder)
        if cursor in self._findings.reasons:
            content = cursor_rows(self.log.state, self.log.counts())
            remedies[cursor] = Remedy("write it again", lambda path: CURSOR_SPEC.write_shard(path, content))
        for name, array in self.arrays.items():
            start, stop = extent(name, self.record)
            shards, action = list(array.rows_left), "write it again, with all its rows"
            if name in DERIVED and self._has_wrong_derived():
                shards, action = list(array.column.spec.shards(start, stop)), "rebuild it from the links"
            for shard in shards:
                remedies[array.column.path(shard)] = array.remedy(shard, stop, action)
            if shards:
                self._findings.renew_metadata(array.column.folder, array.column.spec, stop)
