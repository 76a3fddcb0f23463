import errno
import os
import random
import subprocess
import sys

import pytest

from tokenstream.errors import ExistsError, NotFoundError, StorageError
from tokenstream.storage import Storage, pending


def test_a_killed_writers_partial_file_is_swept_and_a_live_one_is_not(tmp_path):
    storage = Storage()
    live = storage.create(f"{tmp_path}/live")
    script = (
        "import os, sys; from tokenstream.storage import Storage\n"
        "file = Storage().create(sys.argv[1]); file.write(b'half'); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, f"{tmp_path}/dead"])
    assert len(os.listdir(tmp_path)) == 2
    assert storage.list(str(tmp_path)) == []
    pending._next_sweep.clear()
    storage.write(f"{tmp_path}/next", b"")
    live.commit()
    assert sorted(os.listdir(tmp_path)) == ["live", "next"]


def test_another_machines_partial_file_is_swept_only_when_old(tmp_path):
    recent, old = (tmp_path / f".{name}.0123456789abcdef.partial" for name in ("recent", "old"))
    recent.touch()
    old.touch()
    os.utime(old, (0, 0))
    Storage().write(f"{tmp_path}/next", b"")
    assert recent.exists() and not old.exists()


def test_listing_follows_links_without_looping_and_shows_broken_ones(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "a.tar").write_bytes(b"a")
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "linked").symlink_to(tmp_path / "elsewhere")
    (folder / "loop").symlink_to(folder)
    (folder / "broken.tar").symlink_to(tmp_path / "gone")
    found = [file.url for file in Storage().list(str(folder))]
    assert found == [f"{folder}/broken.tar", f"{folder}/linked/a.tar"]
    with pytest.raises(NotFoundError, match=r"broken\.tar"):
        Storage().read(found[0])


def test_a_full_disk_keeps_the_old_file_and_says_why(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "a").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="/a: No space left"):
        Storage().write(f"{tmp_path}/a", b"new")
    assert [(file.name, file.read_bytes()) for file in tmp_path.iterdir()] == [("a", b"old")]


def test_exclusive_writes_work_without_hard_links(tmp_path, monkeypatch):
    def unsupported(*paths):
        raise OSError(errno.EPERM, "no hard links")

    monkeypatch.setattr(os, "link", unsupported)
    Storage().write(f"{tmp_path}/a", b"first", exclusive=True)
    with pytest.raises(ExistsError):
        Storage().write(f"{tmp_path}/a", b"second", exclusive=True)
    assert (tmp_path / "a").read_bytes() == b"first"


def test_local_data_loads_no_network_library(tmp_path):
    script = (
        "import sys; from tokenstream.storage import Storage; Storage().list(sys.argv[1])\n"
        "print(*{'fsspec', 'urllib3', 'botocore', 'torch'} & set(sys.modules))"
    )
    assert not subprocess.check_output([sys.executable, "-c", script, tmp_path]).strip()


@pytest.mark.parametrize(("offset", "size"), [(0, None), (70_000, 100_000), (250_000, 99_999)])
def test_a_part_of_a_file_opens_as_a_file(tmp_path, offset, size):
    data = random.Random(0).randbytes(300_000)
    (tmp_path / "file").write_bytes(data)
    part = data[offset:][:size]
    with Storage().open(str(tmp_path / "file"), offset=offset, size=size) as file:
        assert file.read(10) == part[:10]
        assert file.seek(-5, os.SEEK_END) == len(part) - 5
        assert file.read(10) == part[-5:]
        file.seek(0)
        assert file.read() == part
