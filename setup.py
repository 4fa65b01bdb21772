"""Build each Cython module in pyx/ once per variant. The package metadata is in pyproject.toml."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_namespace_packages, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.modified import newer_group

GENERATED_DIRECTORY = Path("build/cython")
RUNTIME_SOURCE = Path("pyx/runtime/runtime.pyx")
CORE_COUNT = os.process_cpu_count() or 1
# MSVC has no vector extensions, and MinGW's GCC misaligns the AVX registers that it spills.
COMPILER = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "clang")

# Never add -march=native, which makes wheels unportable, or -ffast-math, which reorders sums.
COMPILER_FLAGS = [
    "-O3",
    "-g0",
    "-ffp-contract=fast",
    "-fno-math-errno",
    "-fno-wrapv",
    "-Wno-unused-function",
    # Forced inlining propagates constant arguments, which unrolls the microkernel's loops.
    "-DCYTHON_INLINE=inline __attribute__((always_inline))",
    "-DCYTHON_CLINE_IN_TRACEBACK=0",
]
VARIANT_FLAGS = {"baseline": [], "float64": ["-DMINIDL_FLOAT64"]}
# python.org's Python for macOS is universal. Only this machine's architecture is built.
TARGET_PLATFORM = sysconfig.get_platform().replace("universal2", platform.machine())
if TARGET_PLATFORM.endswith(("x86_64", "amd64")):
    VARIANT_FLAGS["avx2"] = ["-DMINIDL_AVX2", "-mavx2", "-mfma"]
    VARIANT_FLAGS["avx512"] = [
        "-DMINIDL_AVX512",
        "-mfma",
        "-mavx512f",
        "-mavx512dq",
        "-mavx512bw",
        "-mavx512vl",
    ]
CYTHON_DIRECTIVES = {
    "language_level": 3,
    "cdivision": True,
    "binding": False,
    "auto_pickle": False,
    "boundscheck": False,
}
# The modules behind minidl.ops. The float64 builds of the others serve only gradient checks.
OPS_MODULES = ("bilinear", "histogram", "im2col", "lrn")

C_FUNCTION = re.compile(r"^static [^\n]*\) \{\n.*?^\}$", re.MULTILINE | re.DOTALL)
C_LOOP_OR_NOGIL_CODE = re.compile(r"for \(__pyx_|while \(1\)|PyEval_SaveThread|PyGILState_Ensure")
C_INLINE_HELPER = re.compile(r"^static CYTHON_INLINE (?![^(]*\b__pyx_f)", re.MULTILINE)
C_UNOPTIMIZED_MACRO = """\
#ifdef __clang__
#define UNOPTIMIZED __attribute__((optnone))
#else
#define UNOPTIMIZED __attribute__((optimize("O0")))
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  /* false alarms on Cython's error paths */
#endif
"""


def list_runnable_variants() -> list[str]:
    """Return the variants that this CPU can run, fastest last."""
    if "avx2" not in VARIANT_FLAGS:
        return ["float64", "baseline"]
    macros = subprocess.check_output([*COMPILER, "-march=native", "-dM", "-E", "-"], input="", text=True)
    variants = ["float64"]
    for variant, flags in VARIANT_FLAGS.items():
        required_macros = [f"__{flag[2:].upper()}__" for flag in flags if flag.startswith("-m")]
        if variant != "float64" and all(macro in macros for macro in required_macros):
            variants.append(variant)
    return variants


def list_requested_variants() -> list[str]:
    """Return the variants that MINIDL_VARIANTS selects. By default, those that this CPU can run."""
    match os.environ.get("MINIDL_VARIANTS") or "runnable":
        case "all":
            return list(VARIANT_FLAGS)
        case "none":
            return []
        case "runnable":
            return list_runnable_variants()
        case "fastest":
            return [list_runnable_variants()[-1], "float64"]
        case names:
            return names.split(",")


def get_flags(variant: str, module_name: str) -> list[str]:
    """Return the compiler flags for one variant of a module. MINIDL_OPTIMIZE replaces the -O flag."""
    is_for_gradient_checks = variant == "float64" and module_name not in OPS_MODULES
    optimization = os.environ.get("MINIDL_OPTIMIZE", "-O1" if is_for_gradient_checks else "-O3")
    flags = [*VARIANT_FLAGS[variant], *COMPILER_FLAGS, optimization]
    return flags if optimization == "-O3" else [*flags, "-UCYTHON_INLINE"]


def list_extensions() -> list[Extension]:
    """Return the runtime, and every other module for each requested variant."""
    variants = list_requested_variants()
    if not variants:
        return []
    extensions = [
        Extension("minidl.kernels.runtime", [str(RUNTIME_SOURCE)], extra_compile_args=COMPILER_FLAGS)
    ]
    sources = set(Path("pyx").glob("*/*.pyx")) - {RUNTIME_SOURCE}
    # `operators` takes longest to compile, so a parallel build starts with it.
    for source in sorted(sources, key=lambda path: (path.stem != "operators", path.stem)):
        for variant in variants:
            name = f"minidl.kernels.{variant}.{source.stem}"
            flags = get_flags(variant, source.stem)
            extensions.append(Extension(name, [str(source)], extra_compile_args=flags))
    return extensions


def get_generic_module_name(source: Path) -> str:
    """Return the module name that Cython writes into the C file that all variants of `source` share."""
    if source == RUNTIME_SOURCE:
        return "minidl.kernels.runtime"
    return f"minidl.kernels.variant.{source.stem}"


def disable_glue_optimization(c_code: str) -> str:
    """Return Cython's `c_code` with optimization off in functions that hold the GIL and have no C loop.

    Those are mostly constructors. They run once for each plan and spend their time in Python's C API, but
    they are over half of the code. Cython's own helper functions are no longer force-inlined into them.
    """

    def mark_function(match: re.Match[str]) -> str:
        signature, _, body = match[0].partition("\n")
        is_glue = "__Pyx_RefNannyDeclarations" in body and not C_LOOP_OR_NOGIL_CODE.search(body)
        return f"UNOPTIMIZED {match[0]}" if is_glue and "INLINE" not in signature.upper() else match[0]

    c_code = C_FUNCTION.sub(mark_function, c_code)
    return C_UNOPTIMIZED_MACRO + C_INLINE_HELPER.sub("static inline ", c_code)


class BuildKernels(build_ext):
    """Translates each module to C once, and compiles that file for every variant in parallel."""

    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or CORE_COUNT

    def run(self) -> None:
        if self.inplace or self.editable_mode:
            for extension in self.extensions:
                Path(*extension.name.split(".")[:-1]).mkdir(exist_ok=True)
        super().run()

    def build_extensions(self) -> None:
        sources = sorted({Path(extension.sources[0]) for extension in self.extensions})
        cythonize(
            [Extension(get_generic_module_name(source), [str(source)]) for source in sources],
            build_dir=str(GENERATED_DIRECTORY),
            include_path=["pyx", "."],
            compiler_directives=CYTHON_DIRECTIVES,
            nthreads=CORE_COUNT,
            quiet=True,
        )
        for extension in self.extensions:
            source = Path(extension.sources[0])
            c_code = (GENERATED_DIRECTORY / source).with_suffix(".c").read_text("utf-8")
            if source != RUNTIME_SOURCE:
                c_code = disable_glue_optimization(c_code)
            # An object file is named after its source, so each variant needs its own source file.
            # The comment makes it change with the flags.
            c_path = GENERATED_DIRECTORY / f"{extension.name}.c"
            c_code = f"/* {extension.extra_compile_args} */\n{c_code}"
            if not c_path.exists() or c_path.read_text("utf-8") != c_code:
                c_path.write_text(c_code, "utf-8")
            extension.sources = [str(c_path)]
            extension.depends = ["pyx/simd/vec.h"]
            extension.include_dirs = ["pyx"]
        super().build_extensions()

    def build_extension(self, extension: Extension) -> None:
        """Compile one module. On Windows setuptools would use MSVC, so call COMPILER directly."""
        if not TARGET_PLATFORM.startswith("win"):
            super().build_extension(extension)
            return
        output_path = Path(self.get_ext_fullpath(extension.name))
        if not self.force and not newer_group(extension.sources + extension.depends, output_path):
            return
        output_path.parent.mkdir(parents=True, exist_ok=True)
        command = [*COMPILER, "-shared", "-DNDEBUG", *extension.extra_compile_args, *extension.sources]
        command += [f"-I{directory}" for directory in extension.include_dirs + self.include_dirs]
        command += [f"-L{directory}" for directory in self.library_dirs]
        command += [f"-lpython{sysconfig.get_config_var('py_version_nodot')}"]
        # The linker writes an import library beside its output, which must stay out of the wheel.
        linked_path = Path(extension.sources[0]).with_suffix(".pyd")
        subprocess.run([*command, "-o", linked_path], check=True)
        shutil.move(linked_path, output_path)


if __name__ == "__main__":
    if sys.platform == "darwin":
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    config_packages = [f"minidl.configs.{name}" for name in find_namespace_packages("configs")]
    packages = [*find_packages(include=["minidl*"]), "minidl.configs", *config_packages]
    setup(packages=packages, ext_modules=list_extensions(), cmdclass={"build_ext": BuildKernels})
