"""A vector of 64 floats for Numba, whose own vectoriser will not keep running sums in registers.

These are LLVM's portable vector operations, which it splits to suit the CPU at hand.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import registry
from numba.core.cgutils import get_or_insert_function
from numba.extending import intrinsic, models, overload, register_model

WIDTH = 64
# Numba has no 16-bit floats, so these integer types stand for them, and for a pair of bfloat16s.
BFLOAT16, FLOAT16, PAIR = types.uint16, types.int16, types.uint32
ELEMENTS = {torch.float32: np.float32, torch.bfloat16: np.uint16, torch.float16: np.int16}
FEATURES = registry.cpu_target.target_context.codegen().magic_tuple()[2].split(",")
HAS_PAIRS = "+avx512bf16" in FEATURES
LOG2_E = math.log2(math.e)

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), WIDTH), ir.VectorType(_INT, WIDTH)


class _Lanes(types.Type):
    pass


LANES = _Lanes("lanes")
register_model(_Lanes)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _call(builder: Any, name: str, result: Any, *args: Any, **flags: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(get_or_insert_function(builder.module, kind, f"llvm.{name}"), args, **flags)


def _pick(builder: Any, x: Any, y: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(x, y, ir.VectorType(_INT, len(lanes))(list(lanes)))


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, WIDTH)(ir.Undefined), number, _INT(0))
    return _pick(builder, first, first, [0] * WIDTH)


def _lanewise(result: Any, emit: Callable[..., Any]) -> Any:
    """A function of lanes. A number among its arguments stands for that number in every lane."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = (
            value if kind == LANES else _spread(builder, context.cast(builder, value, kind, types.float32))
            for value, kind in zip(args, signature.args, strict=True)
        )
        return emit(builder, *lanes)

    by_arity = [
        lambda _, x: (result(x), codegen),
        lambda _, x, y: (result(x, y), codegen),
        lambda _, x, y, z: (result(x, y, z), codegen),
    ]
    return intrinsic(by_arity[emit.__code__.co_argcount - 2])


def _like(x: Any, element: Any) -> Any:
    """The type of as many elements as `x` has: lanes, or one."""
    return ir.VectorType(element, WIDTH) if isinstance(x.type, ir.VectorType) else element


def _exp2(builder: Any, x: Any) -> Any:
    """To float32's precision, for x up to 127. Below -126 it is 0."""
    floats, ints, suffix = x.type, _like(x, _INT), "v64f32" if x.type == _FLOATS else "f32"
    x = builder.select(builder.fcmp_ordered("<", x, floats(-127.0)), floats(-127.0), x)
    whole = _call(builder, f"rint.{suffix}", floats, x)
    rest, series = builder.fsub(x, whole), floats(1.5353362e-4)
    for term in (1.3398874e-3, 9.6184374e-3, 5.5503325e-2, 2.4022648e-1, 6.9314720e-1, 1.0):
        series = _call(builder, f"fmuladd.{suffix}", floats, series, rest, floats(term))
    power = builder.shl(builder.add(builder.fptosi(whole, ints), ints(127)), ints(23))
    return builder.fmul(series, builder.bitcast(power, floats))


@intrinsic
def exp2_one(_: Any, x: Any) -> Any:
    """In a form that Numba can vectorise, as it cannot a call to the C library."""
    return types.float32(types.float32), lambda context, builder, signature, args: _exp2(builder, *args)


def _between(builder: Any, x: Any, low: Any, high: Any) -> Any:
    """-inf outside lanes `low` to `high`, inclusive."""
    lane = _FLOATS([float(i) for i in range(WIDTH)])
    inside = builder.and_(builder.fcmp_ordered(">=", lane, low), builder.fcmp_ordered("<=", lane, high))
    return builder.select(inside, x, _FLOATS(float("-inf")))


full = _lanewise(LANES, lambda _, x: x)
fma = _lanewise(LANES, lambda b, x, y, z: _call(b, "fmuladd.v64f32", _FLOATS, x, y, z))
exp2 = _lanewise(LANES, _exp2)
between = _lanewise(LANES, _between)
peak = _lanewise(
    types.float32, lambda b, x: _call(b, "vector.reduce.fmax.v64f32", ir.FloatType(), x, fastmath=["nnan"])
)
total = _lanewise(
    types.float32,
    lambda b, x: _call(
        b, "vector.reduce.fadd.v64f32", ir.FloatType(), ir.FloatType()(0), x, fastmath=["reassoc"]
    ),
)


def _define(symbol: Any, instruction: str) -> None:
    apply = _lanewise(LANES, lambda builder, x, y: getattr(builder, instruction)(x, y))
    overload(symbol)(lambda x, y: (lambda x, y: apply(x, y)) if LANES in (x, y) else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.dtype)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(kind))

    return kind(types.int64, dtype), codegen


@intrinsic
def at(_: Any, base: Any, offset: Any) -> Any:
    return base(base, types.int64), lambda context, builder, signature, args: builder.gep(args[0], args[1:])


@intrinsic
def view(_: Any, base: Any, dtype: Any) -> Any:
    kind = types.CPointer(dtype.dtype)

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(kind))

    return kind(base, dtype), codegen


@intrinsic
def scratch(_: Any, size: Any) -> Any:
    """Room on the stack for so many floats, until the function returns."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        room = builder.alloca(ir.FloatType(), args[0])
        room.align = 64
        return room

    return types.CPointer(types.float32)(types.int64), codegen


def _accessors(result: Any) -> tuple[Any, Any]:
    """Functions that read and write lanes, or one number, as float32s."""

    def place(context: Any, builder: Any, base: Any, args: Any) -> Any:
        element = ir.HalfType() if base.dtype == FLOAT16 else context.get_value_type(base.dtype)
        whole = ir.VectorType(element, WIDTH) if result == LANES else element
        return builder.bitcast(builder.gep(args[0], args[1:2]), whole.as_pointer())

    def get(_: Any, base: Any, offset: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            raw = builder.load(place(context, builder, base, args), align=2)
            floats, ints = _like(raw, ir.FloatType()), _like(raw, _INT)
            if base.dtype == BFLOAT16:
                return builder.bitcast(builder.shl(builder.zext(raw, ints), ints(16)), floats)
            return builder.fpext(raw, floats) if base.dtype == FLOAT16 else builder.bitcast(raw, floats)

        return result(base, types.int64), codegen

    def put(_: Any, base: Any, offset: Any, value: Any) -> Any:
        def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            raw, ints = args[2], _like(args[2], _INT)
            if base.dtype == BFLOAT16:  # to the nearest, and ties to even
                bits = builder.bitcast(raw, ints)
                half = builder.add(builder.and_(builder.lshr(bits, ints(16)), ints(1)), ints(0x7FFF))
                raw = builder.trunc(
                    builder.lshr(builder.add(bits, half), ints(16)), _like(raw, ir.IntType(16))
                )
            elif base.dtype == FLOAT16:
                raw = builder.fptrunc(raw, _like(raw, ir.HalfType()))
            builder.store(raw, place(context, builder, base, args), align=2)

        return types.void(base, types.int64, result), codegen

    return intrinsic(get), intrinsic(put)


load, store = _accessors(LANES)
read, write = _accessors(types.float32)


@intrinsic
def multiply_add(_: Any, number: Any, line: Any, sums: Any) -> Any:
    """`number * line + sums`. For a pair, it adds both products, which needs AVX-512 BF16."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if number != PAIR:
            return _call(builder, "fmuladd.v64f32", _FLOATS, _spread(builder, args[0]), *args[1:])
        inputs = [_spread(builder, args[0]), builder.bitcast(args[1], _INTS)]
        registers = []
        for start in range(0, WIDTH, 16):
            operands = [_pick(builder, x, x, range(start, start + 16)) for x in (args[2], *inputs)]
            registers.append(_call(builder, "x86.avx512bf16.dpbf16ps.512", operands[0].type, *operands))
        low, high = (_pick(builder, registers[i], registers[i + 1], range(32)) for i in (0, 2))
        return _pick(builder, low, high, range(WIDTH))

    return LANES(number, LANES, LANES), codegen


@intrinsic
def prefetch(_: Any, base: Any, count: Any) -> Any:
    """Starts to fetch `count` elements: 64 at most, and in whole cache lines."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        for offset in map(args[1].type, range(0, WIDTH, 512 // base.dtype.bitwidth)):
            with builder.if_then(builder.icmp_signed("<", offset, args[1])):
                place = builder.bitcast(builder.gep(args[0], [offset]), ir.IntType(8).as_pointer())
                _call(builder, "prefetch.p0", ir.VoidType(), place, _INT(0), _INT(3), _INT(1))

    return types.void(base, types.int64), codegen


@intrinsic
def take_number(_: Any, counter: Any) -> Any:
    """Counts up atomically, and returns the count before."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), codegen
