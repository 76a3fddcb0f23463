from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

def read_columns(data: bytes) -> dict[str, NDArray[Any]]: ...
def check_columns(
    columns: Mapping[str, NDArray[Any]], extensions: int, kinds: NDArray[np.int64]
) -> tuple[list[list[int]], float]: ...
def find_arrays(
    columns: Mapping[str, NDArray[Any]],
    extensions: int,
    kinds: NDArray[np.int64],
    field: int,
    count: int,
    axes: int,
) -> tuple[NDArray[np.int64], ...]: ...
