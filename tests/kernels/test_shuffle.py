import numpy as np

from tests.support.twins import REFUSED, agreed


def test_keys_and_permutations_equal_their_twins(both):
    compiled, twin = both
    random = np.random.default_rng(0)
    for count in [*range(40), 1000, 100_003]:
        for seed in [0, 2**64 - 1, *random.integers(2**63, size=3).tolist()]:
            for name in ("random_keys", "permutation"):
                ours, theirs = (getattr(module, name)(count, seed) for module in (compiled, twin))
                np.testing.assert_array_equal(ours, theirs, strict=True)


def test_a_shuffled_stretch_equals_its_twin_and_covers_its_tokens(both):
    random, refused = np.random.default_rng(1), 0
    for _ in range(2000):
        lengths = random.choice([0, 0, 1, 2, 7, 30], random.integers(0, 12))
        start, stop = sorted(random.integers(-1, lengths.sum() + 3, 2).tolist())
        if len(lengths) and random.random() < 0.1:
            lengths[random.integers(len(lengths))] = random.choice([-1, 2**48, 2**63 - 1])
        pieces = agreed(both, "shuffle_stretch", lengths, start, stop, int(random.integers(2**63)))
        if pieces is REFUSED:
            refused += 1
            continue
        origins = np.cumsum(lengths) - lengths
        tokens = [
            origins[d] + first + np.arange(size) for d, first, size in zip(*pieces, strict=True)
        ]
        assert sorted(np.concatenate(tokens)) == list(range(start, stop))
    assert 200 < refused < 1400
