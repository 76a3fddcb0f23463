"""Which files a URL stands for, and their order. Streams, shards and profiles depend on both."""

import io
import tarfile

import pytest

import tokenstream as ts
from tokenstream import bf16
from tokenstream.audio.nemo.files import find_files as find_nemo_files
from tokenstream.audio.nemo.groups import Corpus
from tokenstream.catalog.listing import list_source, read_manifest
from tokenstream.storage import Storage, urls
from tokenstream.tools.tokenize.inputs import find_files as find_inputs

TOP = ["B.tar", "a-1.tar", "a10.tar", "a2.tar"]
BY_NAME = ["B.tar", "__MACOSX/m.tar", "a-1.tar", "a/z.tar", "a10.tar", "a2.tar"]
HIDDEN = [".h.tar", ".old/o.tar"]


@pytest.fixture(params=["local", "memory"])
def folder(request, tmp_path):
    url = str(tmp_path / "set") if request.param == "local" else f"memory://order/{tmp_path.name}"
    for name in reversed(BY_NAME + HIDDEN):
        Storage().write(f"{url}/{name}", one_sample_tar(name))
    return url


def one_sample_tar(text):
    data, member = io.BytesIO(), tarfile.TarInfo("sample.txt")
    member.size = len(text)
    with tarfile.open(fileobj=data, mode="w") as tar:
        tar.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def names(files, folder):
    return [urls.relative(file.url, folder) for file in files]


CASES = [("", BY_NAME), ("/*.tar", TOP), ("/a{2,10}.tar", ["a2.tar", "a10.tar"])]


@pytest.mark.parametrize(("ending", "expected"), CASES)
def test_shards_are_read_and_indexed_by_name(folder, tmp_path, ending, expected):
    assert names(list_source([folder + ending], Storage()).items, folder) == expected
    ts.index(folder + ending, out=tmp_path / "index")
    manifest = read_manifest(Storage(), str(tmp_path / "index"))
    assert [shard["name"] for shard in manifest.shards] == expected


@pytest.mark.parametrize(("ending", "expected"), CASES)
def test_text_is_tokenized_by_name_without_what_macos_adds(folder, ending, expected):
    files = find_inputs([folder + ending], Storage(), out="/out")
    assert names(files, folder) == [name for name in expected if "MACOSX" not in name]


@pytest.mark.parametrize(
    ("ending", "expected"),
    [
        ("", [".old/o.tar", *BY_NAME[:4], "a2.tar", "a10.tar"]),
        ("/*.tar", ["B.tar", "a-1.tar", "a2.tar", "a10.tar"]),
        ("/a{10,2}.tar", ["a10.tar", "a2.tar"]),
    ],
)
def test_nemo_tars_go_by_their_numbers(folder, ending, expected):
    corpus = Corpus((f"{folder}/B.tar",), (folder + ending,))
    assert names(find_nemo_files(Storage(), corpus).tars, folder) == expected


@pytest.mark.parametrize(
    ("ending", "expected"),
    [("", ["B", "a/z", "a10", "a2"]), ("/a?*", ["a10", "a2"]), ("/.h*", [".h"])],
)
def test_a_bf16_corpus_is_sampled_by_name(tmp_path, ending, expected):
    folder = str(tmp_path / "corpus")
    for name in ["a2", "a10", "a/z", "B", ".h", ".old/o"]:
        Storage().write(f"{folder}/{name}", b"\x80\x3f")
    spans = bf16._spans(Storage(), folder + ending)
    assert [urls.relative(url, folder) for url, _, _ in spans] == expected


def test_a_local_name_that_looks_like_a_pattern_is_taken_as_it_is(tmp_path):
    for name in ("set [v2]", "set v", "{a,b}", "a", "b"):
        Storage().write(f"{tmp_path}/{name}/x.tar", one_sample_tar(name))
    for folder in (f"{tmp_path}/set [v2]", f"{tmp_path}/{{a,b}}"):
        assert names(list_source([folder], Storage()).items, folder) == ["x.tar"]
        assert names(find_inputs([folder], Storage(), out="/out"), folder) == ["x.tar"]
        assert ts.index(folder).shards == 1
