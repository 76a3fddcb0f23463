"""Runs that are under way, or saved, when their data set is appended to."""

import shutil

import numpy as np
import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import tokenstream as ts
from tests.support import audio_sets
from tests.support.folders import write
from tests.support.steering import first_repeat, ids_of, numbered, rows_of_run
from tests.support.streams import rows_of, stream
from tokenstream.plan.position import read_state
from tokenstream.readers.packed import opening

pytestmark = pytest.mark.usefixtures("tiny_windows")

OLD, MORE = 6400, 1600
SMALL = {"shard_size": "16kB", "longest": 30}


def append(folder, times=2, source=0):
    for n in range(times):
        numbered(folder, source, MORE, first=OLD + n * MORE, append=True, **SMALL)


def epoch_of(loader):
    return np.concatenate([batch["input_ids"].numpy() for batch in loader])


@pytest.fixture
def data(tmp_path):
    return numbered(tmp_path / "sets/a", 0, OLD, **SMALL)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_run_keeps_its_stream_resumes_and_continues(data, cache_folder, packing, order):
    options = {"seq_len": 32, "batch_size": 4, "packing": packing, "order": order}
    expected = stream(ts.DataLoader(ts.PackedDataset(data, **options)))
    before, running = rows_of_run(data, 80, **options)
    state = running.state_dict()
    append(data)
    shutil.rmtree(cache_folder)

    resumed = ts.DataLoader(ts.PackedDataset(data, **options))
    resumed.load_state_dict(state)
    for loader in (running, resumed):
        assert stream(loader) == expected[80:]
        loader.refresh()
        assert sorted(ids_of(0, epoch_of(loader))) == list(range(OLD + 2 * MORE))

    shutil.rmtree(cache_folder)
    after, _ = rows_of_run(data, 330, state=state, **options)
    ids = ids_of(0, before, after)
    assert len(set(ids)) == OLD + 2 * MORE
    assert first_repeat(ids) > 0.9 * (OLD + 2 * MORE)  # Lanes end a few rows apart.


@pytest.mark.parametrize("form", ["mix", "list", "folder", "glob"])
def test_several_sets_that_have_each_grown(data, cache_folder, form):
    other = numbered(data.with_name("b"), 1, OLD, **SMALL)
    append(other, 1, source=1)
    source = {
        "mix": ts.Mix([(data, 1), (other, 1)]),
        "list": [data, other],
        "folder": data.parent,
        "glob": f"{data.parent}/*/*.tar.zst",
    }[form]
    options = {"seq_len": 32, "batch_size": 4}
    before, running = rows_of_run(source, 100, **options)
    state = running.state_dict()
    append(data)
    numbered(other, 1, MORE, first=OLD + MORE, append=True, **SMALL)
    shutil.rmtree(cache_folder)
    resumed, _ = rows_of_run(source, 100, state=state, strict=True, **options)
    assert (resumed == epoch_of(running)[:100]).all()
    after, _ = rows_of_run(source, 420, state=state, **options)
    for number in (0, 1):
        ids = ids_of(number, before, after)
        assert first_repeat(ids) == len(ids) and ids.max() >= OLD + MORE


def test_refresh_in_an_endless_stream_repeats_nothing(data):
    def open_loader():
        mix = ts.Mix([(data, 1)], epoch_tokens=3072)
        return ts.DataLoader(ts.PackedDataset(mix, seq_len=32, batch_size=4))

    loader, unrefreshed = open_loader(), open_loader()
    loader.refresh()
    epochs = [epoch_of(loader)]
    assert (epochs[0] == epoch_of(unrefreshed)).all()
    for n in range(2):
        numbered(data, 0, MORE, first=OLD + n * MORE, append=True, **SMALL)
        loader.refresh()
        state = loader.state_dict()
        epochs.append(epoch_of(loader))
    assert first_repeat(ids_of(0, *epochs)) == 3 * 3072
    resumed = open_loader()
    resumed.load_state_dict(state)
    assert (epoch_of(resumed) == epochs[-1]).all()


def test_a_state_keeps_its_order_when_the_set_grows_large(data, monkeypatch):
    monkeypatch.setattr(opening, "LARGE_TOKENS", OLD)

    def dataset():
        return ts.PackedDataset(data, seq_len=32, batch_size=20)

    ours, theirs = ts.DataLoader(dataset()), StatefulDataLoader(dataset(), None, num_workers=1)
    next(iter(ours)), next(rest := iter(theirs))
    state, their_state = ours.state_dict(), theirs.state_dict()
    append(data)
    assert read_state(ts.DataLoader(dataset()).state_dict()).order == 2
    resumed, continued = ts.DataLoader(dataset()), ts.DataLoader(dataset())
    resumed.load_state_dict(state)
    continued.continue_from(state)
    assert stream(resumed) == stream(ours) and read_state(continued.state_dict()).order == 1
    again = StatefulDataLoader(dataset(), None, num_workers=1)
    again.load_state_dict(their_state)
    assert list(map(rows_of, again)) == list(map(rows_of, rest))


def test_a_set_that_was_overwritten_is_other_data(tmp_path):
    def loader():
        return ts.DataLoader(ts.PackedDataset(tmp_path, seq_len=2))

    write(tmp_path, ["a1"])
    state = loader().state_dict()
    write(tmp_path, ["a1", "a2"], overwrite=True)  # Even though its first shard is the same.
    with pytest.raises(ts.StateError, match="data"):
        loader().load_state_dict(state)
    write(write(tmp_path, ["b1"], overwrite=True), ["b2"], append=True)
    with pytest.raises(ts.StateError, match="data"):
        loader().load_state_dict(state)


def test_audio(tmp_path, cache_folder):
    def add(names):
        with ts.ShardWriter(tmp_path, append=True) as writer:
            for name in names:
                sound = audio_sets.clip(f"{name}.flac", name, 0.1)[1]
                writer.write({"__key__": name, "flac": sound, "txt": name})

    def texts(loader):
        return [text for batch in loader for text in batch.text]

    add("abcd")
    running = ts.DataLoader(ts.AudioDataset(tmp_path, batch_seconds=0.1))
    next(iter(running))
    state = running.state_dict()
    add("ef")
    shutil.rmtree(cache_folder)
    resumed = ts.DataLoader(ts.AudioDataset(tmp_path, batch_seconds=0.1))
    resumed.load_state_dict(state)
    assert len(rest := texts(resumed)) == 3 and rest == texts(running)
    resumed.refresh()
    assert sorted(texts(resumed)) == list("abcdef")
