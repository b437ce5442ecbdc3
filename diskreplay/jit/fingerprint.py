"""A digest of everything that goes into a kernel, which names its entry in the cache.

Numba notices changes only in a kernel's own file. This follows the kernel's names instead, through every
function that it calls and down to every constant and record layout, in whichever file they are.
"""

import hashlib
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.extending import _Intrinsic

# These are covered by their version numbers, which are part of a cache entry's name.
_LIBRARIES = ("numba", "llvmlite", "numpy")
_PLAIN = {int, str, float, bool, type(None)}


def fingerprint(*values: Any) -> str:
    texts, seen, pending = [], set[FunctionType](), list(values)
    while pending:  # every load of a kernel waits for this, and recursive generators take four times as long
        text, parts = _describe(pending.pop(), seen)
        texts.append(text)
        pending += parts
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()[:32]


def _describe(value: Any, seen: set[FunctionType]) -> tuple[str, Iterable[Any]]:
    """A value's own text, and the values within it."""
    if type(value) in _PLAIN:
        return repr(value), ()
    if isinstance(value, tuple | list):
        return str(len(value)), value
    if isinstance(value, FunctionType):
        name = f"{value.__module__}.{value.__qualname__}"
        if value in seen or value.__module__.partition(".")[0] in _LIBRARIES:
            return name, ()
        seen.add(value)
        return name, (value.__code__, value.__defaults__, _used_by(value))
    if isinstance(value, CodeType):
        return f"{value.co_code.hex()} {value.co_argcount} {value.co_names}", (value.co_consts,)
    if isinstance(value, dict):
        return str(len(value)), value.items()
    if isinstance(value, Dispatcher):
        return repr(value.targetoptions), (value.py_func,)
    if isinstance(value, _Intrinsic):
        return "intrinsic", (value._defn,)
    if isinstance(value, set | frozenset):
        return str(sorted(map(repr, value))), ()
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {value.shape} {value.tobytes().hex()}", ()
    if isinstance(value, ModuleType):
        return value.__name__, ()
    return str(value) if type(value).__module__.startswith("llvmlite") else repr(value), ()


def _used_by(function: FunctionType) -> list[Any]:
    """The values of a function's closure and globals, and of the attributes that it may take from modules."""
    names = list(dict.fromkeys(_names_in(function.__code__)))
    used = [cell.cell_contents for cell in function.__closure__ or ()]
    used += [function.__globals__[name] for name in names if name in function.__globals__]
    for value in used:  # the list grows as it is read, which also follows `package.module.name`
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES:
            attributes = (vars(value)[name] for name in names if name in vars(value))
            used += [each for each in attributes if not any(each is known for known in used)]
    return used


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
