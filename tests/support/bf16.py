import numpy as np

from tokenstream.formats.bf16.container import Profile
from tokenstream.formats.bf16.profile import count_heads


def weights(count, seed=0, scale=0.05):
    """Raw bf16 that is distributed like a layer's weights."""
    floats = np.random.default_rng(seed).normal(0, scale, count).astype("<f4")
    return (floats.view("<u4") >> 16).astype("<u2").tobytes()


def fit(data):
    return Profile.fit(count_heads(data))


PROFILE = fit(weights(100_000, seed=99))
EVERY_PATTERN = np.arange(1 << 16, dtype="<u2").tobytes()
