"""Every use of Numba's private API.

`@njit` optimises each function and generates its machine code, and again inside each caller. Kernels nest
deeply, so here Numba only translates functions to LLVM IR, and each kernel is optimised once as a whole.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import compiler, cpu, registry, typed_passes, untyped_passes
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.imputils import lower_builtin, lower_constant
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_getattr, signature

__all__ = ["AttributeTemplate", "global_compiler_lock", "infer_getattr", "lower_constant"]

_NO_JUMP_TABLES = '"no-jump-tables"="true"'


class _UnoptimisedLibrary(JITCodeLibrary):
    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        pass

    def finalize(self) -> None:
        self._finalized = True


class _KernelPipeline(compiler.CompilerBase):
    """Numba's nopython pipeline, less the passes for arrays, closures and literals, which kernels lack."""

    def define_pipelines(self) -> list[PassManager]:
        passes = PassManager("fastbp")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.IRLegalization,
            typed_passes.NativeLowering,
        ):
            passes.add_pass(step, step.__name__)
        passes.finalize()
        return [passes]


class Translation:
    """A Python function as unoptimised LLVM IR, for one tuple of argument types."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[types.Type], result: Any) -> None:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
        flags.error_model = "numpy"
        # Fusing a multiply with an add is the only liberty: the other flags delete tests for NaN.
        flags.fastmath = cpu.FastMathOptions({"contract"})
        self._library = new_library(function.__qualname__)
        self._descriptor = compiler.compile_extra(
            registry.cpu_target.typing_context,
            target_context(),
            function,
            tuple(arguments),
            result,
            flags,
            {},
            library=self._library,
            pipeline_class=_KernelPipeline,
        ).fndesc
        self.result = self._descriptor.restype

    def call(self, context: Any, builder: Any, values: Sequence[Any]) -> Any:
        """Emit a call. Kernels never raise, so the status is dropped."""
        context.add_linking_libs([self._library])
        called = signature(self.result, *self._descriptor.argtypes)
        return context.call_internal_no_propagate(builder, self._descriptor, called, values)[1]


def call_and_raise(context: Any, builder: Any, raiser: Any, numbers: Sequence[Any]) -> None:
    """Call an `@njit` function of integers that always raises, from the function being lowered.

    The path is marked as Numba marks a `raise`, or the caller's reference counting could not be pruned.
    """
    compiled = raiser.get_compile_result(types.none(*[types.int64] * len(numbers)))
    context.add_linking_libs([compiled.library])
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, numbers)
    convention = context.call_conv
    with builder.if_then(builder.not_(convention.check_try_status(builder).in_try)):
        store = builder.store(status.excinfoptr, convention._get_excinfo_argument(builder.function))
        store.set_metadata("numba_exception_output", builder.module.add_metadata([status.is_ok.type(1)]))
        builder.ret(status.code)
    convention.return_status_propagate(builder, status)


class _Attributes(ir.values.FunctionAttributes):
    _known = ir.values.FunctionAttributes._known | {_NO_JUMP_TABLES}


def forbid_jump_tables(function: ir.Function) -> None:
    """A few comparisons are predicted sooner than a jump with many targets. llvmlite knows no such attribute."""
    function.attributes = _Attributes([*function.attributes, _NO_JUMP_TABLES])


def target_context() -> Any:
    return registry.cpu_target.target_context


def new_library(name: str) -> Any:
    return _UnoptimisedLibrary(target_context().codegen(), name)


def linked_module(library: Any) -> llvm.ModuleRef:
    """A library's IR joined with that of all that it calls."""
    seen = {library}

    def callees(caller: Any) -> Iterator[Any]:
        for callee in caller._linking_libraries:
            if callee not in seen:
                seen.add(callee)
                yield callee
                if isinstance(callee, _UnoptimisedLibrary):
                    yield from callees(callee)

    module = library._final_module
    for callee in callees(library):
        unoptimised = isinstance(callee, _UnoptimisedLibrary)
        module.link_in(callee._final_module if unoptimised else callee._get_module_for_linking(), True)
    return module


def function_type(resolve: Callable[..., Any], emit: Callable[..., Any]) -> types.Function:
    """The Numba type of a callable. Unlike `@intrinsic`, it remembers nothing between calls.

    `resolve(*types)` gives the result's type and the types to cast the arguments to.
    """

    class Template(AbstractTemplate):
        key = object()

        def generic(self, arguments: Any, keywords: Any) -> Any:
            result, declared = resolve(*map(types.unliteral, arguments))
            return signature(result, *declared)

    lower_builtin(Template.key, types.VarArg(types.Any))(emit)
    return types.Function(Template)
