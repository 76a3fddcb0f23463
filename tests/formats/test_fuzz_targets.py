import importlib
import json

import pytest

import tokenstream as ts
from fuzz.targets import NAMES


@pytest.mark.parametrize("name", NAMES)
def test_each_fuzz_target_reads_its_seeds(tmp_path, name):
    target = importlib.import_module(f"fuzz.targets.{name}").Target(tmp_path)
    results = [target.run(seed) for seed in target.seeds()]
    assert results and all(result is not None for result in results)
    if name in ("manifest", "table"):
        readers = [
            4 if b"pretokenized" in seed else 5 for seed in target.seeds()
        ]  # no SampleDataset
        assert list(map(len, results)) == readers, "a reader refused the seed"


def test_a_state_whose_lanes_are_passes_apart_is_refused_before_they_are_repacked(tmp_path):
    target = importlib.import_module("fuzz.targets.state").Target(tmp_path)
    saved = json.loads(target.seeds()[1])
    notes = saved["options"]["shuffle"]["notes"]
    notes["row"], notes["weights"] = 1 << 32, [3 << 62, 1 << 62]
    notes["bookmarks"][1][6][0][2], saved["options"]["seq_len"] = 2, 65_536
    with pytest.raises(ts.StateError, match="not a state"):
        target.run(json.dumps(saved).encode())


def test_a_state_whose_source_has_other_lanes_than_its_stream_is_refused(tmp_path):
    target = importlib.import_module("fuzz.targets.state").Target(tmp_path)
    saved = json.loads(target.seeds()[1])
    notes = saved["options"]["shuffle"]["notes"]
    notes["weights"], notes["bookmarks"][1][2], saved["sources"] = [1 << 62], 1, ""
    with pytest.raises(ts.StateError, match="not a state"):
        target.run(json.dumps(saved).encode())


@pytest.mark.parametrize(
    "change",
    [
        lambda shard: shard.pop("sums_at"),
        lambda shard: shard.update(sums_at=3),
        lambda shard: shard["pretokenized"]["files"][2].__setitem__(1, 0),
        lambda shard: shard["fields"].update(other=shard["fields"].pop("loss_mask")),
        lambda shard: shard["pretokenized"]["columns"][1].__setitem__(4, 1 << 70),
    ],
)
def test_a_pretokenized_files_wrong_entry_raises_only_our_errors(change, tmp_path):
    target = importlib.import_module("fuzz.targets.manifest").Target(tmp_path)
    manifest = json.loads(target.seeds()[2])
    change(manifest["shards"][1])
    try:
        *_, (_, verified) = target.run(json.dumps(manifest).encode())
    except ts.DamagedError as error:
        assert "inconsistent" in str(error)
    else:
        assert verified.ok == ("sums_at" not in manifest["shards"][1])


@pytest.mark.parametrize("start", [b"MMIDIDX", b"TSINDEX", b"\x89HDF", b".git/annex/"])
def test_a_bare_file_with_part_of_another_kinds_signature_is_refused_by_name(start, tmp_path):
    (tmp_path / "a.bin").write_bytes(start.ljust(64, b"\x01"))
    with pytest.raises(ts.DamagedError, match=r"a\.bin is .* not an array of token ids"):
        ts.PackedDataset(ts.Source(tmp_path / "a.bin", dtype="uint16"), seq_len=8)
