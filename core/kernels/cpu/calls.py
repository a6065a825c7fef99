"""Run a list of kernel calls natively, with no Python between them.

Each call's arguments are kept as 64-bit words, in the order in which Numba passes them. Some words depend on the
step, such as a length on the number of tokens or an address on the arena's. Those are sums of `VARIABLES`.
"""

import math
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from core.kernels.cpu.jit import parallel
from core.kernels.cpu.vectors import I32, I64, Emitter

VARIABLES = ("tokens", "capacity", "arena", "slots", "requests", "threads", "scratch")
Sum = Mapping[str, int]
"""A factor for each of some variables, and a constant under `one`."""
_ENTRY = ir.FunctionType(I32, [I64, I64, I64])


class Strided(NamedTuple):
    """An array whose place and size are known only when a step runs."""

    address: Sum
    shape: tuple[Sum | int, ...]
    strides: tuple[Sum | int, ...]  # in bytes
    dtype: Any = np.float32
    layout: str = "A"  # or C, if it has no gaps

    @classmethod
    def of(cls, array: np.ndarray) -> "Strided":
        assert array.flags.c_contiguous
        return cls({"one": array.ctypes.data}, array.shape, array.strides, array.dtype, "C")

    @property
    def kind(self) -> Any:
        return types.Array(numba.from_dtype(np.dtype(self.dtype)), len(self.shape), self.layout)

    @property
    def words(self) -> list[Sum | int]:
        """Numba's array, with no owner and no parent. Nothing reads the count of items if two axes vary."""
        fixed = math.prod(size for size in self.shape if isinstance(size, int))
        varying = next((size for size in self.shape if not isinstance(size, int)), {"one": 1})
        items = {name: factor * fixed for name, factor in varying.items()}
        return [0, 0, items, np.dtype(self.dtype).itemsize, self.address, *self.shape, *self.strides]


@cache
@global_compiler_lock
def _entry(kernel: Any, kinds: tuple[Any, ...]) -> tuple[int, Any]:
    """The address of a function `(words, thread, threads)` that calls the kernel, and the library that holds it."""
    kinds = (types.int64, types.int64, *kinds)
    kernel.compile(kinds)
    compiled = kernel.overloads[kinds]
    context = compiled.target_context
    name = f"entry_{compiled.fndesc.llvm_func_name}"
    library = context.codegen().create_library(name)
    module = library.create_ir_module(name)
    function = ir.Function(module, _ENTRY, name)
    b = ir.IRBuilder(function.append_basic_block())
    words, *thread = function.args
    callee = context.call_conv.get_function_type(types.none, kinds)
    results = [b.bitcast(b.alloca(I64), kind) for kind in callee.args[:2]]  # for its value, and for an exception
    arguments = [Emitter(b).load(kind, words, 8 * place) for place, kind in enumerate(callee.args[4:])]
    address = I64(compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name))
    b.ret(b.call(b.inttoptr(address, callee.as_pointer()), [*results, *thread, *arguments]))
    library.add_ir_module(module)
    return library.get_pointer_to_function(name), library


@intrinsic
def _call(_: Any, *kinds: Any) -> Any:
    """Calls an entry, given by its address. Gives Numba's status, which is above 0 after an exception."""

    def generate(_: Any, builder: Any, __: Any, arguments: Any) -> Any:
        entry, *rest = numba.core.cgutils.unpack_tuple(builder, arguments[0])
        return builder.call(builder.inttoptr(entry, _ENTRY.as_pointer()), rest)

    return types.int32(types.StarArgTuple.from_types(kinds)), generate


@parallel
def _run(calls: np.ndarray, terms: np.ndarray, variables: np.ndarray, words: np.ndarray, failed: np.ndarray) -> None:
    """A term is the place of a word, a variable and its factor. `failed` has a place for each thread."""
    for term in range(len(terms)):
        words[terms[term, 0]] += variables[terms[term, 1]] * terms[term, 2]
    tokens, threads = variables[0], len(failed)
    for number in range(len(calls)):
        entry, own = calls[number, 0], np.int64(words.ctypes.data) + 8 * calls[number, 1]
        if threads == 1 or tokens < calls[number, 2]:
            failed[0] = _call(entry, own, np.int64(0), np.int64(1)) > 0
        else:
            for thread in prange(threads):
                failed[thread] = _call(entry, own, np.int64(thread), threads) > 0
        for other in range(threads):
            if failed[other]:
                return


class Calls:
    def __init__(self) -> None:
        self._calls: list[tuple[int, int, int]] = []
        self._words: list[Sum | int] = []
        self._kept: list[np.ndarray] = []

    def add(self, kernel: Any, *arguments: Strided | np.ndarray | Sum | float, threads_from: int) -> None:
        """With fewer tokens than `threads_from`, one thread does all of the work."""
        first = len(self._words)
        kinds = []
        for argument in arguments:
            if isinstance(argument, np.ndarray):
                self._kept.append(argument)
                argument = Strided.of(argument)
            if isinstance(argument, Strided):
                kinds.append(argument.kind)
                self._words += argument.words
            elif isinstance(argument, float):
                kinds.append(types.float64)
                self._words.append(int(np.float64(argument).view(np.int64)))
            else:
                kinds.append(types.int64)
                self._words.append(argument)
        self._calls.append((_entry(kernel, tuple(kinds))[0], first, threads_from))

    @cached_property
    def _tables(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The calls, the terms that vary, and the words without those."""
        sums = [{"one": word} if isinstance(word, int) else word for word in self._words]
        terms = [
            (at, VARIABLES.index(name), n) for at, word in enumerate(sums) for name, n in word.items() if name != "one"
        ]
        words = np.array([word.get("one", 0) for word in sums], np.int64)
        return np.array(self._calls, np.int64).reshape(-1, 3), np.array(terms, np.int64).reshape(-1, 3), words

    def run(self, **variables: int) -> None:
        calls, terms, words = self._tables
        failed = np.zeros(variables["threads"], np.bool_)
        _run(calls, terms, np.array([variables[name] for name in VARIABLES], np.int64), words.copy(), failed)
        if failed.any():
            raise MemoryError  # a kernel raises nothing else
