"""A running summary of rows of numbers, column by column."""

import numpy as np

SAMPLE_ROWS = 200_000
SAMPLE_VALUES = 1 << 24  # wide rows get a smaller sample...
FEWEST_SAMPLE_ROWS = 1_000  # ...but never one smaller than this
_BLOCK_BYTES = 1 << 21  # a block stays in the processor's cache between passes
_NARROW = 64  # NumPy reduces fewer columns than this quickly only if each is contiguous


class Distribution:
    """Each attribute has a value for each of `width` columns. NaN and infinities are counted, then left out.

    All is exact but `sample`. That holds every row up to `sample_limit`, and after that a uniform random
    choice of about half to all of that many. `with_std=False` makes `add` several times faster for pixels.
    """

    def __init__(self, width: int = 1, *, with_std: bool = True) -> None:
        self.finite, self.nan, self.infinite = np.zeros((3, width), np.int64)
        self.sample_limit = max(min(SAMPLE_ROWS, SAMPLE_VALUES // width), FEWEST_SAMPLE_ROWS)
        self.sample_rate = 1.0
        self._width, self._with_std = width, with_std
        self._sum, self._squares = np.zeros((2, width))  # the squares are of distances from the mean
        self._range: tuple[np.ndarray, np.ndarray] | None = None  # in the values' own dtype
        self._samples: list[np.ndarray] = []
        self._sampled = 0
        self._rng = np.random.default_rng(0)

    def add(self, values: np.ndarray) -> None:
        """Take in an array whose last axes hold the columns. Complex numbers count by their magnitude."""
        rows = as_real(values).reshape(-1, self._width)
        step = max(_BLOCK_BYTES // (8 if self._with_std else rows.itemsize) // self._width, 16)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(rows), step):
                columns = rows[start : start + step].T
                self._add_columns(np.ascontiguousarray(columns) if self._width < _NARROW else columns)
        self._add_to_sample(rows)

    def _add_columns(self, columns: np.ndarray) -> None:
        count, finite = columns.shape[1], None
        low, high = columns.min(axis=1), columns.max(axis=1)
        if not (np.isfinite(low).all() and np.isfinite(high).all()):  # healthy data is spared these passes
            finite, nan = np.isfinite(columns), np.isnan(columns).sum(axis=1)
            count = finite.sum(axis=1)
            self.nan += nan
            self.infinite += columns.shape[1] - count - nan
            low = columns.min(axis=1, where=finite, initial=np.inf)
            high = columns.max(axis=1, where=finite, initial=-np.inf)
            columns = np.where(finite, columns, 0)
        lowest, highest = self._range or (low, high)
        self._range = np.minimum(low, lowest), np.maximum(high, highest)
        # A block's bytes cannot overflow 32 bits, in which they are summed twice as fast.
        total = columns.sum(axis=1, dtype=np.uint32 if columns.dtype == np.uint8 else np.float64)
        if self._with_std:
            mean = total / np.maximum(count, 1)
            distances = columns.astype(np.float64)
            distances -= mean[:, None]
            if finite is not None:
                distances[~finite] = 0
            # Chan's rule for joining two sums of squares: no large numbers are subtracted.
            weight = self.finite / np.maximum(self.finite + count, 1) * count
            between = (mean - self._sum / np.maximum(self.finite, 1)) * np.sqrt(weight)
            self._squares += np.einsum("ij,ij->i", distances, distances) + between**2
        self._sum += total.astype(np.float64)
        self.finite += count

    def _add_to_sample(self, rows: np.ndarray) -> None:
        while self._sampled + len(rows) * self.sample_rate > self.sample_limit:
            self.sample_rate /= 2
            self._samples = [self._thinned(np.concatenate([rows[:0], *self._samples]), 0.5)]
            self._sampled = len(self._samples[0])
        self._samples.append(self._thinned(rows, self.sample_rate))
        self._sampled += len(self._samples[-1])

    def _thinned(self, rows: np.ndarray, rate: float) -> np.ndarray:
        """Each row with this chance, at a cost that grows only with the rows taken."""
        if rate == 1:
            return rows.copy()
        expected = len(rows) * rate
        draws = int(expected + 8 * expected**0.5 + 16)  # so many that they surely pass the last row
        gaps = self._rng.standard_exponential(draws) / -np.log1p(-rate)  # rounded up, these are geometric
        places = (gaps.astype(np.int64) + 1).cumsum() - 1
        return rows[places[: np.searchsorted(places, len(rows))]]

    @property
    def sample(self) -> np.ndarray:
        """Rows as they were added, NaN and infinities included."""
        return np.concatenate(self._samples or [np.empty((0, self._width))])

    @property
    def range(self) -> tuple[np.ndarray, np.ndarray]:
        """The smallest and the largest values. They have no meaning where `finite` is 0."""
        return self._range or (np.zeros(self._width), np.zeros(self._width))

    @property
    def mean(self) -> np.ndarray:
        return np.clip(self._sum / np.maximum(self.finite, 1), *self.range)  # rounding may leave the range

    @property
    def std(self) -> np.ndarray:
        """The population's standard deviation: exactly 0 for a constant column."""
        assert self._with_std
        low, high = self.range
        return np.where(low < high, np.sqrt(self._squares / np.maximum(self.finite, 1)), 0)

    def quantiles(self, *shares: float) -> np.ndarray:
        """A row for each share, interpolated as `np.quantile` does."""
        sample, parts = self.sample, []
        step = max(_BLOCK_BYTES // 8 // (len(sample) + 1), 1)
        for start in range(0, self._width, step):
            columns = np.full((min(step, self._width - start), len(sample) + 1), np.nan)
            columns[:, :-1] = sample[:, start : start + step].T
            known = np.isfinite(columns)
            columns[~known] = np.nan
            columns.sort()  # NaN comes last
            places = np.outer(np.maximum(known.sum(axis=1) - 1, 0), shares)
            below, above = (
                np.take_along_axis(columns, to(places).astype(int), 1) for to in (np.floor, np.ceil)
            )
            parts.append(below * (1 - places % 1) + above * (places % 1))
        result = np.concatenate(parts).T
        # Where the sample missed a column's few finite values, their mean is the best guess.
        return np.clip(np.where(np.isnan(result), self.mean, result), *self.range)


def as_real(array: np.ndarray) -> np.ndarray:
    """The same numbers in a dtype that NumPy computes with quickly, or the magnitudes of complex ones."""
    if array.dtype.kind == "b":
        return array.view(np.uint8)
    if array.dtype.kind == "c":
        return np.abs(array)
    return array.astype(np.float32) if array.dtype.name in ("float16", "bfloat16") else array
