from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenstream.kernels.twins.batch import Buffer, Integers

def assemble(
    slices: Sequence[tuple[Buffer, int, int]], out: Integers, seq_len: int, pad_id: int
) -> tuple[NDArray[np.int32], int, int, tuple[int, ...]]: ...
