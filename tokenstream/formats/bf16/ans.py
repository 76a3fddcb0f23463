"""ANS coding with integer CDFs: a 64-bit state, 32-bit words and 24-bit probabilities.

constriction does the work. It takes probabilities as floats and rounds them its own way, so each
coder first proves that constriction arrived at exactly our integers. Should a release ever fail
that proof, the same arithmetic in plain Python keeps stored data readable.
"""

import logging
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tokenstream.errors import require

PRECISION = 24

Symbols = NDArray[np.int32]
Words = NDArray[np.uint32]

_log = logging.getLogger("tokenstream")


class PlainCoder:
    """The definition of the stream. `cdf` rises strictly from 0 to 2**24."""

    def __init__(self, cdf: Sequence[int]) -> None:
        self._cdf = cdf

    def encode(self, symbols: Symbols) -> Words:
        state, words = 0, []
        for symbol in reversed(symbols.tolist()):
            start = self._cdf[symbol]
            frequency = self._cdf[symbol + 1] - start
            if state >> (64 - PRECISION) >= frequency:
                words.append(state & 0xFFFFFFFF)
                state >>= 32
            state = (state // frequency << PRECISION) + start + state % frequency
        while state:
            words.append(state & 0xFFFFFFFF)
            state >>= 32
        return np.array(words, np.uint32)

    def decode(self, words: Words, count: int) -> Symbols:
        state, stack, symbols = 0, words.tolist(), []
        for _ in range(count):
            while state < 1 << 32 and stack:
                state = state << 32 | stack.pop()
            state, point = divmod(state, 1 << PRECISION)
            symbol = bisect_right(self._cdf, point) - 1
            start = self._cdf[symbol]
            state = state * (self._cdf[symbol + 1] - start) + point - start
            symbols.append(symbol)
        return np.array(symbols, np.int32)


class ConstrictionCoder:
    def __init__(self, cdf: Sequence[int]) -> None:
        stream = require("constriction", "bf16").stream
        self._coder = stream.stack.AnsCoder
        # constriction gives each symbol one count, and shares out the rest by these weights.
        # They add up to exactly that rest, so nothing is left to round.
        self._model = stream.model.Categorical(np.diff(cdf) - 1.0, perfect=False)

    def encode(self, symbols: Symbols) -> Words:
        coder = self._coder()
        coder.encode_reverse(symbols, self._model)
        words: Words = coder.get_compressed()
        return words

    def decode(self, words: Words, count: int) -> Symbols:
        symbols: Symbols = self._coder(words).decode(self._model, count)
        return symbols


Coder = PlainCoder | ConstrictionCoder


def make_coder(cdf: Sequence[int]) -> Coder:
    plain, fast = PlainCoder(cdf), ConstrictionCoder(cdf)
    every_symbol = np.arange(len(cdf) - 1, dtype=np.int32)
    if np.array_equal(plain.encode(every_symbol), fast.encode(every_symbol)):
        return fast
    _log.warning(
        "This release of constriction codes differently from the bf16 format, so a much slower "
        "coder stands in. The results are the same. For full speed, install constriction 0.5."
    )
    return plain
