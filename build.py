"""Compile csrc/ into pysoftmax._core. pip calls this; ``python build.py`` builds in place."""

import os
import re
import runpy
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent

# In the checkout, `python -m build` finds this file instead of the packaging tool.
if __name__ == "__main__" and __spec__ is not None:
    sys.path = [entry for entry in sys.path if Path(entry).resolve() != ROOT]
    runpy.run_module("build", run_name="__main__", alter_sys=True)
    sys.exit()

from cffi import FFI  # noqa: E402
from setuptools import Extension, setup  # noqa: E402
from setuptools.command.bdist_wheel import bdist_wheel  # noqa: E402
from setuptools.command.build_ext import build_ext  # noqa: E402
from setuptools.errors import CompileError  # noqa: E402

STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")
# These come after the user's CFLAGS, and undo any -ffast-math or -Ofast. The linker needs them too,
# or it adds code that makes the whole process flush subnormal numbers.
IEEE_FLAGS = "-O3 -fno-fast-math -fno-unsafe-math-optimizations"
# Kernels ask for FMA and for their instruction set themselves, so results don't depend on the
# compiler's choices, and one binary runs on every CPU.
GCC_FLAGS = f"-std=c11 {IEEE_FLAGS} -ffp-contract=off -fno-math-errno -fno-trapping-math"
GCC_FLAGS += " -fvisibility=hidden"
# With Python's own symbols weak, a program without Python can link to the module for its C API.
_WEAK = '__attribute__((weak, visibility("default")))'
WEAK_PYTHON_FLAGS = [f"-DPyAPI_FUNC(type)={_WEAK} type", f"-DPyAPI_DATA(type)=extern {_WEAK} type"]
# MSVC has no pragma to unroll a loop or to choose an instruction set. /O2 unrolls those of constant
# length once /Ob3 has inlined them, and each file of kernels gets its own /arch.
MSVC_FLAGS = "/std:c11 /O2 /Ob3 /fp:precise /experimental:c11atomics"
MSVC_ARCHES = {"avx2": "/arch:AVX2", "avx512": "/arch:AVX512", "amx": "/arch:AVX512"}


def make_bindings() -> FFI:
    ffi = FFI()
    for header in ("csrc/basics.h", "csrc/python/module.h"):
        ffi.cdef((ROOT / header).read_text())
    # cffi takes the public header's declarations without what is there for a compiler.
    public = (ROOT / "pysoftmax/include/pysoftmax.h").read_text()
    ffi.cdef(re.sub(r'^(#.*|extern "C" \{|\}$|PS_API )', "", public, flags=re.MULTILINE))
    ffi.set_source("pysoftmax._core", '#include "core.h"\n#include "python/module.h"')
    return ffi


def files(pattern: str) -> list[str]:
    return sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob(pattern))


class BuildCore(build_ext):
    def finalize_options(self) -> None:
        for extension in self.distribution.ext_modules or []:
            extension.py_limited_api = STABLE_ABI  # type: ignore[attr-defined, unused-ignore]
        super().finalize_options()

    def build_extension(self, ext: Extension) -> None:
        bindings = Path(self.build_temp, "_core.c")
        bindings.parent.mkdir(parents=True, exist_ok=True)
        make_bindings().emit_c_code(str(bindings))
        ext.sources = [str(bindings), *files("csrc/*/*.c")]
        ext.depends = files("csrc/**/*.h") + files("pysoftmax/include/*.h")
        ext.include_dirs = ["csrc"]
        ext.define_macros = [
            ("Py_LIMITED_API", "0x030A0000") if STABLE_ABI else ("_CFFI_NO_LIMITED_API", None)
        ]
        if self.compiler.compiler_type == "msvc":
            ext.extra_compile_args = MSVC_FLAGS.split()
        else:
            debugging = "-g" in os.environ.get("CFLAGS", "").split()
            ext.extra_compile_args = [*GCC_FLAGS.split(), "-g" if debugging else "-g0"]
            if os.name == "nt":  # mingw's gcc spills vectors to a stack that it does not align
                ext.extra_compile_args.append("-Wa,-muse-unaligned-vector-move")
            if not self.assembles("tilezero %tmm0; {vex} vpdpbusd %ymm0, %ymm0, %ymm0"):
                ext.define_macros.append(("PS_OLD_ASSEMBLER", None))
            if sys.platform == "linux":
                ext.extra_compile_args += WEAK_PYTHON_FLAGS
            if sys.platform == "darwin":  # A program can't link to a bundle.
                linker = self.compiler.linker_so  # type: ignore[attr-defined, unused-ignore]
                linker[:] = ["-dynamiclib" if word == "-bundle" else word for word in linker]
            ext.extra_link_args = IEEE_FLAGS.split()
            ext.libraries = [] if os.name == "nt" else ["m", "pthread"]
        self.compile_in_parallel()
        super().build_extension(ext)

    def assembles(self, x86_code: str) -> bool:
        probe = Path(self.build_temp, "probe.c")
        probe.write_text(f'#ifdef __x86_64__\n__asm__("{x86_code}");\n#endif\n')
        try:
            self.compiler.compile([str(probe)], output_dir=self.build_temp)
        except CompileError:
            return False
        return True

    def compile_in_parallel(self) -> None:
        """setuptools would compile an extension's files one after the other."""
        compile_files = self.compiler.compile

        def compile_one(source: str, extra_postargs: list[str], **options: Any) -> Any:
            arch = MSVC_ARCHES.get(Path(source).stem.partition("_")[0])
            if arch and self.compiler.compiler_type == "msvc" and self.plat_name == "win-amd64":
                extra_postargs = [*extra_postargs, arch]
            return compile_files([source], extra_postargs=extra_postargs, **options)

        def compile_each(sources: list[str], **options: Any) -> Any:
            # The first goes alone, as it may have to set the compiler up.
            objects = compile_files(sources[:1], **options)
            # The kernels take by far the longest, so they start first.
            rest = sorted(sources[1:], key=lambda source: "/isa/" not in source)
            with ThreadPoolExecutor(os.cpu_count()) as pool:
                each = pool.map(lambda source: compile_one(source, **options), rest)
                return objects + [made for (made,) in each]

        self.compiler.compile = compile_each  # type: ignore[method-assign, assignment, unused-ignore]


class StableAbiWheel(bdist_wheel):
    def finalize_options(self) -> None:
        self.py_limited_api = "cp310" if STABLE_ABI else False
        super().finalize_options()


if __name__ == "__main__":
    os.chdir(ROOT)
    setup(script_args=["build_ext", "--inplace", *sys.argv[1:]])
