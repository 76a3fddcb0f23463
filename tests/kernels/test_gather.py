import numpy as np
import pytest

from tests.support.twins import REFUSED, agreed, spoil
from tokenstream.kernels.twins.gather import NO_ID, SIGNED, Stored

FIRST = 1000  # the number of a run's first document


def random_block(random, name, *, is_stacked, added):
    """Bytes of arrays of every type, a piece of each, and a buffer that the pieces fill."""
    data, columns, moves, filled = b"", [], [], 0
    shared = int(random.integers(1, 4))
    for document in range(random.integers(1, 6)):
        dtype = np.dtype(random.choice(["u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8"]))
        codebooks = shared if is_stacked else int(random.choice([1, 1, 2, 3]))
        frames = int(random.choice([0, 1, 2, 5, 40]))
        values = random.integers(-(random.random() < 0.05), 4, (codebooks, frames)).astype(dtype)
        data += bytes(random.integers(4))  # Arrays lie at any byte.
        size = frames if is_stacked else frames * codebooks
        code = (dtype.itemsize + SIGNED * (dtype.kind == "i")) * (random.random() < 0.9)
        line = frames * (name == "copy_ids" or random.random() < 0.5)
        columns.append((size, len(data), code, codebooks, line))
        data += values.tobytes()
        if size + added:
            start = int(random.integers(size + added)) * (random.random() < 0.4)
            length = size + added - start
            length -= int(random.integers(length)) * (random.random() < 0.4)
            moves.append((0, FIRST + document, start, length, filled))
            filled += length
    dtype = random.choice(["u1", "u2", "u4", "i8"]) if name == "copy_ids" else "u1"
    out = np.full((filled, shared) if is_stacked else filled, 1, dtype)
    return out, data, np.array(moves, np.int64).reshape(-1, 5), np.array(columns).T.copy()


@pytest.mark.parametrize("wrong", [None, "moves", "columns", "data"])
@pytest.mark.parametrize("name", ["copy_ids", "copy_mask", "copy_bytes"])
def test_copies_equal_their_twins_and_refuse_wrong_offsets_and_lengths(both, name, wrong):
    random, refused = np.random.default_rng(0), 0
    for _ in range(500):
        bos_id, eos_id = random.choice([NO_ID, 2, 3], 2).tolist()
        has_ids = [bos_id != NO_ID, eos_id != NO_ID]
        is_stacked = name == "copy_bytes" or random.random() < 0.3
        out, data, moves, columns = random_block(
            random, name, is_stacked=is_stacked, added=sum(has_ids)
        )
        if wrong == "data":
            data = data[: random.integers(len(data) + 1)]
        elif wrong:
            spoil(random, moves if wrong == "moves" else columns)
        if columns.min() >= 0:
            columns = [column.astype(np.min_scalar_type(column.max())) for column in columns]
        offsets = random.choice([0, 0, 100, 2**63 - 2 if out.itemsize == 8 else 1], 3)
        options = [offsets, bos_id, eos_id] if name == "copy_ids" else has_ids
        exact = np.frombuffer(data, "u1").copy().data  # so that a sanitizer sees its end
        arguments = out, exact, moves, FIRST, Stored(*columns), *options
        result, outs = agreed(both, name, *arguments, writes=0)
        refused += result is REFUSED
        if result is None or (result is not REFUSED and result[0] < 0):
            np.testing.assert_array_equal(*outs)
    assert refused > 50 if wrong else refused == 0


def test_interleaved_codebooks_by_hand(both):
    data = b"?" + np.array([[1, 2, 3], [4, 5, 6]], "<i2").tobytes()
    stored = Stored(*np.array([[6], [1], [2 + SIGNED], [2], [3]]))
    moves = np.array([[0, 0, 0, 4, 4], [1, 0, 4, 4, 0]])
    for module in both:
        out = np.zeros(8, np.uint16)
        assert module.copy_ids(out, data, moves, 0, stored, np.array([0, 10]), 98, 99)[0] == -1
        assert out.tolist() == [15, 3, 16, 99, 98, 1, 14, 2]


def test_groups_equal_their_twins_and_refuse_wrong_numbers(both):
    random, refused = np.random.default_rng(0), 0
    for _ in range(1500):
        block_firsts = np.sort(random.integers(1, 30, random.integers(0, 6)))
        block_firsts = np.array([0, *block_firsts, 30])
        pieces = random.integers([[-2], [0], [0]], 30, (3, random.integers(0, 20)))
        if random.random() < 0.4:
            spoil(random, pieces)
        groups = agreed(both, "group_by_block", *pieces, block_firsts)
        refused += groups is REFUSED
        if groups is not REFUSED:
            _, moves, bounds = groups
            blocks = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
            assert (block_firsts[blocks] <= moves[:, 1]).all()
            assert (moves[:, 1] < block_firsts[blocks + 1]).all()
            assert sorted(moves[:, 0]) == np.flatnonzero(pieces[0] >= 0).tolist()
    assert refused > 50
