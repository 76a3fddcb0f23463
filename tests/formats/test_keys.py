import pytest

import tokenstream as ts
from tests.support.layouts import put, tar
from tokenstream.formats.samples.keys import ClipNamesError, Grouper
from tokenstream.formats.tar import read_members


def grouped(names, **options):
    members = read_members([tar([(name, b"x") for name in names.split()])], "a.tar")
    return [(key, *parts) for key, parts in Grouper("a.tar", **options).samples(members)]


def test_a_repeated_member_is_skipped_and_counted(tmp_path):
    put(tmp_path / "a.tar", tar([("a.txt", b"1"), ("a.TXT", b"2")]))
    put(tmp_path / "b.tar", tar({"b.txt": b"3"}))
    samples = ts.SampleDataset(tmp_path, on_error="skip")
    assert [sample["txt"] for sample in samples] == ["3"]
    with pytest.raises(ts.DamagedError, match="max_skipped=0"):
        list(ts.SampleDataset(tmp_path, on_error="skip", max_skipped=0))
    with pytest.raises(ts.DataError, match="'a' has two 'TXT' members"):
        list(ts.SampleDataset(tmp_path))


def test_a_repeated_member_can_cost_only_its_sample():
    errors = []
    found = grouped("a.txt b.txt b.txt b.txt b.cls c.txt d.x d.x", on_repeat=errors.append)
    assert found == [("a", "txt"), ("c", "txt")]
    assert [error.cause for error in errors] == [
        "a.tar: the sample 'b' has two 'txt' members",
        "a.tar: the sample 'd' has two 'x' members",
    ]


def test_a_key_may_recur_with_more_or_fewer_members():
    assert grouped("a.txt b.txt a.txt a.cls") == [("a", "txt"), ("b", "txt"), ("a", "txt", "cls")]


def test_clips_with_dots_in_their_names_are_told_from_a_torn_sample():
    with pytest.raises(ClipNamesError):
        grouped("talk.1.flac x.flac talk.2.flac")
    with pytest.raises(ts.DataError, match="not next to each other") as torn:
        grouped("talk.flac x.flac talk.txt")
    assert type(torn.value) is ts.DataError
