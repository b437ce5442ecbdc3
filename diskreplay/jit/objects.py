"""Reading Python's and NumPy's objects from inside a kernel, which is given their `id()`.

Checking six values in Python would cost more than a whole `add`, so the kernels read the objects' headers
themselves. All that they assume of those headers is in this file, and is tested when it is imported.
"""

import ctypes
import sys
from typing import Any

import numpy as np
from numba import types

from diskreplay.errors import UnsupportedError
from diskreplay.structs import Address

from .compiling import helper
from .operations import ARRAY_DATA, external, local, unchecked_int32, unchecked_word

# Offsets in bytes. An object's own fields follow the interpreter's header, which ends with its type.
_FIELDS, _TUPLE_ITEMS = object.__basicsize__, tuple.__basicsize__
_TYPE = _FIELDS - 8
_NDIM, _SHAPE, _DTYPE, _FLAGS = (ARRAY_DATA + 8 * word for word in (1, 2, 5, 6))
_DTYPE_CODE = _FIELDS + 8  # three characters: the kind, the type and the byte order
_C_CONTIGUOUS = 1

# These need the GIL. The items that they return are borrowed: they can be freed once it is released.
dict_item, dict_size = external("PyDict_GetItem"), external("PyDict_Size")
list_item = external("PyList_GetItem")
int_value = external("PyLong_AsLongLongAndOverflow")
new_list, list_append = external("PyList_New"), external("PyList_Append", types.int32)
drop_reference = external("Py_DecRef", types.void)
_sequence_item, _get_buffer = external("PySequence_GetItem"), external("PyObject_GetBuffer", types.int32)
_release_buffer = external("PyBuffer_Release", types.void)


@helper
def type_of(value: Address) -> Address:
    return unchecked_word(value + _TYPE)


@helper
def tuple_item(items: Address, index: int) -> Address:
    return unchecked_word(items + _TUPLE_ITEMS + 8 * index)


@helper
def scalar_bits(value: Address) -> int:
    """The first eight bytes of a Python float or of a NumPy scalar."""
    return unchecked_word(value + _FIELDS)


@helper
def ndim_of(array: Address) -> int:
    return unchecked_int32(array + _NDIM)


@helper
def length_of(array: Address, axis: int) -> int:
    return unchecked_word(unchecked_word(array + _SHAPE) + 8 * axis)


@helper
def is_contiguous(array: Address) -> bool:
    return unchecked_int32(array + _FLAGS) & _C_CONTIGUOUS != 0


@helper
def dtype_code_of(array: Address) -> int:
    return unchecked_int32(unchecked_word(array + _DTYPE) + _DTYPE_CODE) & 0xFFFFFF


@helper
def buffer_in(sequence: Address, index: int) -> Address:
    """Where the bytes of a sequence's item lie, or 0 with an exception set. The sequence must own them."""
    item, view, address = _sequence_item(sequence, index), local(), 0
    if item and _get_buffer(item, view, 0) == 0:
        address = unchecked_word(view)  # the first field of a Py_buffer
        _release_buffer(view)
    drop_reference(item)
    return address


def dtype_code(dtype: np.dtype[Any]) -> int:
    """What `dtype_code_of` gives for an array of this dtype."""
    return int.from_bytes(f"{dtype.kind}{dtype.char}{dtype.byteorder}".encode(), "little")


def broken_assumption() -> str | None:
    """The first thing assumed above that this interpreter and this NumPy do not bear out."""
    if sys.implementation.name != "cpython" or sys.maxsize < 1 << 62 or sys.byteorder != "little":
        return "a 64-bit, little-endian CPython"
    if not sys._is_gil_enabled():
        return "a CPython with the GIL"

    def word(address: Address) -> int:
        return ctypes.c_int64.from_address(address).value

    array, number, scalar = np.zeros((3, 5), np.float32), 1.5, np.int64(7)
    items, turned = (number, array), array.T
    # Pointers are followed last, and only if the fields beside them were right.
    facts = {
        "where an object's type lies": lambda: word(id(array) + _TYPE) == id(np.ndarray),
        "where a tuple's items lie": lambda: word(id(items) + _TUPLE_ITEMS + 8) == id(array),
        "where a float's value lies": lambda: word(id(number) + _FIELDS) == np.float64(number).view(np.int64),
        "where a NumPy scalar's value lies": lambda: word(id(scalar) + _FIELDS) == 7,
        "where an array's data lies": lambda: word(id(array) + ARRAY_DATA) == array.ctypes.data,
        "where an array's ndim lies": lambda: word(id(array) + _NDIM) & 0xFFFFFFFF == 2,
        "where an array's dtype lies": lambda: word(id(array) + _DTYPE) == id(array.dtype),
        "where an array's flags lie": lambda: (
            [word(id(each) + _FLAGS) & _C_CONTIGUOUS for each in (array, turned)] == [1, 0]
        ),
        "where a dtype's characters lie": lambda: (
            word(id(array.dtype) + _DTYPE_CODE) & 0xFFFFFF == dtype_code(array.dtype)
        ),
        "where an array's shape lies": lambda: word(word(id(array) + _SHAPE) + 8) == 5,
    }
    return next((fact for fact, holds in facts.items() if not holds()), None)


if _fact := broken_assumption():
    raise UnsupportedError(
        f"diskreplay relies on {_fact}, which does not hold for Python {sys.version.split()[0]} "
        f"with NumPy {np.__version__}: upgrade diskreplay, or use an older Python or NumPy"
    )
