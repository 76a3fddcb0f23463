"""A run may change its data, and still reads every token once before any twice."""

import json
import os

import numpy as np
import pytest

import tokenstream as ts
from tests.promises import test_golden
from tests.support import GOLDEN, streams
from tests.support.steering import SOURCE_IDS, first_repeat, ids_of, numbered, rows_of_run

LONGEST_ROW = 48
TOKENS = 3000 * LONGEST_ROW
KINDS = [
    {"order": order, "packing": packing} for order in (1, 2) for packing in ("concat", "best_fit")
]
each_kind = pytest.mark.parametrize(
    "kind", KINDS, ids=lambda kind: "{packing}-{order}".format(**kind)
)


@pytest.fixture(scope="module", autouse=True)
def small_windows():
    with pytest.MonkeyPatch.context() as patch:
        streams.shrink(patch, block=30_000, run=20_000, window=60_000, rows_in_a_lane=200)
        yield


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    folder = tmp_path_factory.mktemp("large")
    return [numbered(folder / str(n), n, TOKENS, shard_size="150kB") for n in range(3)]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    return [numbered(folder / str(n), n, 20_000) for n in range(3)]


def random_phase(rng, sources):
    """Each source is left out, given the weight 0, or read; in any order."""
    weights = rng.choice([-1, 0, 1, 2, 5], len(sources)).tolist()
    weights[rng.integers(len(sources))] = 3
    pairs = [(sources[n], weights[n]) for n in rng.permutation(len(sources)) if weights[n] >= 0]
    mix = ts.Mix(pairs, epoch_rows=None if rng.random() < 0.5 else 10**6)
    shares = np.maximum(weights, 0) / np.maximum(weights, 0).sum()
    topology = {"world_size": int(rng.choice([1, 2, 3])), "batch_size": int(rng.choice([10, 25]))}
    return mix, shares, topology | {"seq_len": int(rng.choice([24, 31, LONGEST_ROW]))}


@each_kind
@pytest.mark.parametrize("seed", range(int(os.environ.get("TOKENSTREAM_TEST_SEEDS", 1))))
def test_through_any_chain_of_changes_each_token_comes_once_in_a_pass(large, kind, seed):
    rng = np.random.default_rng([seed, kind["order"], len(kind["packing"])])
    runs, state = [], None
    while not runs or min(len(ids_of(n, *runs)) for n in range(3)) < 1.04 * TOKENS:
        mix, shares, options = random_phase(rng, large)
        rows, loader = rows_of_run(mix, rng.integers(600, 2400), state=state, **options, **kind)
        runs.append(rows)
        state = loader.state_dict()
        assert len(json.dumps(state)) < 1500 * len(large)

        first_steps = np.array([len(ids_of(n, rows[:300])) for n in range(3)])
        assert first_steps / first_steps.sum() == pytest.approx(shares, abs=0.03)
        for line in loader.progress():
            read = len(ids_of(int(line["name"][-1]), *runs))
            assert line["tokens"] == pytest.approx(read, abs=0.005 * TOKENS)
            assert line["passes"] == line["tokens"] / TOKENS

    assert len(runs) >= 6
    for source in range(3):
        ids = ids_of(source, *runs)
        assert first_repeat(ids) >= 0.97 * TOKENS
        assert len(np.unique(ids[: int(1.03 * TOKENS)])) == TOKENS


@each_kind
def test_a_state_saved_after_changes_loads_strictly_on_any_ranks(small, kind):
    state = None
    for weights, seq_len in [((3, 1, 1), 16), ((1, 0, 2), 40), ((1, 2, 2), 24)]:
        mix = ts.Mix(zip(small, weights, strict=True), epoch_rows=240)
        options = {"seq_len": seq_len, "packing": kind["packing"]}
        order = {} if state else {"order": kind["order"]}  # Later runs take the state's own.
        start, (_, loader) = state, rows_of_run(mix, 120, state=state, **options, **order)
        state = loader.state_dict()
    whole, _ = rows_of_run(mix, 600, state=start, batch_size=12, **options)
    for done in (120, 240, 360):
        saved = rows_of_run(mix, done, state=start, batch_size=6, **options)[1].state_dict()
        rest, _ = rows_of_run(
            mix, 600 - done, state=saved, strict=True, world_size=3, batch_size=4, **options
        )
        assert np.array_equal(rest, whole[done:])


@each_kind
def test_with_nothing_changed_it_is_load_state_dict(small, kind):
    mix = ts.Mix(zip(small, (1, 2, 3), strict=True))
    whole, _ = rows_of_run(mix, 200, seq_len=32, batch_size=10, **kind)
    state = rows_of_run(mix, 70, seq_len=32, batch_size=10, **kind)[1].state_dict()
    same = ts.Mix(zip(small, (2, 4, 6), strict=True))
    rest, loader = rows_of_run(same, 130, state=state, seq_len=32, batch_size=10, **kind)
    assert np.array_equal(rest, whole[70:]) and loader.rows == 200


@each_kind
@pytest.mark.parametrize("own_lengths", [False, True])
def test_a_schedule_equals_the_same_changes_made_by_hand(small, kind, own_lengths):
    phases = [
        ([(small[0], 3), (small[1], 1)], 301),
        ([(small[2], 1), (small[0], 1)], 95),
        ([(small[1], 1), (small[2], 0), (small[0], 4)], 204),
    ]
    by_hand, state = [], None
    for pairs, rows in phases:
        mix = ts.Mix(pairs, epoch_tokens=32 * rows if own_lengths else None)
        found, loader = rows_of_run(mix, rows, state=state, seq_len=32, **kind)
        by_hand.append(found)
        state = loader.state_dict()
    schedule = ts.Schedule([(ts.Mix(pairs), 32.0 * rows) for pairs, rows in phases])
    rows, planned = rows_of_run(schedule, 600, seq_len=32, world_size=2, batch_size=4, **kind)
    assert len(planned) == 75 and planned.epoch == 1
    assert np.array_equal(rows, np.concatenate(by_hand))
    assert sorted(planned.progress(), key=str) == sorted(loader.progress(), key=str)

    state = rows_of_run(schedule, 350, seq_len=32, batch_size=10, **kind)[1].state_dict()
    rest, _ = rows_of_run(schedule, 250, state=state, strict=True, seq_len=32, **kind)
    assert np.array_equal(rest, rows[350:])
    unplanned, _ = rows_of_run(small[0], 200, state=state, seq_len=24, **kind)
    ids = ids_of(0, rows[:350], unplanned)
    assert first_repeat(ids) == len(ids)


@each_kind
def test_a_schedule_can_continue_a_run(small, kind):
    before, loader = rows_of_run(small[0], 100, seq_len=16, **kind)
    schedule = ts.Schedule([(ts.Mix([(small[0], 1), (small[1], 1)]), 1600), (small[0], 1600)])
    start, options = loader.state_dict(), {"seq_len": 32, "batch_size": 10, **kind}
    whole, _ = rows_of_run(schedule, 300, state=start, **options)
    ids = ids_of(0, before, whole)
    assert first_repeat(ids) == len(ids)
    saved = rows_of_run(schedule, 170, state=start, **options)[1].state_dict()
    rest, _ = rows_of_run(schedule, 130, state=saved, strict=True, **options)
    assert np.array_equal(rest, whole[170:])


@each_kind
@pytest.mark.parametrize("seq_len", [LONGEST_ROW, 30])
def test_a_source_that_grew_finishes_its_pass_gives_the_new_shards_and_then_repeats(
    large, tmp_path, kind, seq_len
):
    options = {"batch_size": 50, **kind}
    grown = [large[0], numbered(tmp_path / "more", 0, 30_000, first=TOKENS)]
    first, loader = rows_of_run(large[0], 1000, seq_len=LONGEST_ROW, **options)
    second, loader = rows_of_run(grown, 500, state=loader.state_dict(), seq_len=seq_len, **options)
    saved, rows = loader.state_dict(), 140_000 // seq_len
    third, _ = rows_of_run(grown, rows, state=saved, strict=True, seq_len=seq_len, **options)
    ids = ids_of(0, first, second, third)
    assert (ids[: int(0.97 * TOKENS)] < TOKENS).all()
    assert 0.97 * (TOKENS + 30_000) <= first_repeat(ids) < len(ids)
    assert len(np.unique(ids[: int(1.03 * (TOKENS + 30_000))])) == TOKENS + 30_000


def test_refresh_on_a_continued_run_repeats_nothing(tmp_path):
    numbered(tmp_path / "a", 0, 9600)
    before, loader = rows_of_run(tmp_path, 100, seq_len=16, lanes=1)
    mix = ts.Mix([(tmp_path, 1)], epoch_rows=100)
    first, loader = rows_of_run(mix, 100, state=loader.state_dict(), seq_len=32)
    numbered(tmp_path / "b", 0, 3200, first=9600)
    loader.refresh()
    later = [batch["input_ids"].numpy() for _ in range(3) for batch in loader]
    ids = ids_of(0, before, first, *later)
    assert first_repeat(ids) == 12_800 < len(ids)


def test_the_state_stays_small_over_many_changes(small):
    state, sizes = None, []
    for change in range(40):
        mix = ts.Mix(zip(small, (1, 1 + change % 3, 2), strict=True))
        options = {"seq_len": 40 + change % 7, "batch_size": 60, "packing": "best_fit"}
        state = rows_of_run(mix, 180, state=state, order=2, **options)[1].state_dict()
        sizes.append(len(json.dumps(state)))
    assert max(sizes) < 2000 * len(small)


def test_sources_are_matched_by_content_and_selection(small, tmp_path, caplog):
    train, held_out = ts.Source(small[0]).split(0.5)
    before, loader = rows_of_run(train, 100, seq_len=32)
    moved = ts.Source(numbered(tmp_path / "moved", 0, 20_000), name="moved").split(0.5)[0]
    mix = ts.Mix([(held_out, 1), (moved, 1)])
    after, loader = rows_of_run(mix, 200, state=loader.state_dict(), seq_len=32)
    ids = ids_of(0, before, after)
    assert first_repeat(ids) == len(ids)
    assert [round(line["tokens"] / 3200) for line in loader.progress()] == [1, 2]
    assert f"{small[0]} is new" in caplog.text and "moved goes on" in caplog.text


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"seed": 1}, "seed: 0 in the state, 1 here"),
        ({"eos_id": 5}, "eos_id: None in the state, 5 here"),
        ({"packing": "best_fit"}, "packing: 'concat' in the state, 'best_fit' here"),
        ({"order": 2}, "order: 1 in the state, 2 here"),
        ({"lanes": 2}, "lanes: 16 in the state, 2 here"),
    ],
)
def test_a_change_to_what_has_been_read_is_refused_and_changes_nothing(small, change, shown):
    state = rows_of_run(small[0], 10, seq_len=32)[1].state_dict()
    loader = ts.DataLoader(ts.PackedDataset(small[0], seq_len=64, **change))
    before = loader.state_dict()
    with pytest.raises(ts.StateError, match=shown):
        loader.continue_from(state)
    assert loader.state_dict() == before


def test_a_strict_load_names_the_way_to_change(small):
    state = rows_of_run(small[0], 10, seq_len=32)[1].state_dict()
    with pytest.raises(ts.StateError, match="continue_from"):
        rows_of_run(small[0], 1, state=state, strict=True, seq_len=64)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_truncated_documents_change_their_length_only_between_passes(small, packing):
    options = {"overlong": "truncate", "packing": packing}
    _, loader = rows_of_run(small[0], 10, seq_len=32, **options)
    with pytest.raises(ts.StateError, match="in the middle of a pass"):
        rows_of_run(small[0], 1, state=loader.state_dict(), seq_len=100, **options)
    loader.set_epoch(1)
    longer = ts.DataLoader(ts.PackedDataset(small[0], seq_len=100, **options))
    longer.continue_from(loader.state_dict())
    ids = ids_of(0, *(batch["input_ids"].numpy() for batch in longer))
    assert sorted(ids) == list(range(20_000))


@pytest.mark.parametrize("name", ["concat", "best_fit", "mixture", "later_epoch", "short_epochs"])
def test_a_state_of_the_first_release_can_be_continued(small, name, caplog):
    case = json.loads((GOLDEN / "v1" / "continued.json").read_text())[name]
    sources = [test_golden.FOLDER / folder for folder in case["sources"]]

    def loader_of(weights, epoch_rows, seq_len):
        mix = ts.Mix(zip(sources, weights, strict=False), epoch_rows=epoch_rows)
        return ts.DataLoader(ts.PackedDataset(mix, seq_len=seq_len, lanes=2, seed=7))

    today = loader_of(case["weights"], case["epoch_rows"], 20)
    today.set_epoch(case["state"]["epoch"])
    today.seek(case["state"]["rows"])
    from_old, from_new = (loader_of([1, 3], 30, 50) for _ in range(2))
    from_old.continue_from(case["state"])
    from_new.continue_from(today.state_dict())
    assert streams.stream(from_old) == streams.stream(from_new)
    for old, new in zip(from_old.progress(), from_new.progress(), strict=True):
        assert old["tokens"] == pytest.approx(new["tokens"], abs=40)
    assert "weight of 0" not in caplog.text
    if len(sources) > 1:
        loader_of([1], None, 20).continue_from(case["state"])
        assert "weight of 0" in caplog.text


@each_kind
def test_progress_counts_earlier_epochs_and_is_the_same_on_every_rank(small, kind):
    mix = ts.Mix([(small[0], 3), (small[1], 1), (small[2], 0)], epoch_rows=None)
    rows, loader = rows_of_run(mix, 3000, seq_len=40, world_size=2, batch_size=50, **kind)
    assert loader.epoch == 1
    for source, line in enumerate(loader.progress()):
        exact = 80 if kind["packing"] == "concat" else 200
        assert line["tokens"] == pytest.approx(len(ids_of(source, rows)), abs=exact)
    assert loader.progress()[2] == {"name": str(small[2]), "tokens": 0, "passes": 0}


@each_kind
def test_rows_at_tells_what_any_row_holds_from_the_indexes_alone(tmp_path, kind):
    sources = [numbered(tmp_path / str(n), n, 9000) for n in range(2)]
    state = rows_of_run(sources[0], 50, seq_len=20, **kind)[1].state_dict()
    mix = ts.Mix(zip(sources, (1, 2), strict=True), epoch_rows=500)
    rows, loader = rows_of_run(mix, 400, state=state, seq_len=33, batch_size=20, **kind)
    for shard in tmp_path.glob("*/*.tar.zst"):
        shard.unlink()
    for first, count in [(0, 400), (177, 1)]:
        for row, pieces in enumerate(loader.rows_at(first, count), first):
            starts = [int(piece["key"][1:]) + piece["start"] for piece in pieces]
            ids = [
                n for at, p in zip(starts, pieces, strict=True) for n in range(at, at + p["length"])
            ]
            assert ids == rows[row][rows[row] > 0].tolist()
            assert {p["source"] for p in pieces} == {str(sources[ids[0] // SOURCE_IDS - 1])}
    assert loader.rows == 400
    with pytest.raises(ValueError, match="no row 500"):
        loader.rows_at(499, 2)


@each_kind
@pytest.mark.parametrize("as_file", [False, True])
def test_excluded_documents_become_padding_and_all_else_stays(small, tmp_path, kind, as_file):
    def loader_of(**options):
        source = ts.Source(small[0], eos_id=9, **options)
        return ts.DataLoader(ts.PackedDataset(source, seq_len=32, batch_size=16, pad_id=1, **kind))

    plain = loader_of()
    documents = {s["__key__"]: s["npz"]["tokens"] for s in ts.SampleDataset(small[0])}
    keys = list(documents)[::7]
    (tmp_path / "keys.txt").write_text("\r\n".join(keys) + " \r\n\r\n", "utf-8-sig", newline="")
    without = loader_of(exclude=tmp_path / "keys.txt" if as_file else set(keys))
    without.load_state_dict(plain.state_dict())
    before, after = list(plain), list(without)
    old, new, labels = (
        np.concatenate([batch[name] for batch in batches])
        for batches, name in [(before, "input_ids"), (after, "input_ids"), (after, "labels")]
    )
    lost = [token for key in keys for token in [*documents[key], 9]]
    assert sorted(old[old != new]) == sorted(lost)
    assert set(new[old != new]) == {1} and set(labels[old != new]) == {-100}
    assert not {key for batch in after for row in batch.sample_keys for key in row} & set(keys)
    stats = without.stats()
    assert (stats["excluded_documents"], stats["excluded_tokens"]) == (len(keys), len(lost))


def test_keys_to_exclude_that_cannot_match_are_named(small, tmp_path, caplog):
    ts.PackedDataset(ts.Source(small[0], exclude=["d1000000", "d1000000.npz"]), seq_len=8)
    assert "1 of the 2 keys to exclude are not in it, such as 'd1000000.npz'" in caplog.text
    (tmp_path / "keys.json").write_text('["d1000000"]')
    with pytest.raises(ts.DataError, match=r"keys\.json, line 1.*JSON"):
        ts.PackedDataset(ts.Source(small[0], exclude=tmp_path / "keys.json"), seq_len=8)
    with pytest.raises(TypeError, match="keys as text"):
        ts.Source(small[0], exclude=[7])


def test_a_schedule_refuses_what_it_would_have_to_ignore(small):
    with pytest.raises(ValueError, match="length of its own"):
        ts.Schedule([(ts.Mix([(small[0], 1)], epoch_rows=5), 100)])
    with pytest.raises(ValueError, match="other options in a later phase"):
        ts.Schedule([(small[0], 100), (ts.Source(small[0], eos_id=3), 100)])
    with pytest.raises(TypeError, match="must be an integer"):
        ts.Schedule([(small[0], 0.5)])
