import json
from collections import Counter
from itertools import combinations

import numpy as np
import pytest

from tests.support import GOLDEN
from tokenstream.plan.buckets import BucketPlan

RATE = 16_000


def speech_lengths(count, seed=0):
    seconds = np.random.default_rng(seed).lognormal(np.log(7), 0.6, count)
    return np.round(np.clip(seconds, 1, 30) * RATE).astype(np.int64)


def batches(plan, epoch=0, seed=0):
    planned = plan.epoch(epoch, seed)
    return [planned.batch(row)[0] for row in range(len(plan))]


@pytest.mark.parametrize("seed", range(3))
def test_padding_is_under_3_percent_and_audio_fills_93_percent_of_the_budget(seed):
    lengths, budget = speech_lengths(30_000, seed), 300 * RATE
    plan = BucketPlan([lengths], budget)
    padded = [len(batch) * lengths[batch].max() for batch in batches(plan, epoch=seed)]
    assert max(padded) <= budget
    assert 1 - lengths.sum() / sum(padded) <= 0.03
    assert lengths.sum() / (len(plan) * budget) >= 0.93


@pytest.mark.parametrize("count", [1, 2, 7, 100, 2000])
@pytest.mark.parametrize("seconds", [30, 77, 1000])
@pytest.mark.parametrize("seed", [None, 3])
def test_each_clip_comes_once_within_the_budget(count, seconds, seed):
    lengths = speech_lengths(count)
    found = batches(BucketPlan([lengths], seconds * RATE), seed=seed)
    assert sorted(clip for batch in found for clip in batch) == list(range(count))
    assert all(0 < len(batch) * lengths[batch].max() <= seconds * RATE for batch in found)


@pytest.mark.parametrize(("count", "most_kept"), [(300, 0.6), (30_000, 0.35)])
def test_batch_mates_change_each_epoch(count, most_kept):
    def pairs(epoch):
        return {(a, b) for batch in batches(plan, epoch) for a in batch for b in batch if a < b}

    plan = BucketPlan([speech_lengths(count)], 300 * RATE)
    assert len(pairs(0) & pairs(1)) / len(pairs(0)) < most_kept
    assert batches(plan, 1) == batches(plan, 1) != batches(plan, 1, seed=1)


def test_long_and_short_batches_are_spread_over_the_epoch():
    lengths = speech_lengths(30_000)
    longest = [lengths[batch].max() for batch in batches(BucketPlan([lengths], 300 * RATE))]
    assert abs(np.corrcoef(longest, np.arange(len(longest)))[0, 1]) < 0.15


def test_without_a_seed_the_stored_order_is_kept_where_it_can_be():
    plan = BucketPlan([np.array([9, 2, 9, 2, 2, 9, 9])], 18)
    assert batches(plan, seed=None) == batches(plan, 5, None) == [[0, 2], [1, 3, 4], [5, 6]]


@pytest.mark.parametrize("seed", [None, 0])
def test_drawn_sources_repeat_evenly_and_leave_no_clip_out(seed):
    lengths, budget = [speech_lengths(1000), speech_lengths(30, 1)], 100 * RATE
    plan, joined, seen = BucketPlan(lengths, budget, [260, 100]), np.concatenate(lengths), set()
    for epoch in range(4):
        found = batches(plan, epoch, seed)
        assert all(len(batch) * joined[batch].max() <= budget for batch in found)
        counts = Counter(clip for batch in found for clip in batch)
        assert [n for clip, n in counts.items() if clip < 1000] == [1] * 260
        assert Counter(n for clip, n in counts.items() if clip >= 1000) == {3: 20, 4: 10}
        seen |= set(counts)
    assert len(seen) == 1030


def golden_orders(order):
    lengths = [100 + np.arange(40) ** 3 % 311, 50 + np.arange(7) * 37]
    plain, drawn = (BucketPlan(lengths, 1000, draws, order) for draws in (None, [15, 17]))
    return {
        f"{name}, epoch {epoch}, seed {seed}": batches(plan, epoch, seed)
        for name, plan in (("plain", plain), ("drawn", drawn))
        for epoch, seed in ((0, 0), (1, 0), (0, 7), (1, None))
    }


@pytest.mark.parametrize("order", [1, 2])
def test_the_order_never_changes(order):
    golden = GOLDEN / f"audio_order_v{order}.json"
    assert golden_orders(order) == json.loads(golden.read_text())


@pytest.mark.parametrize(("count", "draws"), [(1000, 700), (101, 3), (37, 50), (60, 59), (60, 20)])
@pytest.mark.parametrize("seed", [None, 0, 5])
def test_counts_differ_by_at_most_1_over_any_run_of_epochs(count, draws, seed):
    lengths, budget = speech_lengths(count), 100 * RATE
    plan, totals = BucketPlan([lengths], budget, [draws]), [np.zeros(count, np.int64)]
    for epoch in range(25):
        found = batches(plan, epoch, seed)
        assert all(0 < len(batch) * lengths[batch].max() <= budget for batch in found)
        assert sum(map(len, found)) == draws
        totals.append(totals[-1] + np.bincount(np.concatenate(found), minlength=count))
    assert max(np.ptp(after - before) for before, after in combinations(totals, 2)) == 1


def test_each_seed_draws_other_clips_with_little_padding():
    lengths = speech_lengths(30_000)
    plan = BucketPlan([lengths], 300 * RATE, [15_001])
    first, *others = (set(np.concatenate(batches(plan, seed=seed)).tolist()) for seed in range(4))
    assert all(0.45 < len(first & other) / len(first) < 0.55 for other in others)
    padded = sum(len(batch) * lengths[batch].max() for batch in batches(plan))
    assert lengths[list(first)].sum() / padded >= 0.97


@pytest.mark.parametrize("draws", [60, 120, 20, 75])
def test_draws_that_were_even_in_the_first_order_keep_it(draws):
    old, new = (BucketPlan([speech_lengths(60)], 100 * RATE, [draws], order) for order in (1, 2))
    assert new.order == 1
    assert batches(new, 3) == batches(old, 3)
