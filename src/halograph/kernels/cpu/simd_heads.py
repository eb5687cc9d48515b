"""Vector operations for attention: exponentials, and moving between heads and their columns."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import populate_array

from halograph.kernels.cpu.simd import Vector, pick, splat

BLOCK = 32  # The rows of `scratch`.
_LEAST_EXPONENT = -80.0  # Below it, products with the result would be slow subnormal numbers.
_ROUNDER = 1.5 * 2**23 + 127  # Adding it leaves a float32's biased integer part in the low bits.
_LOG_2 = (0.693359375, math.log(2) - 0.693359375)  # The first part's multiples are exact.


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """Of a number or a vector below 88. In float32 it makes no call, so loops vectorise."""
    is_vector = isinstance(x, Vector)

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, kind = args[0], args[0].type
        if (x.dtype if is_vector else x) == types.float64:
            name = f"llvm.exp.v{x.count}f64" if is_vector else "llvm.exp.f64"
            call = cgutils.get_or_insert_function(
                builder.module, ir.FunctionType(kind, [kind]), name
            )
            return builder.call(call, [value])
        integers = ir.VectorType(ir.IntType(32), x.count) if is_vector else ir.IntType(32)

        def each(number: float, of: Any = kind) -> Any:
            return of([number] * x.count if is_vector else number)

        def times_plus(a: Any, b: Any, c: Any) -> Any:
            return builder.fadd(builder.fmul(a, b, flags=["contract"]), c, flags=["contract"])

        # x = n log 2 + rest, and exp(rest) by its series.
        rounded = times_plus(value, each(1 / math.log(2)), each(_ROUNDER))
        n, rest = builder.fsub(rounded, each(_ROUNDER)), value
        for part in _LOG_2:
            rest = times_plus(n, each(-part), rest)
        series = each(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = times_plus(series, rest, each(1 / math.factorial(power)))
        two_to_n = builder.shl(builder.bitcast(rounded, integers), each(23, integers))
        result = builder.fmul(series, builder.bitcast(two_to_n, kind))
        vanishes = builder.fcmp_ordered("<", value, each(_LEAST_EXPONENT))
        return builder.select(vanishes, each(0.0), result)

    return x(x), generate


@intrinsic
def scratch(_: Any, matrix: Any, lanes: Any) -> Any:
    """Zeros [BLOCK, lanes] of the matrix's type, on the stack."""
    kind = types.Array(matrix.dtype, 2, "C")

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        width, element = lanes.dtype.size, context.get_data_type(matrix.dtype)
        data = cgutils.alloca_once(builder, ir.ArrayType(element, BLOCK * width), zfill=True)
        data.align, size = 64, context.get_abi_sizeof(element)
        array = context.make_array(kind)(context, builder)
        numbers = [context.get_constant(types.intp, n) for n in (BLOCK, width, width * size, size)]
        start = builder.bitcast(data, element.as_pointer())
        populate_array(array, start, numbers[:2], numbers[2:], numbers[3], meminfo=None)
        return array._getvalue()

    return kind(matrix, lanes), generate


@intrinsic
def any_above(_: Any, vector: Any, limit: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Only the lanes that hold columns: the idle ones may hold anything.
        held = pick(builder, args[0], args[0], range(len(vector.columns)))
        limits = splat(
            builder, context.cast(builder, args[1], limit, vector.dtype), held.type.count
        )
        bits = builder.bitcast(builder.fcmp_ordered(">", held, limits), ir.IntType(held.type.count))
        return cgutils.is_not_null(builder, bits)

    return types.boolean(vector, limit), generate


@intrinsic
def spread(_: Any, heads: Any, lanes: Any) -> Any:
    """One number per head, repeated over that head's share of `lanes` columns."""
    wide = Vector(heads.dtype, lanes.dtype.size)
    columns = wide.columns + wide.columns[-1:] * (wide.count - len(wide.columns))
    sources = [heads.columns.index(column * heads.width // wide.width) for column in columns]

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return pick(builder, args[0], args[0], sources)

    return wide(heads, lanes), generate


@intrinsic
def head_totals(_: Any, wide: Any, lanes: Any) -> Any:
    """The sum of the columns of each of `lanes` heads."""
    heads = Vector(wide.dtype, lanes.dtype.size)
    channels = wide.width // heads.width
    owned = [
        [wide.columns.index(head * channels + channel) for channel in range(channels)]
        for head in heads.columns
    ]
    size = 1 << max(own[-1] - own[0] for own in owned).bit_length()
    # [heads, size], with zeros for padding and for the columns that two lanes hold.
    table = [i if i in own else wide.count for own in owned for i in range(own[0], own[0] + size)]
    table += [wide.count] * (heads.count * size - len(table))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, left = pick(builder, args[0], args[0].type(None), table), size
        while left > 1:
            # Whole registers are added first, and then neighbouring lanes.
            step = left // 2 if left > 8 else 1
            low = [lane for lane in range(heads.count * left) if not lane & step]
            halves = (pick(builder, value, value, (i + by for i in low)) for by in (0, step))
            value, left = builder.fadd(*halves, flags=["contract"]), left // 2
        return value

    return heads(wide, lanes), generate


@intrinsic
def scale_column(_: Any, vector: Any, column: Any, factor: Any) -> Any:
    """The vector with one column, which need not be a constant, multiplied by `factor`."""
    columns = vector.columns + [-1] * (vector.count - len(vector.columns))

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wanted = splat(builder, context.cast(builder, args[1], column, types.int32), vector.count)
        factors = splat(builder, context.cast(builder, args[2], factor, vector.dtype), vector.count)
        chosen = builder.icmp_signed("==", wanted, wanted.type(columns))
        return builder.select(chosen, builder.fmul(args[0], factors), args[0])

    return vector(vector, column, factor), generate
