"""Small scratch arrays on the stack of a kernel (a function compiled by Numba).

The compiler knows that no other array overlaps such an array, so it can keep the entries in registers.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import prod

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context, Signature
from numba.extending import intrinsic


@intrinsic(prefer_literal=True)
def allocate_on_stack(
    typing_context: Context, prototype: types.Array, *shape: types.IntegerLiteral
) -> tuple[Signature, Callable[..., ir.Value]]:
    """Return an uninitialized array of the type of `prototype`. Each length must be a compile-time constant.

    The array is valid until the calling function returns.
    """
    lengths = [length.literal_value for length in shape]

    def generate_code(
        context: BaseContext, builder: ir.IRBuilder, signature: Signature, arguments: Sequence[ir.Value]
    ) -> ir.Value:
        item_type = context.get_data_type(prototype.dtype)
        item_size = context.get_abi_sizeof(item_type)
        strides = [item_size * prod(lengths[axis + 1 :]) for axis in range(len(lengths))]
        to_constant = partial(context.get_constant, types.intp)
        array = context.make_array(prototype)(context, builder)
        context.populate_array(
            array,
            data=cgutils.alloca_once(builder, item_type, prod(lengths)),
            shape=list(map(to_constant, lengths)),
            strides=list(map(to_constant, strides)),
            itemsize=to_constant(item_size),
            meminfo=None,
        )
        return array._getvalue()

    return prototype(prototype, types.StarArgTuple.from_types(shape)), generate_code
