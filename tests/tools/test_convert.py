import pytest

import tokenstream as ts


def keys_and_tokens(folder):
    return [(s["__key__"], s["npz"]["tokens"].tolist()) for s in ts.SampleDataset(folder)]


@pytest.fixture
def a_b_a(tmp_path):
    with ts.ShardWriter(tmp_path / "in") as writer:
        for number, key in enumerate("aba"):
            writer.write_tokens([number], key=key, meta={"key": key})
    return tmp_path / "in"


@pytest.mark.parametrize("options", [{}, {"layout": "tokens"}, {"one_frame": True}])
def test_a_key_that_recurs_is_converted(a_b_a, tmp_path, options, caplog):
    ts.convert(a_b_a, tmp_path / "all", **options)
    assert keys_and_tokens(tmp_path / "all") == [("a", [0]), ("b", [1]), ("a", [2])]
    assert not caplog.text
    ts.convert(ts.Source(a_b_a, where={"key": "a"}), tmp_path / "some", **options)
    assert keys_and_tokens(tmp_path / "some") == [("a", [0]), ("a-2", [2])]
    assert "same key" in caplog.text


@pytest.mark.parametrize("options", [{}, {"one_frame": True}])
def test_a_key_that_recurs_with_other_members_is_converted(tmp_path, options):
    written = [
        {"__key__": "a", "x": b"1"},
        {"__key__": "b", "y": b"2"},
        {"__key__": "a", "y": b"3"},
    ]
    with ts.ShardWriter(tmp_path / "in") as writer:
        for sample in written:
            writer.write(sample)
    ts.convert(tmp_path / "in", tmp_path / "out", **options)
    for sample, found in zip(written, ts.SampleDataset(tmp_path / "out"), strict=True):
        assert sample.items() <= found.items()
    assert ts.verify(tmp_path / "out", workers=1).ok


def test_loose_files_of_one_name_keep_their_keys_when_another_is_added(tmp_path):
    def add(folder, name, token):
        ts.save_tokens(tmp_path / f"in/{folder}/{name}.npz", [token], codec_name="x", sample_rate=1)

    for number in range(4):
        add(number, "take", number)
    ts.convert(tmp_path / "in", tmp_path / "before")
    add(0, "other", 9)
    ts.convert(tmp_path / "in", tmp_path / "after")
    assert keys_and_tokens(tmp_path / "after")[1:] == keys_and_tokens(tmp_path / "before")


def test_options_that_have_no_effect_are_named(a_b_a, tmp_path, caplog):
    source = ts.Source(a_b_a, field="tokens", mask_field=None, skip_missing=True, batch_axis=True)
    ts.convert(source, tmp_path / "out")
    assert "does not use field or mask_field or skip_missing or batch_axis" in caplog.text
    ts.ShardWriter(tmp_path / "tar", format="tar", level=9).close()
    assert "level has no effect" in caplog.text
