"""A small matrix product as a row of numbers, and what this CPU's vectors can do with one."""

from typing import NamedTuple

from numba.core.registry import cpu_target

TILE_ROWS = 6
SPARSE_DEPTH, SPARSE_WIDTH = 64, 8  # a bit for each term; and vectors enough to keep the FMAs busy
SPARSE_ROWS = 1032  # whose marks are on the stack
BLOCK = -1  # as a size: the rows in the block at hand
KEEP, RELU, TANH, RELU_GRADIENT, TANH_GRADIENT = range(5)  # a gradient reads the activation in `C`
DENSE, SPARSE, LISTED, PAIRED, NARROW, PAIR_COLUMNS, PAIR_ROWS = range(7)


class Product(NamedTuple):
    """`C = finish(S + A B)`. Places and strides count floats, in one array.

    `C` is written in whole tiles: rows up to a multiple of `TILE_ROWS`, and whole vectors.
    A `LISTED` product adds up only the `depth` terms whose k are at `d`, as int32. `pairs.py`
    explains the last four kinds, and what `d` is to them.
    """

    rows: int
    columns: int
    depth: int
    a: int
    a_row: int
    a_column: int
    b: int
    b_row: int
    c: int
    c_row: int
    s: int
    s_row: int  # 0 repeats one row, such as a bias
    finish: int
    kind: int = DENSE  # see `skips_zeros` and `Vectors.pairs` for where the others serve
    d: int = 0


class Vectors(NamedTuple):
    lanes: int  # floats in a register
    widths: tuple[int, ...]  # of tiles, in registers: the widest that fits the CPU's, down to 1
    pairs: bool = False  # whether products of bfloat16 are faster


def vectors_of(triple: str, features: str) -> Vectors:
    has = features.split(",")
    if "+avx512f" in has:
        # Only AMD has SSE4a. Intel's instruction for bfloat16 does half the work of its FMA.
        return Vectors(16, (4, 2, 1), "+avx512bf16" in has and "+sse4a" in has)
    if triple.startswith(("aarch64", "arm64")):
        return Vectors(4, (4, 2, 1))
    return Vectors(8 if "+avx" in has else 4, (2, 1))


def skips_zeros(vectors: Vectors, rows: int, columns: int, depth: int) -> bool:
    """Whether a sparse product can serve. It loads a vector for each FMA, which has been seen to
    pay only with AVX2's."""
    fits = rows <= SPARSE_ROWS and depth <= SPARSE_DEPTH
    return vectors.lanes == 8 and fits and not columns % (SPARSE_WIDTH * 8)


# Numba files its cache under these same three, so no other CPU loads this code.
_TRIPLE, _, _FEATURES = cpu_target.target_context.codegen().magic_tuple()
VECTORS = vectors_of(_TRIPLE, _FEATURES)
