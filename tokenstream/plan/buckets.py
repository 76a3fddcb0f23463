"""Batches of clips of like duration, within a budget of padded time.

An epoch has one *slot* for each clip that it delivers. Slots are sorted by duration and cut into
*pools* of a few whole batches. Pools and batch sizes are the same in every epoch, so the number of
batches is too. Each epoch shuffles the slots within their pool, and then the batches.

The order is a stored format: saved positions depend on it. Orders 1 and 2 differ only in how they
draw a part of a source.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from tokenstream.plan.shuffle import permutation, random_keys

Integers = NDArray[np.int64]

# A pool spans about 1/50 of its longest duration, so padding is about half of that.
_POOL_SPAN_DIVISOR = 50
# Where clips are sparse a pool grows beyond that, or its one batch would never change.
_FEWEST_BATCHES_IN_POOL = 2
# Lengths that agree in this many leading bits may stand in for each other in a draw.
_ALIKE_BITS = 8


@dataclass(frozen=True)
class EpochBatches:
    """`slots` is every slot, batch by batch. The other two columns are by slot."""

    slots: Integers
    clips: Integers
    repeats: NDArray[np.uint32]
    starts: Integers
    ends: Integers

    def batch(self, row: int) -> tuple[list[int], list[int]]:
        """The clips of a batch, and a number for each that tells its repeats in the epoch apart."""
        slots = self.slots[self.starts[row] : self.ends[row]]
        return self.clips[slots].tolist(), self.repeats[slots].tolist()


class BucketPlan:
    """Clips are numbered through all the sources, in order.

    `lengths` holds each source's clip lengths, in the unit of `budget`, none of them above it.
    `draws` says how many clips of each source an epoch has: by default, all of them once.
    `self.order` is the oldest order that gives the same batches as `order`.
    """

    def __init__(
        self,
        lengths: Sequence[Integers],
        budget: int,
        draws: Sequence[int] | None = None,
        order: int = 2,
    ) -> None:
        self.order = 1
        self._strata: list[_Strata | _Comb] = []
        whole, whole_repeats, drawn_repeats, first = [], [], [], 0
        for source, its_lengths in enumerate(lengths):
            count = len(its_lengths)
            passes, rest = divmod(count if draws is None else draws[source], count or 1)
            whole.append(np.tile(np.arange(first, first + count), passes))
            whole_repeats.append(np.repeat(np.arange(passes, dtype=np.uint32), count))
            drawn_repeats.append(np.full(rest, passes, np.uint32))
            if rest:
                by_length = np.argsort(its_lengths, kind="stable")
                if order > 1 and count % rest:
                    self.order = 2
                    self._strata.append(_Comb(first + by_length, its_lengths[by_length], rest))
                else:
                    self._strata.append(_Strata(first + by_length, rest))
            first += count
        self._fixed = np.concatenate(whole).astype(np.int64, copy=False)
        self._repeats = np.concatenate([*whole_repeats, *drawn_repeats])
        longest_clips = np.concatenate([self._fixed, *(s.longest() for s in self._strata)])
        bounds = np.concatenate(lengths)[longest_clips]
        self._by_length = np.argsort(bounds, kind="stable").astype(np.int64, copy=False)
        self._pool_edges, self._batch_edges = _cut(bounds[self._by_length], budget)

    def __len__(self) -> int:
        return len(self._batch_edges) - 1

    def epoch(self, epoch: int, seed: int | None) -> EpochBatches:
        """With no seed, clips keep their stored order as far as batching by length allows."""
        starts, ends = self._batch_edges[:-1], self._batch_edges[1:]
        slots = self._by_length.copy()
        if seed is None:
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
                slots[start:end].sort()
            order = np.argsort(slots[starts])
        else:
            for start, end in pairwise(self._pool_edges.tolist()):
                slots[start:end] = slots[start:end][permutation(end - start, seed, epoch, start)]
            order = permutation(len(self), seed, epoch, "batches")
        drawn = (strata.draw(epoch, seed, number) for number, strata in enumerate(self._strata))
        clips = np.concatenate([self._fixed, *drawn]) if self._strata else self._fixed
        return EpochBatches(slots, clips, self._repeats, starts[order], ends[order])


class _Strata:
    """Fills `count` slots from a larger number of clips, with others in each epoch.

    Each slot owns a stretch of clips of like length and goes round it, so every clip has its turn
    and the slot's longest length is known beforehand. The turns are even only if the stretches are
    of one size.
    """

    def __init__(self, clips_by_length: Integers, count: int) -> None:
        self._clips = clips_by_length
        self._edges = np.arange(count + 1, dtype=np.int64) * len(clips_by_length) // count

    def longest(self) -> Integers:
        return self._clips[self._edges[1:] - 1]

    def draw(self, epoch: int, seed: int | None, number: int) -> Integers:
        sizes = np.diff(self._edges)
        turns = np.full(len(sizes), epoch, np.int64)
        if seed is not None:
            turns += (random_keys(len(sizes), seed, "strata", number) >> np.uint64(2)).view(
                np.int64
            )
        places: Integers = self._edges[:-1] + turns % sizes
        return self._clips[places]


class _Comb:
    """Fills `count` slots from a larger number of clips, all of which come equally often.

    A comb with `count` evenly spaced teeth lies on the clips, sorted by length, and moves on by one
    clip in each epoch. With 7 teeth for 10 clips, they are 10/7 apart:

        epoch 0   0 1 2 . 4 5 . 7 8 .
        epoch 1   . 1 2 3 . 5 6 . 8 9
        epoch 2   0 . 2 3 4 . 6 7 . 9

    So in any run of epochs, the counts of two clips differ by at most 1. A slot takes the tooth in
    its own stretch of the clips, which bounds its length.
    """

    def __init__(self, clips_by_length: Integers, lengths: Integers, count: int) -> None:
        self._clips, self._count = clips_by_length, count
        fraction, exponent = np.frexp(lengths)
        leading_bits = (fraction * 2**_ALIKE_BITS).astype(np.int16)
        self._classes = (exponent.astype(np.int16) << _ALIKE_BITS) + leading_bits  # ascending

    def longest(self) -> Integers:
        last_classes = self._classes[self._teeth(len(self._clips) - 1)]
        ends: Integers = np.searchsorted(self._classes, last_classes, side="right")
        return self._clips[ends - 1]

    def draw(self, epoch: int, seed: int | None, number: int) -> Integers:
        clips, shift = self._clips, epoch * self._count
        if seed is not None:  # Clips of like length change places, or seeds would differ little.
            keys = random_keys(len(clips), seed, "alike", number)
            clips = clips[np.lexsort((keys, self._classes))]
            shift += int(random_keys(1, seed, "comb", number)[0])
        return clips[self._teeth(shift % len(clips))]

    def _teeth(self, shift: int) -> Integers:
        """`shift` counts in steps of 1 / `count` of a clip."""
        starts: Integers = np.arange(self._count, dtype=np.int64) * len(self._clips)
        return (starts + shift) // self._count


def _cut(lengths: Integers, budget: int) -> tuple[Integers, Integers]:
    """The edges of the pools and of the batches, in sorted `lengths`, cut from the long end."""
    pools, batches, end = [], [], len(lengths)
    while end:
        longest = int(lengths[end - 1])
        size = budget // longest
        alike = end - int(np.searchsorted(lengths, longest - longest // _POOL_SPAN_DIVISOR))
        taken = min(end, size * max(_FEWEST_BATCHES_IN_POOL, alike // size))
        count = -(-taken // size)  # Only the last pool has batches that are not full.
        pools.append(end)
        batches.append(end - taken + np.arange(1, count + 1) * taken // count)
        end -= taken
    return np.array([0, *pools[::-1]]), np.concatenate([[0], *batches[::-1]]).astype(np.int64)


def draws_for(shares: Sequence[float], total: int) -> list[int]:
    """Clips of each source in an epoch of about `total`. No positive share gets none."""
    whole = math.fsum(shares)
    return [max(1, round(total * share / whole)) if share else 0 for share in shares]
