"""What a GPU with `has_tensor_cores` can do with pairs: two f16 or two bf16 in one u32."""

from __future__ import annotations

from primforge.core.dtypes import F32, U32, DType
from primforge.ir.expr import Expr, node
from primforge.ir.kernel import GroupKernel, LoadTiles

WARP = 32
"""So many neighbouring threads multiply a tile together."""


def narrow_to_pair(dtype: DType, low: Expr, high: Expr) -> Expr:
    """Two f32, each rounded to nearest even."""
    return node("narrow_to_pair", U32, low, high, attribute=dtype)


def pair_of(low: Expr, high: Expr, low_half: int, high_half: int) -> Expr:
    """Half 0 or 1 of each of two words."""
    selector = 0x5410 + 0x22 * low_half + 0x2200 * high_half
    return node("pair_of", U32, low, high, attribute=selector)


def multiply_add_pairs(dtype: DType, first: Expr, second: Expr, addend: Expr) -> Expr:
    """Rounded once. Subnormals are kept."""
    return node("multiply_add_pairs", U32, first, second, addend, attribute=dtype)


def multiply_tiles(dtype: DType, tall: Expr, narrow: Expr, sums: Expr) -> Expr:
    """`tall @ narrow + sums`, of 16 x 16 by 16 x 8. Every thread of a warp must get here.

    The threads make eight quads. Each member of quad `q` has four steps of the depth, in two pairs.
    `tall` has its first pair of lines `q` and `q + 8`, and then its second. `narrow` has both pairs
    of column `q`. Member `m` has the sums of those two lines, each with columns `2m` and `2m + 1`.
    """
    assert (tall.lanes, narrow.lanes, sums.lanes) == (4, 2, 4)
    return node("multiply_tiles", F32, tall, narrow, sums, attribute=dtype)


def load_columns(kernel: GroupKernel, address: Expr) -> Expr:
    """Each thread of a warp names a line of 8 halves in shared memory, and gets part of a column.

    Pair `p` of member `m` of quad `q` has column `q` of lines `8p + 2m` and `8p + 2m + 1`.
    """
    result = kernel.symbol(U32, 4)
    kernel.add(LoadTiles(result, address))
    return result


def rough_exp2(x: Expr) -> Expr:
    """2^x in one instruction: within 2 ulps, and 0 where it would be subnormal."""
    return node("rough_exp2", F32, x)


def max_of_numbers(first: Expr, second: Expr) -> Expr:
    """In one instruction. It is NaN only if both are."""
    return node("max_of_numbers", F32, first, second)
