"""Make Linux look like another system, in every Python that has this folder on its PYTHONPATH.

TEST_PAGE_KB is the page size to align to. With TEST_WITHOUT_LINUX=1, each call that only Linux has is
taken away from Python, from ctypes and from the kernels, where calling one aborts the process.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import shutil
import sys

LINUX_ONLY = {
    os: "fdatasync posix_fallocate posix_fadvise sendfile preadv pwritev sched_getaffinity "
    "O_DIRECT O_PATH RWF_NOWAIT SEEK_DATA SEEK_HOLE",
    fcntl: "F_SETLEASE F_SETSIG",
    mmap: "MADV_HUGEPAGE",
    resource: "RUSAGE_THREAD",
}
C_FUNCTIONS = ["__errno_location", "fdatasync", "fallocate", "posix_fallocate", "statfs", "statx", "syscall"]
C_FUNCTIONS += ["sem_init", "sem_post", "sem_wait", "mincore", "getrusage"]


def take_linux_away():
    import llvmlite.binding

    for module, names in LINUX_ONLY.items():
        for name in names.split():
            vars(module).pop(name, None)
    os.process_cpu_count = os.cpu_count  # as where there is no affinity to ask for
    shutil._USE_CP_SENDFILE = False
    find = ctypes.CDLL.__getitem__
    abort = ctypes.cast(ctypes.CDLL(None).abort, ctypes.c_void_p).value
    ctypes.CDLL.__getitem__ = lambda library, name: find(library, "missing" if name in C_FUNCTIONS else name)
    for name in C_FUNCTIONS:
        llvmlite.binding.add_symbol(name, abort)
    sys.platform = "other"  # only while the library looks, since NumPy and Numba must know the truth
    try:
        import diskreplay.system  # noqa: F401
    finally:
        sys.platform = "linux"


mmap.PAGESIZE = int(os.environ.get("TEST_PAGE_KB", mmap.PAGESIZE >> 10)) << 10
if os.environ.get("TEST_WITHOUT_LINUX"):
    take_linux_away()
