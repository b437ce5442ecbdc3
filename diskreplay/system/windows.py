"""The primitives on Windows. `posix` has the same names, and says what each does."""

import ctypes
import errno
import msvcrt
import os
import stat
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from ctypes import wintypes
from pathlib import Path
from typing import Any

assert sys.platform == "win32"


_GENERIC_READ, _GENERIC_WRITE, _DELETE = 0x80000000, 0x40000000, 0x10000
_SHARE_READ_WRITE, _SHARE_DELETE, _BACKUP_SEMANTICS = 3, 4, 0x02000000  # the last lets folders be opened
_CREATE_NEW, _OPEN_EXISTING, _OPEN_ALWAYS = 1, 3, 4
_PAGE_READONLY, _PAGE_READWRITE, _PAGE_WRITECOPY = 2, 4, 8
_FILE_MAP_COPY, _FILE_MAP_WRITE, _FILE_MAP_READ = 1, 2, 4
_FAIL_IMMEDIATELY, _EXCLUSIVE_LOCK, _SET_SPARSE, _FILE_STANDARD_INFO = 1, 2, 0x900C4, 1
_INVALID_FUNCTION, _ACCESS_DENIED, _SHARING_VIOLATION, _LOCK_VIOLATION, _NOT_SUPPORTED = 1, 5, 32, 33, 50
_STATUS_DELETE_PENDING = 0xC0000056
_NAMES_ANOTHER = 0x20000000  # the bit of a reparse tag that links and junctions have, and cloud files lack
# A lock keeps others from reading the bytes that it covers, so it covers one that no file reaches.
_LOCKED_BYTE = 1 << 40
_PATIENCE_SECONDS = 10.0

IN_USE = (errno.EACCES,)  # a file that is mapped, or open in another program, cannot go
OPEN_TO_SYNC, CAN_REPLACE_MAPPED = os.O_RDWR, False

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_last_status = ctypes.WinDLL("ntdll").RtlGetLastNtStatus
_last_status.restype = wintypes.ULONG
_attributes = _kernel32.GetFileAttributesW  # far cheaper than a stat; -1 for a missing file


def _last_error() -> OSError:
    error = ctypes.WinError(ctypes.get_last_error())
    if error.winerror in (_INVALID_FUNCTION, _NOT_SUPPORTED):
        error.errno = errno.EOPNOTSUPP
    return error


def _function(name: str, result: Any, *arguments: Any, failure: int = 0) -> Callable[..., int]:
    """A function of kernel32 that raises OSError where it would return `failure`."""
    function = _kernel32[name]
    function.restype, function.argtypes = result, arguments

    def call(*values: Any) -> int:
        if (outcome := function(*values)) == failure:
            raise _last_error()  # an error kept in a variable would keep its callers' maps alive
        return outcome

    return call


_BOOL, _DWORD, _TEXT = wintypes.BOOL, wintypes.DWORD, wintypes.LPCWSTR
_HANDLE, _POINTER, _SIZE = ctypes.c_ssize_t, ctypes.c_void_p, ctypes.c_size_t
_create_file = _function(
    "CreateFileW", _HANDLE, _TEXT, _DWORD, _DWORD, _POINTER, _DWORD, _DWORD, _HANDLE, failure=-1
)
_control = _function("DeviceIoControl", _BOOL, _HANDLE, _DWORD, *[_POINTER, _DWORD] * 2, _POINTER, _POINTER)
_end_file = _function("SetEndOfFile", _BOOL, _HANDLE)
_file_facts = _function("GetFileInformationByHandleEx", _BOOL, _HANDLE, _DWORD, _POINTER, _DWORD)
_create_section = _function("CreateFileMappingW", _HANDLE, _HANDLE, _POINTER, _DWORD, _DWORD, _DWORD, _TEXT)
_map_view = _function("MapViewOfFileEx", _SIZE, _HANDLE, _DWORD, _DWORD, _DWORD, _SIZE, _POINTER)
_unmap_view = _function("UnmapViewOfFile", _BOOL, _POINTER)
_flush_view = _function("FlushViewOfFile", _BOOL, _POINTER, _SIZE)
_close_handle = _function("CloseHandle", _BOOL, _HANDLE)
_lock_file = _function("LockFileEx", _BOOL, _HANDLE, _DWORD, _DWORD, _DWORD, _DWORD, _POINTER)
_unlock_file = _function("UnlockFileEx", _BOOL, _HANDLE, _DWORD, _DWORD, _DWORD, _POINTER)
_memory_status = _function("GlobalMemoryStatusEx", _BOOL, _POINTER)


def _patiently[Result](call: Callable[[], Result], *passing: int) -> Result:
    """Repeat a call while it fails with these codes, as it does when a reader or a scanner has the file."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return call()
        except OSError as error:
            if error.winerror not in passing or time.monotonic() > deadline:
                raise
        time.sleep(0.002)


def _open(name: str, access: int, creation: int = _OPEN_EXISTING, sharing: int = _SHARE_READ_WRITE) -> int:
    try:
        handle = _create_file(name, access, sharing, None, creation, _BACKUP_SEMANTICS, 0)
    except OSError as error:
        # A deleted file keeps its name until the last process has let go of it.
        if error.winerror == _ACCESS_DENIED and _last_status() == _STATUS_DELETE_PENDING:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name) from None
        error.filename = name
        raise
    return msvcrt.open_osfhandle(handle, os.O_NOINHERIT)


def _is_link(name: str, attributes: int) -> bool:
    is_special = attributes != -1 and attributes & stat.FILE_ATTRIBUTE_REPARSE_POINT
    return bool(is_special and os.lstat(name).st_reparse_tag & _NAMES_ANOTHER)


def is_folder(path: Path) -> bool:
    attributes = _attributes(name := str(path))
    is_directory = attributes != -1 and attributes & stat.FILE_ATTRIBUTE_DIRECTORY
    return bool(is_directory and not _is_link(name, attributes))


def open_file(path: Path | bytes, flags: int) -> int:
    """`os.open` would not tell a refusal that will pass from one that will not."""
    name = os.fsdecode(path)
    if _is_link(name, _attributes(name)):
        raise OSError(errno.ELOOP, "it is a symbolic link", name)
    access = _GENERIC_READ | (_GENERIC_WRITE if flags & (os.O_WRONLY | os.O_RDWR) else 0)
    creation = _CREATE_NEW if flags & os.O_EXCL else _OPEN_ALWAYS if flags & os.O_CREAT else _OPEN_EXISTING
    descriptor = _patiently(lambda: _open(name, access, creation), _SHARING_VIOLATION)
    if creation == _CREATE_NEW:
        with suppress(OSError):  # exFAT has no sparse files, and then only needs more space
            handle = msvcrt.get_osfhandle(descriptor)
            _control(handle, _SET_SPARSE, None, 0, None, 0, ctypes.byref(_DWORD()), None)
    return descriptor


def read_at(descriptor: int, size: int, offset: int) -> bytes:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.read(descriptor, size)


def write_at(descriptor: int, content: bytes, offset: int) -> int:
    os.lseek(descriptor, offset, os.SEEK_SET)
    return os.write(descriptor, content)


def set_size(descriptor: int, size: int) -> None:
    """Unlike `os.ftruncate`, this lengthens a file without writing zeros."""
    os.lseek(descriptor, size, os.SEEK_SET)
    _end_file(msvcrt.get_osfhandle(descriptor))


def replace(source: Path, target: Path) -> None:
    _patiently(lambda: os.replace(source, target), _ACCESS_DENIED, _SHARING_VIOLATION)


def sync(descriptor: int) -> None:
    os.fsync(descriptor)


def sync_folder(path: Path) -> None:
    """Windows documents no way to do this. NTFS takes this one, and other file systems may refuse it."""
    with suppress(OSError):
        descriptor = _open(str(path), _GENERIC_WRITE, sharing=_SHARE_READ_WRITE | _SHARE_DELETE)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def bytes_used(path: str, status: os.stat_result) -> int:
    descriptor = _open(path, 0)  # asking for no access is never refused for another's sake
    try:
        facts = (ctypes.c_int64 * 3)()  # a FILE_STANDARD_INFO, which starts with the bytes allocated
        _file_facts(msvcrt.get_osfhandle(descriptor), _FILE_STANDARD_INFO, facts, ctypes.sizeof(facts))
        return facts[0]
    finally:
        os.close(descriptor)


def map_memory(descriptor: int, size: int, *, writable: bool, private: bool, address: int = 0) -> int:
    if private and descriptor >= 0:
        protection, access = _PAGE_WRITECOPY, _FILE_MAP_COPY
    elif writable:
        protection, access = _PAGE_READWRITE, _FILE_MAP_WRITE
    else:
        protection, access = _PAGE_READONLY, _FILE_MAP_READ
    file = msvcrt.get_osfhandle(descriptor) if descriptor >= 0 else -1
    section = _create_section(file, None, protection, size >> 32, size & 0xFFFFFFFF, None)
    try:
        return _map_view(section, access, 0, 0, size, address)
    finally:
        _close_handle(section)  # the view keeps it


def unmap(address: int, size: int, unmap_view: Callable[..., int] = _unmap_view) -> None:
    """`unmap_view` is bound here, since a map can outlive this module's names when Python exits."""
    unmap_view(address)


def blank_out(address: int, size: int) -> bool:
    _unmap_view(address)
    try:
        return map_memory(-1, size, writable=True, private=True, address=address) == address
    except OSError:  # another thread has taken the address in between
        return False


def advise(address: int, size: int, advice: int) -> None:
    """Windows has no advice to take."""


def flush_map(address: int, size: int) -> None:
    # It fails with a lock violation while the system itself is writing some of the pages.
    _patiently(lambda: _flush_view(address, size), _LOCK_VIOLATION)


def _lock_range() -> ctypes.Array[ctypes.c_uint64]:
    """An OVERLAPPED structure, whose third word is the offset."""
    return (ctypes.c_uint64 * 4)(0, 0, _LOCKED_BYTE, 0)


def lock(descriptor: int, *, exclusive: bool, wait: bool) -> None:
    flags = (_EXCLUSIVE_LOCK if exclusive else 0) | (0 if wait else _FAIL_IMMEDIATELY)
    try:
        _lock_file(msvcrt.get_osfhandle(descriptor), flags, 0, 1, 0, _lock_range())
    except OSError as error:
        if error.winerror == _LOCK_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None
        raise


def unlock(descriptor: int) -> None:
    with suppress(PermissionError):  # it was not locked
        _unlock_file(msvcrt.get_osfhandle(descriptor), 0, 1, 0, _lock_range())


def lock_folder(path: Path) -> int:
    """A folder cannot be locked, but only one handle can have the right to delete it and not share that."""
    try:
        return _open(str(path), _DELETE)
    except OSError as error:
        if error.winerror == _SHARING_VIOLATION:
            raise BlockingIOError(errno.EAGAIN, error.strerror) from None
        raise


def after_fork(in_child: Callable[[], None]) -> None:
    """Windows does not fork."""


def physical_memory() -> int:
    status = (ctypes.c_uint64 * 8)(64)  # a MEMORYSTATUSEX: its own size, then the physical memory
    _memory_status(status)
    return status[1]
