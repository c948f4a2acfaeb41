"""A stand-in for `mx.fast.metal_kernel` that runs unchanged Metal source on the CPU.

It catches wrong address spaces, accesses that are out of bounds or misaligned, signed overflow, missing
and divergent barriers, unwritten outputs and excess threadgroup memory. It says nothing about Apple's
compiler, about rounding in its library functions, or about speed.
"""

import ctypes
import functools
import hashlib
import importlib.util
import math
import mmap
import os
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import mlx.core as mx
import numpy as np

from mlx_kimi.kernels import gpu
from mlx_kimi.utils import memory
from mlx_kimi.utils.units import round_up

HERE = Path(__file__).parent
BUILT = HERE.parents[1] / "build" / "emulator"
TYPES = {
    mx.float32: "float",
    mx.float16: "float16_t",
    mx.bfloat16: "bfloat16_t",
    mx.uint8: "uint8_t",
    mx.int32: "int32_t",
    mx.uint32: "uint32_t",
    mx.uint64: "uint64_t",
}
ATTRIBUTES = {
    "thread_index_in_threadgroup": ("uint", "position[0]"),
    "thread_position_in_grid": ("uint3", "{position[1] * THREADS_A_GROUP + position[0], position[2], 0}"),
    "threadgroup_position_in_grid": ("uint3", "{position[1], position[2], 0}"),
}
FLAGS = """-x clcpp -cl-std=clc++2021 -cl-no-stdinc -Xclang -cl-ext=-all,+cl_khr_fp16 -flax-vector-conversions=none
-Werror=implicit-float-conversion -Wno-implicit-int-float-conversion -ffp-contract=off -O1 -fPIC -march=native
-fsanitize=alignment,array-bounds,signed-integer-overflow,shift -fsanitize-trap=all -fno-stack-protector"""
OUTCOMES = {
    1: "the lanes of a SIMD-group diverged at a barrier or a SIMD operation",
    2: "a barrier was not reached by every thread",
    3: "an access was out of bounds or misaligned, or an integer overflowed",
}
MAX_COPIED_BYTES = 2**20  # A larger input, such as an expert pool, is read in place and has no guards.


class KernelError(Exception):
    """A kernel failed to compile, or the emulator caught a fault while running it."""


def _zig(*arguments):
    zig = Path(importlib.util.find_spec("ziglang").origin).with_name("zig")
    done = subprocess.run([zig, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise KernelError(done.stderr)


def _built(text, make):
    """Returns the path of the library for the source `text`, calling `make` only if no earlier run has built it."""
    library = BUILT / f"{hashlib.sha256(text.encode()).hexdigest()[:24]}.so"
    if not library.exists():
        BUILT.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=BUILT) as folder:
            make(Path(folder), Path(folder) / "out.so")
            (Path(folder) / "out.so").replace(library)
    return str(library)


@functools.cache
def runtime():
    """Returns the library of fibers.c, which schedules a kernel's threads."""
    source = HERE / "fibers.c"
    path = _built(source.read_text(), lambda _, out: _zig("cc", "-O2", "-shared", "-fPIC", source, "-o", out))
    ctypes.CDLL("libm.so.6", os.RTLD_GLOBAL)
    library = ctypes.CDLL(path, os.RTLD_GLOBAL)
    library.emulator_run.argtypes = [ctypes.c_void_p] * 2 + [ctypes.c_int] * 4 + [ctypes.c_void_p, ctypes.c_long]
    return library


@functools.cache
def compile_kernel(source):
    """Compiles a kernel. Returns its entry point, and the start and size of its threadgroup memory (all its .bss)."""
    source = (HERE / "msl.h").read_text() + (HERE / "builtins.h").read_text() + source

    def make(folder, out):
        (folder / "kernel.clcpp").write_text(source)
        _zig("clang", *FLAGS.split(), "-c", folder / "kernel.clcpp", "-o", folder / "kernel.o")
        _zig(
            "ld.lld",
            "-shared",
            "--defsym=shared_start=__bss_start",
            "--defsym=shared_end=_end",
            folder / "kernel.o",
            "-o",
            out,
        )

    runtime()
    library = ctypes.CDLL(_built(source + FLAGS, make))
    start, end = (ctypes.addressof(ctypes.c_char.in_dll(library, name)) for name in ("shared_start", "shared_end"))
    if end - start > 32768:
        raise KernelError(f"{end - start} bytes of threadgroup memory, and a GPU has 32768")
    return ctypes.cast(library.run_kernel, ctypes.c_void_p), start, max(0, end - start)


_GUARD_BYTES = 2**24  # A stray row of a tile can lie many pages away, where it would overwrite Python's heap.
_spare_regions = defaultdict(list)  # Regions to reuse, by size. Mapping and guarding one takes longer than a kernel.


def _guarded(size, cleanup):
    """Returns a buffer of 0xff bytes, aligned as Metal's buffers are, between two regions that fault when touched."""
    inner = round_up(size, mmap.PAGESIZE)
    if spares := _spare_regions[inner]:
        whole = spares.pop()
    else:
        whole = np.frombuffer(mmap.mmap(-1, inner + 2 * _GUARD_BYTES), np.uint8)
        for guard in (whole, whole[-_GUARD_BYTES:]):
            memory.libc.mprotect(ctypes.c_void_p(memory.address(guard)), ctypes.c_size_t(_GUARD_BYTES), 0)
    if inner <= MAX_COPIED_BYTES:
        cleanup.callback(spares.append, whole)
    whole[_GUARD_BYTES:-_GUARD_BYTES] = 255
    return whole[_GUARD_BYTES + (inner - size) // 16 * 16 :][:size]


def _bound(array, cleanup):
    """Returns the memory to bind for an input array: usually a guarded copy."""
    if array.ndim == 0:  # a kernel cannot index it
        return np.array(array.item(), "f4" if array.dtype == mx.float32 else "u4").reshape(1)
    data = memory.raw(array)
    if len(data) > MAX_COPIED_BYTES and array.dtype != mx.float32:
        return data
    copy = _guarded(len(data), cleanup)
    copy[:] = data
    return copy


def parameters(input_names, inputs, output_names, output_dtypes, source):
    """Returns (type, name, value) for each of a kernel's buffers, as MLX declares them. An output's value is None."""
    listed = []
    for name, array in zip(input_names, inputs, strict=True):
        space = "constant" if array.size < 8 else "device"
        reference = "*" if array.ndim else "&"
        listed.append((f"const {space} {TYPES[array.dtype]}{reference}", name, array))
        if f"{name}_shape" in source:
            listed.append(("const constant int*", f"{name}_shape", mx.array(array.shape)))
    return listed + [(f"device {TYPES[t]}*", name, None) for name, t in zip(output_names, output_dtypes, strict=True)]


def declaration(kind, name, address):
    """Returns the declaration of a buffer: a pointer, or the reference that MLX passes for a scalar array."""
    return f"{kind} {name} = {'*' if kind.endswith('&') else ''}({kind[:-1]}*){address};"


def attributes(source):
    """Returns declarations of the thread attributes that a kernel's body uses."""
    return [f"const {kind} {key} = {value};" for key, (kind, value) in ATTRIBUTES.items() if key in source]


def metal_kernel(name, input_names, output_names, source, header=""):
    """Stands in for `mx.fast.metal_kernel`. Each launch runs in both thread orders, and the results must agree."""

    def call(*, inputs, output_shapes, output_dtypes, grid, threadgroup):
        listed = parameters(input_names, inputs, output_names, output_dtypes, source)
        threads = threadgroup[0]
        if (
            len(listed) > 31
            or threads > 256
            or threads % 32
            or grid[0] % threads
            or (*threadgroup[1:], grid[2]) != (1, 1, 1)
        ):
            raise KernelError(f"{name}: {len(listed)} buffers on the grid {grid} in groups of {threadgroup}")
        lines = [declaration(kind, key, f"buffers[{i}]") for i, (kind, key, _) in enumerate(listed)]
        lines += attributes(source)
        # A kernel of matrix products spends its time switching fibers, so unrolling would only slow its compilation.
        pragmas = "#define _Pragma(text)" if "multiply_add(" in source else ""
        entry, shared, shared_size = compile_kernel(
            f"#define THREADS_A_GROUP {threads}\n{pragmas}\n{header}\n"
            "__kernel void run_kernel(device ulong* buffers, device uint* position) {\n"
            "threadgroup volatile char keeps_bss; keeps_bss = 0;\n"  # even with no other threadgroup memory
            + "\n".join(lines)
            + f"\n{source}\n}}\n"
        )
        mx.eval(inputs)
        values = [value for _, _, value in listed if value is not None]
        shapes = list(output_shapes)
        sizes = [math.prod(shape) * dtype.size for shape, dtype in zip(shapes, output_dtypes, strict=True)]
        with ExitStack() as cleanup:
            copies = {key: _bound(value, cleanup) for key, value in {id(value): value for value in values}.items()}
            starts = {key: memory.address(copy) for key, copy in copies.items()}
            runs = [[_guarded(size, cleanup) for size in sizes] for _ in range(2)]
            for reverse, outputs in enumerate(runs):
                buffers = np.array([*(starts[id(value)] for value in values), *map(memory.address, outputs)], np.uint64)
                layout = grid[0] // threads, grid[1], threads, reverse
                if outcome := runtime().emulator_run(entry, memory.address(buffers), *layout, shared, shared_size):
                    raise KernelError(f"{name}: {OUTCOMES[outcome]}")
            if not all(map(np.array_equal, *runs)):
                raise KernelError(f"{name}: the result depends on the order of the threads")
            return [memory.from_bytes(*output) for output in zip(runs[0], output_dtypes, shapes, strict=True)]

    return call


def attention(q, k, v, *, force_fused=False, _unfused=mx.fast.scaled_dot_product_attention, **options):
    """Stands in for MLX's fused attention, which a CPU lacks. `force_fused` fails for the shapes that fail on a GPU."""
    if force_fused and not (q.shape[2] > 8 and q.shape[3] == v.shape[3] in (64, 72, 80, 96, 128, 192, 256)):
        raise ValueError(f"no fused attention for queries {q.shape} and values {v.shape}")
    if force_fused and (q.shape[3], q.dtype) == (192, mx.float32):
        raise RuntimeError("Unable to load kernel: it has 40448 bytes of threadgroup memory, and a GPU has 32768")
    return _unfused(q, k, v, **options)


@contextmanager
def emulated():
    """Returns a context in which mlx_kimi sees a Mac's GPU, and runs its Metal kernels on the emulator."""
    gpu.compiled.cache_clear()
    try:
        with (
            mock.patch.object(mx.fast, "metal_kernel", metal_kernel),
            mock.patch.object(mx.fast, "scaled_dot_product_attention", attention),
            mock.patch.object(mx.metal, "is_available", lambda: True),
        ):
            yield
    finally:
        gpu.compiled.cache_clear()
        _spare_regions.clear()
