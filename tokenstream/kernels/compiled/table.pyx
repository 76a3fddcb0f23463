cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.stdio cimport snprintf
from libc.string cimport memcmp, memcpy

from tokenstream.kernels.compiled.arrays cimport Column, at, column, integers, new_integers

import numpy as np

cnp.import_array()

cdef uint32_t crc_steps[16][256]  # what a byte adds to a CRC when so many bytes follow it
cdef uint32_t step
for byte in range(256):
    step = byte
    for bit in range(128):
        step = step >> 1 ^ (0xEDB88320U if step & 1 else 0)
        crc_steps[bit // 8][byte] = step

WALKED = (
    "block_samples", "block_plain_size", "sample_members", "member_extension", "member_offset",
    "member_size", "member_arrays", "array_kind", "array_offset", "array_shape",
)
cdef enum:
    SAMPLES, PLAIN_SIZE, MEMBERS, EXTENSION, OFFSET, SIZE, ARRAYS, KIND, INNER_OFFSET, SHAPE


def read_columns(bytes data not None):
    cdef const uint8_t* file = data
    cdef int64_t end = len(data) - 22, room = len(data), entry, local, start, size, skip, name_size
    cdef cnp.npy_intp length
    if end < 0 or _number(file + end, 4) != 0x06054B50:
        raise ValueError("it has no directory")
    cdef int64_t count = _number(file + end + 10, 2), place = _number(file + end + 16, 4)
    cdef cnp.ndarray values, notes = new_integers(5 * count)
    cdef int64_t* note = integers(notes, 5 * count)
    columns, alive = {}, []
    for entry in range(count):
        if place + 46 > end or _number(file + place, 4) != 0x02014B50:
            raise ValueError("its directory has the wrong size")
        size, name_size = _number(file + place + 24, 4), _number(file + place + 28, 2)
        local, room = _number(file + place + 42, 4), room - size
        if (
            max(local + 30, place + 46) + name_size > end
            or _number(file + local + 26, 2) != name_size
            or memcmp(file + local + 30, file + place + 46, name_size)
            or (start := local + 30 + name_size + _number(file + local + 28, 2)) + size > end
            or room < 0 or _number(file + place + 10, 2) or _number(file + place + 20, 4) != size
        ):
            raise ValueError("its directory does not match its entries")
        note[0], note[1], note[2], note[3] = start, size, _number(file + place + 16, 4), 0
        if skip := _header_size(file + start, size):
            length = (size - skip) // (file[start + 23] - 48)
            kind = (cnp.NPY_UINT8, cnp.NPY_UINT16, cnp.NPY_UINT32, 0, cnp.NPY_UINT64)
            values = cnp.PyArray_EMPTY(1, &length, kind[(file[start + 23] - 48) // 2], 0)
            cnp.PyArray_CLEARFLAGS(values, cnp.NPY_ARRAY_WRITEABLE)
            note[3], note[4] = <size_t>cnp.PyArray_DATA(values), skip
            name = file[place + 46 : place + 46 + name_size].decode("latin-1")
            columns[name.removesuffix(".npy")] = values
            alive.append(values)  # A later entry may have the same name.
        place += 46 + name_size + _number(file + place + 30, 2) + _number(file + place + 32, 2)
        note += 5
    if place != end or _number(file + end + 16, 4) + _number(file + end + 12, 4) != end:
        raise ValueError("its directory has the wrong size")
    with nogil:
        for entry in range(count):
            note -= 5
            if _crc(file + note[0], note[1]) != note[2]:
                raise ValueError("an array fails its CRC")
            if note[3]:
                memcpy(<void*><size_t>note[3], file + note[0] + note[4], note[1] - note[4])
    return columns


def check_columns(columns, uint64_t extensions, kinds):
    return _walk(columns, extensions, kinds, -1, 0, 0, NULL)


def find_arrays(columns, uint64_t extensions, kinds, int64_t field, int64_t count, int64_t axes):
    cdef int64_t* found[5]
    arrays = [np.empty(shape, np.int64) for shape in (count, count, count, count, (count, axes))]
    for number in range(5):
        found[number] = integers(arrays[number], arrays[number].size)
    _walk(columns, extensions, kinds, field, count, axes, found)
    return tuple(arrays)


cdef _walk(
    columns, int64_t extensions, kinds, int64_t field, int64_t wanted, int64_t axes, int64_t** found
):
    cdef Column[10] stored
    cdef int64_t* c[10]
    cdef int64_t[10] sizes
    cdef int64_t number, kind_count = len(kinds), block, sample = 0, member = 0, array = 0, axis = 0
    cdef int64_t last_sample, last_member, last_array, back, values, count = 0, seen = 0
    cdef double extent = 1, empty_rows = 0
    cdef const int64_t* described = integers(kinds, 3 * kind_count)
    cdef const int64_t* kind
    cdef bint may_be_plain
    alive = [columns[name] for name in WALKED]
    for number in range(10):
        stored[number] = column(alive[number])
        sizes[number] = stored[number].size
    for number in range(kind_count):
        kind = described + 3 * number
        if not (0 <= kind[0] < kind_count and 0 < kind[1] <= 64 and 0 <= kind[2] <= 64):
            raise ValueError("a kind of array is malformed")
    if not (
        0 < sizes[SAMPLES] == sizes[PLAIN_SIZE] and sizes[KIND] == sizes[INNER_OFFSET]
        and sizes[EXTENSION] == sizes[OFFSET] == sizes[SIZE] == sizes[ARRAYS]
    ):
        raise ValueError("its columns' lengths differ")
    cdef cnp.ndarray wide = new_integers(sum([len(each) for each in alive]))
    cdef cnp.ndarray sums = np.zeros((kind_count, 3), np.int64)  # The third is the last sample + 1.
    cdef int64_t* totals = integers(sums, 3 * kind_count)
    cdef int64_t* total
    c[0] = integers(wide, len(wide))
    with nogil:
        for number in range(10):
            c[number] = c[number - 1] + sizes[number - 1] if number else c[0]
            seen |= _widen(stored[number], c[number])
        if seen >> 48:  # So no sum of two wraps around.
            raise ValueError("a column has an impossible number")
        may_be_plain = (
            field < 0 and kind_count == 1 and described[1] == 1 and not seen >> 32
            and sizes[MEMBERS] == sizes[SIZE] == sizes[KIND] == sizes[SHAPE] < 1 << 20
        )
        for block in range(sizes[SAMPLES]):
            last_sample = _end(sample, c[SAMPLES][block], 1, sizes[MEMBERS])
            if may_be_plain and sample == member == array == axis:
                values = _plain_values(c, block, sample, last_sample, extensions, described[2])
                if values >= 0:
                    totals[0], totals[1] = totals[0] + last_sample - sample, totals[1] + values
                    sample = member = array = axis = last_sample
            while sample < last_sample:
                last_member = _end(member, c[MEMBERS][sample], 1, sizes[SIZE])
                sample += 1
                while member < last_member:
                    if c[EXTENSION][member] >= extensions:
                        raise ValueError("a member has an unknown extension")
                    if c[OFFSET][member] + c[SIZE][member] > c[PLAIN_SIZE][block]:
                        raise ValueError("a member lies outside its block")
                    last_array = _end(array, c[ARRAYS][member], 0, sizes[KIND])
                    while array < last_array:
                        if c[KIND][array] >= kind_count:
                            raise ValueError("an array is of an unknown kind")
                        kind = described + 3 * c[KIND][array]
                        axis = _end(axis, kind[1], 1, sizes[SHAPE])
                        values, total = c[SHAPE][axis - 1], totals + 3 * kind[0]
                        for back in range(2, kind[1] + 1):
                            extent = max(values, 1) if back == 2 else extent
                            extent *= max(c[SHAPE][axis - back], 1)
                            if extent >= 1LL << 48:
                                raise ValueError("an array has an impossible shape")
                            values *= c[SHAPE][axis - back]
                        if values * kind[2] + c[INNER_OFFSET][array] > c[SIZE][member]:
                            raise ValueError("an array lies outside its member")
                        if not values:
                            empty_rows += c[SHAPE][axis - kind[1]]
                        if total[2] != sample:
                            total[0], total[1], total[2] = total[0] + 1, total[1] + values, sample
                            if total[1] >> 53:
                                raise ValueError("a field has an impossible number of values")
                            if kind[0] == field:
                                if count == wanted or kind[1] > axes:
                                    raise ValueError("the field has other arrays")
                                found[0][count], found[1][count] = sample - 1, member
                                found[2][count] = c[KIND][array]
                                found[3][count] = c[OFFSET][member] + c[INNER_OFFSET][array]
                                count += 1
                                for back in range(1, axes + 1):
                                    values = c[SHAPE][axis - back] if back <= kind[1] else 1
                                    found[4][count * axes - back] = values
                        array += 1
                    member += 1
    if (sample, member, array, axis) != (sizes[MEMBERS], sizes[SIZE], sizes[KIND], sizes[SHAPE]):
        raise ValueError("its counts do not add up")
    if count != wanted:
        raise ValueError("the field has other arrays")
    return sums[:, :2].tolist(), empty_rows


cdef int64_t _plain_values(
    int64_t** c, int64_t block, int64_t first, int64_t last, int64_t extensions, int64_t width
) noexcept nogil:
    """A short cut for a sound block of one flat array in each sample. Negative for any other."""
    cdef int64_t n, values = 0, spare = 0, room = c[PLAIN_SIZE][block]
    for n in range(first, last):
        spare |= -((c[MEMBERS][n] ^ 1) | (c[ARRAYS][n] ^ 1) | c[KIND][n])
        spare |= (extensions - 1 - c[EXTENSION][n]) | (room - c[OFFSET][n] - c[SIZE][n])
        spare |= c[SIZE][n] - c[INNER_OFFSET][n] - c[SHAPE][n] * width
        values += c[SHAPE][n]
    return values if spare >= 0 else -1


cdef inline int64_t _widen(Column values, int64_t* out) noexcept nogil:
    cdef int64_t index, seen = 0
    for index in range(values.size):
        out[index] = at(&values, index)
        seen |= out[index]
    return seen


cdef inline int64_t _end(int64_t start, int64_t count, int least, int64_t size) except -1 nogil:
    if not least <= count <= size - start:
        raise ValueError("its counts do not add up")
    return start + count


cdef inline int64_t _number(const uint8_t* place, int size) noexcept nogil:
    cdef int64_t value = 0
    memcpy(&value, place, size)
    return value


cdef int64_t _header_size(const uint8_t* npy, int64_t size) noexcept:
    """0 unless it is an npy of unsigned numbers with one axis."""
    cdef char[128] text
    cdef int width = npy[23] - 48 if size >= 128 else 0, used
    if width not in (1, 2, 4, 8) or size % width or memcmp(npy, b"\x93NUMPY\1\0v\0", 10):
        return 0
    used = snprintf(
        text, 128, "{'descr': '%cu%d', 'fortran_order': False, 'shape': (%lld,), }",
        c'|' if width == 1 else c'<', width, <long long>(size - 128) // width,
    )
    for place in range(used, 118):
        text[place] = c' ' if place < 117 else c'\n'
    return 0 if memcmp(npy + 10, text, 118) else 128


cdef uint32_t _crc(const uint8_t* data, int64_t size) noexcept nogil:
    cdef uint32_t crc = 0xFFFFFFFFU, before
    cdef int64_t place, k
    for place in range(0, size - 15, 16):
        before, crc = crc, 0
        for k in range(4, 16):
            crc ^= crc_steps[15 - k][data[place + k]]
        for k in range(4):
            crc ^= crc_steps[15 - k][data[place + k] ^ (before >> 8 * k & 255)]
    for place in range(size - size % 16, size):
        crc = crc >> 8 ^ crc_steps[0][(crc ^ data[place]) & 255]
    return ~crc
