"""Runs every kernel in every dtype and tiling, for a sanitizer to watch. See scripts/sanitize."""

import argparse
import functools
import importlib
import itertools
import sys

import exact_transformers as exact
import numpy as np
from kernel_calls import (
    DTYPES,
    GROUPS,
    dense_calls,
    group_calls,
    lanes,
    matrix_calls,
    plain_calls,
    rotary_calls,
    run_directly,
    sample_calls,
    window_calls,
)

# Empty, in each rank, transposed, and with weights that stay and that stream.
WINDOWS = [
    ((0, 3, 3, 8), (3, 3, 8, 8), {}),
    ((3, 64, 8), (5, 8, 24), {"dilation0": 2}),
    ((2, 9, 15, 72), (3, 3, 72, 136), {}),
    ((1, 5, 6, 7, 16), (3, 2, 3, 4, 8), {"stride0": 2, "stride2": 2}),
    ((2, 5, 9, 24), (4, 3, 16, 24), {"stride0": 2, "stride1": 2, "transposed": 1}),
]


def sweep(dtype, tilings, many_rows, architecture):
    """Yields `(kernel, arguments, offset)` for empty, ragged and whole tiles."""
    for size, width, offset in [
        ((0, 3, 3), 8, 0),
        ((2, 3, 5), 7, 1),
        ((1, 5, 3), 10, 0),
        ((3, 9, 7), 48, 0),
        ((1, 17, 16), 18, 0),
    ]:
        yield from ((*call, offset) for call in plain_calls(size, width))
    for width in (1, 200, 1100, 8200):  # each kind of team, and a row that none can hold
        yield from ((*call, 0) for call in sample_calls((3, 1, 23), width))
    for size, depth in [((0, 3), 8), ((2, 5), 6), ((3, 7), 64)]:
        yield from ((*call, 0) for call in rotary_calls(size, depth))
    for x, groups in GROUPS:
        yield from ((*call, 0) for call in group_calls(x, groups))
    if dtype == "float64":
        return
    shapes = [((0, 3, 3), 8, 8), ((1, 1, 3), lanes(dtype), lanes(dtype)), ((3, 9, 7), 72, 136)]
    shapes += [((3, 6, 10), 16, 96), ((5, 8, 8), 24, 8)]  # whose rows are taken together
    shapes += [((2, 15, 17), 136, 144)]  # for whose weight gradient two warpgroups pair up
    if many_rows:  # so that each block takes several tiles
        shapes.append(((9, 64, 65), 16, 24))
    served = [each for each in tilings if dtype == "float16" or not each.get("turing")]
    for shape, tiling in itertools.product(shapes, served):
        if tiling.get("tile") != 32:
            for name, call in matrix_calls(*shape, dtype):
                keeps_rows = call.keys() & {"mask", "want_mask", "into"}
                yield name, call | tiling | {"mixes": not keeps_rows}, 0
    for (x, weight, slides), tiling in itertools.product(WINDOWS, served):
        if not tiling.get("turing"):
            calls = window_calls(x, weight, dtype, same=1, **slides)
            yield from ((name, call | tiling, 0) for name, call in calls)
    if lanes(dtype) == 8 and architecture == 90:
        yield from ((*call, 0) for shape in shapes for call in dense_calls(*shape))


def tight_calls(module, dtype, architecture):
    """Yields calls under limits that a GPU of its own size would never meet."""
    if dtype == "float64" or (architecture < 80 and dtype != "float16"):
        return
    module.impose_limits(64 << 10, 4)  # a T4's shared memory leaves each ring one slot
    yield from matrix_calls((3, 9, 7), 72, 136, dtype)
    module.impose_limits(0, 1)  # so that a block goes round its rings
    calls = [*matrix_calls((3, 20, 21), 40, 128, dtype)]
    if architecture >= 80:
        calls += window_calls((5, 16, 16, 32), (3, 3, 32, 32), dtype, same=1)
    for (kernel, arguments), hopper in itertools.product(calls, {0, int(architecture == 90)}):
        yield kernel, arguments | {"hopper": hopper}


def spoiled_calls(dtype):
    """Yields the calls that compute some elements again if an input is NaN."""
    yield from window_calls((1, 5, 6, 7, 16), (3, 2, 3, 4, 8), dtype, same=1, stride0=2)
    yield from window_calls((2, 9, 15, 72), (3, 3, 8, 72), dtype, same=1)
    yield from window_calls((2, 9, 8, 8), (7, 4, 8, 40), dtype, same=1, halved_tap=1)


def check_transformers(run, dtype, architecture, on_gpu):
    """Random problems reach every tiling of attention, with masks that the kernels made."""
    for rows, classes, options in exact.CROSS_ENTROPIES:
        exact.check_cross_entropy(run, rows, classes, dtype, **options)
    for seed, tf32 in itertools.product(range(24), exact.precisions(dtype, architecture, on_gpu)):
        exact.check_attention(run, exact.random_attention(seed), dtype, tf32)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the folder of the pybind11 module")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--limits", nargs=2, type=int, default=[0, 0], help="KiB, multiprocessors")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    options = parser.parse_args()
    sys.path.insert(0, options.folder)
    module, xp, tilings, architecture = importlib.import_module("_kernels"), np, [{}], 90
    if options.gpu:
        xp = importlib.import_module("cupy")
        xp.cuda.set_allocator(None)  # a pool would hide each tensor's bounds
        architecture = module.probe_gpu(0).code_architecture
        # Each build runs the loop of its own card. Hopper's also has those that the settings force.
        loops = {75: {"turing": 1}, 80: {"hopper": 0}, 90: {"hopper": 1}}
        own = loops.values() if architecture == 90 else [loops.get(architecture, loops[80])]
        tilings = [each | {"tile": tile} for each in own for tile in (32, 64, 128)]
    called = []

    def run(kernel, arguments, dtype, **settings):
        called.append(kernel)
        return run_directly(module, kernel, arguments, dtype, xp=xp, **settings)

    for dtype in options.dtypes:
        if options.gpu:
            module.impose_limits(options.limits[0] << 10, options.limits[1])
        for kernel, arguments, offset in sweep(dtype, tilings, options.gpu, architecture):
            outputs = run(kernel, arguments, dtype, offset=offset)
            assert not any(np.isnan(x).any() for x in outputs.values()), (kernel, arguments, dtype)
        for kernel, arguments in (
            spoiled_calls(dtype) if dtype != "float64" and architecture >= 80 else ()
        ):
            run(kernel, arguments | {"hopper": 1}, dtype, spoils=True)
        check_transformers(functools.partial(run, dtype=dtype), dtype, architecture, options.gpu)
        for kernel, arguments in tight_calls(module, dtype, architecture) if options.gpu else ():
            run(kernel, arguments, dtype)
    print(f"{len(called)} calls of {len(set(called))} kernels in {', '.join(options.dtypes)}")


if __name__ == "__main__":
    main()
