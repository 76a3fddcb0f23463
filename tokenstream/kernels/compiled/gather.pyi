from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenstream.kernels.twins.gather import Integers, Stored

def group_by_block(
    document: Integers, start: Integers, length: Integers, block_firsts: Integers
) -> tuple[Integers, Integers, Integers]: ...
def copy_ids(
    out: NDArray[Any],
    data: bytes | memoryview,
    moves: Integers,
    first_document: int,
    stored: Stored,
    offsets: Integers,
    bos_id: int,
    eos_id: int,
) -> tuple[int, int, int, int]: ...
def copy_mask(
    out: NDArray[np.uint8],
    data: bytes | memoryview,
    moves: Integers,
    first_document: int,
    stored: Stored,
    has_bos: bool,
    has_eos: bool,
) -> None: ...
def copy_bytes(
    out: NDArray[np.uint8],
    data: bytes | memoryview,
    moves: Integers,
    first_document: int,
    stored: Stored,
    has_bos: bool,
    has_eos: bool,
) -> None: ...
