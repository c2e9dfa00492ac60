"""Operations that emit LLVM instructions directly. They can be called only inside a kernel.

Numba calls each function with the types of the arguments. It returns the signature and a code generator.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic

type _CodeGenerator = Callable[[BaseContext, ir.IRBuilder, Signature, Sequence[ir.Value]], ir.Value]


@intrinsic
def multiply_wide(typing_context: Context, a: types.Type, b: types.Type) -> tuple[Signature, _CodeGenerator]:
    """Return the high and the low 64 bits of the 128-bit product `a * b`, computed by one instruction."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        product = builder.mul(*(builder.zext(argument, ir.IntType(128)) for argument in arguments))
        high_bits = builder.trunc(builder.lshr(product, product.type(64)), ir.IntType(64))
        low_bits = builder.trunc(product, ir.IntType(64))
        return context.make_tuple(builder, signature.return_type, [high_bits, low_bits])

    return types.UniTuple(types.uint64, 2)(types.uint64, types.uint64), generate_code


@intrinsic
def select_branchless(
    typing_context: Context, condition: types.Type, if_true: types.Type, if_false: types.Type
) -> tuple[Signature, _CodeGenerator]:
    """Return `if_true if condition else if_false` without a branch, for an unpredictable `condition`."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        selected = builder.select(*arguments)
        selected.set_metadata("unpredictable", builder.module.add_metadata([]))
        return selected

    return if_true(types.boolean, if_true, if_true), generate_code


@intrinsic(prefer_literal=True)
def row_to_tuple(
    typing_context: Context, row: types.Array, length: types.IntegerLiteral
) -> tuple[Signature, _CodeGenerator]:
    """Return the first `length` items of `row` as a tuple. `length` must be a compile-time constant.

    Numba's `to_fixed_tuple` is slower, because it builds the tuple in memory rather than in registers.
    """

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        array = context.make_array(row)(context, builder, arguments[0])
        indices = (context.get_constant(types.intp, index) for index in range(length.literal_value))
        pointers = (cgutils.get_item_pointer(context, builder, row, array, [index]) for index in indices)
        items = [builder.load(pointer) for pointer in pointers]
        return context.make_tuple(builder, signature.return_type, items)

    return types.UniTuple(row.dtype, length.literal_value)(row, length), generate_code


@intrinsic
def count_set_bits(typing_context: Context, bits: types.Type) -> tuple[Signature, _CodeGenerator]:
    """Return the number of ones in the 64-bit integer `bits`."""
    return types.int64(types.int64), lambda context, builder, signature, arguments: builder.ctpop(*arguments)


@intrinsic
def find_lowest_bit(typing_context: Context, bits: types.Type) -> tuple[Signature, _CodeGenerator]:
    """Return the index of the lowest one in `bits`, or 64 if `bits` is 0."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.cttz(arguments[0], cgutils.false_bit)

    return types.int64(types.int64), generate_code


@intrinsic
def find_highest_bit(typing_context: Context, bits: types.Type) -> tuple[Signature, _CodeGenerator]:
    """Return the index of the highest one in `bits`, or -1 if `bits` is 0."""

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        return builder.sub(ir.IntType(64)(63), builder.ctlz(arguments[0], cgutils.false_bit))

    return types.int64(types.int64), generate_code
