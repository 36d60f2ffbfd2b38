"""Have Numba lower a function to LLVM IR and stop there. This is the one place that depends on its code libraries.

Numba's own library optimizes every function together with its callees, and generates machine code for it. A stage
inlines all its callees, so that repeats the work at every level of the call graph. Here it is left to `cpu_entry`,
which does it once for the whole stage.
"""

from types import SimpleNamespace
from typing import Any

from llvmlite import binding as llvm
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.typed_passes import NopythonRewrites
from numba.core.untyped_passes import InlineClosureLikes

UNNEEDED_PASSES = InlineClosureLikes, NopythonRewrites  # kernels have no closures and no array expressions
C_LIBRARY_NAMES = {"numba_frexp": "frexp", "numba_ldexp": "ldexp"}  # a kernel is loaded without Numba's wrappers


class IrLibrary(JITCodeLibrary):
    """One function's unoptimized IR, and references to its callees' libraries. Python cannot call the function."""

    @property
    def codegen(self) -> Any:
        return SimpleNamespace(set_env=lambda name, environment: None)  # only machine code has an environment pointer

    def add_llvm_module(self, ll_module: Any) -> None:
        self._final_module.link_in(ll_module)

    def finalize(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class IrCompiler(Compiler):
    """The `pipeline_class` that lowers into an `IrLibrary`."""

    def define_pipelines(self) -> Any:
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0] not in UNNEEDED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, func: Any) -> Any:
        self.state.library = IrLibrary(self.state.targetctx.codegen(), func.__qualname__)
        return super().compile_extra(func)


def list_callees_first(library: Any, visited: dict[Any, None]) -> dict[Any, None]:
    """Add the libraries that `library` calls to the keys of `visited`, and then `library` itself."""
    if library not in visited:
        if isinstance(library, IrLibrary):  # Numba's own libraries, such as that of `min`, contain their callees
            for callee in library._linking_libraries:
                list_callees_first(callee, visited)
        visited[library] = None
    return visited


def link_callees(module: Any, library: IrLibrary) -> None:
    """Link `library` and everything that it calls into `module`, as internal definitions."""
    exported_names = {function.name for function in module.functions if not function.is_declaration}
    # The linker drops a definition that nothing refers to yet, so callers come before their callees.
    for callee in reversed(list_callees_first(library, {})):
        module.link_in(callee._get_module_for_linking(), preserve=True)
    for value in *module.functions, *module.global_variables:
        if not value.is_declaration and value.name not in exported_names:
            value.linkage = llvm.Linkage.internal


def redirect_runtime_calls(module: Any) -> None:
    """Call the C library in place of Numba's runtime. LLVM would abort the process on an unresolved symbol."""
    for function in module.functions:
        function.name = C_LIBRARY_NAMES.get(function.name, function.name)
        if function.is_declaration and function.name.startswith(("numba", "NRT", "_ZN", "Py")):
            raise NotImplementedError(f"a kernel calls {function.name}, which exists only once Numba is imported")
