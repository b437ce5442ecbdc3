"""Declaring the fixed-layout records that Python and the kernels share."""

import ctypes
from typing import Annotated, Any

Int32 = Annotated[int, ctypes.c_int32]
Address = int


class Record(ctypes.Structure):
    @property
    def address(self) -> Address:
        return ctypes.addressof(self)


def record[RecordType: type[Record]](cls: RecordType) -> RecordType:
    """Lay a class's annotations out as a C struct."""
    widths: dict[Any, Any] = {int: ctypes.c_int64, float: ctypes.c_double, Int32: ctypes.c_int32}
    cls._fields_ = [(name, widths[kind]) for name, kind in cls.__annotations__.items()]
    return cls
