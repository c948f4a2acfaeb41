"""The beam search that quantizes each vector of x [count, 8] to one entry of each VQ codebook [stages, 256, 8].

A path is the entries chosen so far. At each stage, every entry extends the path that it fits best, and the best `beam`
of these new paths survive. The result is the best complete path, as float32 [count, stages]. A beam of 1 is greedy.

A candidate is packed into one integer: the bits of its squared error, with the lowest bits replaced by a tag that
identifies its path and entry. So choosing needs only minima, and ties are broken the same way on every back end.
"""

import mlx.core as mx

from mlx_kimi.kernels import gpu, native
from mlx_kimi.utils.units import ceil_div

MAX_BEAM = 32
_TAG = 256 * MAX_BEAM - 1  # The mask of a candidate's tag.
_MAX_REFERENCE_PATHS = 2**13  # Paths whose errors the reference implementation holds at a time.
_MAX_PATHS_PER_CALL = 2**21  # Calls are kept short: Ctrl-C cannot interrupt C, and macOS ends a long GPU dispatch.


def reference(x: mx.array, books: mx.array, beam: int) -> mx.array:
    results = []
    for start in range(0, len(x), _MAX_REFERENCE_PATHS // beam):
        residuals = x[start : start + _MAX_REFERENCE_PATHS // beam, None]  # [vector, path, 8]
        paths = mx.zeros((len(residuals), 1, 0), mx.int32)
        for book in books:
            errors = residuals.square().sum(-1, keepdims=True) + book.square().sum(-1) - 2 * residuals @ book.T
            tags = mx.arange(errors[0].size).reshape(-1, 256)
            candidates = (errors.view(mx.int32) & ~_TAG | tags).min(axis=1)
            best = mx.sort(candidates, axis=1)[:, :beam, None] & _TAG
            residuals = mx.take_along_axis(residuals, best >> 8, axis=1) - book[best[..., 0] & 255]
            paths = mx.concatenate([mx.take_along_axis(paths, best >> 8, axis=1), best & 255], axis=2)
        results.append(paths[:, 0].astype(mx.float32))
        mx.eval(results[-1])
    return mx.concatenate(results)


def cpu(library: native.Library, x: mx.array, books: mx.array, beam: int) -> mx.array:
    y, y_view = native.output(len(x), len(books))
    vectors = native.floats(x)
    step = _MAX_PATHS_PER_CALL // beam
    for start in range(0, len(x), step):
        sizes = min(step, len(x) - start), len(books), beam
        library.call("search", vectors[start:], native.floats(books), *sizes, y_view[start:])
    return y


def metal(x: mx.array, books: mx.array, beam: int) -> mx.array:
    step = _MAX_PATHS_PER_CALL // beam
    defines = {"STAGES": len(books), "BEAM": beam}
    results = []
    for start in range(0, len(x), step):
        vectors = x[start : start + step]
        outputs = {"y": gpu.Output((len(vectors), len(books)))}
        groups = ceil_div(len(vectors), gpu.THREADS), 1
        dispatch = gpu.Dispatch("search", defines, ["x", "books", "norms"], {}, outputs, groups)
        results += dispatch(vectors, books, books.square().sum(-1))
        mx.async_eval(results[-1])
    return mx.concatenate(results)
