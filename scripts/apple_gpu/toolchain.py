"""Mesa and clang, unpacked from Debian's packages into a folder. Nothing is installed, and nothing needs root."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click

HERE = Path(__file__).parent
# The first Debian release whose Mesa has OpenCL for Apple's GPUs, and a shim that stands in for the GPU.
SUITE = "forky"
_LIBRARIES = "usr/lib/x86_64-linux-gnu"
# Every function is inlined, as on any GPU. Only the loops that ask for it are unrolled.
_CLANG_FLAGS = """-target spir64 -x clcpp -cl-std=clc++2021 -cl-no-stdinc -Werror=pass-failed -O2 -emit-llvm -S
-fno-slp-vectorize -fno-vectorize -fno-builtin -fno-unroll-loops
-mllvm -inline-threshold=100000 -mllvm -pragma-unroll-threshold=1000000"""
_MESA_SETTINGS = {
    "RUSTICL_ENABLE": "asahi",
    "MESA_LOADER_DRIVER_OVERRIDE": "asahi",
    "MESA_SHADER_CACHE_DISABLE": "true",
    "AGX_MESA_DEBUG": "shaders,shaderdb",
    "OCL_ICD_VENDORS": "etc/OpenCL/vendors",
}


def _run(*command: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    line = list(map(str, command))
    done = subprocess.run(line, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(line)[:300]} failed:\n{done.stdout[-3000:]}")
    return done.stdout


class Toolchain:
    """The compilers in `folder`, which are downloaded and unpacked there on first use."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._root = self._folder / "root"
        if not (self._root / "build_kernels").exists():
            self._unpack()
        (self._llvm,) = self._root.glob("usr/lib/llvm-*")

    def listings(self, sources: Sequence[str]) -> list[str]:
        """Returns Mesa's assembly listing for each source, which is C++ for OpenCL. Listings are cached on disk."""
        digests = [hashlib.sha256((source + _CLANG_FLAGS).encode()).hexdigest()[:16] for source in sources]
        stems = [self._folder / "kernels" / digest for digest in digests]
        new = {
            stem: source for stem, source in zip(stems, sources, strict=True) if not stem.with_suffix(".txt").exists()
        }
        workers = min(len(new), os.cpu_count() or 1)
        with ThreadPoolExecutor(max(1, workers)) as threads:
            modules = list(threads.map(self._to_spirv, new, new.values()))
            list(threads.map(self._build, [modules[first::workers] for first in range(workers)]))
        return [stem.with_suffix(".txt").read_text() for stem in stems]

    def _to_spirv(self, stem: Path, source: str) -> Path:
        text, assembly, bitcode, module = (stem.with_suffix(suffix) for suffix in (".clcpp", ".ll", ".bc", ".spv"))
        text.parent.mkdir(exist_ok=True)
        text.write_text(source)
        clang = self._llvm / "bin/clang"
        self._tool(clang, *_CLANG_FLAGS.split(), text, "-o", assembly)
        # Told that the source was C++, the translator leaves the built-in functions unresolved. And it turns hints
        # about loops into structured control flow that is not always valid.
        assembly.write_text(re.sub(r"(?m)^!opencl\.cxx\.version.*|, !llvm\.loop !\d+", "", assembly.read_text()))
        self._tool(
            clang,
            "-target",
            "spir64",
            "-w",
            "-Xclang",
            "-disable-llvm-passes",
            "-emit-llvm",
            "-c",
            assembly,
            "-o",
            bitcode,
        )
        (translator,) = self._root.glob("usr/bin/llvm-spirv-*")
        self._tool(translator, "--spirv-max-version=1.4", bitcode, "-o", module)
        return module

    def _build(self, modules: list[Path]) -> None:
        shim = self._root / _LIBRARIES / "libasahi_noop_drm_shim.so"
        printed = self._tool("--preload", shim, self._root / "build_kernels", *modules)
        for module, listing in zip(modules, printed.split("\nMODULE ")[1:], strict=True):
            if " gprs, " not in listing:
                raise click.ClickException(f"Mesa did not compile {module}:\n{listing[-3000:]}")
            module.with_suffix(".txt").write_text(listing)

    def _tool(self, *command: object) -> str:
        """Runs a program under the unpacked C library, which is newer than the system's."""
        loader = self._root / _LIBRARIES / "ld-linux-x86-64.so.2"
        libraries = f"{self._root / _LIBRARIES}:{self._llvm / 'lib'}"
        return _run(loader, "--library-path", libraries, *command, cwd=self._root, env=_MESA_SETTINGS)

    def _unpack(self) -> None:
        if sys.platform != "linux" or os.uname().machine != "x86_64" or not shutil.which("apt-get"):
            raise click.ClickException("This needs Debian on x86-64, whose packages hold the compiler.")
        click.echo(f"Unpacking Mesa and clang into {self._folder}: 112 MB to fetch, and 0.7 GB of disk.", err=True)
        mirror = _run("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()[0]
        for name in ("lists/partial", "cache/archives/partial", "no-sources"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        (self._folder / "status").touch()
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (self._folder / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} {SUITE} main\n")
        places = {"Etc::sourcelist": "sources.list", "Etc::sourceparts": "no-sources", "Cache": "cache"}
        places |= {"State::lists": "lists", "State::status": "status"}
        options = [f"-oDir::{name}={self._folder / place}" for name, place in places.items()]
        options += ["-oAcquire::Languages=none", "-oAPT::Install-Recommends=0", "-oDebug::NoLocking=1"]

        _run("apt-get", *options, "update")
        llvm = re.findall(r"libllvm(\d+)", _run("apt-cache", *options, "depends", "mesa-opencl-icd"))[0]
        packages = "mesa-opencl-icd", "mesa-drm-shim", "ocl-icd-libopencl1", f"clang-{llvm}", f"llvm-spirv-{llvm}"
        _run("apt-get", *options, "-y", "--download-only", "install", *packages)
        for package in self._folder.glob("cache/archives/*.deb"):
            _run("dpkg-deb", "-x", package, self._root)

        # Mesa looks for its built-in functions at an absolute path. This makes it a relative one of the same length.
        driver = (self._root / _LIBRARIES / "libRusticlOpenCL.so.1").resolve()
        driver.write_bytes(driver.read_bytes().replace(b"/usr/lib/clc/", b"usr//lib/clc/"))
        _run(sys.executable, "-m", "ziglang", "cc", HERE / "build_kernels.c", "-o", self._root / "build_kernels")
