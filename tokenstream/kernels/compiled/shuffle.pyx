cimport numpy as cnp
from libc.stdint cimport int64_t, uint64_t

from tokenstream.kernels.compiled.arrays cimport integers, new_integers

cnp.import_array()

cdef enum:
    WORTH_THE_GIL = 4096  # Fewer items take less time than handing it over and getting it back.


def random_keys(Py_ssize_t count, uint64_t seed):
    cdef cnp.ndarray keys = new_integers(count)
    cdef uint64_t* out = <uint64_t*>integers(keys, count)
    cdef Py_ssize_t item
    for item in range(count):
        out[item] = _key(seed, item)
    return keys.view("u8")


def permutation(Py_ssize_t count, uint64_t seed):
    cdef cnp.ndarray order = new_integers(count), scratch = new_integers(2 * count + 1)
    cdef int64_t* out = integers(order, count)
    cdef int64_t* room = integers(scratch, 2 * count + 1)
    _permute_soon(count, seed, out, room)
    return order


def shuffle_stretch(cnp.ndarray lengths, int64_t start, int64_t stop, uint64_t seed):
    cdef Py_ssize_t document, first = 0, count = 0, total = len(lengths), piece = 0, place
    cdef const int64_t* length = integers(lengths, total)
    cdef int64_t at = 0, origin = 0, end = 0
    cdef uint64_t bits = 0
    for document in range(total):
        bits |= length[document]
    for document in range(0 if bits >> 48 else total):
        if at <= start:
            first, origin, count = document, at, 0
        count += length[document] > 0
        end = at = at + length[document]
        if at >= stop or at >> 62:
            break
    if not 0 <= start < stop <= end:
        raise ValueError("the stretch lies outside the documents")

    cdef cnp.ndarray pieces = new_integers(3 * count), scratch = new_integers(4 * count + 1)
    cdef int64_t* out = integers(pieces, 3 * count)
    cdef int64_t* order = integers(scratch, 4 * count + 1)
    cdef int64_t* place_of = order + count
    cdef Py_ssize_t low = origin < start, free = max(0, count - low - (end > stop))
    _permute_soon(free, seed, order, order + 2 * count)
    place_of[0], place_of[count - 1] = 0, count - 1
    for place in range(free):
        place_of[low + order[place]] = low + place
    document, at = first, origin
    while piece < count:
        if length[document]:
            place, piece = place_of[piece], piece + 1
            out[place], out[count + place] = document, max(start - at, 0)
            out[2 * count + place] = min(at + length[document], stop) - max(at, start)
        document, at = document + 1, at + length[document]
    return pieces[:count], pieces[count : 2 * count], pieces[2 * count :]


cdef inline uint64_t _key(uint64_t seed, uint64_t item) noexcept nogil:
    cdef uint64_t key = (item + 1) * 0x9E3779B97F4A7C15ULL + seed
    key = (key ^ (key >> 30)) * 0xBF58476D1CE4E5B9ULL
    key = (key ^ (key >> 27)) * 0x94D049BB133111EBULL
    return key ^ (key >> 31)


cdef void _permute_soon(Py_ssize_t count, uint64_t seed, int64_t* order, int64_t* room) noexcept:
    if count < WORTH_THE_GIL:
        _permute(count, seed, order, room)
    else:
        with nogil:
            _permute(count, seed, order, room)


cdef void _permute(Py_ssize_t count, uint64_t seed, int64_t* order, int64_t* room) noexcept nogil:
    """`room` holds 2 * count + 1. Keys are spread evenly, so buckets leave little to sort."""
    cdef uint64_t* keys = <uint64_t*>room
    cdef int64_t* bucket_start = room + count
    cdef uint64_t key, buckets = min(<uint64_t>count, 1ULL << 32)
    cdef Py_ssize_t item, place
    for place in range(count + 1):
        bucket_start[place] = 0
    for item in range(count):
        bucket_start[((_key(seed, item) >> 32) * buckets >> 32) + 1] += 1
    for place in range(count):
        bucket_start[place + 1] += bucket_start[place]
    for item in range(count):
        key = _key(seed, item)
        place = bucket_start[(key >> 32) * buckets >> 32]
        bucket_start[(key >> 32) * buckets >> 32] += 1
        keys[place], order[place] = key, item
    for place in range(1, count):
        key, item = keys[place], order[place]
        while place and keys[place - 1] > key:
            keys[place], order[place] = keys[place - 1], order[place - 1]
            place -= 1
        keys[place], order[place] = key, item
