"""What every kind of storage does alike."""

import io
import pickle
import uuid

import pytest

from tokenstream.errors import DamagedError, ExistsError, NotFoundError, StorageError
from tokenstream.storage import Storage, download, urls
from tokenstream.tools import publish

FILES = {"a.tar": 700_000, "b c+é%20.tar": 10, "empty": 0, "sub/deep/d.tar": 3}


@pytest.fixture(params=["local", "memory", "r2", "s3", "s3 by botocore"])
def writable(request, tmp_path):
    if request.param == "local":
        return Storage(), str(tmp_path / "set")
    if request.param == "memory":
        return Storage(), f"memory://{uuid.uuid4().hex}"
    folder = request.getfixturevalue("bucket") + "/set"
    if request.param == "r2":
        return Storage(), folder
    options = request.getfixturevalue("s3_server").options()
    if request.param == "s3 by botocore":
        options["client_kwargs"] = {"verify": True}
    return Storage(options), folder.replace("r2://", "s3://")


@pytest.fixture(params=["local", "memory", "r2", "s3 by botocore", "http", "ipfs"])
def readable(request, website, noise):
    storage, (site, address) = Storage(), website
    folder = str(site / "set")
    if request.param == "memory":
        folder = f"memory://{uuid.uuid4().hex}"
    elif request.param in ("r2", "s3 by botocore"):
        folder = request.getfixturevalue("bucket") + "/set"
        storage = Storage({} if request.param == "r2" else {"client_kwargs": {"verify": True}})
    for name, size in FILES.items():
        storage.write(urls.join(folder, name), noise(size))
    if request.param == "ipfs":
        request.getfixturevalue("ipfs")
        return storage, publish.publish(folder)
    storage.write(folder + "-neighbour/x.tar", b"x")
    return storage, f"{address}/set" if request.param == "http" else folder


def test_every_way_of_reading_gives_the_stored_bytes(readable, noise, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_RANGE", 100_000)
    monkeypatch.setattr(download, "_RANGE", 150_000)
    storage, folder = readable
    for name, size in FILES.items():
        url, data = urls.join(folder, name), noise(size)
        assert storage.read(url) == b"".join(storage.stream(url)) == data
        assert b"".join(storage.stream(url, size // 2)) == data[size // 2 :]
        assert b"".join(storage.stream(url, size)) == b""
        assert storage.read_range(url, size // 3, size, object_size=size) == data[size // 3 :]
        assert storage.read_range(url, 0, size // 2) == data[: size // 2]
        with storage.open(url) as file:
            assert file.read(2) == data[:2]
            assert file.seek(-min(size, 3), io.SEEK_END) == size - min(size, 3)
            assert file.read(100) == data[-3:]
            file.seek(1)
            assert file.read() == data[1:]
    copy = pickle.loads(pickle.dumps(storage))
    assert copy.read(urls.join(folder, "sub/deep/d.tar")) == noise(3)


def test_listing_stat_and_glob_agree(readable):
    storage, folder = readable

    def names(files):
        return [urls.relative(file.url, folder) for file in files]

    files = storage.list(folder)
    assert dict(zip(names(files), (file.size for file in files), strict=True)) == FILES
    assert files == sorted(storage.stat(urls.join(folder, name)) for name in FILES)
    assert names(storage.glob(f"{folder}/*.tar")) == ["a.tar", "b c+é%20.tar"]
    assert names(storage.glob(f"{folder}/**/[ad].tar")) == ["a.tar", "sub/deep/d.tar"]
    assert storage.list(f"{folder}/absent") == storage.list(f"{folder}/a.tar") == []


def test_what_is_no_file_is_not_found(readable):
    storage, folder = readable
    for url in (f"{folder}/absent", f"{folder}/sub", f"{folder}/a.tar/tokenstream.json", folder):
        assert storage.stat(url) is None
        for read in (storage.read, storage.open, lambda url: list(storage.stream(url))):
            with pytest.raises(NotFoundError, match=urls.name(url)):
                read(url)


def test_a_short_object_is_named_as_damaged(readable):
    storage, folder = readable
    for start, end in [(0, 700_001), (700_000, 700_010), (800_000, 800_010)]:
        with pytest.raises(DamagedError, match=r"a\.tar.*cut short"):
            storage.read_range(f"{folder}/a.tar", start, end)
    if not folder.startswith("memory://"):
        with pytest.raises(DamagedError, match="700,000 bytes where 20 were"):
            storage.read_range(f"{folder}/a.tar", 0, 10, object_size=20)


def test_a_file_appears_only_when_committed(writable):
    storage, folder = writable
    with storage.create(f"{folder}/kept") as file:
        file.write(b"ab")
        file.write(memoryview(b"cd").cast("H"))
        assert storage.list(folder) == []
    with pytest.raises(KeyboardInterrupt), storage.create(f"{folder}/lost") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    with pytest.raises(StorageError, match="discarded"):
        file.commit()
    assert [(urls.name(file.url), file.size) for file in storage.list(folder)] == [("kept", 4)]
    storage.remove(f"{folder}/kept")
    storage.remove(f"{folder}/kept")
    assert storage.list(folder) == []


def test_a_copy_replaces_its_target_and_outlives_its_source(writable, tmp_path):
    storage, folder = writable
    source, target = f"{folder}/b c+é%20.tar", f"{folder}/sub/target"
    storage.write(source, b"new")
    storage.write(target, b"older")
    for _ in range(2):
        storage.copy(source, target)
    storage.remove(source)
    with pytest.raises(NotFoundError, match="b c"):
        storage.copy(source, target)
    storage.copy(target, str(tmp_path / "here"))
    storage.copy(str(tmp_path / "here"), f"{folder}/back")
    assert [storage.read(file.url) for file in storage.list(folder)] == [b"new", b"new"]


def test_an_exclusive_write_replaces_nothing(writable):
    storage, folder = writable
    storage.write(f"{folder}/claim", b"first", exclusive=True)
    for data in (b"second", b"first"):
        with pytest.raises(ExistsError, match="claim"):
            storage.write(f"{folder}/claim", data, exclusive=True)
    assert storage.read(f"{folder}/claim") == b"first"


def test_an_object_replaced_while_it_is_streamed_raises(writable, noise, monkeypatch):
    monkeypatch.setattr(download, "_FIRST_RANGE", 1000)
    storage, folder = writable
    storage.write(f"{folder}/a", noise(5000))
    chunks = storage.stream(f"{folder}/a")
    next(chunks)
    storage.write(f"{folder}/a", noise(5000 + urls.is_local(folder), seed=1))
    with pytest.raises(DamagedError, match="/a was replaced"):
        list(chunks)


def test_an_unknown_protocol_is_a_wrong_argument():
    with pytest.raises(ValueError, match="s4"):
        Storage().read("s4://bucket/key")


def test_read_only_storage_refuses_before_anything_is_written(website):
    with pytest.raises(StorageError, match="read-only"):
        Storage().create(f"{website[1]}/a.tar")


def test_control_characters_in_a_name_reach_no_message(writable):
    storage, folder = writable
    name = "a\x1b[2J\nb"
    for attempt in (
        lambda: storage.read(f"{folder}/{name}"),
        lambda: storage.read_range(f"{folder}/{name}", 2, 1),
        lambda: storage.read(f"r2://{name}/a"),
        lambda: storage.read(f"s4://{name}"),
        lambda: storage.glob(f"r2://{name}*/a"),
        lambda: urls.relative(name, folder),
    ):
        with pytest.raises((ValueError, StorageError)) as caught:
            attempt()
        assert str(caught.value).isprintable()
