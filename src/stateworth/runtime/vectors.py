"""Vectors of a fixed length that stay in SIMD registers.

The intrinsics can be called only inside a kernel (a function compiled by Numba).

A vector is an immutable value, stored as chunks of 32 bytes. The chunks are generic LLVM vectors, which the
compiler maps to the instructions of any processor. One wide LLVM vector would be spilled to memory between
basic blocks, and a Numba loop over a short array spends most of its time on aliasing checks and the
remainder loop.

In an elementwise operation, a scalar operand is broadcast. No function checks bounds.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic, models, register_model

CHUNK_BYTES = 32

_CACHE_LINE_BYTES = 64
_FMA_FLAGS = ("contract",)  # Allows a multiplication and an addition to become one instruction.
_SUM_CHAIN_COUNT = 3  # Independent sums hide the latency of a multiply-add.
_INT32 = ir.IntType(32)
_INT64 = ir.IntType(64)

type Vector = ir.Value  # For annotations: in a kernel, a value of a `VectorType`.
type _Definition = tuple[Signature, Callable[..., ir.Value | None]]


class VectorType(types.Type):
    """The Numba type of `length` elements of `dtype`, which must fill a whole number of chunks."""

    def __init__(self, dtype: types.Number, length: int) -> None:
        self.dtype, self.length = dtype, length
        self.chunk_length = 8 * CHUNK_BYTES // dtype.bitwidth
        self.chunk_count = length // self.chunk_length
        super().__init__(f"Vector({dtype}, {length})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: object, vector: VectorType) -> None:
        element = ir.FloatType() if vector.dtype == types.float32 else ir.IntType(vector.dtype.bitwidth)
        chunks = ir.ArrayType(ir.VectorType(element, vector.chunk_length), vector.chunk_count)
        super().__init__(manager, vector, chunks)


def allocate_aligned(shape: tuple[int, ...], dtype: type[np.generic]) -> np.ndarray:
    """Return zeros that start at a cache line, so that no chunk spans two lines. Call this from Python."""
    byte_count = int(np.prod(shape)) * np.dtype(dtype).itemsize
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    return buffer[-buffer.ctypes.data % _CACHE_LINE_BYTES :][:byte_count].view(dtype).reshape(shape)


def _split_chunks(
    context: BaseContext, builder: ir.IRBuilder, value: ir.Value, value_type: types.Type, vector: VectorType
) -> list[ir.Value]:
    """Return the chunks of `value`, which is a vector of the type `vector` or a scalar to broadcast."""
    if isinstance(value_type, VectorType):
        return [builder.extract_value(value, index) for index in range(vector.chunk_count)]
    scalar = context.cast(builder, value, value_type, vector.dtype)
    chunk = builder.insert_element(context.get_value_type(vector).element(None), scalar, _INT32(0))
    indices = ir.VectorType(_INT32, vector.chunk_length)(None)
    return [builder.shuffle_vector(chunk, chunk, indices)] * vector.chunk_count


def _join_chunks(builder: ir.IRBuilder, chunks: Sequence[ir.Value]) -> ir.Value:
    value = ir.ArrayType(chunks[0].type, len(chunks))(None)
    for index, chunk in enumerate(chunks):
        value = builder.insert_value(value, chunk, index)
    return value


def _define_operation(
    operands: Sequence[types.Type], emit: Callable[..., ir.Value], *, is_comparison: bool = False
) -> _Definition:
    """Define an intrinsic that applies `emit(builder, *chunks)` to each chunk of its operands.

    A comparison returns an integer whose bit i is the result for element i, so its operands can have at
    most 64 elements.
    """
    vector = next(operand for operand in operands if isinstance(operand, VectorType))

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        chunk_lists = [
            _split_chunks(context, builder, argument, operand, vector)
            for argument, operand in zip(arguments, operands, strict=True)
        ]
        results = [emit(builder, *chunks) for chunks in zip(*chunk_lists, strict=True)]
        if not is_comparison:
            return _join_chunks(builder, results)
        masks = [builder.zext(builder.bitcast(bits, ir.IntType(bits.type.count)), _INT64) for bits in results]
        shifted = [builder.shl(mask, _INT64(i * vector.chunk_length)) for i, mask in enumerate(masks)]
        return reduce(builder.or_, shifted)

    return (types.int64 if is_comparison else vector)(*operands), generate_code


def _is_float(chunk: ir.Value) -> bool:
    return isinstance(chunk.type.element, ir.FloatType)


def _emit_greater(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    return builder.fcmp_ordered(">", a, b) if _is_float(a) else builder.icmp_signed(">", a, b)


def _get_chunk_pointers(
    context: BaseContext,
    builder: ir.IRBuilder,
    signature: Signature,
    arguments: Sequence[ir.Value],
    vector: VectorType,
) -> list[ir.Value]:
    """Return the address of each chunk, for an intrinsic whose first arguments are an array and an offset."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    pointer_type = context.get_value_type(vector).element.as_pointer()
    start = builder.bitcast(builder.gep(data, [arguments[1]]), pointer_type)
    return [builder.gep(start, [_INT32(index)]) for index in range(vector.chunk_count)]


@intrinsic(prefer_literal=True)
def load_vector(
    typing_context: Context, array: types.Array, offset: types.Type, length: types.IntegerLiteral
) -> _Definition:
    """Return `array.flat[offset : offset + length]`. `array` is contiguous, and `length` is a constant."""
    vector = VectorType(array.dtype, length.literal_value)

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        pointers = _get_chunk_pointers(context, builder, signature, arguments, vector)
        return _join_chunks(builder, [builder.load(pointer, align=1) for pointer in pointers])

    return vector(array, types.intp, length), generate_code


@intrinsic
def store_vector(
    typing_context: Context, array: types.Array, offset: types.Type, vector: VectorType
) -> _Definition:
    """Write `vector` to the contiguous `array`, starting at `array.flat[offset]`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> None:
        for index, pointer in enumerate(_get_chunk_pointers(context, builder, signature, arguments, vector)):
            builder.store(builder.extract_value(arguments[2], index), pointer, align=1)

    return types.none(array, types.intp, vector), generate_code


@intrinsic
def add_vectors(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return `a + b`."""
    return _define_operation(
        (a, b), lambda builder, a, b: builder.fadd(a, b) if _is_float(a) else builder.add(a, b)
    )


@intrinsic
def subtract_vectors(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return `a - b`."""
    return _define_operation(
        (a, b), lambda builder, a, b: builder.fsub(a, b) if _is_float(a) else builder.sub(a, b)
    )


@intrinsic
def multiply_vectors(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return `a * b`, for floats."""
    return _define_operation((a, b), lambda builder, a, b: builder.fmul(a, b))


@intrinsic
def divide_vectors(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return `a / b`, for floats."""
    return _define_operation((a, b), lambda builder, a, b: builder.fdiv(a, b))


@intrinsic
def multiply_add_vectors(typing_context: Context, a: types.Type, b: types.Type, c: types.Type) -> _Definition:
    """Return `a * b + c`, for floats. It is one instruction if the processor has a fused multiply-add."""
    return _define_operation(
        (a, b, c),
        lambda builder, a, b, c: builder.fadd(c, builder.fmul(a, b, flags=_FMA_FLAGS), flags=_FMA_FLAGS),
    )


@intrinsic
def select_maximum(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return `a` where `a > b`, and `b` elsewhere."""
    return _define_operation((a, b), lambda builder, a, b: builder.select(_emit_greater(builder, a, b), a, b))


@intrinsic
def select_minimum(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return `a` where `a < b`, and `b` elsewhere."""
    return _define_operation((a, b), lambda builder, a, b: builder.select(_emit_greater(builder, b, a), a, b))


@intrinsic
def zero_unless_greater(
    typing_context: Context, value: types.Type, a: types.Type, b: types.Type
) -> _Definition:
    """Return `value` where `a > b`, and 0 elsewhere."""
    return _define_operation(
        (value, a, b),
        lambda builder, value, a, b: builder.select(_emit_greater(builder, a, b), value, value.type(None)),
    )


@intrinsic
def shift_and_mask(typing_context: Context, a: types.Type, shift: types.Type, b: types.Type) -> _Definition:
    """Return `(a >> shift) & b`, for non-negative integers."""
    return _define_operation(
        (a, shift, b), lambda builder, a, shift, b: builder.and_(builder.lshr(a, shift), b)
    )


@intrinsic
def compute_greater_mask(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return the bit mask of the elements where `a > b`."""
    return _define_operation((a, b), _emit_greater, is_comparison=True)


@intrinsic
def compute_unequal_mask(typing_context: Context, a: types.Type, b: types.Type) -> _Definition:
    """Return the bit mask of the elements where `a != b`, for integers."""
    return _define_operation(
        (a, b), lambda builder, a, b: builder.icmp_signed("!=", a, b), is_comparison=True
    )


@intrinsic
def reverse_chunk(typing_context: Context, vector: VectorType) -> _Definition:
    """Return the elements of `vector`, which must be a single chunk, in reverse order."""
    indices = list(reversed(range(vector.length)))
    return _define_operation(
        (vector,),
        lambda builder, a: builder.shuffle_vector(a, a, ir.VectorType(_INT32, len(indices))(indices)),
    )


@intrinsic
def sum_chunk_products(typing_context: Context, a: VectorType, b: VectorType) -> _Definition:
    """Return the sum of the chunks of `a * b`, for floats. The sum of its elements is the dot product."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        left, right = (_split_chunks(context, builder, argument, a, a) for argument in arguments)
        products = [builder.fmul(x, y, flags=_FMA_FLAGS) for x, y in zip(left, right, strict=True)]
        add_chunks = partial(builder.fadd, flags=_FMA_FLAGS)
        chain_count = min(_SUM_CHAIN_COUNT, len(products))
        chains = [reduce(add_chunks, products[start::chain_count]) for start in range(chain_count)]
        return _join_chunks(builder, [reduce(add_chunks, reversed(chains))])

    return VectorType(a.dtype, a.chunk_length)(a, b), generate_code


@intrinsic
def sum_chunk(typing_context: Context, vector: VectorType) -> _Definition:
    """Return the sum of the floats in `vector`, which must be a single chunk."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        operands = [ir.FloatType()(-0.0), builder.extract_value(arguments[0], 0)]
        function_type = ir.FunctionType(ir.FloatType(), [operand.type for operand in operands])
        name = f"llvm.vector.reduce.fadd.v{vector.length}f32"
        function = cgutils.get_or_insert_function(builder.module, function_type, name)
        return builder.call(function, operands, fastmath=["reassoc"])

    return types.float32(vector), generate_code
