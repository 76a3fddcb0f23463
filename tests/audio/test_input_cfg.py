"""What an `input_cfg` hands down, how it shares out the clips, and its limits."""

from collections import Counter, UserDict

import pytest
import yaml

import tokenstream as ts
from tests.support import audio_sets
from tests.support.audio_sets import RATE, item


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpora")
    for label, per_shard in (("a", 12), ("b", 6), ("c", 2)):
        lines = audio_sets.nemo_set(root / label, per_shard=per_shard, label=label)
        lines = [line | {"de": f"{label} de", "fr": f"{label} fr"} for line in lines]
        audio_sets.write_lines(root / label / "tarred_audio_manifest.json", lines)
    return root


def texts_of(*source, **options):
    data = ts.AudioDataset(*source, sample_rate=RATE, **options)
    return [text for batch in data for text in batch.text]


def shares(*source, **options):
    return Counter(text[0] for text in texts_of(*source, **options))


def test_text_field_is_handed_down(root, tmp_path):
    group = {"type": "group", "text_field": "fr"}
    group["input_cfg"] = [item(root / "b"), item(root / "c", text_field="de")]
    train_ds = {"text_field": "de", "input_cfg": [item(root / "a"), group]}
    (path := tmp_path / "run.yaml").write_text(yaml.safe_dump({"model": {"train_ds": train_ds}}))
    ts.repack(tmp_path / "repacked", input_cfg=path, workers=1)
    for source in (path, tmp_path / "repacked"):
        assert set(texts_of(source)) == {"a de", "b fr", "c de"}
    assert set(texts_of(path, text_field="fr")) == {"a fr", "b fr", "c de"}


def test_train_ds_is_found_beside_a_model(root):
    train_ds = {"text_field": "de", "input_cfg": [item(root / "c")]}
    config = {"model": {"pretrained_llm": "x"}, "data": {"train_ds": train_ds}}
    assert set(texts_of(input_cfg=config)) == {"c de"}


def test_a_manifest_beside_an_input_cfg_is_named(root, caplog):
    config = {"input_cfg": [item(root / "c")]}
    assert shares(input_cfg=config | {"manifest_filepath": "???"}) == {"c": 4}
    assert "not applied" not in caplog.text
    assert shares(input_cfg=config | {"manifest_filepath": "other.json"}) == {"c": 4}
    assert "not applied: manifest_filepath" in caplog.text


def test_members_of_a_weighted_group_get_equal_shares(root):
    group = {"type": "group", "input_cfg": [item(root / "b"), item(root / "c")]}
    weighted = [item(root / "a", weight=1), group | {"weight": 1}]
    assert shares(input_cfg=weighted) == {"a": 20, "b": 10, "c": 10}
    assert shares(input_cfg=[item(root / "a"), group]) == {"a": 24, "b": 12, "c": 4}


def test_a_temperature_evens_the_weights_of_its_level(root):
    inner = [item(root / "b", weight=9), item(root / "c", weight=1)]
    config = {"input_cfg": [item(root / "a", weight=1), {"weight": 16, "input_cfg": inner}]}
    assert shares(input_cfg=config | {"reweight_temperature": 0.5}) == {"a": 8, "b": 24, "c": 8}
    by_level = config | {"reweight_temperature": [0, 1]}
    assert shares(input_cfg=by_level) == {"a": 20, "b": 18, "c": 2}


def test_manifests_may_have_weights(root):
    items = [item(root / "a"), item(root / "c")]
    manifests = [[items[0]["manifest_filepath"], 0.25], [items[1]["manifest_filepath"], 0.75]]
    tars = [[one["tarred_audio_filepaths"]] for one in items]
    config = {"manifest_filepath": manifests, "tarred_audio_filepaths": tars}
    assert shares(input_cfg=config) == shares(manifest=manifests, tars=tars) == {"a": 7, "c": 21}
    with pytest.raises(ValueError, match="an item for each weighted manifest"):
        shares(manifest=manifests, tars=tars[:1])


def test_keys_that_are_not_applied_are_named_and_never_resolved(root, caplog):
    class Unresolved(UserDict):
        def __getitem__(self, key):
            assert key != "max_duration"
            return super().__getitem__(key)

    config = Unresolved(max_duration="${model.longest}", input_cfg=[item(root / "c", wieght=1)])
    assert shares(input_cfg=config) == {"c": 4}
    assert "not applied: max_duration, wieght" in caplog.text


def multiplied(first, form):
    lines = [f"l0: &l0 {first}"]
    lines += [f"l{n}: &l{n} " + form % ", ".join([f"*l{n - 1}"] * 9) for n in range(1, 12)]
    return "\n".join(lines) + "\n"


@pytest.mark.parametrize(
    "text",
    [
        multiplied("{manifest_filepath: m}", "{input_cfg: [%s]}") + "input_cfg: [*l11]",
        multiplied("[m]", "[%s]") + "manifest_filepath: *l11",
        f"- &wide {dict.fromkeys(range(1000), 1)}\n" + "- {<<: *wide}\n" * 500,
        "&all [{input_cfg: *all}]",
        "- {manifest_filepath: m, tags: &tags {again: *tags}}",
        "[" * 600 + "]" * 600,
        "- {manifest_filepath: m, weight: 1e308}",
    ],
    ids=["groups", "paths", "merges", "cycle", "cycle in tags", "nesting", "weight"],
)
def test_a_configuration_without_a_bound_is_refused(tmp_path, text):
    (tmp_path / "cfg.yaml").write_text(text)
    with pytest.raises(ts.DataError, match=r"cfg.yaml.* the limit of"):
        ts.AudioDataset(tmp_path / "cfg.yaml")


@pytest.mark.parametrize("pattern", ["_OP_0..999999999_CL_", "(0..9999)_<0..9999>"])
def test_a_range_without_a_bound_is_refused(root, pattern):
    with pytest.raises((ValueError, ts.DataError), match="limit"):
        shares(input_cfg=[item(root / "c", tarred_audio_filepaths=f"audio_{pattern}.tar")])


def test_files_that_include_each_other_many_times_are_refused(tmp_path):
    (tmp_path / "0.yaml").write_text("- {manifest_filepath: m}")
    for n in range(1, 12):
        (tmp_path / f"{n}.yaml").write_text(f"- {{input_cfg: {n - 1}.yaml}}\n" * 9)
    with pytest.raises(ts.DataError, match=r"the limit of [\d,]+ values"):
        ts.AudioDataset(tmp_path / "11.yaml")
