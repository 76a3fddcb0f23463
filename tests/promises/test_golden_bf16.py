"""Stored files stay readable: by the package, and by a reader made from docs/bf16.md alone."""

import bisect
import hashlib
import itertools
import json
import struct
from io import BytesIO

import constriction
import numpy as np
import pytest
import xxhash
import zstandard

from tests.support import GOLDEN
from tests.support.bf16 import PROFILE
from tokenstream.formats.bf16.ans import ConstrictionCoder, PlainCoder
from tokenstream.formats.bf16.container import Profile, compress_bytes, decompress_bytes

FOLDER = GOLDEN / "bf16"
ORIGINAL = (FOLDER / "original.bf16").read_bytes()
PROFILE_JSON = (FOLDER / "profile-v1.json").read_bytes()
PRETRAINED = (FOLDER / "pretrained-v1.tsbf").read_bytes()
FAST = (FOLDER / "fast-v1.tsbf").read_bytes()


def test_the_golden_files_read():
    profile = Profile.from_json(PROFILE_JSON, "golden")
    assert decompress_bytes(FAST, None, "golden") == ORIGINAL
    assert decompress_bytes(PRETRAINED, profile, "golden") == ORIGINAL
    assert profile.to_json() == PROFILE_JSON
    assert compress_bytes(ORIGINAL, profile) == PRETRAINED


def test_constriction_codes_with_exactly_our_integers():
    assert isinstance(PROFILE.tables.pairs, ConstrictionCoder)
    assert isinstance(PROFILE.tables.escapes, ConstrictionCoder)
    rng = np.random.default_rng(0)
    for size in (2, 3, 100, 1024):
        cdf = [0, *sorted(rng.choice(2**24 - 1, size - 1, replace=False) + 1), 2**24]
        plain, fast = PlainCoder([int(n) for n in cdf]), ConstrictionCoder(cdf)
        for symbols in (rng.integers(size, size=500), np.zeros(9), np.zeros(0)):
            symbols = symbols.astype(np.int32)
            words = fast.encode(symbols)
            assert np.array_equal(words, plain.encode(symbols))
            assert np.array_equal(plain.decode(words, len(symbols)), symbols)


def test_a_constriction_that_rounds_differently_changes_no_byte(monkeypatch, caplog):
    categorical = constriction.stream.model.Categorical
    monkeypatch.setattr(
        constriction.stream.model,
        "Categorical",
        lambda weights, perfect: categorical(weights + 1, perfect=perfect),
    )
    profile = Profile.from_json(PROFILE_JSON, "golden")
    assert decompress_bytes(PRETRAINED, profile, "golden") == ORIGINAL
    assert compress_bytes(ORIGINAL, profile) == PRETRAINED
    assert "slower" in caplog.text


def ans_symbols(stream, cdf):
    words, state = list(struct.unpack(f"<{len(stream) // 4}I", stream)), 0
    while True:
        while state < 2**32 and words:
            state = state * 2**32 + words.pop()
        point = state % 2**24
        symbol = bisect.bisect_right(cdf, point) - 1
        state = state // 2**24 * (cdf[symbol + 1] - cdf[symbol]) + point - cdf[symbol]
        yield symbol


def fast_values(streams, count):
    exponents, fractions = (s if len(s) == count else zstandard.decompress(s) for s in streams)
    return [(f & 0x80) << 8 | e << 7 | f & 0x7F for e, f in zip(exponents, fractions, strict=True)]


def pretrained_values(streams, count, profile):
    quarter = -(-count // 4)
    frequency = [high - low for low, high in itertools.pairwise(profile["rank_cdf"])]
    pair_cdf = [0, *itertools.accumulate(a * b for a in frequency for b in frequency)]
    pairs = itertools.islice(ans_symbols(streams[0], pair_cdf), 2 * quarter)
    escapes = ans_symbols(streams[1], profile["escape_cdf"])
    ranks = [rank for pair in pairs for rank in divmod(pair, 32)]
    heads = [next(escapes) if rank == 31 else profile["common"][rank] for rank in ranks]
    tails = [byte & 63 for byte in streams[2]] + [
        sum(streams[2][k * quarter + i] >> 6 << 2 * k for k in range(3)) for i in range(quarter)
    ]
    return [head << 6 | tail for head, tail in zip(heads, tails, strict=True)][:count]


@pytest.mark.parametrize(("container", "mode"), [(FAST, 1), (PRETRAINED, 2)], ids=["fast", "ans"])
def test_a_reader_made_from_the_docs_reads_the_golden_files(container, mode):
    profile = json.loads(PROFILE_JSON)
    numbers = profile["common"] + profile["rank_cdf"] + profile["escape_cdf"]
    digest = hashlib.sha256(struct.pack(f"<{len(numbers)}I", *numbers)).digest()[:16]
    assert digest.hex() == profile["digest"]

    file = BytesIO(container)
    header = struct.pack("<4sBBIQ", b"TSBF", 1, mode, 4 << 20, len(ORIGINAL))
    header += digest if mode == 2 else b""
    assert file.read(len(header) + 4) == header + struct.pack("<I", xxhash.xxh32_intdigest(header))
    assert struct.unpack("<BQ", file.read(9)) == (mode, xxhash.xxh3_64_intdigest(ORIGINAL, 0))
    streams = [file.read(n) for n in struct.unpack(f"<{mode + 1}I", file.read(4 * mode + 4))]
    count = len(ORIGINAL) // 2
    values = (
        fast_values(streams, count) if mode == 1 else pretrained_values(streams, count, profile)
    )
    assert struct.pack(f"<{count}H", *values) + file.read() == ORIGINAL
