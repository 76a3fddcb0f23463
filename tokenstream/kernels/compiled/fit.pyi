from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Integers = NDArray[np.int64]

def count_rows(
    stretches: Sequence[NDArray[Any]], first_stretch: _Integers, seq_len: int
) -> tuple[_Integers, _Integers]: ...
def split(
    stretches: Sequence[NDArray[Any]], first_document: _Integers, seq_len: int
) -> tuple[_Integers, ...]: ...
def pack(
    pieces: Sequence[_Integers], order: _Integers, keys: _Integers | None, seq_len: int
) -> tuple[_Integers, ...]: ...
