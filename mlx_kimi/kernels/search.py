"""The VQ encoder's beam search: for each vector of x [count, 8], an entry of each codebook [stages, 256, 8].

A path is a choice of entries so far. At each stage every entry extends the path that it suits best, and the best
`beam` entries go on. The result is the best whole path, as float32 [count, stages]. A beam of 1 is the greedy search.

A candidate is one integer: its squared error's bits, with the lowest replaced by its path and entry. So choosing
takes only minima, and ties fall alike on every back end.
"""

import mlx.core as mx

from mlx_kimi.kernels import gpu, native
from mlx_kimi.utils.units import ceil_div

WIDEST_BEAM = 32
_TAG = 256 * WIDEST_BEAM - 1
_PLAIN_PATHS = 2**13  # whose errors the plain form holds at a time
_PATHS_A_CALL = 2**21  # C cannot be interrupted, and macOS ends a long dispatch


def plain(x: mx.array, books: mx.array, beam: int) -> mx.array:
    results = []
    for start in range(0, len(x), _PLAIN_PATHS // beam):
        rests = x[start : start + _PLAIN_PATHS // beam, None]  # [vector, path, 8]
        paths = mx.zeros((len(rests), 1, 0), mx.int32)
        for book in books:
            errors = rests.square().sum(-1, keepdims=True) + book.square().sum(-1) - 2 * rests @ book.T
            tags = mx.arange(errors[0].size).reshape(-1, 256)
            best = mx.sort((errors.view(mx.int32) & ~_TAG | tags).min(axis=1), axis=1)[:, :beam, None] & _TAG
            rests = mx.take_along_axis(rests, best >> 8, axis=1) - book[best[..., 0] & 255]
            paths = mx.concatenate([mx.take_along_axis(paths, best >> 8, axis=1), best & 255], axis=2)
        results.append(paths[:, 0].astype(mx.float32))
        mx.eval(results[-1])
    return mx.concatenate(results)


def cpu(library: native.Library, x: mx.array, books: mx.array, beam: int) -> mx.array:
    (y, into), vectors, step = native.output(len(x), len(books)), native.floats(x), _PATHS_A_CALL // beam
    for start in range(0, len(x), step):
        sizes = min(step, len(x) - start), len(books), beam
        library.call("search", vectors[start:], native.floats(books), *sizes, into[start:])
    return y


def metal(x: mx.array, books: mx.array, beam: int) -> mx.array:
    results, step, defines = [], _PATHS_A_CALL // beam, {"STAGES": len(books), "BEAM": beam}
    for start in range(0, len(x), step):
        inputs = {"x": x[start : start + step], "books": books, "norms": books.square().sum(-1)}
        count = len(inputs["x"])
        outputs = {"y": gpu.Output((count, len(books)))}
        results += gpu.launch("search", defines, inputs, outputs, (ceil_div(count, gpu.THREADS), 1))
        mx.async_eval(results[-1])
    return mx.concatenate(results)
