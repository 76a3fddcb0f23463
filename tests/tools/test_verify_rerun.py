import pytest

import tokenstream as ts
from tests.support.streams import random_documents, write
from tokenstream.tools import verify as verification


@pytest.mark.parametrize("changed", [False, True])
def test_an_interrupted_check_continues_unless_a_shard_changed(tmp_path, monkeypatch, changed):
    shards = sorted(write(tmp_path, random_documents(300), shard_size="8kB").glob("shard-*"))
    read, check = [], verification._verify

    def interrupted_at_the_third(storage, checksums_only, item):
        read.append(item.url)
        if len(read) == 3:
            raise KeyboardInterrupt
        return check(storage, checksums_only, item)

    monkeypatch.setattr(verification, "_verify", interrupted_at_the_third)
    with pytest.raises(KeyboardInterrupt):
        ts.verify(tmp_path, workers=1)
    if changed:
        shards[0].write_bytes(shards[0].read_bytes()[::-1])
    report = ts.verify(tmp_path, workers=1)
    assert read[3:] == [str(shard) for shard in shards[0 if changed else 2 :]]
    assert list(report.damaged) == [str(shards[0])] * changed
    assert changed or report.samples == 300

    done = len(read)
    ts.verify(tmp_path, workers=1)  # A finished check is never reused.
    assert len(read) - done == len(shards)
