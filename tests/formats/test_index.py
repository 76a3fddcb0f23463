"""Manifests and tables whose checksums are right, and whose values are not."""

import json

import numpy as np
import pytest
import zstandard

import tokenstream as ts
from tests.support.layouts import arrays, json_array, npz
from tokenstream.formats.index.builder import table_ranges
from tokenstream.formats.index.manifest import Manifest, decode_manifest, index_name
from tokenstream.formats.index.table import RunTable, check_table

MISSING = object()


@pytest.fixture
def written(tmp_path):
    """A manifest as plain data, and its one table's columns."""
    with ts.ShardWriter(tmp_path) as writer:
        for key in "abc":
            writer.write({"__key__": key, "npz": {"tokens": [1, 2, 3], "grid": np.ones((2, 2))}})
    body = json.loads((tmp_path / "tokenstream.json").read_bytes())
    (entry,) = body["shards"]
    frame = (tmp_path / index_name(entry)).read_bytes()[slice(*table_ranges(entry)[0])]
    return body, arrays(zstandard.decompress(frame))


def change(root, path, value):
    *parents, last = (int(part) if part.isdigit() else part for part in path.split("/"))
    for part in parents:
        root = root[part]
    if value is MISSING:
        del root[last]
    else:
        root[last] = value


def table_of(columns):
    return RunTable(zstandard.compress(npz(**columns)), "The index")


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("shards", {}),
        ("shards/0", None),
        ("info", []),
        ("info/eos_id", "7"),
        ("info/base", None),
        ("info/tokenizer", []),
        *(("shards/0/name", n) for n in ("../x", "a/../../x", "/etc/x", "s3://b/x", "", 7)),
        ("shards/0/name", "\ud800.tar"),
        ("info/base", "/a\0"),
        ("shards/0/index", "../../secret"),
        ("shards/0/container", "zip"),
        ("shards/0/size", 1),
        ("shards/0/version", MISSING),
        ("shards/0/runs/checksum/0", "../a"),
        ("shards/0/runs/samples", [3, 3]),
        ("shards/0/runs/samples/0", -3),
        ("shards/0/runs/samples/0", 3.0),
        ("shards/0/runs/samples/0", 10**12),
        ("shards/0/runs/table_at/0", 10**6),
        ("shards/0/fields/tokens/values", []),
        ("shards/0/fields/tokens/values/0", 10**15),
        ("shards/0/fields/tokens/samples", 4),
        ("shards/0/fields/tokens/dtypes", ["|O"]),
    ],
)
def test_an_inconsistent_manifest_is_refused(written, path, value):
    body, _ = written
    change(body, path, value)
    with pytest.raises(ts.DamagedError, match="The manifest m is inconsistent"):
        decode_manifest(Manifest(body["shards"], body["info"]).encode(), "m")


def test_a_manifests_totals_have_a_limit(written):
    body, _ = written
    for path in ("runs/payload/0", "fields/tokens/values/0"):
        change(body["shards"][0], path, 10**30)
    with pytest.raises(ts.DamagedError, match=r"limit of 16.*TOKENSTREAM_MAX_RUN_SIZE"):
        decode_manifest(Manifest(body["shards"], {}).encode(), "m")


def test_a_table_with_any_column_missing_or_of_another_length_or_type_is_refused(written):
    _, columns = written
    assert table_of(columns).keys == ["a", "b", "c"]
    for name, column in columns.items():
        others = {other: values for other, values in columns.items() if other != name}
        for wrong in (column[:-1], np.tile(column, 2), column.astype(float), column[None], None):
            with pytest.raises(ts.DamagedError, match="The index"):
                table = table_of(others if wrong is None else others | {name: wrong})
                table.keys, table.meta  # noqa: B018


@pytest.mark.parametrize("value", [10**4, 2**63, 2**64 - 1])
@pytest.mark.parametrize(
    "name",
    [
        "block_samples",
        "sample_members",
        "member_extension",
        "member_offset",
        "member_size",
        "member_arrays",
        "array_kind",
        "array_offset",
        "array_shape",
    ],
)
def test_a_table_that_points_outside_is_refused(written, name, value):
    _, columns = written
    columns[name] = np.array([*columns[name][:-1].tolist(), value], np.uint64)
    with pytest.raises(ts.DamagedError, match="inconsistent"):
        table_of(columns)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("keys", ["a", "b"]),
        ("keys", ["a", "b", 3]),
        ("meta", [None, None, 3]),
        ("header", {"version": 1, "extensions": ["npz"], "kinds": [["x", "|O", 1, "raw"]] * 2}),
    ],
)
def test_a_tables_texts_must_fit_its_samples(written, name, value):
    with pytest.raises(ts.DamagedError, match="inconsistent"):
        getattr(table_of(written[1] | {name: json_array(value)}), name)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("runs/samples/0", 2),
        ("runs/size/0", 10),
        ("container", "tar"),
        ("fields/tokens/values/0", 6),
        ("fields/tokens/samples", 2),
        ("fields/tokens/dtypes", ["|u1"]),
        ("fields/grid/flat", True),
        ("fields/grid", MISSING),
    ],
)
def test_a_table_must_match_its_manifest(written, path, value):
    (entry,), table = written[0]["shards"], table_of(written[1])
    check_table(table, entry, 0, "The index")
    change(entry, path, value)
    with pytest.raises(ts.DamagedError, match="run 0 does not match the manifest"):
        check_table(table, entry, 0, "The index")


def test_two_arrays_of_one_name_in_a_sample_count_once(written):
    body, columns = written
    columns["member_arrays"] = np.array([4, 0, 2], "u1")
    columns["array_offset"] = np.zeros(6, "u1")
    with pytest.raises(ts.DamagedError, match="'tokens' has 6 values, not 9"):
        check_table(table_of(columns), body["shards"][0], 0, "The index")


def test_members_that_share_a_field_name_are_consistent(tmp_path):
    with ts.ShardWriter(tmp_path) as writer:
        writer.write({"__key__": "a", "npz": {"tokens": [1, 2]}, "json": {"tokens": [[0.5], [1]]}})
    (entry,) = decode_manifest((tmp_path / "tokenstream.json").read_bytes(), "m").shards
    frame = (tmp_path / index_name(entry)).read_bytes()[slice(*table_ranges(entry)[0])]
    check_table(table := RunTable(frame, "t"), entry, 0, "t")
    assert table.field_totals() == {"tokens": (1, 2)}
