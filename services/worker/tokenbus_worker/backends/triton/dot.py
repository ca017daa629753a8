"""`dot(a, b, acc)`: a product of two tiles in which a row's bits do not depend on its place in the tile.

The tensor cores have that property. Triton's interpreter uses numpy's matmul, whose order of summing depends on a
tile's shape and a row's place, so there the product is in fp64, where that order does not show after rounding.
"""

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
        a, b = (x.to(tl.float32).to(tl.float64) for x in (a, b))  # FP8 converts to fp32 alone
        product = tl.dot(a, b, out_dtype=tl.float64).to(tl.float32)
        return product if acc is None else product + acc
else:

    @triton.jit
    def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor) -> tl.tensor:
        return tl.dot(a, b, acc, input_precision="ieee")
