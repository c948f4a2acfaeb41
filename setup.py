"""The C kernels: built on Linux alone, and left out where there is no compiler."""

import sys
from pathlib import Path

from setuptools import Extension, find_packages, setup

PACKAGES = [*find_packages(include=["mlx_kimi*"]), "mlx_kimi.metal"]
SOURCES = Path("mlx_kimi/kernels/c")

kernels = Extension(
    "mlx_kimi.kernels._c",  # a plain shared library, called through ctypes
    sources=sorted(map(str, SOURCES.glob("*.c"))),
    depends=sorted(map(str, SOURCES.glob("*.h"))),
    extra_compile_args=[
        "-O2",
        "-ftree-vectorize",
        "-g0",
        "-std=gnu11",
        "-fno-math-errno",
        "-fno-trapping-math",
        "-fno-wrapv",
        "-Wno-psabi",  # about wide vectors as arguments, of functions that are always inlined
    ],
    libraries=["m", "pthread"],
    py_limited_api=True,
    optional=True,
)

if sys.platform == "linux":
    setup(packages=PACKAGES, ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}})
else:
    setup(packages=PACKAGES)
