"""The calls that draw and read batches."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np

from diskreplay.arguments import check_flag, check_number, check_optional_whole, check_seed, check_whole
from diskreplay.errors import InvalidInputError, NotEnoughDataError, NotFoundError
from diskreplay.nested import Batch
from diskreplay.sampling.batches.contents import Fields, Fill, Goals, Offsets, Wanted, as_names
from diskreplay.sampling.batches.large import Job
from diskreplay.sampling.batches.layout import as_ids
from diskreplay.sampling.batches.output import check_out, finish
from diskreplay.sampling.episodes import Episodes, Scan
from diskreplay.sampling.epoch import Epoch
from diskreplay.sampling.rows import Rows
from diskreplay.sampling.selection import Selection
from diskreplay.statistics.fields import statistics
from diskreplay.storage.encodings.inputs import on_cpu
from diskreplay.storage.writing_store import random_state

from .properties import Properties

_MAX_BATCH = 1 << 31
MAX_SEED = (1 << 64) - 1


class Drawing(Properties):
    episodes: Episodes
    _selection: Selection | None = None  # a view's episodes

    def __len__(self) -> int:
        with self._handle.lock:
            return self._handle.ready().store.refresh()

    def can_sample(self, n: int = 1) -> bool:
        """Whether `n` steps can be drawn, and the whole buffer has reached its `min_size`."""
        n = check_whole("n", n, 0, 1 << 62)
        with self._handle.lock:
            count = self.count_drawable()
            whole = count if self._selection is None else self._handle.ready().drawable.count()
        return count >= max(n, 1) and whole >= self._handle.options.min_size

    def count_drawable(self) -> int:
        """How many steps `sample` chooses among.

        It leaves out steps that would bootstrap from an unknown `next_obs` and, under hindsight, open
        episodes.
        """
        with self._handle.lock:
            batches = self._handle.ready()
            batches.store.refresh()
            return batches.scope(self._selection).drawable.count()

    @contextmanager
    def rows(self) -> Iterator[Rows]:
        """The rows as the sampler sees them in `sample`. Nothing changes them until the block ends."""
        with self._handle.access() as batches:
            batches.schema()
            yield batches.scope(self._selection).drawable

    def sample(
        self,
        n: int,
        beta: float | None = None,
        *,
        fields: Fields = None,
        offsets: Offsets = None,
        fill: Fill = "edge",
        goals: Goals = None,
        out: Batch | None = None,
    ) -> Batch:
        """Draw `n` steps with the buffer's sampler.

        - `beta` overrides a prioritized sampler's own.
        - `fields` names what to read, such as `["obs/state", "action"]`. The default is everything.
        - `offsets`, such as `{"obs": [-1, 0], "action": range(16)}`, reads each named field at those steps
          from the drawn one, on a time axis after the batch axis. Outside the episode's live steps, `fill`
          repeats the "edge" step or gives "zeros", and `batch["is_pad"][name]` is true.
        - `goals`, such as `{"value": {"current": 0.2, "geometric": 0.5, "random": 0.3}, "actor": "future"}`,
          draws whole observations into `batch["goal"][name]`. `batch["goal_steps"][name]` is how many steps
          ahead each lies: 0 for the current observation, and -1 for a random or an earlier one.
        - `out` is filled and returned in place of a new batch. It has exactly the keys, shapes and dtypes of
          the result, as an earlier batch does, in writable C-contiguous NumPy arrays that share no memory.

        Returns a dict of fresh arrays with leading axis `n`: the fields, `id`, `discount`, a `weight` unless
        the sampler is uniform, and `relabeled` under hindsight.

        Raises NotEnoughDataError if nothing can be drawn or `min_size` is not reached, InvalidInputError for
        a bad argument, and RateLimitError if the limiter's wait runs out.
        """
        handle = self._handle
        if type(n) is not int or not 0 < n < _MAX_BATCH or beta is not None or handle.gated:
            n, beta = self._admit_draw(n, beta)
        with handle.lock:
            batches = handle.batches or handle.ready()
            batches.store.refresh()
            later: list[Job] = []
            wanted = None
            if fields is not None or offsets is not None or goals is not None or fill != "edge":
                wanted = Wanted(as_names(fields), offsets, fill, goals)
            if out is not None:
                arrays = check_out(out, n, batches.outline(wanted, self._selection), batches.gives_weights)
            batch = batches.sample(n, beta, wanted, self._selection, later)
        if out is not None:
            finish(batch, later, arrays)
            return out
        if later:
            finish(batch, later)
        return batch

    def sample_sequences(
        self,
        n: int,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: bool = False,
        beta: float | None = None,
        fields: Fields = None,
    ) -> Batch:
        """Draw `n` sequences, each `length` consecutive steps of one environment, by their first steps.

        A sequence lies inside one episode, unless `cross_episodes` lets it run on into the next. With `pad`,
        it may end early and is then filled with zeros. `beta`, `fields` and the errors are as in `sample`.

        Returns `sample`'s arrays with the axes (n, length), plus `mask` (whether a step is real) and
        `is_first` (whether it starts an episode). `weight` has the shape (n,).
        """
        if isinstance(pad, str):
            raise InvalidInputError(
                f"pad: got {pad!r}, expected True or False. Sequences are padded with zeros; to repeat an "
                "episode's edge, use sample(offsets=...)"
            )
        cross_episodes, pad = check_flag("cross_episodes", cross_episodes), check_flag("pad", pad)
        length, (n, beta) = check_whole("length", length, 1, _MAX_BATCH), self._admit_draw(n, beta)
        with self._handle.lock:
            batches = self._handle.ready()
            batches.store.refresh()
            later: list[Job] = []
            batch = batches.sample_sequences(
                n, length, cross_episodes, pad, beta, as_names(fields), self._selection, later
            )
        if later:
            finish(batch, later)
        return batch

    def epoch(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        start: int = 0,
        part: tuple[int, int] = (0, 1),
        skip_last: int = 0,
        fields: Fields = None,
        offsets: Offsets = None,
        fill: Fill = "edge",
        goals: Goals = None,
    ) -> Epoch:
        """Iterate over every live step once, in shuffled batches. The last batch may be smaller.

        - `seed` fixes the order and the goals, given the same steps. Pass the epoch's number.
        - `start` is the number of the first batch to give, to resume.
        - `part=(rank, world)` gives one of `world` shares, which do not overlap and have as many batches
          each.
        - `skip_last` leaves out that many steps at the end of each episode. Offsets still reach them.
        - `fields`, `offsets`, `fill` and `goals` are as in `sample`.

        The sampler plays no part. `n_step` applies, and so does hindsight, with the steps that it can draw.
        Steps added meanwhile are left out; those evicted or dropped are passed over, which shortens batches.

        Returns an iterator of `sample`'s batches. It has a `len`, and its `position` is the `start` that
        resumes with the next batch.

        Raises InvalidInputError for a bad argument, and NotFoundError if the buffer is restored meanwhile.
        """
        if not isinstance(part, tuple | list) or len(part) != 2:
            raise InvalidInputError(f"part: got {part!r:.80}, expected a pair (rank, world)")
        world = check_whole("part's world", part[1], 1, _MAX_BATCH)
        return Epoch(
            self.episodes,
            Wanted(as_names(fields), offsets, fill, goals),
            check_whole("batch_size", batch_size, 1, _MAX_BATCH),
            check_whole("seed", seed, 0, MAX_SEED),
            check_whole("start", start),
            (check_whole("part's rank", part[0], 0, world - 1), world),
            check_whole("skip_last", skip_last, 0, _MAX_BATCH),
        )

    def _admit_draw(self, n: int, beta: float | None) -> tuple[int, float | None]:
        n, beta = check_whole("n", n, 1, _MAX_BATCH), None if beta is None else check_number("beta", beta)
        options = self._handle.options
        if options.limiter:
            options.limiter.wait(False, self._handle.totals)
        if options.min_size and not self.can_sample():
            raise NotEnoughDataError(f"{self.path} has fewer steps to draw than min_size={options.min_size}")
        return n, beta

    def ids(self, offsets: Any = None) -> np.ndarray:
        """The live steps' ids, oldest first, or only those that `offsets` index in that list.

        Raises NotFoundError for an offset that is out of range.
        """
        with self._handle.access() as batches:
            logs = batches.store.logs
            if offsets is not None and len(logs) == 1 and not (logs[0].record.dead or self._selection):
                array, length = np.asarray(on_cpu(offsets)), len(logs[0])
                if array.size and array.dtype.kind in "iu" and -length <= array.min() <= array.max() < length:
                    return batches.live.at(array.astype(np.int64) % length)
            try:
                return batches.scope(self._selection).live.all()[slice(None) if offsets is None else offsets]
            except IndexError as error:
                raise NotFoundError(f"offsets: {error}") from None

    def get(
        self,
        ids: Any,
        *,
        fields: Fields = None,
        n_step: bool = False,
        offsets: Offsets = None,
        fill: Fill = "edge",
    ) -> Batch:
        """Read the steps that `ids` name, in an array of any shape. Hindsight does not apply.

        With `n_step`, each starts an n-step window as it would in `sample`, and there is a `discount`.
        `fields`, `offsets` and `fill` are as in `sample`.

        Returns a dict of fresh arrays whose leading axes are those of `ids`: the fields, and `id`.

        Raises NotFoundError for an id that is not live, and InvalidInputError for a bad argument.
        """
        extras = ("discount",) if check_flag("n_step", n_step) else ()
        with self._handle.access() as batches:
            ids = as_ids(ids, self._handle.largest_id)
            if self._selection and not (inside := batches.scope(self._selection).live.drawable(ids)).all():
                raise NotFoundError(f"id {ids[~inside].flat[0]} is not a live step of this view")
            return batches.get(ids, fields, extras, offsets, fill)

    def scan(
        self,
        *,
        fields: Iterable[str] | None = None,
        order: Literal["arrival", "episode"] = "arrival",
        episodes: Any = None,
        batch_size: int | None = None,
        encoded: bool = False,
    ) -> Scan:
        """Iterate over the live steps in pieces of `batch_size` steps, or of about 16 MB.

        `order` is "arrival", or "episode" for one episode after another. With the latter, `episodes` can give
        indices or a mask of the ones to read. `fields` is as in `sample`, and may also name "priority".
        With `encoded`, a JPEG field gives each frame's bytes, which another buffer takes as they are.

        Each piece has the fields, `id`, `env`, `step`, `episode` (its index when the scan began) and
        `episode_end`. Steps added meanwhile are left out, and those evicted are passed over.

        Raises InvalidInputError for a bad argument, and NotFoundError for an unknown episode or if the buffer
        is restored meanwhile.
        """
        size, encoded = check_optional_whole("batch_size", batch_size), check_flag("encoded", encoded)
        return Scan(self.episodes, fields, order, episodes, size, encoded=encoded)

    def statistics(self, fields: Iterable[str] | None = None) -> Batch:
        """What normalising needs, from one pass over the steps.

        `fields` names some (`"action"`, `"obs/state"`); the default is all but text.

        Returns, nested as the fields are, a dict of float64 arrays that broadcast against a step's value:
        `mean`, `std`, `min`, `max`, `q01` and `q99`, by dimension, and for an image by channel. NaN,
        infinities, padding and the `next_obs` of a step without `has_next` do not count; a dimension with
        nothing else is NaN. All are exact but the quantiles, which come from a sample in a large buffer.

        Raises NotFoundError for an unknown field, InvalidInputError if all that are named are text, and
        NotEnoughDataError if there are no steps.
        """
        return statistics(self.scan, self.fields, fields)

    def reseed(self, seed: int) -> None:
        """Start this handle's random stream anew from `seed`, a whole number that is not negative."""
        with self._handle.access() as batches:
            batches.store.record.random = random_state(check_seed(seed))
