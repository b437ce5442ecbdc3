"""Reading a buffer by its episodes, or from end to end."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import AbstractContextManager
from typing import Any, Literal, overload

import numpy as np

from diskreplay.arguments import check_whole
from diskreplay.errors import InvalidInputError, NotFoundError
from diskreplay.nested import Batch
from diskreplay.storage import labels as label_files
from diskreplay.storage.encodings.inputs import as_array, cast
from diskreplay.storage.format.json_values import as_json
from diskreplay.storage.format.records import MAX_ENVS
from diskreplay.storage.writing_store import writable
from diskreplay.system import files

from .batches.contents import as_names, select
from .batches.pipeline import Batches
from .listing import SUMMARY_ROWS, Places, are_last, keys_of, live_keys, steps_in_pieces, steps_of, table_of
from .rowstate.updates import is_unsized
from .selection import Selection

# Enters the buffer's lock and refreshes it.
Access = Callable[[], AbstractContextManager[Batches]]

_SCAN_BYTES = 16 << 20
_NO_IDS = np.empty(0, np.int64)
_NEAR_END = 64  # an index so close to the end is found without listing every episode
_IDS = np.dtype([("id", np.int64), ("ended", bool), ("length", np.int32)])


def _keys_of_live(batches: Batches, ids: Any) -> np.ndarray:
    keys = keys_of(batches.store, ids)
    if (keys < 0).any():
        raise NotFoundError("that episode is no longer in the buffer: it was evicted or dropped")
    return keys


def _choose(table: np.ndarray, episodes: Any) -> np.ndarray:
    """The rows of an array over the episodes that a caller names, by indices or a mask."""
    choice = as_array("episodes", sorted(episodes) if isinstance(episodes, Set) else episodes).reshape(-1)
    try:
        return table[choice if choice.dtype == bool else cast("episodes", choice, np.dtype(np.int64))]
    except IndexError as error:
        raise NotFoundError(f"episodes: {error}") from None


class Episodes(Sequence[Batch]):
    """The episodes with live steps, in the order of their starts. Each is read when it is asked for.

    A call names an episode by its index, or by its row of `table()`, which holds while others come and go.
    It raises NotFoundError if there is no such episode.
    """

    _selection: Selection | None = None  # a view's

    def __init__(self, access: Access) -> None:
        self._access = access
        self._listed: tuple[object, int] | None = None

    def _keys(self, batches: Batches) -> np.ndarray:
        store = batches.store
        if self._listed != (store, store.record.version):
            self._cached_keys, self._listed = self._list_keys(batches), (store, store.record.version)
        return self._cached_keys

    def _list_keys(self, batches: Batches) -> np.ndarray:
        return live_keys(batches.store)

    def __len__(self) -> int:
        with self._access() as batches:
            logs = batches.store.logs
            is_counted = len(logs) == 1 and self._selection is None
            return logs[0].record.live_episodes if is_counted else len(self._keys(batches))

    @overload
    def __getitem__(self, index: int) -> Batch: ...
    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...
    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return [self.get(each) for each in range(*index.indices(len(self)))]
        return self.get(index)

    def _key(self, batches: Batches, index: Any) -> int:
        if isinstance(index, np.void):
            return int(_keys_of_live(batches, index["last_id"])[0])
        index, store = operator.index(index), batches.store
        log, *others = store.logs
        record, count = log.record, log.record.live_episodes
        # Unless some are discarded, all that began at the tail or later are live, and need no listing.
        if (
            not (others or record.dead or self._selection)
            and -count <= index < count <= record.episodes - record.episode_floor
        ):
            number = record.episodes - count + index % count
            if log.columns["episodes"].read(number, number + 1)[0, 0] >= record.tail:
                return number
        is_listed = self._selection or self._listed == (store, store.record.version)
        keys = live_keys(store, -index) if -_NEAR_END < index < 0 and not is_listed else self._keys(batches)
        if not -len(keys) <= index < len(keys):
            raise NotFoundError(f"there is no episode {index}: the buffer has {len(keys)}")
        return int(keys[index])

    def _chosen(self, batches: Batches, episodes: Any) -> np.ndarray:
        """The keys of one episode or of several."""
        if isinstance(episodes, np.void | int | np.integer) and not isinstance(episodes, bool):
            return np.array([self._key(batches, episodes)])
        if isinstance(episodes, list | tuple) and all(isinstance(row, np.void) for row in episodes):
            episodes = np.array(list(episodes))
        if isinstance(episodes, np.ndarray) and "last_id" in (episodes.dtype.names or ()):
            return _keys_of_live(batches, episodes["last_id"])
        return _choose(self._keys(batches), episodes)

    def _ids(self, batches: Batches, index: int) -> np.ndarray:
        return steps_of(batches.store, np.array([self._key(batches, index)]))

    def ids(self, index: int) -> np.ndarray:
        """The ids of an episode's live steps, in order."""
        with self._access() as batches:
            return self._ids(batches, index)

    def get(self, index: int, fields: Iterable[str] | None = None) -> Batch:
        """An episode's live steps, as `buffer.get` gives them, with all their fields or those named."""
        with self._access() as batches:
            return batches.get_listed(self._ids(batches, index), fields)

    def table(self) -> np.ndarray:
        """A structured array with a row for each episode.

        - `id` names the episode for good: it is the id that its first step has or had.
        - `writer` is an index into `buffer.writers`, and `env` that writer's environment.
        - `length` counts the live steps, from step number `first_step` on: `first_id` to `last_id`.
        - `ended` is true after a cut too. `terminated`, `truncated` and `time` are those of the last step.
        """
        with self._access() as batches:
            return table_of(batches.store, self._keys(batches))

    def latest(self, env: int = 0) -> np.void:
        """The row of `table()` for the episode to which this handle last added a step of `env`.

        Raises NotFoundError if there is none or it has gone, and ReadOnlyError if this handle only reads.
        """
        env = check_whole("env", env, 0, MAX_ENVS - 1)
        with self._access() as batches:
            store = writable(batches.store, "tell which episode it added to")
            if (step := store.last_step(env)) is None:
                raise NotFoundError(f"this handle has added no step of environment {env}, or discarded it")
            return table_of(batches.store, _keys_of_live(batches, step))[0]

    def label(self, episodes: Any, /, **labels: Any) -> None:
        """Give episodes JSON values. Their other labels stay. Once this returns, they survive the process.

        Args:
            episodes: An index or a row of `table()`; or several, or a mask. Open episodes count.
            **labels: Up to 64 KiB of JSON for all the labels of one episode.

        Raises:
            InvalidInputError: A value is not JSON, or is too large.
            ReadOnlyError: This handle only reads.
        """
        labels = as_json("labels", labels, label_files.MAX_LABEL_BYTES)
        with self._access() as batches, files.storage_errors(batches.store.root):
            store, keys = writable(batches.store, "label episodes"), self._chosen(batches, episodes)
            store.check_in_place()
            if labels:
                ids = table_of(batches.store, keys, _IDS)["id"]
                store.labels.write(zip(keys.tolist(), ids.tolist(), strict=True), labels)

    def labels(self, index: Any) -> dict[str, Any]:
        """An episode's labels, in a new dict."""
        with self._access() as batches, files.storage_errors(batches.store.root):
            store, key = batches.store, self._key(batches, index)
            episode = int(table_of(batches.store, np.array([key]), _IDS)["id"][0])
            return label_files.read(store.root / store.manifest.data, key, episode)

    def labelled(self) -> dict[int, dict[str, Any]]:
        """The labels of every episode that has any, by its `id` in `table()` and in the episodes' order."""
        with self._access():
            return {episode: labels for _, episode, labels in self._each_labelled()}

    def _each_labelled(self, keys: np.ndarray | None = None) -> Iterator[tuple[int, int, dict[str, Any]]]:
        """The index, the id and the labels of each that has any. `keys` is an earlier list of them all."""
        with self._access() as batches:
            if not label_files.exist(batches.store.root / batches.store.manifest.data):
                return
            keys = self._keys(batches) if keys is None else keys
        for start in range(0, len(keys), SUMMARY_ROWS):
            if found := self._labels_around(part := keys[start : start + SUMMARY_ROWS]):
                with self._access() as batches:
                    table = table_of(batches.store, part, _IDS)
                live = np.flatnonzero(table["length"])
                pairs = zip((start + live).tolist(), table["id"][live].tolist(), strict=True)
                yield from ((index, episode, found[episode]) for index, episode in pairs if episode in found)

    def _labels_around(self, keys: np.ndarray) -> dict[int, dict[str, Any]]:
        with self._access() as batches, files.storage_errors(batches.store.root):
            return label_files.read_around(batches.store.root / batches.store.manifest.data, keys)

    def drop(self, episodes: Any) -> None:
        """Remove finished episodes. It is durable at once, so drop many in one call.

        Args:
            episodes: An index or a row of `table()`; or several, or a mask. Later episodes move up.

        Raises:
            InvalidInputError: One of them is still open.
            LockedError: One of them belongs to another writer that has the buffer open.
            ReadOnlyError: This handle only reads.
        """
        with self._access() as batches:
            store, keys = writable(batches.store, "drop episodes"), self._chosen(batches, episodes)
            table = table_of(batches.store, keys, _IDS)
            if not table["ended"].all():
                raise InvalidInputError(
                    f"episodes: the one with id {table['id'][~table['ended']][0]} is still open; "
                    "its writer can call end_episode first, or discard_episode instead"
                )
            store.drop(keys)


class Scan(Iterator[Batch]):
    """The steps that were live when it began, in pieces. Those evicted since are passed over.

    Each piece also has id, env, step, episode (its index when the scan began) and episode_end (the
    episode's last stored step). If asked for in `fields`, it has the priority too.

    `group` narrows it to some episodes, as they were earlier: it is their keys, and `store.heads()` of then.
    """

    def __init__(
        self,
        episodes: Episodes,
        fields: Iterable[str] | None,
        order: Literal["arrival", "episode"],
        chosen: Any,
        batch_size: int | None,
        group: tuple[np.ndarray, np.ndarray] | None = None,
        encoded: bool = False,
    ) -> None:
        if order not in ("arrival", "episode") or (chosen is not None and order != "episode"):
            raise InvalidInputError(
                f"order: got {order!r}, expected 'episode' or, without episodes=, 'arrival'"
            )
        self._episodes, self._access = episodes, episodes._access  # the first keeps the buffer open
        names = as_names(fields)
        self._with_priority = "priority" in (names or ())
        self._fields = names and tuple(name for name in names if name != "priority")
        with self._access() as batches:
            self._data = batches.store.manifest.data
            keys, self._heads = group or (episodes._keys(batches), batches.store.heads())
            self._places = Places(keys)
            schema = batches.store.manifest.schema and batches.schema()
            read = {path: schema.fields[path] for path in select(schema, self._fields)} if schema else {}
            # Only their rows tell how large texts and varying arrays are, so those are looked at first.
            unsized = tuple(path for path, field in read.items() if is_unsized(field))
            self._unsized, self._rest, self._encoded = () if batch_size else unsized, _NO_IDS, encoded
            row_bytes = sum(field.nbytes for field in read.values()) + (4096 if unsized else 64)
            size = batch_size or max(_SCAN_BYTES // row_bytes, 1)
            # A forked child opens the buffer anew. Going through `self` instead would make a reference cycle.
            self._opened = opened = [batches]
            if order == "arrival":
                view = episodes._selection
                self._pieces = batches.scope(view).live.in_pieces(size, lambda: opened[0].scope(view).live)
            else:
                keys = keys if chosen is None else _choose(keys, chosen)
                self._pieces = steps_in_pieces(lambda: opened[0].store, keys, self._heads, size)

    def __next__(self) -> Batch:
        piece, positions = self.read()
        return positions | piece  # a stored field named step or episode keeps its values

    def _next_ids(self, batches: Batches) -> np.ndarray | None:
        rest = self._rest[batches.live.drawable(self._rest)] if len(self._rest) else _NO_IDS
        ids = rest if len(rest) else next(self._pieces, None)
        if ids is None or not self._unsized:
            return ids
        count = batches.reader().count_fitting(self._unsized, ids, 2 * _SCAN_BYTES)
        self._rest = ids[count:]
        return ids[:count]

    def read(self) -> tuple[Batch, Batch]:
        """The next piece, and apart from it step, episode and episode_end. It can raise StopIteration."""
        with self._access() as batches:
            if batches.store.manifest.data != self._data:
                raise NotFoundError(f"{batches.store.root} was restored to a checkpoint during the scan")
            self._opened[0] = batches
            ids = self._next_ids(batches)
            if ids is None:
                raise StopIteration
            piece = batches.get_listed(ids, self._fields, ("env", " step", " episode"), encoded=self._encoded)
            if self._with_priority:
                piece["priority"] = batches.state.read_priorities(ids)
            # Neighbours mostly share an episode, so only the last of each such run is looked up.
            keys, ends = piece.pop(" episode"), np.ones(len(ids), bool)
            ends[:-1] = (keys[:-1] != keys[1:]) | (ids[:-1] >= ids[1:])  # one may be chosen twice in a row
            lasts = np.flatnonzero(ends)
            ends[lasts] = are_last(batches.store, ids[lasts], self._heads)
        episodes = self._places.of(keys[lasts]).repeat(np.diff(lasts, prepend=-1))
        return piece, {"step": piece.pop(" step"), "episode": episodes, "episode_end": ends}
