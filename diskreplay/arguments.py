"""Checks of the plain arguments that public calls take. Each names the argument when it refuses."""

import math
import re
from numbers import Integral, Real
from pathlib import Path
from typing import Any

from .errors import InvalidInputError, NotABufferError

_URL = re.compile(r"(?:^|/)(s3|gs|gcs|az|abfs|hf|https?|s?ftp|ssh|memory):/")  # a Path has only one slash


def _plain(value: Any) -> Any:
    """The number in a NumPy, PyTorch or JAX array without axes."""
    return value.item() if getattr(value, "shape", None) == () else value


def check_number(name: str, value: object, low: float = 0.0, high: float = math.inf) -> float:
    value = value if type(value) is float else _plain(value)
    if not (isinstance(value, (float, Real)) and low <= float(value) <= high and math.isfinite(value)):
        bounds = f"from {low:g} to {high:g}" if high < math.inf else f"of at least {low:g}"
        raise InvalidInputError(f"{name}: got {value!r}, expected a finite number {bounds}")
    return float(value)


def check_whole(name: str, value: object, low: int = 0, high: int = 1 << 43) -> int:
    """Floats such as 1e6 are welcome."""
    if type(value) is int and low <= value <= high:
        return value
    number = _plain(value)
    is_real = isinstance(number, Real) and not isinstance(number, bool)
    if not (is_real and low <= number <= high and number % 1 == 0):
        raise InvalidInputError(f"{name}: got {number!r}, expected a whole number from {low} to {high}")
    return int(number)


def check_optional_whole(name: str, value: object, high: int = 1 << 43) -> int | None:
    """None, or a whole number of at least 1."""
    return None if value is None else check_whole(name, value, 1, high)


def check_flag(name: str, value: object) -> bool:
    """True or False, also as 0, 1 or an array without axes. `bool()` would take "no" for True."""
    value = _plain(value)
    if not isinstance(value, int) or value not in (0, 1):
        raise InvalidInputError(f"{name}: got {value!r:.80}, expected True or False")
    return bool(value)


def refuse_url(path: Path) -> None:
    """Call on a path that does not exist. The URL is not shown, since it may hold a password."""
    if match := _URL.search(path.as_posix()):
        raise NotABufferError(
            f"got a URL ({match[1]}://...) where a local folder is needed. If it is an archive, "
            "`diskreplay unpack URL FOLDER` or dr.unpack makes a buffer of it"
        )


def check_seed(seed: int | None) -> int | None:
    if seed is not None and (not isinstance(seed, Integral) or int(seed) < 0):
        raise InvalidInputError(f"seed: got {seed!r}, expected a whole number that is not negative")
    return None if seed is None else int(seed)
