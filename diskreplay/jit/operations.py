"""The few machine operations that the kernels are written in.

Kernels take only numbers: addresses of records and of Python objects. So one compilation serves
every schema, and a call costs about a tenth of a microsecond.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from diskreplay.structs import Address, Record

from . import checked
from .regions import IS_CHECKED

_WORD, _INT32, _BYTES = ir.IntType(64), ir.IntType(32), ir.IntType(8).as_pointer()


def _operation(result: Any, build: Callable[..., Any]) -> Any:
    """An operation on words, from a function that emits its instructions."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # Numba optimises a callee again after LLVM has turned its addresses into offsets from a null pointer.
        # Without this attribute, which llvmlite does not list, such loads are deleted as undefined.
        set.add(builder.function.attributes, "null_pointer_is_valid")
        values = cgutils.unpack_tuple(builder, arguments[0])
        kinds = signature.args[0]
        widened = [context.cast(builder, *pair, types.int64) for pair in zip(values, kinds, strict=True)]
        value = build(context, builder, *widened)
        return context.get_dummy_value() if result is types.void else value

    def signature(_: Any, *operands: Any) -> Any:
        return result(types.StarArgTuple(operands)), generate

    return intrinsic(signature)


def _cast_to(target: Any) -> Any:
    return _operation(
        target, lambda context, builder, address: builder.inttoptr(address, context.get_value_type(target))
    )


def _load_of(kind: Any) -> Any:
    def load(context: Any, builder: Any, base: Any, offset: Any) -> Any:
        address = builder.gep(builder.inttoptr(base, _BYTES), [offset])
        value = builder.load(builder.bitcast(address, context.get_value_type(kind).as_pointer()), align=1)
        return context.cast(builder, value, kind, types.int64)

    return _operation(types.int64, load)


def _unchecked_load(builder: Any, address: Any, kind: Any = _WORD) -> Any:
    return ir.IRBuilder.load(builder, builder.inttoptr(address, kind.as_pointer()))


def viewer[AnyRecord: Record](cls: type[AnyRecord]) -> Callable[[Address], AnyRecord]:
    """The operation that views an address as a record of this class."""
    layout = [field[:2] for base in reversed(cls.__mro__) for field in vars(base).get("_fields_", ())]
    dtype = np.dtype(layout, align=True)
    assert dtype.itemsize == ctypes.sizeof(cls)
    return _cast_to(numba.from_dtype(dtype))


def external(name: str, result: Any = types.int64) -> Any:
    """A function of the C library or the interpreter that takes integers and pointers."""

    def call(context: Any, builder: Any, *operands: Any) -> Any:
        returned = ir.VoidType() if result is types.void else context.get_value_type(result)
        kind = ir.FunctionType(returned, [_WORD] * len(operands))
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)

    return _operation(result, call)


def _call_pointer(_: Any, builder: Any, function: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(_INT32, [_WORD] * len(operands))
    return builder.call(builder.inttoptr(function, kind.as_pointer()), operands)


def _prefetch(_: Any, builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [_BYTES, _INT32, _INT32, _INT32])
    function = builder.module.declare_intrinsic("llvm.prefetch", [_BYTES], kind)
    builder.call(function, [builder.inttoptr(address, _BYTES), _INT32(0), _INT32(3), _INT32(1)])


def _copy(_: Any, builder: Any, target: Any, source: Any, size: Any) -> None:
    cgutils.raw_memcpy(builder, builder.inttoptr(target, _BYTES), builder.inttoptr(source, _BYTES), size, 1)


def _fill(_: Any, builder: Any, target: Any, byte: Any, size: Any) -> None:
    cgutils.memset(builder, builder.inttoptr(target, _BYTES), size, builder.trunc(byte, ir.IntType(8)))


def _product(builder: Any, left: Any, right: Any) -> tuple[Any, Any]:
    wide = ir.IntType(128)
    product = builder.mul(builder.zext(left, wide), builder.zext(right, wide))
    return builder.trunc(builder.lshr(product, wide(64)), _WORD), builder.trunc(product, _WORD)


def _folded_by_halves(_: Any, builder: Any, left: Any, right: Any) -> Any:
    def high(word: Any) -> Any:
        return builder.lshr(word, _WORD(32))

    def low(word: Any) -> Any:
        return builder.and_(word, _WORD(0xFFFFFFFF))

    lowest = builder.mul(low(left), low(right))
    first = builder.add(builder.mul(high(left), low(right)), high(lowest))
    second = builder.add(builder.mul(low(left), high(right)), low(first))
    top = builder.add(builder.add(builder.mul(high(left), high(right)), high(first)), high(second))
    return builder.xor(top, builder.or_(builder.shl(second, _WORD(32)), low(lowest)))


def _local(_: Any, builder: Any) -> Any:
    if not IS_CHECKED:
        return builder.ptrtoint(cgutils.alloca_once(builder, _WORD, size=LOCAL_WORDS), _WORD)
    period = 2 * checked.SCRATCH_BYTES
    start = builder.ptrtoint(cgutils.alloca_once(builder, _WORD, size=2 * period // 8), _WORD)
    return builder.and_(builder.add(start, _WORD(period - 1)), _WORD(-period))


def _array_data(_: Any, builder: Any, array: Any) -> Any:
    if IS_CHECKED:
        checked.note_array(builder, array)
    return _unchecked_load(builder, builder.add(array, _WORD(ARRAY_DATA)))


LOCAL_WORDS = checked.SCRATCH_BYTES // 8
ARRAY_DATA = object.__basicsize__  # the offset of an array's first field, which objects.py tests

words = _cast_to(types.CPointer(types.int64))
int32s = _cast_to(types.CPointer(types.int32))
octets = _cast_to(types.CPointer(types.uint8))
doubles = _cast_to(types.CPointer(types.float64))
singles = _cast_to(types.CPointer(types.float32))
# Loads at an offset in bytes. The compiler can follow a loop's offsets, but not its sums of addresses.
word_at, int32_at, octet_at = map(_load_of, (types.int64, types.int32, types.uint8))
local = _operation(types.int64, _local)  # the address of LOCAL_WORDS words on the calling function's stack
call_pointer = _operation(types.int32, _call_pointer)  # the C function at an address, which returns an int
prefetch = _operation(types.void, _prefetch)
copy = _operation(types.void, _copy)
fill = _operation(types.void, _fill)
fence = _operation(types.void, lambda _, builder: builder.fence("acq_rel"))
high_product = _operation(types.int64, lambda _, builder, *pair: _product(builder, *pair)[0])
folded_product = _operation(types.int64, lambda _, builder, *pair: builder.xor(*_product(builder, *pair)))
folded_by_halves = _operation(types.int64, _folded_by_halves)  # the same, in steps that vectors can take
# Numba's own arithmetic lets the compiler assume that nothing overflows.
wrapping_sum = _operation(types.int64, lambda _, builder, *pair: builder.add(*pair))
wrapping_product = _operation(types.int64, lambda _, builder, *pair: builder.mul(*pair))

compare = external("memcmp", types.int32)
release_gil = external("PyEval_SaveThread")
regain_gil = external("PyEval_RestoreThread", types.void)

# Letting go of the GIL can cost a thread its turn for milliseconds, so only larger jobs do.
LARGE_JOB_BYTES = 1 << 18

data_of: Callable[[int], Address] = _operation(types.int64, _array_data)  # given a C-contiguous array's id()
# Loads from memory that the interpreter or the C library owns, which the checked build cannot know.
unchecked_word = _operation(types.int64, lambda _, builder, address: _unchecked_load(builder, address))
unchecked_int32 = _operation(
    types.int32, lambda _, builder, address: _unchecked_load(builder, address, _INT32)
)
