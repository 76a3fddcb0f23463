import io
import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchdata.stateful_dataloader import StatefulDataLoader

import tokenstream as ts
from tests.promises import test_golden
from tests.support.streams import random_documents, rows_of, steps_over_ranks, stream, write


def make(source, options, batch_size=24, **more):
    return ts.DataLoader(ts.PackedDataset(source, batch_size=batch_size, **options, **more))


def two_epochs(loader):
    """The rows of each epoch, and the state before every step and after the last."""
    epochs, states = [[], []], [loader.state_dict()]
    for rows in epochs:
        for batch in loader:
            rows += stream([batch])
            states.append(json.loads(json.dumps(loader.state_dict())))
    return epochs, states


def test_resuming_at_every_step_of_two_epochs_equals_the_unbroken_run(setup):
    source, options = setup
    epochs, states = two_epochs(make(source, options))
    steps = len(states) // 2
    for step, state in enumerate(states[:-1]):
        loader = make(source, options)
        loader.load_state_dict(state)
        rest = []
        while loader.epoch < 2:
            loader.set_epoch(loader.epoch)
            rest += stream(loader)
        done = step // steps * len(epochs[0]) + step % steps * 24
        assert rest == (epochs[0] + epochs[1])[done:]
        assert loader.state_dict() == states[-1] and len(loader) == steps


def test_resuming_at_every_step_survives_new_ranks_workers_and_batch_size(setup):
    source, options = setup
    epochs, states = two_epochs(make(source, options, batch_size=37))
    for step, state in enumerate(states[:-1]):
        world_size, global_batch = [(2, 50), (3, 45), (4, 64)][step % 3]
        workers = {"num_workers": [0, 2, 0, 1][step % 4]}
        steps = steps_over_ranks(
            source, world_size, global_batch, state=state, loader=workers, **options
        )
        expected = epochs[state["epoch"]][state["rows"] :]
        assert len(steps) == -(-len(expected) // global_batch)
        assert [row for rows in steps for row in rows][: len(expected)] == expected


def test_the_state_is_small_plain_and_the_same_on_every_rank(corpus):
    where = {"__key__": [f"doc{n}" for n in range(5000)]}
    source = ts.Source(corpus, where=where, token_offset=10).split(0.1)[0].split(0.1)[0]
    states = []
    for rank in range(2):
        loader = make(source, {"seq_len": 32}, 4, rank=rank, world_size=2)
        next(iter(loader))
        states.append(loader.state_dict())
    assert states[0] == states[1] and states[0]["rows"] == 8
    assert len(json.dumps(states[0])) < 1000
    torch.save(states[0], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True) == states[0]


def test_read_ahead_is_not_counted_and_a_break_continues(corpus):
    expected = stream(make(corpus, {"seq_len": 32}))
    data = ts.PackedDataset(corpus, seq_len=32, batch_size=24)
    for options in ({}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}):
        loader, rows = ts.DataLoader(data, **options), []
        for _ in range(3):
            rows += rows_of(next(iter(loader)))
        assert loader.state_dict()["rows"] == 72
        assert rows + stream(loader) == expected


@pytest.mark.parametrize("workers", [0, 2])
def test_seek_skips_rows_also_from_inside_the_loop(corpus, workers):
    expected = stream(make(corpus, {"seq_len": 32}))
    loader, rows = (
        ts.DataLoader(ts.PackedDataset(corpus, seq_len=32, batch_size=10), num_workers=workers),
        [],
    )
    loader.seek(3)
    for batch in loader:
        rows += stream([batch])
        if loader.rows == 23:
            loader.seek(loader.rows + 100)
    assert rows == expected[3:23] + expected[123:]
    with pytest.raises(ValueError, match=f"at most {len(expected)}"):
        loader.seek(len(expected) + 1)
    loader.seek(len(expected))
    assert (loader.epoch, loader.rows) == (2, 0)


def test_the_loader_follows_set_epoch_on_its_data_set(corpus):
    loader, reference = make(corpus, {"seq_len": 32}), make(corpus, {"seq_len": 32})
    loader.dataset.set_epoch(5)
    reference.set_epoch(5)
    assert stream(loader) == stream(reference) and loader.epoch == 6


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"seq_len": 64}, "seq_len: 32 in the state, 64 here"),
        ({"seed": 3}, "seed: 0 in the state, 3 here"),
        ({"packing": "best_fit"}, "packing: 'concat' in the state, 'best_fit' here"),
        ({"eos_id": None}, "eos_id: 50000 in the state, None here"),
        ({"shuffle": False}, "shuffle: True in the state, False here"),
        ({"lanes": 4}, "lanes: 16 in the state, 4 here"),
    ],
)
def test_a_state_from_other_options_is_refused_with_both_values(corpus, change, shown):
    state = make(corpus, {"seq_len": 32}).state_dict()
    with pytest.raises(ts.StateError, match=shown):
        make(corpus, {"seq_len": 32, **change}).load_state_dict(state)


def test_a_state_follows_the_data_and_not_its_url(corpus, tmp_path):
    loader = make(corpus, {"seq_len": 32}, lanes=5)
    next(iter(loader))
    state = loader.state_dict()
    moved = make(shutil.copytree(corpus, tmp_path / "moved"), {"seq_len": 32})
    moved.load_state_dict(state)
    assert stream(moved) == stream(loader)

    documents = random_documents(300)
    documents["doc150"][0] += 1
    other = make(
        write(tmp_path / "b", documents, shard_size="16kB", eos_id=50_000), {"seq_len": 32}
    )
    digests = [s["sources"][0]["data"] for s in (state, other.state_dict())]
    with pytest.raises(ts.StateError, match=".*".join(digests)):
        other.load_state_dict(state)
    with pytest.raises(ts.VersionError, match="loader state has version 2"):
        loader.load_state_dict(state | {"version": 2})
    for broken in ({}, None, state | {"rows": -1}, state | {"sources": [1]}):
        with pytest.raises(ts.StateError, match="not a state"):
            loader.load_state_dict(broken)


@pytest.mark.parametrize("workers", [0, 2])
def test_the_data_set_resumes_inside_torchdatas_loader(setup, workers):
    source, options = setup

    def make_loader(epoch):
        data = ts.PackedDataset(source, batch_size=48, **options)
        data.set_epoch(epoch)
        return StatefulDataLoader(data, batch_size=None, num_workers=workers)

    loader, batches, states = make_loader(epoch=1), [], []
    for batch in loader:
        batches.append(rows_of(batch))
        states.append(loader.state_dict())
    for done, state in enumerate(states, 1):
        resumed = make_loader(epoch=0)
        resumed.load_state_dict(state)
        assert [rows_of(batch) for batch in resumed] == batches[done:]


def test_torchdatas_workers_refuse_a_state_with_other_lanes(corpus):
    def make_loader(**options):
        data = ts.PackedDataset(corpus, seq_len=32, **options)
        return StatefulDataLoader(data, batch_size=None, num_workers=1)

    saved, resumed = make_loader(lanes=4), make_loader()
    next(iter(saved))
    resumed.load_state_dict(saved.state_dict())
    with pytest.raises(ts.StateError, match="lanes: 4 in the state, 16 here"):
        next(iter(resumed))


def test_a_mixtures_shares_do_not_depend_on_how_python_rounds_a_sum(corpus):
    mix = ts.Mix([(corpus, weight) for weight in (0.7, 0.2, 0.1)])
    sources = make(mix, {"seq_len": 32}).state_dict()["sources"]
    assert [source["share"] for source in sources] == [0.7, 0.2, 0.1]


def through_dcp(state, loader, folder):
    dcp.save({"loader": state}, checkpoint_id=folder, no_dist=True)
    dcp.load({"loader": loader}, checkpoint_id=folder, no_dist=True)


@pytest.mark.parametrize("lost", ["split", "eos_id", "where"])
def test_distributed_checkpoint_cannot_drop_an_option_from_a_state(corpus, tmp_path, lost):
    sources = {
        "split": (ts.Source(corpus).split(0.1)[0], corpus),
        "eos_id": (corpus, ts.Source(corpus, eos_id=None)),
        "where": (
            ts.Source(corpus, where={"__key__": ["doc1", "doc2"], "other": None}),
            ts.Source(corpus, where={"other": None}),
        ),
    }
    saved, same, lacking = (make(sources[lost][n], {"seq_len": 8}) for n in (0, 0, 1))
    next(iter(saved))
    through_dcp(saved.state_dict(), same, tmp_path / "same")
    assert stream(same) == stream(saved)
    with pytest.raises(ts.StateError, match="an option" if lost == "where" else lost):
        through_dcp(saved.state_dict(), lacking, tmp_path / "lacking")


@pytest.mark.parametrize("name", test_golden.EXPECTED["states"])
def test_states_of_the_first_release_load_through_distributed_checkpoint(tmp_path, name):
    loader = test_golden.streams(test_golden.FOLDER)[name]
    through_dcp(test_golden.EXPECTED["states"][name], loader, tmp_path)
    assert [batch["input_ids"].tolist() for batch in loader] == test_golden.EXPECTED["rest"][name]
