import io
import tarfile
import zipfile

import numpy as np
import pytest

INTEGERS = ["u1", "i1", "<u2", ">i2", "u4", "<i4", ">u4", "i8", ">i8", "u8"]


def random_pieces(random):
    pieces = []
    for number in range(random.integers(4)):
        shape = random.integers(0, 9, random.integers(4))
        values = random.integers(1 << 31, size=shape).astype(random.choice([*INTEGERS, "?", "f4"]))
        if random.random() < 0.3:
            values = random.bytes(random.integers(1100))
        pieces += "é".encode() * number + b".npy", random.bytes(random.integers(40)), values
    return tuple(pieces)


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


def test_npz_files_equal_their_twins_and_zipfile_reads_them(both):
    random = np.random.default_rng(1)
    for _ in range(300):
        pieces = random_pieces(random)
        ours, theirs = (module.npz(pieces) for module in both)
        assert ours == theirs and {module.npz_size(pieces) for module in both} == {len(ours)}
        archive = zipfile.ZipFile(io.BytesIO(ours))
        for name, header, values in zip(pieces[::3], pieces[1::3], pieces[2::3], strict=True):
            values = values if isinstance(values, bytes) else values.tobytes()
            assert archive.read(name.decode()) == header + values


def test_blocks_and_their_columns_equal_their_twins(both):
    random = np.random.default_rng(2)
    for _ in range(200):
        files = tuple(random_pieces(random) for _ in range(random.integers(6)))
        heads = tuple(
            "k" * random.integers(101) if random.random() < 0.7 else random.bytes(700 * n)
            for n in range(len(files))
        )
        ours, theirs = (module.npz_members(heads, files) for module in both)
        assert (ours[0], ours[1].keys(), ours[2]) == (theirs[0], theirs[1].keys(), theirs[2])
        for name, column in ours[1].items():
            np.testing.assert_array_equal(column, theirs[1][name], strict=True)


FILE = b"a", b"", b""
MEGABYTE = bytes(1 << 20)


@pytest.mark.parametrize(
    ("function", "arguments", "error"),
    [
        ("tar_header", ("a" * 101, 0), ValueError),
        ("tar_header", ("é", 0), ValueError),
        ("tar_header", ("a", -1), ValueError),
        ("tar_header", ("a", 8**11), ValueError),
        ("npz_members", (("a" * 101,), (FILE,)), ValueError),
        ("npz_members", (("a", "b"), (FILE,)), ValueError),
        ("npz_members", ((), (FILE,)), ValueError),
        ("npz_members", ((None,), (FILE,)), TypeError),
        ("npz_members", (("a",), (None,)), TypeError),
    ],
)
def test_wrong_heads_are_refused_alike(both, function, arguments, error):
    for module in both:
        with pytest.raises(error):
            getattr(module, function)(*arguments)


def test_wrong_pieces_are_refused_alike(both):
    for pieces, error in [
        (FILE[:2], ValueError),
        ((*FILE, b"b"), ValueError),
        ((bytes(65_536), b"", b""), ValueError),
        (FILE * 65_536, ValueError),
        ((b"a", b"", MEGABYTE) * 4096, ValueError),
        ((b"a", b"", None), TypeError),
        ((b"a", b"", bytearray(2)), TypeError),
        ((b"a", b"", np.zeros(4)[::2]), TypeError),
        ((b"a", b"", np.broadcast_to(0, 1 << 40)), TypeError),
        ((b"a", b"", np.zeros(2, object)), TypeError),
    ]:
        messages = set()
        for module in both:
            for call in (module.npz_size, module.npz):
                with pytest.raises(error) as caught:
                    call(pieces)
                messages.add(str(caught.value))
            with pytest.raises(error):
                module.npz_members(("a", "b"), (FILE, pieces))
        assert len(messages) == 1
