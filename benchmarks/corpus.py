"""The synthetic corpus, and the work that every loader does on it.

Token ids follow Zipf(1.05) over 50,000 ids, as uint16. Document lengths are log-normal, sigma 1.
The work is to shuffle, pack 8 x 4096 tokens, and yield `input_ids`, `labels` and `position_ids`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

TOKENS = 240_000_000
VOCABULARY = 50_000
MEDIAN_LENGTHS = {"long": 400, "short": 100}
BATCH_SIZE = 8
TRAINING_BATCH_SIZE = 16
SEQ_LEN = 4096

_PIECE = 1 << 20


@dataclass(frozen=True)
class Corpus:
    tokens: np.ndarray
    lengths: np.ndarray

    def documents(self) -> Iterator[np.ndarray]:
        start = 0
        for length in self.lengths.tolist():
            yield self.tokens[start : start + length]
            start += length

    def head(self, tokens: int | None) -> "Corpus":
        """The first documents, as many as `tokens` holds. With None, all."""
        if tokens is None:
            return self
        lengths = self.lengths[np.cumsum(self.lengths) <= tokens]
        return Corpus(self.tokens[: lengths.sum()], lengths)

    def counts(self) -> np.ndarray:
        """How often each id occurs."""
        starts = range(0, len(self.tokens), _PIECE)
        return sum(np.bincount(self.tokens[n : n + _PIECE], minlength=VOCABULARY) for n in starts)

    def save(self, path: Path) -> None:
        np.savez(path, tokens=self.tokens, lengths=self.lengths)

    @classmethod
    def load(cls, path: Path) -> "Corpus":
        with np.load(path) as arrays:
            return cls(arrays["tokens"], arrays["lengths"])


def make_corpus(tokens: int = TOKENS, documents: str = "long", seed: int = 0) -> Corpus:
    """Exactly `tokens` tokens, in "long" or "short" documents."""
    rng = np.random.default_rng(seed)
    cdf = np.cumsum(np.arange(1, VOCABULARY + 1) ** -1.05)
    # The inverse CDF as a table: a search for each token takes ten times as long.
    slots = 1 << 22
    ends = np.round(cdf / cdf[-1] * slots).astype(np.int64)
    table = np.repeat(np.arange(VOCABULARY, dtype=np.uint16), np.diff(ends, prepend=0))
    ids = np.empty(tokens, np.uint16)
    for start in range(0, tokens, _PIECE):
        ids[start : start + _PIECE] = table[rng.integers(slots, size=min(_PIECE, tokens - start))]
    return Corpus(ids, make_lengths(tokens, MEDIAN_LENGTHS[documents], rng))


def make_lengths(tokens: int, median: int, rng: np.random.Generator) -> np.ndarray:
    """Document lengths that add up to `tokens`."""
    draws = rng.lognormal(np.log(median), 1.0, tokens // median + 100)
    ends = np.cumsum(np.maximum(draws.astype(np.int64), 1))
    return np.diff(np.append(ends[ends < tokens], tokens), prepend=0)


def loss_mask(length: int, rng: np.random.Generator) -> np.ndarray:
    """A prompt of 10 to 70 % of the document, and then an answer to learn."""
    mask = np.ones(length, np.uint8)
    mask[: int(length * rng.uniform(0.1, 0.7))] = 0
    return mask
