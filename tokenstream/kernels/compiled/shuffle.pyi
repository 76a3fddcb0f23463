import numpy as np
from numpy.typing import NDArray

from tokenstream.kernels.twins.shuffle import Integers

def random_keys(count: int, seed: int) -> NDArray[np.uint64]: ...
def permutation(count: int, seed: int) -> Integers: ...
def shuffle_stretch(
    lengths: Integers, start: int, stop: int, seed: int
) -> tuple[Integers, Integers, Integers]: ...
