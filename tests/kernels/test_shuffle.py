import numpy as np


def test_keys_and_permutations_equal_their_twins(both):
    compiled, twin = both
    random = np.random.default_rng(0)
    for count in [*range(40), 1000, 100_003]:
        for seed in [0, 2**64 - 1, *random.integers(2**63, size=3).tolist()]:
            for name in ("random_keys", "permutation"):
                ours, theirs = (getattr(module, name)(count, seed) for module in (compiled, twin))
                np.testing.assert_array_equal(ours, theirs, strict=True)
