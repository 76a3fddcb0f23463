import io
import tarfile
import zipfile

import numpy as np
import pytest

INTEGERS = ["u1", "i1", "<u2", ">i2", "u4", "<i4", ">u4", "i8", ">i8", "u8"]


def random_array(random):
    """Many axes, and long ones that hold nothing, make npy headers of every size."""
    shape = random.integers(0, 40, random.integers(1, 3)).tolist()
    if random.random() < 0.3:
        shape = [0, 10 ** int(random.integers(12)), *[1] * random.integers(30)]
    return random.integers(1 << 40, size=shape).astype(f"u{random.choice([1, 2, 4, 8])}")


def random_document(random):
    head = "k" * random.integers(101) if random.random() < 0.7 else random.bytes(1536)
    mask = random_array(random) if random.random() < 0.5 else None
    meta = random.bytes(random.integers(1100)) if random.random() < 0.5 else None
    return head, random_array(random), mask, meta, "more"


def test_narrowing_finds_the_one_value_that_matters_wherever_it_lies(both):
    random = np.random.default_rng(0)
    for _ in range(4000):
        dtype = np.dtype(random.choice(INTEGERS))
        values = random.integers(2, size=random.integers(0, 7, random.integers(1, 4))).astype(dtype)
        if values.size:
            bit = np.uint64(1) << np.uint64(random.integers(8 * dtype.itemsize))
            values.flat[random.integers(values.size)] = bit.astype(dtype)
        unaligned = np.frombuffer(b"." + values.tobytes(), dtype, offset=1)
        values = [values, values.T, values[..., ::-2], unaligned][random.integers(4)]
        most_bits = int(random.choice([-1, 0, 1, 8, 32, 32, 32, 64]))
        fits = all(0 <= n < 2 ** max(0, min(most_bits, 32)) for n in values.ravel().tolist())
        ours, theirs = (module.narrowed(values, most_bits) for module in both)
        assert (ours is not None) == (theirs is not None) == fits
        if fits:
            np.testing.assert_array_equal(ours, theirs, strict=True)
            assert np.array_equal(ours, values) and not np.shares_memory(ours, values)
            assert ours.flags.c_contiguous and theirs.flags.c_contiguous
    for module in both:
        assert all(module.narrowed(np.zeros(2, kind), 32) is None for kind in "?fOU")
        assert all(module.narrowed(other, 32) is None for other in ([1], None, np.array(1)))


def test_tar_headers_equal_their_twins_and_tarfile_reads_them(both):
    for name in ("a", "a/b.npz", "~" * 99, "~" * 100):
        for size in (0, 1, 511, 0o1234567, 8**11 - 1):
            ours, theirs = (module.tar_header(name, size) for module in both)
            info = tarfile.TarInfo.frombuf(ours, "ascii", "strict")
            assert ours == theirs and (info.name, info.size) == (name, size)


def test_archives_equal_their_twins_and_zipfile_reads_them(both):
    random = np.random.default_rng(1)
    for _ in range(200):
        names = tuple("é".encode() * (number + 1) for number in range(random.integers(4)))
        contents = tuple(random.bytes(random.integers(70)) for _ in names)
        ours, theirs = (module.archive(names, contents) for module in both)
        archive = zipfile.ZipFile(io.BytesIO(ours))
        assert ours == theirs and tuple(archive.read(name.decode()) for name in names) == contents


def test_blocks_and_their_columns_equal_their_twins_and_numpy_reads_them(both):
    random = np.random.default_rng(2)
    for _ in range(200):
        items = tuple(random_document(random) for _ in range(random.integers(6)))
        ours, theirs = (module.documents(items) for module in both)
        assert (ours[0], ours[4]) == (theirs[0], theirs[4])
        for column, expected in zip(ours[1:4], theirs[1:4], strict=True):
            np.testing.assert_array_equal(column, expected, strict=True)
        for item, (offset, size, _) in zip(items, ours[1], strict=True):
            assert {module.document_size(*item[1:4]) for module in both} == {size}
            stored = np.load(io.BytesIO(ours[0][offset : offset + size]))
            np.testing.assert_array_equal(stored["tokens"], item[1], strict=True)


IDS = np.zeros(4, np.uint16)


@pytest.mark.parametrize(
    ("function", "arguments", "error"),
    [
        ("tar_header", ("a" * 101, 0), ValueError),
        ("tar_header", ("é", 0), ValueError),
        ("tar_header", ("a", -1), ValueError),
        ("tar_header", ("a", 8**11), ValueError),
        ("archive", ((b"a",), ()), ValueError),
        ("archive", ((), (b"",)), ValueError),
        ("archive", ((bytes(65_536),), (b"",)), ValueError),
        ("archive", ((b"a",) * 65_536,) * 2, ValueError),
        ("archive", ((b"a",) * 4096, (bytes(1 << 20),) * 4096), ValueError),
        ("documents", ((("a" * 101, IDS, None, None),),), ValueError),
        ("documents", ((("a", IDS, None),),), TypeError),
        ("documents", ((["a", IDS, None, None],),), TypeError),
    ],
)
def test_wrong_lengths_are_refused_alike(both, function, arguments, error):
    messages = set()
    for module in both:
        with pytest.raises(error) as caught:
            getattr(module, function)(*arguments)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_arrays_that_cannot_be_copied_as_they_lie_are_refused(both):
    endless = np.broadcast_to(IDS[0], 1 << 40)
    wrong = [IDS[::2], IDS[::-1], endless, IDS[0, ...], [1], *map(IDS.astype, ("i2", ">u2", "O"))]
    for module in both:
        for item in [
            *(("a", array, None, None) for array in (None, *wrong)),
            *(("a", IDS, array, None) for array in wrong),
            ("a", IDS, None, "{}"),
            (None, IDS, None, None),
        ]:
            with pytest.raises(TypeError):
                module.documents((("first", IDS, None, None), item))
