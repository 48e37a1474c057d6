"""The three kinds of compiled function: `kernel`, `inline` and `primitive`.

Each is written once and compiled on first use for float32 or float64.
"""

import contextlib
import ctypes
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from types import NoneType
from typing import Any, ClassVar, Generic, ParamSpec, TypeVar

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import cgutils

from fastbp._native import cache, internals, target
from fastbp._native.emitter import INT32, Emitter, Value
from fastbp._native.internals import global_compiler_lock
from fastbp._native.numba_types import annotations, compiling_in, numba_type, precision
from fastbp._native.target import Precision

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
MOST_C_ARGUMENTS = 6  # a kernel with more can be called only by other kernels


class _Compiled:
    """Something that compiled code can call."""

    def resolve(self, *arguments: types.Type) -> tuple[types.Type, Sequence[types.Type]]:
        raise NotImplementedError

    def emit(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Any]) -> Any:
        raise NotImplementedError

    @functools.cached_property
    def _numba_type_(self) -> types.Function:
        return internals.function_type(self.resolve, self.emit)


class _Primitive(_Compiled):
    def __init__(self, generate: Callable[..., Any], result: Any) -> None:
        self.generate, self.result = generate, result

    def resolve(self, *arguments: types.Type) -> Any:
        depends_on_arguments = getattr(self.result, "__name__", "") == "<lambda>"
        return self.result(*arguments) if depends_on_arguments else numba_type(self.result), arguments

    def emit(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Any]) -> Any:
        def unpack(kind: types.Type, value: Any) -> Any:
            if isinstance(kind, types.TypeRef):
                return kind.instance_type.record
            if isinstance(kind, types.BaseTuple):
                members = [*map(unpack, kind, cgutils.unpack_tuple(builder, value))]
                return kind.instance_class(*members) if isinstance(kind, types.BaseNamedTuple) else members
            return Value(builder, value)

        result = self.generate(Emitter(builder), *map(unpack, signature.args, values))
        if signature.return_type == types.none:
            return context.get_dummy_value()
        if isinstance(result, int | float):
            return context.get_constant(signature.return_type, result)
        if isinstance(result, Value):
            return result.cast(context.get_value_type(signature.return_type)).ir
        return context.make_tuple(builder, signature.return_type, [member.ir for member in result])


def primitive(result: Any = NoneType) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """An intrinsic: the function gets an `Emitter` and its arguments as `Value`s, and writes LLVM IR.

    `result` is an annotation, or a lambda from the arguments' Numba types to the result's.
    """
    return lambda generate: _Primitive(generate, result)  # type: ignore[arg-type, return-value]


class _Inline(_Compiled):
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.translations: dict[Any, internals.Translation] = {}

    def translate(self, arguments: Sequence[types.Type]) -> internals.Translation:
        key = (precision(), *arguments)
        if key not in self.translations:
            self.translations[key] = internals.Translation(self.function, arguments, None)
        return self.translations[key]

    def resolve(self, *arguments: types.Type) -> Any:
        return types.unliteral(self.translate(arguments).result), arguments

    def emit(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Any]) -> Any:
        return self.translate(signature.args).call(context, builder, values)


def inline(function: F) -> F:
    """A Numba function that is inlined into its callers, so that constant arguments specialise it."""
    return _Inline(function)  # type: ignore[return-value]


class _Indirect(_Compiled):
    def __init__(self, prototype: Callable[..., Any]) -> None:
        self.prototype = prototype

    def resolve(self, *arguments: types.Type) -> Any:
        *declared, result = map(numba_type, annotations(self.prototype).values())
        return result, declared

    def emit(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Any]) -> Any:
        address, *arguments = values
        shape = _function_type(context, signature.return_type, signature.args[1:])
        return _call(context, builder, builder.inttoptr(address, shape.as_pointer()), arguments)


def indirect(prototype: F) -> F:
    """Calls the kernel whose address is the first argument; the other annotations are its signature."""
    return _Indirect(prototype)  # type: ignore[return-value]


def _function_type(context: Any, result: types.Type, arguments: Sequence[types.Type]) -> ir.FunctionType:
    returned = ir.VoidType() if result == types.none else context.get_value_type(result)
    return ir.FunctionType(returned, [*map(context.get_value_type, arguments)])


def _convention(shape: ir.FunctionType) -> str:
    """More arguments than C passes in registers get a convention that passes twelve, and saves none."""

    def words(kind: ir.Type) -> int:
        return sum(map(words, kind.elements)) if isinstance(kind, ir.Aggregate) else 1

    return "preserve_nonecc" if target.IS_X86 and sum(map(words, shape.args)) > MOST_C_ARGUMENTS else ""


def _call(context: Any, builder: ir.IRBuilder, function: ir.Value, arguments: Sequence[Any]) -> Any:
    result = builder.call(function, arguments, cconv=_convention(function.type.pointee))
    return context.get_dummy_value() if result.type == ir.VoidType() else result


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """Compiling makes millions of objects, and the garbage collector would spend an eighth of the time on them."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Kernel(_Compiled, Generic[P, R]):
    """A Numba function with its own machine code, cached on disk. Its annotations are its signature."""

    _by_name: ClassVar[dict[str, "Kernel[Any, Any]"]] = {}

    def __init__(self, function: Callable[P, R], variant: str = "") -> None:
        self.function = function
        self.name = f"{function.__module__}.{function.__name__}{variant}"
        self._addresses: dict[Precision, int] = {}
        self._callables: dict[tuple[Precision, bool], Any] = {}
        assert self.name not in self._by_name, "kernels from one factory need distinct variants"
        self._by_name[self.name] = self

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        raise TypeError("only compiled code can call a kernel directly")

    def address(self, chosen: Precision) -> int:
        """Where the machine code is, after loading or compiling it and every kernel that it calls."""
        if chosen not in self._addresses:
            with compiling_in(chosen), _without_collections():
                if chosen not in self._addresses:
                    self._addresses[chosen] = self._load()
        return self._addresses[chosen]

    def callable(self, chosen: Precision, releases_gil: bool = False) -> Callable[..., int]:
        """The kernel as a function of integers and addresses."""
        if (key := (chosen, releases_gil)) not in self._callables:
            assert self.function.__code__.co_argcount <= MOST_C_ARGUMENTS
            kind = ctypes.CFUNCTYPE if releases_gil else ctypes.PYFUNCTYPE
            arguments = [ctypes.c_int64] * self.function.__code__.co_argcount
            self._callables[key] = kind(ctypes.c_int64, *arguments)(self.address(chosen))
        return self._callables[key]

    def resolve(self, *arguments: types.Type) -> Any:
        *declared, result = map(numba_type, annotations(self.function).values())
        return result, declared

    def emit(self, context: Any, builder: ir.IRBuilder, signature: Any, values: Sequence[Any]) -> Any:
        return _call(context, builder, self.declare(builder.module), values)

    def call(self, e: Emitter, *arguments: Any) -> None:
        """Call the kernel from a primitive."""

        def pack(argument: Any) -> ir.Value:
            if isinstance(argument, Value):
                return argument.ir
            return cgutils.make_anonymous_struct(e.builder, [*map(pack, argument)])

        function = self.declare(e.builder.module)
        e.builder.call(function, [*map(pack, arguments)], cconv=function.calling_convention)

    def declare(self, module: ir.Module) -> ir.Function:
        shape = _function_type(internals.target_context(), *self.resolve())
        function = cgutils.get_or_insert_function(module, shape, self._symbol())
        function.attributes.add("nounwind")
        function.calling_convention = _convention(shape)
        return function

    def _symbol(self) -> str:
        return f"{self.name}.{precision().name}"

    def _load(self) -> int:
        entry = cache.read(self._symbol())
        if entry is None:
            entry = self._compile()
            cache.write(self._symbol(), entry)
        callees, _, code = entry.partition(b"\n")
        for name in callees.decode().split():
            self._by_name[name].address(precision())
        _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        return _engine().get_function_address(self._symbol())

    def _compile(self) -> bytes:
        """A line that names the kernels which this one calls, then its object code."""
        module = self._optimised_module()
        declared = (function.name.rpartition(".")[0] for function in module.functions if function.is_declaration)
        callees = " ".join(name for name in declared if name in self._by_name)
        return callees.encode() + b"\n" + target.machine().emit_object(module)

    def _optimised_module(self) -> llvm.ModuleRef:
        context, library = internals.target_context(), internals.new_library(self.name)
        result, arguments = self.resolve()
        body = internals.Translation(self.function, arguments, result)
        exported = self.declare(library.create_ir_module(self.name))
        internals.forbid_jump_tables(exported)
        builder = ir.IRBuilder(exported.append_basic_block())
        with context.push_code_library(library):
            value = body.call(context, builder, exported.args)
        builder.ret_void() if result == types.none else builder.ret(value)
        # With `nonlazybind` below, this is C's -fno-plt: the engine reserves no room for calls through stubs.
        exported.module.add_named_metadata("llvm.module.flags", [INT32(7), "RtLibUseGOT", INT32(1)])
        library.add_ir_module(exported.module)

        module = internals.linked_module(library)
        for symbol in (*module.functions, *module.global_variables):
            if not symbol.is_declaration and symbol.name != exported.name:
                symbol.linkage = "internal"
        # Kernels spell out their vectors and their unrolling; LLVM's own would only add compile time.
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        tuning.loop_vectorization = tuning.slp_vectorization = False
        tuning.loop_unrolling = tuning.loop_interleaving = False
        passes = llvm.create_pass_builder(target.machine(), tuning)
        passes.getModulePassManager().run(module, passes)
        for function in module.functions:
            if function.is_declaration and not function.name.startswith("llvm."):
                function.add_function_attribute("nonlazybind")
        return module


class Float64Kernel(Kernel[P, R]):
    """A kernel that computes in float64, whichever precision its caller has."""

    def address(self, chosen: Precision) -> int:
        return super().address(target.PRECISIONS["float64"])

    def _symbol(self) -> str:
        return f"{self.name}.float64"


kernel, kernel64 = Kernel, Float64Kernel


def kernel_factory(factory: Callable[..., R]) -> Callable[..., R]:
    """Cache a function that makes kernels. It runs once for the same arguments, however many threads ask at once."""
    # The outer cache spares later calls the wait for another thread's compilation.
    return functools.cache(global_compiler_lock(functools.cache(factory)))


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    # The engine takes its target machine over, so it gets one of its own. llvmlite's memory manager
    # keeps each kernel's code within reach of its constants.
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine.__wrapped__(), use_lmm=True)
