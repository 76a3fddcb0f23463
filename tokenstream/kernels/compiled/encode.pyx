cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.tuple cimport PyTuple_GET_SIZE
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from tokenstream.kernels.compiled.arrays cimport integers, new_integers

cnp.import_array()

cdef extern from "numpy/arrayobject.h":
    const char NPY_NATBYTE

cdef struct Span:  # It points into an object that a tuple keeps alive.
    const char* data
    cnp.npy_intp size

cdef struct File:  # Unless `axes` is 0, an npy header of `header_size` goes before the values.
    Span name, values
    const cnp.npy_intp* shape
    int64_t axes, width, header_size

cdef struct Document:
    Span head
    int64_t is_name, size, file_count
    File files[3]

cdef uint32_t CRC_TABLES[16][256]
_fill_crc_tables()


def narrowed(values, int most_bits):
    if not (cnp.PyArray_CheckExact(values) and cnp.PyArray_ISINTEGER(values)):
        return None
    if not cnp.PyArray_ISCARRAY_RO(values):
        values = cnp.PyArray_FROM_OF(values, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_NOTSWAPPED)
    cdef Span span = Span(<char*>cnp.PyArray_DATA(values), cnp.PyArray_NBYTES(values))
    cdef int width = 8 * cnp.PyArray_ITEMSIZE(values), axes = cnp.PyArray_NDIM(values)
    cdef uint64_t joined
    with nogil:
        joined = _or_of_all(span, width)
    if not axes or joined >> max(0, min(most_bits, 32, width - cnp.PyArray_ISSIGNED(values))):
        return None
    kind = cnp.NPY_UINT32 if joined >> 16 else cnp.NPY_UINT16 if joined >> 8 else cnp.NPY_UINT8
    cdef cnp.ndarray copy = cnp.PyArray_EMPTY(axes, cnp.PyArray_DIMS(values), kind, 0)
    if cnp.PyArray_NBYTES(copy) == span.size:
        _put(<char*>cnp.PyArray_DATA(copy), span)
    else:
        cnp.PyArray_CopyInto(copy, values)
    return copy


def tar_header(str name not None, int64_t size):
    header = PyBytes_FromStringAndSize(NULL, 512)
    _put_tar_header(header, _name(name, size), size)
    return header


def archive(tuple names not None, tuple contents not None):
    cdef Py_ssize_t count = len(names), number
    if len(contents) != count:
        raise ValueError("the arrays' lengths do not match")
    room = new_integers(count * sizeof(File) // 8)
    cdef File* files = <File*>integers(room, len(room))
    for number in range(count):
        files[number].name, files[number].values = _span(names[number]), _span(contents[number])
        files[number].axes = files[number].header_size = 0
    data = PyBytes_FromStringAndSize(NULL, _zip_size(files, count))
    cdef char* out = data
    with nogil:
        _put_zip(out, files, count)
    return data


def document_size(tokens, mask, meta):
    cdef Document document
    return _read(&document, tokens, mask, meta)


def documents(tuple items not None):
    cdef Py_ssize_t count = len(items), number, field, axis
    cdef int64_t end = 0, at, listed = 0, axes = 0, payload = 0
    room, members = new_integers(count * sizeof(Document) // 8), new_integers(3 * count)
    cdef Document* found = <Document*>integers(room, len(room))
    cdef Document* one = found
    cdef int64_t* member = integers(members, 3 * count)
    for item in items:
        if not isinstance(item, tuple) or PyTuple_GET_SIZE(item) < 4:
            raise TypeError("a document must be a tuple of its head, tokens, mask and meta")
        head, mask = (<tuple>item)[0], (<tuple>item)[2]
        one.size = _read(one, (<tuple>item)[1], mask, (<tuple>item)[3])
        one.is_name = isinstance(head, str)
        one.head = _name(head, one.size) if one.is_name else _span(head)
        member[0], member[1] = end + (512 if one.is_name else one.head.size), one.size
        member[2], end = 1 + (mask is not None), member[0] + one.size + (-one.size & 511)
        listed += member[2]
        axes += one.files[0].axes + (0 if mask is None else one.files[1].axes)
        one, member = one + 1, member + 3
    data = PyBytes_FromStringAndSize(NULL, end)
    arrays, shapes = new_integers(2 * listed), new_integers(axes)
    cdef int64_t* array = integers(arrays, 2 * listed)
    cdef int64_t* shape = integers(shapes, axes)
    cdef char* out = data
    cdef File* file
    member -= 3 * count
    with nogil:
        for number in range(count):
            one, at = found + number, 0
            out = _put_tar_header(out, one.head, one.size) if one.is_name else _put(out, one.head)
            out = _put_zeros(_put_zip(out, one.files, one.file_count), -one.size & 511)
            for field in range(member[3 * number + 2]):
                file = one.files + field
                at += 30 + file.name.size + file.header_size
                array[0], array[1] = at, file.axes << 8 | file.width << 4 | field
                for axis in range(file.axes):
                    shape[0], shape = file.shape[axis], shape + 1
                at, array = at + file.values.size, array + 2
                payload += file.values.size
    return data, members.reshape(count, 3), arrays.reshape(listed, 2), shapes, payload


cdef int64_t _read(Document* document, tokens, mask, meta) except -1:
    """The size of its npz."""
    cdef File* file = _read_array(document.files, Span(b"tokens.npy", 10), tokens)
    if mask is not None:
        file = _read_array(file, Span(b"loss_mask.npy", 13), mask)
    if meta is not None:
        file.name, file.values, file.shape = Span(b"_meta.npy", 9), _span(meta), &file.values.size
        file.axes, file.width, file.header_size = 1, 1, 128
        file += 1
    document.file_count = file - document.files
    return _zip_size(document.files, document.file_count)


cdef File* _read_array(File* file, Span name, array) except NULL:
    cdef char header[2048]  # NumPy allows 64 axes.
    is_unsigned = cnp.PyArray_Check(array) and cnp.PyArray_ISUNSIGNED(array)
    if not is_unsigned or not cnp.PyArray_ISCARRAY_RO(array) or not cnp.PyArray_NDIM(array):
        raise TypeError("a contiguous array of unsigned integers is needed")
    file.name, file.values = name, Span(<char*>cnp.PyArray_DATA(array), cnp.PyArray_NBYTES(array))
    file.shape, file.axes = cnp.PyArray_DIMS(array), cnp.PyArray_NDIM(array)
    file.width = cnp.PyArray_ITEMSIZE(array)
    file.header_size = _put_npy_header(header, file) - header
    return file + 1


cdef inline Span _span(bytes item) except *:
    return Span(item, len(item))


cdef Span _name(str name, int64_t size) except *:
    cdef Py_ssize_t length
    cdef const char* text = PyUnicode_AsUTF8AndSize(name, &length)
    if length != len(name) or length > 100 or not 0 <= size < 1LL << 33:
        raise ValueError("the name or the size does not fit a ustar header")
    return Span(text, length)


cdef int64_t _zip_size(const File* files, Py_ssize_t count) except -1:
    cdef int64_t size = 22
    cdef File file
    for file in files[:count]:
        size += 76 + 2 * file.name.size + file.header_size + file.values.size
        if size >= 0xFFFFFFFFLL:
            raise ValueError("One npz holds less than 4 GiB. Split the sample.")
        if count > 0xFFFF or file.name.size > 0xFFFF:
            raise ValueError("An npz holds at most 65,535 arrays, with names of as many bytes.")
    return size


cdef uint64_t _or_of_all(Span span, int width) noexcept nogil:
    cdef uint64_t joined = 0, word = 0
    cdef int64_t at, bits = 32
    memcpy(&joined, span.data + (span.size & ~7), span.size & 7)
    for at in range(span.size >> 3):
        memcpy(&word, span.data + 8 * at, 8)
        joined |= word
    while bits >= width:
        joined, bits = (joined >> bits) | (joined & ((1ULL << bits) - 1)), bits // 2
    return joined


cdef char* _put_tar_header(char* out, Span name, int64_t size) noexcept nogil:
    cdef uint32_t total = 0
    cdef int at
    _put(<char*>memset(out, 0, 512), name)
    memcpy(out + 100, b"0000644\x000000000\x000000000\x00", 24)
    memcpy(out + 136, b"00000000000\x00        0", 21)
    memcpy(out + 257, b"ustar\x0000", 8)
    for at in range(11):
        out[134 - at] = c"0" + (size >> 3 * at & 7)
    for at in range(272):
        total += <uint8_t>out[at]
    for at in range(6):
        out[153 - at] = c"0" + (total >> 3 * at & 7)
    out[154] = 0
    return out + 512


cdef char* _put_npy_header(char* start, const File* file) noexcept nogil:
    cdef char* out = _put(start, Span(b"\x93NUMPY\1\0..{'descr': '|u1', ", 27))
    cdef int64_t axis, spaces
    start[21], start[23] = NPY_NATBYTE if file.width > 1 else c"|", c"0" + file.width
    out = _put(out, Span(b"'fortran_order': False, 'shape': (", 34))
    for axis in range(file.axes):
        out = _put(_put_decimal(out, file.shape[axis]), Span(b", ", 2))
    out = _put(out - min(file.axes, 2), Span(b"), }", 4))
    spaces = (start - out - 1) & 63
    out = _put(<char*>memset(out, c" ", spaces) + spaces, Span(b"\n", 1))
    _put_number(start + 8, out - start - 10, 2)
    return out


cdef char* _put_zip(char* start, const File* files, Py_ssize_t count) noexcept nogil:
    cdef char* out = start
    cdef char* crc
    cdef int64_t size, at = 0
    cdef File file
    for file in files[:count]:
        crc = _put(out, Span(b"PK\3\4\x14\0\0\x08\0\0\0\0\x21\0", 14))
        size = file.header_size + file.values.size
        out = _put_number(_put_number(_put_number(crc + 4, size, 4), size, 4), file.name.size, 4)
        out = _put(out, file.name)
        out = _put(_put_npy_header(out, &file) if file.axes else out, file.values)
        _put_number(crc, _crc(<const uint8_t*>out - size, size), 4)
    for file in files[:count]:  # The directory repeats 26 bytes of each file's own record.
        out = _put(_put(out, Span(b"PK\1\2\x14\0", 6)), Span(start + at + 4, 26))
        out = _put(_put_number(_put_zeros(out, 10), at, 4), file.name)
        at += 30 + file.name.size + file.header_size + file.values.size
    size = out - start - at
    out = _put_number(_put_number(_put(out, Span(b"PK\5\6\0\0\0\0", 8)), count, 2), count, 2)
    return _put_zeros(_put_number(_put_number(out, size, 4), at, 4), 2)


cdef inline char* _put(char* out, Span span) noexcept nogil:
    return <char*>memcpy(out, span.data, span.size) + span.size


cdef inline char* _put_zeros(char* out, int64_t size) noexcept nogil:
    return <char*>memset(out, 0, size) + size


cdef inline char* _put_number(char* out, uint32_t number, int size) noexcept nogil:
    cdef int at
    for at in range(size):
        out[at] = <char>(number >> 8 * at)
    return out + size


cdef char* _put_decimal(char* out, int64_t number) noexcept nogil:
    return _put_number(_put_decimal(out, number // 10) if number > 9 else out, 48 + number % 10, 1)


cdef uint32_t _crc(const uint8_t* data, int64_t size) noexcept nogil:
    """CRC-32, sixteen bytes at a step."""
    cdef uint32_t crc = 0xFFFFFFFFU, following
    cdef int64_t at
    for _ in range(size >> 4):
        following = 0
        for at in range(15, 3, -1):
            following ^= CRC_TABLES[15 - at][data[at]]
        for at in range(4):
            following ^= CRC_TABLES[15 - at][data[at] ^ <uint8_t>(crc >> 8 * at)]
        crc, data = following, data + 16
    for at in range(size & 15):
        crc = CRC_TABLES[0][data[at] ^ <uint8_t>crc] ^ crc >> 8
    return ~crc


cdef void _fill_crc_tables() noexcept:
    cdef uint32_t crc
    cdef int byte, table
    for byte in range(256):
        crc = byte
        for table in range(16):
            for _ in range(8):
                crc = crc >> 1 ^ (0xEDB88320U if crc & 1 else 0)
            CRC_TABLES[table][byte] = crc
