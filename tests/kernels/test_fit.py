import numpy as np
import pytest


def assert_same(both, name, *arguments):
    ours, theirs = (getattr(module, name)(*arguments) for module in both)
    for own, other in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(own, other, strict=True)
    return ours


def random_stretches(random, seq_len):
    """With many ties, empty documents, and documents of a row or several."""
    longest = int(random.choice([2, seq_len // 3 + 2, seq_len + 1, 3 * seq_len + 1]))
    step = int(random.choice([1, 1, seq_len // 8 + 1]))
    stretches = []
    for size in random.choice([0, 1, 7, 150], random.integers(5)):
        lengths = random.integers(longest, size=size) // step * step
        dtype = random.choice([np.int64, np.uint64, np.min_scalar_type(longest)])
        stretches.append(lengths.astype(dtype)[:: random.choice([1, -1, 2])])
    return stretches


def test_rows_and_their_contents_equal_their_twins(both):
    random = np.random.default_rng(0)
    for _ in range(600):
        seq_len = int(random.choice([1, 2, 7, 64, 300, 4096, 70_000]))
        stretches = random_stretches(random, seq_len)
        edges = np.sort(random.integers(len(stretches) + 1, size=random.integers(1, 5)))
        assert_same(both, "count_rows", stretches, edges, seq_len)
        rows, tokens = both[0].count_rows(stretches, np.array([0, len(stretches)]), seq_len)

        firsts = random.integers(10**6, size=len(stretches))
        pieces = assert_same(both, "split", stretches, firsts, seq_len)
        count = len(pieces[0])
        for keys in (None, random.integers(-(2**63), 2**63, count)):
            order = random.permutation(count)
            document, _, length = assert_same(both, "pack", pieces, order, keys, seq_len)
            assert (length.sum(), length[document >= 0].sum()) == (rows[0] * seq_len, tokens[0])


def test_a_huge_row_costs_no_more_than_its_documents(both):
    lengths = [np.arange(50)]
    assert assert_same(both, "count_rows", lengths, np.array([0, 1]), 2**40)[0] == 1
    pieces = assert_same(both, "split", lengths, np.array([0]), 2**40)
    assert_same(both, "pack", pieces, np.arange(49), None, 2**40)


ONE, PIECES = [np.array([3, 4])], np.array([[0, 1], [0, 0], [3, 4]])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(("count_rows", (ONE, e, 8)) for e in ([], [0, 2], [-1, 1], [1, 0], [0, 2**62])),
        *(("count_rows", (ONE, [0, 1], seq_len)) for seq_len in (0, -1)),
        *(("count_rows", ([np.array([1, n])], [0, 1], 8)) for n in (-1, 2**40, 2**63 - 1)),
        ("count_rows", ([np.array([2**64 - 1], np.uint64)], [0, 1], 8)),
        *(("split", ([np.array([1, n])], [0], 8)) for n in (-1, 2**40)),
        *(("split", (ONE, firsts, 8)) for firsts in ([], [0, 2])),
        ("split", (ONE, [0], 0)),
        *(("pack", (PIECES, order, None, 8)) for order in ([0], [0, 2], [-1, 0], [0, 1, 1])),
        *(("pack", (PIECES, [0, 1], None, seq_len)) for seq_len in (3, 0, -8)),
        ("pack", (PIECES, [0, 1], [5], 8)),
        ("pack", (PIECES[:2], [0, 1], None, 8)),
        *(("pack", (PIECES * n, [0, 1], None, 2**62)) for n in (0, -1, 2**59)),
        ("pack", ([PIECES[0, :1], *PIECES[1:]], [0, 1], None, 8)),
    ],
)
def test_wrong_offsets_and_lengths_are_refused(both, name, arguments):
    first, *rest = arguments
    rest = [np.array(each, np.int64) if isinstance(each, list) else each for each in rest]
    for module in both:
        with pytest.raises(ValueError):
            getattr(module, name)(first, *rest)
