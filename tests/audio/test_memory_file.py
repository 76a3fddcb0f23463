import io
import os
import resource
from contextlib import closing

import numpy as np
import pytest

import tokenstream as ts
from tests.support.audio_sets import RATE, encode, samples_of
from tokenstream.audio.decode import decode
from tokenstream.audio.memory_file import MemoryFile

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="only Linux has them")


def outcome(data, offset, duration, through=None):
    try:
        return hash(decode(data, RATE, offset, duration, through=through).tobytes())
    except ts.DataError as error:
        return type(error), str(error)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_sound_and_damaged_files_decode_alike_through_it_and_leave_nothing_open(kind):
    rng = np.random.default_rng(0)
    whole = encode(samples_of("x", 1.0), kind)
    files = [whole, b"", whole + whole, b"ID3\4\0\0\0\0\0\4tags" + whole, rng.bytes(500)]
    files += [whole[:size] for size in rng.integers(len(whole), size=4)]
    for place in (*rng.integers(60, size=8), *rng.integers(len(whole), size=4)):
        files.append(whole[:place] + rng.bytes(1) + whole[place + 1 :])
    before = len(os.listdir("/proc/self/fd"))
    with closing(MemoryFile()) as through:
        for number, data in enumerate(files):
            for span in ((0, None), (0.25, 0.5)):
                assert outcome(data, *span, through) == outcome(data, *span), number
    assert len(os.listdir("/proc/self/fd")) <= before


def test_it_holds_only_the_last_files_bytes():
    with closing(MemoryFile()) as through:
        for data in (b"fLaC and more", b"fLaC"):
            with open(through.lend(io.BytesIO(data)), "rb") as file:
                assert file.read() == data


@pytest.mark.parametrize("most", [0, 4])
def test_under_a_limit_on_file_sizes_the_file_itself_is_read(most):
    file, limits = io.BytesIO(b"fLaC and more"), resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(MemoryFile()) as through:
        resource.setrlimit(resource.RLIMIT_FSIZE, (most, limits[1]))
        try:
            lent = through.lend(file)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert lent is file


def test_where_the_system_has_none_the_file_itself_is_read(monkeypatch):
    monkeypatch.delattr(os, "memfd_create")
    file = io.BytesIO(b"fLaC and more")
    with closing(MemoryFile()) as through:
        assert through.lend(file) is file
