cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.unicode cimport PyUnicode_AsUTF8AndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from tokenstream.kernels.compiled.arrays cimport integers, new_integers

cnp.import_array()

cdef struct Span:  # It points into an object that a tuple keeps alive.
    const char* data
    int64_t size

cdef struct Member:
    Span head
    int64_t is_name, pieces

cdef uint32_t CRC_TABLES[16][256]
_fill_crc_tables()


def narrowed(values, int most_bits):
    if not (cnp.PyArray_CheckExact(values) and cnp.PyArray_ISINTEGER(values)):
        return None
    if not cnp.PyArray_ISCARRAY_RO(values):
        values = cnp.PyArray_FROM_OF(values, cnp.NPY_ARRAY_IN_ARRAY | cnp.NPY_ARRAY_NOTSWAPPED)
    cdef Span span = _span(values)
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


def npz_size(tuple pieces not None):
    return _read(pieces, NULL)


def npz(tuple pieces not None):
    cdef Py_ssize_t count = len(pieces)
    room = new_integers(2 * count)
    cdef Span* spans = <Span*>integers(room, 2 * count)
    data = PyBytes_FromStringAndSize(NULL, _read(pieces, spans))
    cdef char* out = data
    with nogil:
        _put_npz(out, spans, count)
    return data


def npz_members(tuple heads not None, tuple files not None):
    cdef Py_ssize_t count = len(files), total = 0, member, piece, axis
    cdef tuple pieces
    if len(heads) != count:
        raise ValueError("the arrays' lengths do not match")
    for pieces in files:
        total += 2 * len(pieces) + 4
    offsets, sizes, arrays = [new_integers(count) for _ in range(3)]
    room = new_integers(total)
    cdef int64_t* offset = integers(offsets, count)
    cdef int64_t* size = integers(sizes, count)
    cdef int64_t* array_count = integers(arrays, count)
    cdef Member* members = <Member*>integers(room, total)
    cdef Span* spans = <Span*>(members + count)
    cdef int64_t end = 0, at, payload = 0
    cdef list array_offsets = [], shapes = []
    for member in range(count):
        head, pieces = heads[member], files[member]
        size[member], is_name = _read(pieces, spans), isinstance(head, str)
        members[member].head = _name(head, size[member]) if is_name else _span(head)
        members[member].is_name, members[member].pieces = is_name, len(pieces)
        offset[member] = end + (512 if is_name else members[member].head.size)
        end, at, array_count[member] = offset[member] + size[member] + (-size[member] & 511), 0, 0
        for piece in range(len(pieces)):
            if piece % 3 == 2 and cnp.PyArray_Check(pieces[piece]):
                array_offsets.append(at)
                array_count[member], payload = array_count[member] + 1, payload + spans.size
                for axis in range(cnp.PyArray_NDIM(pieces[piece])):
                    shapes.append(cnp.PyArray_DIM(pieces[piece], axis))
            at, spans = at + spans.size + (0 if piece % 3 else 30), spans + 1
    data, spans = PyBytes_FromStringAndSize(NULL, end), <Span*>(members + count)
    cdef char* out = data
    with nogil:
        for member in range(count):
            if members.is_name:
                out = _put_tar_header(out, members.head, size[member])
            else:
                out = _put(out, members.head)
            out = _put_zeros(_put_npz(out, spans, members.pieces), -size[member] & 511)
            spans, members = spans + members.pieces, members + 1
    columns = {"member_offset": offsets, "member_size": sizes, "member_arrays": arrays}
    columns.update(array_offset=_as_array(array_offsets), array_shape=_as_array(shapes))
    return data, columns, payload


cdef _as_array(list numbers):
    array = new_integers(len(numbers))
    cdef int64_t* out = integers(array, len(numbers))
    for place in range(len(numbers)):
        out[place] = numbers[place]
    return array


cdef Span _span(item) except *:
    if isinstance(item, bytes):
        return Span(<bytes>item, len(<bytes>item))
    is_numbers = cnp.PyArray_Check(item) and cnp.PyArray_ISNUMBER(item)
    if not is_numbers or not cnp.PyArray_IS_C_CONTIGUOUS(item):
        raise TypeError("a piece must be bytes, or an array of numbers in C order")
    return Span(<const char*>cnp.PyArray_DATA(item), cnp.PyArray_NBYTES(item))


cdef Span _name(str name, int64_t size) except *:
    cdef Py_ssize_t length
    cdef const char* text = PyUnicode_AsUTF8AndSize(name, &length)
    if length != len(name) or length > 100 or not 0 <= size < 1LL << 33:
        raise ValueError("the name or the size does not fit a ustar header")
    return Span(text, length)


cdef int64_t _read(tuple pieces, Span* spans) except -1:
    """The size of their npz. Unless `spans` is NULL, it has room for them all."""
    cdef int64_t size = 22, piece
    if len(pieces) % 3:
        raise ValueError("an npz needs three pieces for each file")
    for piece in range(len(pieces)):
        span = _span(pieces[piece])
        if not piece % 3 and span.size > 0xFFFF:
            raise ValueError("An array's name is too long for an npz. Shorten it.")
        size = min(size + (span.size if piece % 3 else 76 + 2 * span.size), 1LL << 32)
        if spans:
            spans[piece] = span
    if size >= 0xFFFFFFFFLL or len(pieces) > 3 * 0xFFFF:
        raise ValueError("One npz holds less than 4 GiB, in 65,535 arrays. Split the sample.")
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


cdef char* _put_npz(char* start, const Span* spans, Py_ssize_t pieces) noexcept nogil:
    cdef char* out = start
    cdef int64_t size, file, at = 0, count = pieces // 3
    cdef Span name, header, values
    for file in range(count):
        name, header, values = spans[3 * file], spans[3 * file + 1], spans[3 * file + 2]
        out = _put(out, Span(b"PK\3\4\x14\0\0\x08\0\0\0\0\x21\0", 14))
        out = _put_number(out, ~_crc(_crc(0xFFFFFFFFU, header), values), 4)
        size = header.size + values.size
        out = _put_number(_put_number(_put_number(out, size, 4), size, 4), name.size, 4)
        out = _put(_put(_put(out, name), header), values)
    for file in range(count):  # The directory repeats 26 bytes of each file's own record.
        name, header, values = spans[3 * file], spans[3 * file + 1], spans[3 * file + 2]
        out = _put(_put(out, Span(b"PK\1\2\x14\0", 6)), Span(start + at + 4, 26))
        out = _put(_put_number(_put_zeros(out, 10), at, 4), name)
        at += 30 + name.size + header.size + values.size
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


cdef uint32_t _crc(uint32_t crc, Span span) noexcept nogil:
    """CRC-32, sixteen bytes at a step."""
    cdef const uint8_t* data = <const uint8_t*>span.data
    cdef uint32_t following
    cdef int64_t at
    for _ in range(span.size >> 4):
        following = 0
        for at in range(15, 3, -1):
            following ^= CRC_TABLES[15 - at][data[at]]
        for at in range(4):
            following ^= CRC_TABLES[15 - at][data[at] ^ <uint8_t>(crc >> 8 * at)]
        crc, data = following, data + 16
    for at in range(span.size & 15):
        crc = CRC_TABLES[0][data[at] ^ <uint8_t>crc] ^ crc >> 8
    return crc


cdef void _fill_crc_tables() noexcept:
    cdef uint32_t crc
    cdef int byte, table
    for byte in range(256):
        crc = byte
        for table in range(16):
            for _ in range(8):
                crc = crc >> 1 ^ (0xEDB88320U if crc & 1 else 0)
            CRC_TABLES[table][byte] = crc
