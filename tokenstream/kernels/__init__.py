"""The hot loops, from arrays to arrays.

Each module of `compiled/` has a twin in `twins/`, which gives the same results in NumPy and
documents them. Call a kernel as `kernels.shuffle.permutation(...)`, so that tests can swap the two.
"""

import logging
import multiprocessing
from typing import TYPE_CHECKING

try:
    from tokenstream.kernels.compiled import shuffle

    ARE_COMPILED = True
except ImportError as error:
    if not TYPE_CHECKING:
        from tokenstream.kernels.twins import shuffle

    ARE_COMPILED = False
    if multiprocessing.parent_process() is None:
        logging.getLogger("tokenstream").warning(
            "tokenstream's compiled kernels are missing (%s), so it uses NumPy: the results are "
            "the same, but slower. Install a C compiler, and then tokenstream again.",
            error,
        )

__all__ = ["ARE_COMPILED", "shuffle"]
