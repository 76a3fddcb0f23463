import pickle

import numpy as np
import pytest
import torch

from tokenstream.runtime import memory

SIZES = [100_000, 3_000_000]  # in small pages, and in huge ones


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize(
    "keep",
    [
        lambda array: array[5:][::2].view("i1"),
        lambda array: array.data[5:],
        lambda array: torch.from_numpy(array[5:]).reshape(-1)[1:].detach(),
        lambda array: np.from_dlpack(torch.from_numpy(array)),
    ],
)
def test_memory_is_used_again_only_once_nothing_refers_to_it(size, keep):
    pool = memory.Pool()
    array = pool.empty((size,), "u1")
    address, kept = array.ctypes.data, keep(array)
    del array
    other = pool.empty((size,), "u1")
    assert other.ctypes.data != address
    del kept
    assert pool.empty((size // 4 - 100,), "u4").ctypes.data == address


def test_a_pool_grows_no_more_than_its_use():
    pool, random = memory.Pool(), np.random.default_rng(0)
    for size in np.exp(random.uniform(np.log(1e5), np.log(3e7), 300)):
        pool.empty((int(size),), "u1")
    assert sum(slab.room for slab in pool._idle) < 7e7


@pytest.mark.parametrize("size", SIZES)
def test_releasing_a_part_keeps_the_rest_and_an_array_outlives_its_pool(size):
    array = pickle.loads(pickle.dumps(memory.Pool())).empty((size,), "u2")
    array.fill(7)
    memory.release(array, 1001, size - 1001)
    assert array[:1001].all() and array[-1001:].all() and not array[size // 2]


def test_a_process_that_has_no_mappings_left_still_gets_arrays(monkeypatch):
    def refuse(size):
        raise OSError(12, "Cannot allocate memory")

    monkeypatch.setattr("tokenstream.runtime.memory._new_slab", refuse)
    assert memory.Pool().empty((1 << 20,), "u2").nbytes == 2 << 20
