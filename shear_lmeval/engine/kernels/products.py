"""The inner loop of the CPU's kernels, and the threads that run them."""

import ctypes
from pathlib import Path
from typing import Any

import torch
from numba import cfunc, njit, types

from shear_lmeval.engine.kernels.lanes import WIDTH, at, full, load, multiply_add, prefetch, store

TALLEST = 6  # rows whose sums fit in the registers of AVX-512

jit = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
_inline = njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)

# Part of torch's stable C interface: (begin, end, grain, function, its argument).
# Numba's own threads would fight torch's for the cores.
_library = next(p for p in Path(torch.__file__).with_name("lib").glob("*torch_cpu.*") if p.suffix != ".lib")
parallel_for = ctypes.CDLL(str(_library)).torch_parallel_for
parallel_for.argtypes = [*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p]
# What it runs. Numba keeps the machine code on disk.
thread_body = cfunc(types.void(types.int64, types.int64, types.int64), cache=True, error_model="numpy")


@jit
def add_product(
    out: Any,
    out_step: int,
    left: Any,
    left_step: int,
    rows: int,
    right: Any,
    step: int,
    depth: int,
    ahead: Any,
) -> None:
    """out[rows, lanes] += left[rows, depth] @ right[depth, lanes].

    Meanwhile `depth` lines at `ahead` are fetched at an even pace, so that memory and arithmetic overlap.
    """
    groups = -(-rows // TALLEST)
    fetching = 4 if groups >= 4 else min(groups, 2)  # so many groups share that work
    for group in range(groups):
        height, pace = rows // (groups - group), WIDTH // fetching if group < fetching else 0
        operands = out, out_step, left, left_step, right, step, depth, at(ahead, group * depth * pace), pace
        # Each call has a constant height, so that its sums stay in registers.
        if height == 6:
            _add_rows(6, *operands)
        elif height == 5:
            _add_rows(5, *operands)
        elif height == 4:
            _add_rows(4, *operands)
        elif height == 3:
            _add_rows(3, *operands)
        elif height == 2:
            _add_rows(2, *operands)
        else:
            _add_rows(1, *operands)
        out, left, rows = at(out, height * out_step), at(left, height * left_step), rows - height


@_inline
def _add_rows(
    rows: int,
    out: Any,
    out_step: int,
    left: Any,
    left_step: int,
    right: Any,
    step: int,
    depth: int,
    ahead: Any,
    pace: int,
) -> None:
    a = b = c = d = e = f = full(0)
    for i in range(depth):
        prefetch(at(ahead, i * pace), pace)
        line = load(right, i * step)
        a = multiply_add(left[i], line, a)
        b = multiply_add(left[left_step + i], line, b) if rows > 1 else b
        c = multiply_add(left[2 * left_step + i], line, c) if rows > 2 else c
        d = multiply_add(left[3 * left_step + i], line, d) if rows > 3 else d
        e = multiply_add(left[4 * left_step + i], line, e) if rows > 4 else e
        f = multiply_add(left[5 * left_step + i], line, f) if rows > 5 else f
    sums = a, b, c, d, e, f
    for row in range(rows):
        store(out, row * out_step, load(out, row * out_step) + sums[row])
