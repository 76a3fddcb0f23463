import csv
import io
import random

import pytest

import tokenstream as ts

MARK = "\ufeff"


def typed(texts, delimiter="\t"):
    return f"id{delimiter}text\n" + "".join(f"{n}{delimiter}{t}\n" for n, t in enumerate(texts))


def exported(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize("delimiter", "\t|")
@pytest.mark.parametrize(
    ("texts", "is_ambiguous"),
    [
        (['"Stop, she cried', "Nobody did", 'for a while"'], True),
        (['"Yes."', "He agreed."], True),
        (['"Stop," she cried', '"Why?"', "plain"], False),
        (['a 12" record', '"one', 'two"', 'it is "so"'], False),
        (["plain"] * 6000 + ['"never closed', "plain"], False),
    ],
    ids=range(5),
)
def test_a_table_that_is_not_quoted_reads_as_typed(read, caplog, texts, is_ambiguous, delimiter):
    assert read("a.tsv", typed(texts, delimiter)) == texts
    assert ("--quoting" in caplog.text) == is_ambiguous


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_is_quoted_loses_its_quotes(read, caplog, quoting):
    rng = random.Random(0)
    parts = ["word", " ", '"', "\n", "\t", ","]
    mixed = ["a" + "".join(rng.choices(parts, k=6)) for _ in range(200)]
    for texts in (mixed, ["if a:\n\tb"], ['"Yes."', "No."], ["long\n" * 6000 + "end", "next"]):
        rows = [("id", "text"), *enumerate(texts)]
        assert read("a.tsv", exported(rows, delimiter="\t", quoting=quoting)) == texts
    assert caplog.text.count("--quoting") <= 1  # The long cell ends out of sight.


def test_the_quoting_and_the_delimiter_can_be_stated(read, caplog):
    assert read("a.tsv", typed(['"a', 'b"']), quoting="csv") == ["a\n1\tb"]
    assert read("a.csv", typed(['"a', 'b"'], ","), quoting="none") == ['"a', 'b"']
    assert read("a.txt", typed(["a,b"], "^"), delimiter="^") == ["a,b"]
    assert read("a.csv", "text\na, b\n", delimiter="tab") == ["a, b"]
    assert not caplog.text
    read("a.jsonl", '{"text": "a"}', delimiter=";", split="line")
    assert "quoting have no effect" in caplog.text
    assert "separator have no effect" in caplog.text


def test_a_quoted_tsv_that_was_cut_short_is_an_error(read):
    with pytest.raises(ts.DataError, match=r"line 3: not valid CSV.*--quoting"):
        read("a.tsv", typed(['"a ""b"""', '"cut']))


def test_the_extension_gives_the_delimiter_of_one_column(read):
    texts = ["Dear all,", "one, two; three"]
    assert read("a.tsv", "\n".join(["text", *texts])) == texts
    assert read("a.csv", "sep=;\ntext\nDear all,\n") == ["Dear all,"]
    with pytest.raises(ts.DataError, match=r"line 2: 2 fields.*--delimiter"):
        read("a.csv", "text\nDear all,\n")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "parts",
    [
        ("id,text\n1,a\n", "id,text\n2,b\n"),
        ("text\na\n", "text\nb\n"),
        ('"text","id"\r\n"a",1\r\n', '"text","id"\r\n"b",2\r\n'),
        ("id,text\n1,a", "id,text\n2,b"),
        ("id,text\n1,a\n", "Text;lang;id\nb;en;2\n"),
        ("sep=;\ntext;id\na;1\n", "sep=;\ntext;id\nb;2\n"),
        ("Posts\n\ntext,id\na,1\n", "Posts\n\ntext,id\nb,2\n"),
        ("text,id\na,1\n", "b,2\n"),
    ],
    ids=range(8),
)
def test_exports_that_were_joined_read_as_one(read, parts, encoding):
    assert read("a.csv", b"".join(part.encode(encoding) for part in parts)) == ["a", "b"]


def test_joined_exports_need_no_marks(read, caplog):
    assert read("a.csv", "id,text\n1,a\nText,ID\nb,2\n") == ["a", "b"]
    assert read("a.csv", "sep=;\ntext;id\na;1\n" * 2) == ["a", "a"]
    assert read("a.csv", f'id,text\n1,"a\n{MARK}text"\n') == [f"a\n{MARK}text"]
    assert read("a.csv", "text\na\n" * 2) == ["a", "text", "a"]
    assert "line 3 repeats the header" in caplog.text


def test_a_joined_export_may_have_another_delimiter(read):
    assert read("a.csv", "text,id\na,1\ntext\tid\nb\t2\nid;text\n3;c\n") == ["a", "b", "c"]
    assert read("a.tsv", "text\tid\ntext,id,x\t1\n") == ["text,id,x"]


def test_a_row_that_may_be_a_header_is_named(read, caplog):
    assert read("a.csv", "text,id\na,1\ntext,lang\nb,en\n") == ["a", "text", "b"]
    assert "line 3 repeats the header" in caplog.text


def test_a_row_that_may_be_cut_by_a_line_break_is_named_once(read, caplog):
    assert read("a.tsv", "text\tid\none\ntwo\nthree\t1\n") == ["one", "two", "three"]
    assert caplog.text.count("fields where the header has 2") == 1
    assert "line 2" in caplog.text


def test_line_numbers_run_on_through_joined_exports(read):
    with pytest.raises(ts.DataError, match="line 5: 3 fields"):
        read("a.csv", f"id,text\n1,a{MARK}id,text\n2,b\n{MARK}id,text\n3,c,d\n")


def test_text_and_json_that_were_joined_read_as_one(read):
    assert read("a.txt", f"{MARK}a\n{MARK}b\n", split="line") == ["a", "b"]
    assert read("a.json", '[{"text": "a"}]\n[{"text": "b"}]\n') == ["a", "b"]
