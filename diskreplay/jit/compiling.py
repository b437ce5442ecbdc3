"""The decorators that turn Python functions into machine code."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numba
from llvmlite.binding import ffi
from numba import types
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock

from diskreplay.errors import UnsupportedError
from diskreplay.structs import Address

from . import checked
from .cache import KernelCache
from .fingerprint import fingerprint
from .regions import IS_CHECKED

_BARE: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_OPTIONS: dict[str, Any] = _BARE | {"no_cfunc_wrapper": True}
_BUILD = (_OPTIONS, IS_CHECKED and checked.SOURCES)


def _prepared[Function: Callable[..., Any]](function: Function) -> Function:
    vars(function)["is_kernel_code"] = True
    if "<" in function.__qualname__:  # cached code is linked by name, so each closure needs its own
        function.__qualname__ += "_" + fingerprint(function)[:12]
    return function


@contextmanager
def _collection_paused() -> Iterator[None]:
    """The garbage collector would otherwise take an eighth of a compilation."""
    with global_compiler_lock:  # so that no child is forked while it is paused
        was_enabled = gc.isenabled()
        try:
            gc.disable()
            yield
        finally:
            if was_enabled:
                gc.enable()


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python calls, when it is first called."""
    dispatcher: Any = numba.njit(pipeline_class=_KernelCompiler, **_OPTIONS)(_prepared(function))
    dispatcher._cache = KernelCache(function, _BUILD)
    dispatcher.compile = _collection_paused()(dispatcher.compile)
    return dispatcher


def callback(function: Callable[..., int]) -> Address:
    """Compile a function now, for `call_pointer`. That keeps it out of the kernels that seldom call it."""
    return _compiled_callback(function).address


@cache
def _compiled_callback(function: Callable[..., int]) -> Any:
    signature = ((types.int64,) * function.__code__.co_argcount, types.int32)
    result: Any = CFunc(_prepared(function), signature, locals={}, options=dict(_BARE))
    result._cache = KernelCache(function, _BUILD)
    result.compile()
    return result


def compiled[Function: Callable[..., Any]](function: Function) -> Function:
    """A kernel of whole numbers, compiled now and without Numba's dispatch on the types of its arguments."""
    dispatcher: Any = function
    if not dispatcher.overloads:
        dispatcher.compile((types.int64,) * dispatcher.py_func.__code__.co_argcount)
    # An OrderedDict's own values() hashes its keys in Python, and turns a Ctrl-C there into a KeyError.
    return next(iter(dict.values(dispatcher.overloads))).entry_point


class _KernelLibrary(JITCodeLibrary):
    """Code that is optimised once. Numba's two rounds before that serve to remove reference counting."""

    def _optimize_functions(self, ll_module: Any) -> None:
        ll_module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        passes, builder = self._codegen._module_pass_manager()
        passes.run(self._final_module, builder)


class _KernelCompiler(Compiler):
    def compile_extra(self, func: Any) -> Any:
        self.state.library = _KernelLibrary(self.state.targetctx.codegen(), func.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(func)


class _SubroutineLibrary(_KernelLibrary):
    """Code that is only ever linked into kernels, and so needs no machine code of its own."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperLibrary(_SubroutineLibrary):
    """Code that is inlined, and so is optimised only as a part of its caller."""

    def _optimize_final_module(self) -> None:
        pass


class _CalleeCompiler(Compiler):
    """Numba would optimise and compile each callee again for every function between it and the kernel."""

    def compile_extra(self, func: Any) -> Any:
        state = self.state
        library = _HelperLibrary if state.flags.forceinline else _SubroutineLibrary
        state.library = library(state.targetctx.codegen(), func.__qualname__)
        state.flags.no_compile = True
        # Its entry point is never called. It is only the key by which callers find it, and must be a builtin.
        result = super().compile_extra(func)._replace(entry_point=object().__sizeof__)
        state.targetctx.insert_user_function(result.entry_point, result.fndesc, [result.library])
        return result


def _callee[Function: Callable[..., Any]](function: Function, *, inline: bool) -> Function:
    options: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True, "forceinline": inline}
    dispatcher: Any = numba.njit(pipeline_class=_CalleeCompiler, **options)(_prepared(function))
    resolve = dispatcher.get_call_template
    # Numba would compile it anew for each constant that it is called with.
    dispatcher.get_call_template = lambda kinds, named: resolve(tuple(map(types.unliteral, kinds)), named)
    return dispatcher


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that only kernels call, into each of them."""
    return _callee(function, inline=True)


def subroutine[Function: Callable[..., Any]](function: Function) -> Function:
    """The same for one that is large or seldom runs, and so stays a call."""
    return _callee(function, inline=False)


def _hold_compiler() -> None:
    """A child that is forked while another thread holds one of these locks would wait for it for ever."""
    global_compiler_lock.acquire()
    ffi.lib._lock.__enter__()


def _release_compiler() -> None:
    ffi.lib._lock.__exit__(None, None, None)
    global_compiler_lock.release()


def _check_numba() -> None:
    """Refuse a Numba whose inner parts, on which this folder builds, have changed."""
    dispatcher = numba.njit(lambda: None)
    parts = [
        (dispatcher, ("_cache", "compile", "get_call_template", "overloads")),
        (CompileResult, ("_reduce", "_rebuild")),
        (JITCodeLibrary, ("_optimize_functions", "_optimize_final_module", "_finalize_final_module")),
        (JITCPUCodegen, ("_module_pass_manager",)),
        (ffi.lib, ("_lock",)),
    ]
    problems = [f"lacks {name}" for owner, names in parts for name in names if not hasattr(owner, name)]
    if vars(numba.config)["DISABLE_JIT"]:
        raise UnsupportedError("diskreplay cannot run with NUMBA_DISABLE_JIT set: unset it")
    if problems:
        raise UnsupportedError(
            f"Numba {numba.__version__} {problems[0]}, which diskreplay relies on: "
            "upgrade diskreplay, or install a Numba in the range that it declares"
        )


_check_numba()
if IS_CHECKED:
    checked.install()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hold_compiler, after_in_parent=_release_compiler, after_in_child=_release_compiler
    )
