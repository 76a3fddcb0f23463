import bz2
import gzip
import json
import lzma
import random

import pytest
import zstandard

from tokenstream import DamagedError, DataError
from tokenstream.formats.json_records import parse_json_records
from tokenstream.formats.text import read_text, split_lines

RECORDS = [{"text": "a\u2028b \u0085 café 😀"}, {"n": 12.5, "ok": True}, {"text": "x\ny" * 50}]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
COMPRESSORS = {
    "gzip": gzip.compress,
    "zstd": zstandard.ZstdCompressor(write_checksum=True).compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
}


def cut_up(data, step):
    return [data[i : i + step] for i in range(0, len(data), step)]


def values(data, step=None):
    pieces = read_text(cut_up(data, step) if step else [data], "f.json")
    return [value for _, value in parse_json_records(pieces, "f.json")]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r", "\n \n"])
def test_records_read_the_same_however_they_were_saved(encoding, ending):
    indented = "\n".join(json.dumps(record, indent=2) for record in RECORDS)
    for text in (LINES, json.dumps(RECORDS), json.dumps(RECORDS, indent=1), indented):
        data = (text + "\n" * 1100).replace("\n", ending).encode(encoding)
        assert values(data) == values(data, 1) == RECORDS
        assert values(text.replace("\n", ending).encode(encoding)) == RECORDS


def test_records_that_straddle_chunks_are_whole():
    records = [*RECORDS, 12345.678, None] * 40
    for text in (json.dumps(records), "\n".join(map(json.dumps, records))):
        for step in (1, 7, 100):
            assert values(text.encode(), step) == records
            assert [value for _, value in parse_json_records(cut_up(text, step), "f")] == records


def test_joined_files_with_byte_order_marks_read_through():
    assert values((LINES + "\n").encode("utf-8-sig") * 2) == RECORDS * 2


def test_lines_that_are_arrays_stay_whole():
    assert values(b"[1, 2]\n[3]\n") == [[1, 2], [3]]
    assert values(b"[1, 2]\n") == [1, 2]


def test_line_numbers_count_blank_lines():
    data = b'\r\n{"a": 1}\r\n\r\n{"a": 2}'
    assert [line for line, _ in parse_json_records(read_text([data], "f"), "f")] == [2, 4]
    lines = split_lines(read_text(["a\u2028b\r\n\nc".encode()], "f"))
    assert list(enumerate(lines, start=1)) == [
        (1, "a\u2028b"),
        (2, ""),
        (3, "c"),
    ]


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_compression_is_told_by_content_and_may_have_many_members(kind):
    data = COMPRESSORS[kind]((LINES + "\n").encode())
    assert values(data * 3) == values(data * 3, 5) == RECORDS * 3


@pytest.mark.parametrize("kind", COMPRESSORS)
def test_a_cut_or_altered_compressed_file_never_reads_as_shorter(kind):
    data = COMPRESSORS[kind](LINES.encode())
    for end in range(10, len(data)):
        with pytest.raises(DamagedError, match=r"f\.json"):
            values(data[:end])
    rng = random.Random(0)
    for at in range(len(data)):
        altered = bytearray(data)
        altered[at] ^= 1 << rng.randrange(8)
        try:
            assert values(bytes(altered)) == RECORDS
        except DataError as error:
            assert "f.json" in str(error)


def test_an_array_cut_anywhere_is_an_error():
    data = json.dumps(RECORDS, indent=1).encode()
    for end in range(1, len(data)):
        with pytest.raises(DataError, match=r"f\.json, line \d+"):
            values(data[:end])


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"a": "cut', "ends inside a string"),
        (b'{"a": 1', "delimiter, on line 4"),
        (b"{'a': 1}", "double quotes"),
        (b'{"a": "caf\xe9"}', "0xe9 is not valid UTF-8"),
        (b'{"a":' + b"[" * 200_000, "recursion"),
    ],
    ids=["string", "brace", "quotes", "latin-1", "deep"],
)
def test_a_bad_record_is_named_by_file_line_and_cause(bad, cause):
    with pytest.raises(DataError, match=rf"f\.json, line 3: .*{cause}"):
        values(b'{"a": 1}\n\n' + bad + b'\n{"a": 2}\n')


@pytest.mark.parametrize("good_lines", [0, 700, 120_000])
def test_a_wrong_byte_is_named_by_its_line_however_deep_it_lies(good_lines):
    data = "café, too\r\n".encode() * good_lines + b"caf\xe9\nmore\n"
    with pytest.raises(DataError, match=f"f, line {good_lines + 1}: the byte 0xe9 .* Save the"):
        list(read_text(cut_up(data, 5000), "f"))


@pytest.mark.parametrize("saved_as", ["cp1252", "utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_comes_before_the_stated_encoding(saved_as):
    assert list(read_text(["café".encode(saved_as)], "f", encoding="cp1252")) == ["café"]


def test_stating_utf16_without_its_byte_order_is_an_error_that_names_the_file():
    with pytest.raises(DataError, match=r"f, line 1: .*BOM"):
        list(read_text(["text".encode("utf-16-le")], "f", encoding="utf-16"))
