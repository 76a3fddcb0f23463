import pytest

import tokenstream as ts
from tests.support import pretokenized as files


def shares(mix):
    summary = ts.PackedDataset(mix, seq_len=48).summary()
    return {line["name"].rpartition("/")[2]: round(line["share"], 2) for line in summary}


@pytest.fixture
def prefixes(tmp_path):
    return [
        files.write_megatron(tmp_path / name, files.documents(seed=len(name)))
        for name in ("web", "my code")
    ]


def test_a_megatron_blend_is_text_a_list_or_a_file(prefixes, tmp_path):
    web, code = prefixes
    text = f"30 {web} \\\n  70 '{code}'  # the rest\n"
    (tmp_path / "blend.txt").write_text(text.replace("\n", "\r\n"), "utf-16")
    for mix in (
        ts.Mix.from_megatron(text),
        ts.Mix.from_megatron(["0.3", web, 0.7, str(code)]),
        ts.Mix.from_megatron(file=tmp_path / "blend.txt"),
    ):
        assert shares(mix) == {"web": 0.3, "my code": 0.7}
    assert shares(ts.Mix.from_megatron(prefixes)) == {"web and 1 more": 1}


@pytest.mark.parametrize(
    ("blend", "words"),
    [
        ("", "empty"),
        ("1 a b", "Item 3"),
        ("1 a 2", "Item 3"),
        ("a 1", "Item 1"),
        ("0,3 a", "comma"),
    ],
)
def test_a_blend_that_is_no_list_of_pairs_is_refused(blend, words):
    with pytest.raises(ValueError, match=words):
        ts.Mix.from_megatron(blend)


def test_an_olmo_mix_has_a_source_for_each_label_weighted_by_size(tmp_path):
    (folder := tmp_path / "allenai/dolma2").mkdir(parents=True)
    for number, name in enumerate("abc"):
        files.write_dolma(folder / name, files.ended(files.documents(first=1 + 9000 * number)))
    lines = [
        "# Web",
        "web,{TOKENIZER}/a.npy",
        "",
        "code, {TOKENIZER}/b.npy ",
        *["web,{TOKENIZER}/c.npy"] * 2,
    ]
    (mix := tmp_path / "mix.txt").write_text("\r\n".join(lines), "utf-8-sig")
    options = {"base": tmp_path, "dtype": "uint32", "delimiter_id": files.END}
    assert shares(ts.Mix.from_olmo(mix, tokenizer="allenai/dolma2", **options)) == {
        "web": 0.75,
        "code": 0.25,
    }
    with pytest.raises(ValueError, match=r"line 2.*tokenizer="):
        ts.Mix.from_olmo(mix, **options)
    with pytest.raises(ts.NotFoundError, match=r"line 2: .*other/a\.npy does not exist"):
        ts.Mix.from_olmo(mix, tokenizer="other", **options)
    mix.write_text("web;a.npy")
    with pytest.raises(ts.DataError, match="line 1: write it as label,path"):
        ts.Mix.from_olmo(mix, **options)


def test_a_comment_begins_only_at_a_word_and_a_prefix_may_begin_a_line(tmp_path):
    c, sharp, other = (
        files.write_megatron(tmp_path / name, files.documents(20)) for name in ("c", "c#", "d #")
    )
    mix = ts.Mix.from_megatron(f"# It's code\n1 {sharp} 1 \\\n{c} 2 '{other}' # or 'not")
    assert shares(mix) == {"c#": 0.25, "c": 0.25, "d #": 0.5}
