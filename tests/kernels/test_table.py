import numpy as np
import pytest

from tests.support.layouts import npz
from tokenstream.formats import npy

EXTENSIONS = 3


def outcome(function, *arguments):
    try:
        return function(*arguments)
    except ValueError:
        return None


def assert_same_arrays(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(own, other, strict=True)


def narrow(values):
    values = np.array(values, np.uint64)
    return values.astype(np.min_scalar_type(values.max(initial=0)))


def random_table(random):
    """Sound columns and kinds. Fields repeat within samples, and some arrays have no values."""
    count = random.integers(1, 5)
    kinds = np.stack([random.integers(*ends, count) for ends in ((0, count), (1, 4), (0, 3))], 1)
    samples = random.integers(1, 5, random.integers(1, 4))
    members = random.integers(1, 3, samples.sum())
    arrays = random.integers(0, 3, members.sum())
    if random.integers(2):  # One flat array in each sample.
        count, kinds = 1, np.array([[0, 1, kinds[0, 2]]])
        members, arrays = np.ones((2, samples.sum()), int)
    kind = random.integers(count, size=arrays.sum())
    columns = {
        "block_samples": samples,
        "block_plain_size": np.full(len(samples), 70_300),
        "sample_members": members,
        "member_extension": random.integers(EXTENSIONS, size=len(arrays)),
        "member_offset": random.integers(70_000, size=len(arrays)),
        "member_size": random.integers(270, 300, len(arrays)),
        "member_arrays": arrays,
        "array_kind": kind,
        "array_offset": random.integers(20, size=len(kind)),
        "array_shape": random.integers(6, size=kinds[kind, 1].sum()),
    }
    return {name: narrow(values) for name, values in columns.items()}, kinds


def spoil(random, columns, kinds):
    name = random.choice(list(columns))
    values = columns[name].tolist()
    way = random.integers(8)
    if way == 0:
        kinds[random.integers(len(kinds)), random.integers(2)] = random.choice([-1, 0, 4, 65])
    elif way == 1 or not values:
        values = [*values, 1]
    elif way == 3 and len(values) > 1 and values[-1]:  # The sum stays.
        values[0], values[-1] = values[0] + 1, values[-1] - 1
    elif way == 2:
        values = values[: random.integers(len(values))]
    else:
        wrong = [0, 1, 2, 3, 4, 255, 10**5, 2**47, 2**63 - 1, 2**63, 2**64 - 1]
        values[random.integers(len(values))] = wrong[random.integers(len(wrong))]
    columns[name] = narrow(values)


def test_sound_and_wrong_columns_are_judged_alike(both):
    random, refused = np.random.default_rng(0), 0
    for trial in range(1600):
        columns, kinds = random_table(random)
        if trial % 4:
            spoil(random, columns, kinds)
        ours, theirs = (outcome(m.check_columns, columns, EXTENSIONS, kinds) for m in both)
        assert ours == theirs and (ours or trial % 4)
        refused += ours is None
        field = int(random.integers(-1, len(kinds)))
        count = int(ours[0][field][0]) if ours and field >= 0 else 0
        for claim in ((count, 3), (count + random.choice([-1, 1]), 3), (count, 1)):
            arguments = columns, EXTENSIONS, kinds, field, *map(int, claim)
            found, expected = (outcome(module.find_arrays, *arguments) for module in both)
            assert (found is None) == (expected is None)
            assert_same_arrays(found or [], expected or [])
            assert found or not ours or claim != (count, 3)
    assert 500 < refused < 1200


@pytest.mark.parametrize("write", [lambda **arrays: npy.write_npz(list(arrays.items())), npz])
def test_columns_are_read_as_they_were_written(both, write):
    random = np.random.default_rng(1)
    columns = {
        f"{dtype}-{length}": np.frombuffer(random.bytes(length * int(dtype[1])), dtype)
        for dtype in ("u1", "u2", "u4", "u8")
        for length in (0, 1, 15, 16, 17, 1000)
    }
    others = {"signed": np.arange(3), "grid": np.zeros((2, 2), "u1"), "big": np.zeros(2, ">u2")}
    for module in both:
        found = module.read_columns(write(**columns, **others))
        assert list(found) == list(columns)
        assert_same_arrays(found.values(), columns.values())
        assert all(c.flags.aligned and not c.flags.writeable for c in found.values())


def test_wrong_offsets_and_lengths_in_a_file_are_judged_alike(both):
    columns = {"a": np.arange(20, dtype="u2"), "b": np.arange(3, dtype="u8")}
    data = npy.write_npz(list(columns.items()))
    spoilt = [data[:size] for size in range(len(data))] + [data[n:] for n in range(len(data))]
    for place in range(len(data)):
        for value in (0, 255, data[place] ^ 1, data[place] ^ 2, data[place] ^ 64):
            spoilt.append(data[:place] + bytes([value]) + data[place + 1 :])
    for each in spoilt:
        ours, theirs = (outcome(module.read_columns, each) for module in both)
        assert (ours is None) == (theirs is None)
        for found in filter(None, (ours, theirs)):
            assert list(found) == list(columns)
            assert_same_arrays(found.values(), columns.values())
