import json
import re

import numpy as np
import pytest

import tokenstream as ts
from tests.support.streams import random_documents, segments_of, write


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "first byte flipped": lambda path: flip(path, 0),
    "middle byte flipped": lambda path: flip(path, path.stat().st_size // 2),
    "last byte flipped": lambda path: flip(path, -1),
    "cut in half": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "one byte short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "one byte long": lambda path: path.write_bytes(path.read_bytes() + b"\0"),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("format", ["tar", "tar.zst"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_raises_an_error_that_names_the_shard(tmp_path, tiny_windows, format, damage):
    write(tmp_path, random_documents(200), format=format, shard_size="12kB")
    DAMAGE[damage](tmp_path / f"shard-00001.{format}")
    for data in (
        ts.PackedDataset(tmp_path, seq_len=32),
        ts.PackedDataset(tmp_path, seq_len=32, packing="best_fit"),
        ts.SampleDataset(tmp_path),
    ):
        with pytest.raises(ts.TokenstreamError, match=re.escape(f"shard-00001.{format}")):
            list(data)


def test_a_workers_error_keeps_its_type_and_the_position_stays_before_it(corpus):
    (corpus / "shard-00001.tar.zst").rename(corpus / "away")
    loader = ts.DataLoader(ts.PackedDataset(corpus, seq_len=32, shuffle=False), num_workers=1)
    seen = []
    with pytest.raises(ts.NotFoundError, match="shard-00001"):
        seen.extend(loader)
    assert loader.rows == len(seen) > 0
    (corpus / "away").rename(corpus / "shard-00001.tar.zst")
    assert len(seen) + len(list(loader)) == len(loader)


@pytest.mark.parametrize("packing", ["concat", "best_fit"])
def test_a_skipped_block_becomes_padding_and_all_else_stays_in_place(corpus, packing, caplog):
    def read(**options):
        loader = ts.DataLoader(
            ts.PackedDataset(corpus, seq_len=32, batch_size=4, packing=packing, **options)
        )
        return loader, np.concatenate([batch["labels"] for batch in loader])

    _, clean = read()
    flip(corpus / "shard-00001.tar.zst", 100)
    loader, skipped = read(on_error="skip")
    lost = clean != skipped
    assert 0 < lost.sum() < 200 and set(skipped[lost]) == {-100}
    assert loader.stats()["skipped_blocks"] == 1 and loader.stats()["skipped_tokens"] >= lost.sum()
    assert "shard-00001" in caplog.text
    (corpus / "shard-00000.tar.zst").unlink()
    with pytest.raises(ts.DamagedError, match="max_skipped=3"):
        read(on_error="skip", max_skipped=3)


def test_a_changed_manifest_is_refused_and_a_reformatted_one_is_not(corpus):
    path = corpus / "tokenstream.json"
    manifest = json.loads(path.read_text())
    path.write_text(json.dumps(manifest, indent=2).replace("\n", "\r\n"), encoding="utf-8-sig")
    assert segments_of(next(iter(ts.PackedDataset(corpus, seq_len=32))))
    path.write_text(json.dumps(manifest | {"shards": manifest["shards"][1:]}))
    with pytest.raises(ts.DamagedError, match=r"tokenstream\.json fails its checksum"):
        ts.PackedDataset(corpus, seq_len=32)


@pytest.mark.parametrize("module", ["manifest", "builder", "table"])
def test_a_newer_format_is_refused_by_name(tmp_path, monkeypatch, module):
    with monkeypatch.context() as future:
        future.setattr(f"tokenstream.formats.index.{module}.VERSION", 2)
        write(tmp_path, random_documents(3))
    with pytest.raises(ts.VersionError, match=r"(manifest|index) .*version 2.*Upgrade"):
        list(ts.PackedDataset(tmp_path, seq_len=8, packing="best_fit"))
