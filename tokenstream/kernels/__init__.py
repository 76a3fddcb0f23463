"""The hot loops, from arrays to arrays.

Each module of `compiled/` has a twin in `twins/`, which gives the same results in NumPy and
documents them. Call a kernel as `kernels.shuffle.permutation(...)`, so that tests can swap the two.
"""

from typing import TYPE_CHECKING

from tokenstream.kernels.choice import use_compiled

ARE_COMPILED = use_compiled()

if TYPE_CHECKING or ARE_COMPILED:
    from tokenstream.kernels.compiled import batch, encode, fit, gather, shuffle, table
else:
    from tokenstream.kernels.twins import batch, encode, fit, gather, shuffle, table

__all__ = ["ARE_COMPILED", "batch", "encode", "fit", "gather", "shuffle", "table"]
