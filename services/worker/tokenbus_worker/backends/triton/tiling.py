"""The sides of a Triton kernel's tiles.

An eager step asks at every launch, so the functions of a model's few fixed shapes are cached.
"""

from functools import cache

MIN_BLOCK = 16  # tl.dot takes no side below this
# Unless it is told a thread's limit, ptxas may spill a few registers to fit more programs on a multiprocessor.
MAX_REGISTERS = 255


@cache
def block_for(size: int) -> int:
    """The smallest side of a tile that holds `size` elements. It is a power of two."""
    return max(MIN_BLOCK, 1 << (size - 1).bit_length())
