"""The emulator against kernels that MLX ships, which are known to work on Macs."""

import re
from pathlib import Path

import emulator
import mlx.core as mx
import numpy as np
import pytest
from support import ON_A_MAC, error

from mlx_kimi.utils.units import ceil_div

pytestmark = pytest.mark.skipif(ON_A_MAC, reason="a Mac needs no emulator")
INCLUDE = Path(mx.__file__).parent / "include"

# The parts of Metal's standard library that MLX's headers use and our kernels do not.
STANDARD_LIBRARY = """
#define METAL_FUNC inline
struct complex64_t;
typedef vec<int, 2> int2;
typedef vec<ulong, 2> ulong2;
typedef vec<ulong, 3> ulong3;
#define int2(...) make_vector<int, 2>(__VA_ARGS__)
#define ulong2(...) make_vector<ulong, 2>(__VA_ARGS__)
#define ulong3(...) make_vector<ulong, 3>(__VA_ARGS__)
namespace metal {
template <bool B> struct bool_constant { static constexpr constant bool value = B; };
template <class T> struct is_integral : bool_constant<__is_integral(T)> {};
template <class A, class B> constexpr constant bool is_same_v = __is_same(A, B);
template <class T> using remove_cv_t = __remove_cv(T);
template <bool B, class T = void> struct enable_if {};
template <class T> struct enable_if<true, T> { typedef T type; };
template <bool B, class T = void> using enable_if_t = typename enable_if<B, T>::type;
}
"""
TILES = 16, 16, 8, 2, 2  # The product's tile: its rows, columns and step, and its SIMD-groups down and across.
BODY = """
threadgroup float a_tile[Product::tgp_mem_size_a], b_tile[Product::tgp_mem_size_b];
const uint t = thread_index_in_threadgroup;
const ulong sizes_address = (ulong)sizes;
Product::run(a, b, y, (const constant mlx::steel::GEMMParams*)sizes_address, a_tile, b_tile, t % 32, t / 32,
             threadgroup_position_in_grid, uint3{t, 0, 0});
"""


def with_includes(name, seen):
    """Returns the text of one of MLX's headers, with the headers that it includes pasted in."""
    if name in seen:
        return ""
    seen.add(name)
    text = re.sub(r"(?m)^#(pragma (once|METAL)|include <).*", "", (INCLUDE / name).read_text())
    return re.sub(r'#include "(.*)"', lambda match: with_includes(match[1], seen), text)


def mlx_product(a, b):
    """Returns a bᵀ by MLX's tiled product, which loads and stores `simdgroup_matrix` fragments lane by lane."""
    rows, depth = a.shape
    columns = len(b)
    groups = ceil_div(columns, TILES[1]), ceil_div(rows, TILES[0])
    header = with_includes("mlx/backend/metal/kernels/steel/gemm/gemm.h", set())
    header = re.sub(r"(?s)template <[^;{}]*>\s*struct \w+<\s*complex64_t,.*?\n};", "", header)  # needs more library
    # OpenCL's structs neither construct their members nor copy themselves across address spaces, as Metal's do.
    header = header.replace("METAL_FUNC MMATile() thread {}", "").replace("ReadVector*)(", "vec<T, vec_size>*)(")
    header = re.sub(r"> ([ABC]tile);", r"> \1 = {};", header)
    header += (
        f"\nusing Product = mlx::steel::GEMMKernel<float, float, {str(TILES)[1:-1]}, false, true, false, false>;\n"
    )
    sizes = mx.array([rows, columns, depth, depth, depth, columns, *groups, *[0] * 7, depth // TILES[2], 0, 0])
    kernel = emulator.metal_kernel("gemm", ["a", "b", "sizes"], ["y"], BODY, STANDARD_LIBRARY + header)
    launch = {"grid": (128 * groups[0], groups[1], 1), "threadgroup": (128, 1, 1)}
    return kernel(inputs=[a, b, sizes], output_shapes=[(rows, columns)], output_dtypes=[mx.float32], **launch)[0]


@pytest.fixture
def operands():
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in ((37, 44), (26, 44))]


def test_simdgroup_matrices_behave_as_mlxs_product_expects(operands):
    a, b = operands
    assert error(mlx_product(mx.array(a), mx.array(b)), a.astype(float) @ b.T) < 1e-6


def test_another_layout_of_lanes_would_be_noticed(operands, tmp_path, monkeypatch):
    for name in ("msl.h", "builtins.h", "fibers.c"):
        text = (emulator.HERE / name).read_text()
        row_major = text.replace("row / 4 * 16 + column / 4 * 8 + row % 4 * 2 + column / 2 % 2", "row * 4 + column / 2")
        row_major = row_major.replace("lane / 16 * 4 + lane / 2 % 4", "lane / 4")
        (tmp_path / name).write_text(row_major.replace("lane / 8 % 2 * 4 + lane % 2 * 2", "lane % 4 * 2"))
    monkeypatch.setattr(emulator, "HERE", tmp_path)
    monkeypatch.setattr(emulator, "compile_kernel", emulator.compile_kernel.__wrapped__)
    a, b = operands
    assert error(mlx_product(mx.array(a), mx.array(b)), a.astype(float) @ b.T) > 0.1
