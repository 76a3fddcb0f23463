cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.stdlib cimport calloc, free, qsort

from tokenstream.kernels.compiled.arrays cimport Column, at, column, integers, new_integers

cnp.import_array()


def count_rows(stretches, first_stretch, int64_t seq_len):
    cdef Py_ssize_t windows = len(first_stretch) - 1, window, number, item
    cdef const int64_t* first = integers(first_stretch, windows + 1)
    cdef cnp.ndarray rows = new_integers(windows), tokens = new_integers(windows)
    cdef int64_t* rows_of = integers(rows, windows)
    cdef int64_t* tokens_of = integers(tokens, windows)
    cdef int64_t length, longest, count, full
    cdef int64_t* counts
    cdef const Column* own = _columns(alive := list(stretches), seq_len)
    for window in range(windows):
        if not 0 <= first[window] <= first[window + 1] < len(alive):
            raise ValueError("a window lies outside the stretches")
    with nogil:
        for window in range(windows):
            longest = count = full = tokens_of[window] = 0
            for number in range(first[window], first[window + 1]):
                tokens_of[window] += _total(own[number], &longest)
                count += own[number].size
            counts = _zeros(2 * (longest := min(longest, seq_len)) + 3 * count + 2)
            for number in range(first[window], first[window + 1]):
                for item in range(own[number].size):
                    if (length := at(&own[number], item)) >= seq_len:
                        full, length = full + length // seq_len, length % seq_len
                    counts[length] += 1
            rows_of[window] = full + _fit(counts, longest, count, seq_len, NULL)
            free(counts)
    return rows, tokens


def split(stretches, first_document, int64_t seq_len):
    cdef Py_ssize_t size = len(stretches), number, item, count = 0
    cdef const int64_t* first = integers(first_document, size)
    cdef const Column* own = _columns(alive := list(stretches), seq_len)
    cdef int64_t start, length, longest = 0, most = 0
    cdef int64_t* out[3]
    for number in range(size):
        most += own[number].size + _total(own[number], &longest) // seq_len
    pieces = _three(most, out)
    with nogil:
        for number in range(size):
            for item in range(own[number].size):
                start, length = 0, at(&own[number], item)
                while start < length:
                    out[0][count], out[1][count] = first[number] + item, start
                    out[2][count] = min(length - start, seq_len)
                    start, count = start + out[2][count], count + 1
    return tuple([each[:count] for each in pieces])


def pack(pieces, order, keys, int64_t seq_len):
    cdef Py_ssize_t count = len(order), item, row, rows, size = 0, number
    cdef const int64_t* taken = integers(order, count)
    cdef const int64_t* key = NULL if keys is None else integers(keys, count)
    cdef const int64_t* given[3]
    cdef int64_t* out[3]
    cdef int64_t longest = 0, limit = min(seq_len, 1LL << 40)
    document, start, length = pieces
    for number in range(3):
        given[number] = integers((document, start, length)[number], count)
    packed = _three(2 * count, out)
    with nogil:
        for item in range(count):
            if not 0 <= taken[item] < count or not 0 < given[2][taken[item]] <= limit:
                raise ValueError("a piece is missing, or fits no row")
            longest = max(longest, given[2][taken[item]])
        counts = _zeros(2 * longest + 8 * count + 2)
        room, placed = counts + 2 * longest + 2, counts + 2 * longest + 2 + 3 * count
        row_of, ranks, place = placed + count, placed + 2 * count, placed + 4 * count
        for item in range(count):
            counts[given[2][taken[item]]] += 1
        rows = _fit(counts, longest, count, seq_len, placed)
        for item in range(longest, -1, -1):  # Each length's first place among the sorted pieces.
            counts[item], size = size, size + counts[item]
        for item in range(count):
            row = row_of[item] = placed[counts[given[2][taken[item]]]]
            counts[given[2][taken[item]]] += 1
            ranks[2 * row], ranks[2 * row + 1] = ~(key[row] if key else item), row
            place[row] += 1
        qsort(ranks, rows, 2 * sizeof(int64_t), _larger_first)
        size = 0
        for number in range(rows):
            row = ranks[2 * number + 1]
            place[row], size = size, size + place[row]
            if room[row]:
                out[0][size], out[1][size], out[2][size] = -1, 0, room[row]
                size += 1
        for item in range(count):
            for number in range(3):
                out[number][place[row_of[item]]] = given[number][taken[item]]
            place[row_of[item]] += 1
        free(counts)
    return tuple([each[:size] for each in packed])


cdef int64_t _fit(
    int64_t* counts, int64_t longest, int64_t most, int64_t seq_len, int64_t* placed
) noexcept nogil:
    """`counts` has the pieces of each length, and then zeros: longest + 1 + 3 * most of them.

    The rows that have room for the present length are on a stack, with the fullest on top. The
    others wait in a list for each room. Lengths only fall, so those that join are the fullest.
    """
    cdef int64_t* waiting = counts + longest + 1  # Rows are counted from 1 in these lists.
    cdef int64_t* room = waiting + longest + 1
    cdef int64_t* following = room + most
    cdef int64_t* stack = following + most
    cdef int64_t length, row, before, top = 0, rows = 0
    for length in range(longest, 0, -1):
        row, before = waiting[length], top
        while row:
            stack[top], top, row = row - 1, top + 1, following[row - 1]
        if placed and top - before > 1:
            qsort(stack + before, top - before, sizeof(int64_t), _larger_first)
        for _ in range(counts[length]):
            if not top:
                stack[0], room[rows], top, rows = rows, seq_len, 1, rows + 1
            row = stack[top - 1]
            room[row] -= length
            if placed:
                placed[0], placed = row, placed + 1
            if room[row] < length:
                following[row], waiting[room[row]], top = waiting[room[row]], row + 1, top - 1
    return rows


cdef int _larger_first(const void* a, const void* b) noexcept nogil:
    return ((<int64_t*>a)[0] < (<int64_t*>b)[0]) - ((<int64_t*>a)[0] > (<int64_t*>b)[0])


cdef inline int64_t _total(Column lengths, int64_t* longest) except -1 nogil:
    cdef int64_t item, total = 0, most = longest[0]
    for item in range(lengths.size):
        if at(&lengths, item) >> 40:
            raise ValueError("a length is impossible")
        total, most = total + at(&lengths, item), max(most, at(&lengths, item))
    longest[0] = most
    return total


cdef int64_t* _zeros(int64_t size) except NULL nogil:
    cdef int64_t* values = <int64_t*>calloc(size, sizeof(int64_t))
    if not values:
        with gil:
            raise MemoryError()
    return values


cdef const Column* _columns(list alive, int64_t seq_len) except NULL:
    """Those of the arrays in `alive`, to which it adds the memory that holds them."""
    if seq_len < 1:
        raise ValueError("rows must have a length")
    cdef cnp.ndarray memory = new_integers(len(alive) * sizeof(Column) // 8)
    cdef Column* columns = <Column*>cnp.PyArray_DATA(memory)
    for number in range(len(alive)):
        columns[number] = column(alive[number])
    alive.append(memory)
    return columns


cdef list _three(int64_t size, int64_t** values):
    arrays = [new_integers(size) for _ in range(3)]
    for number in range(3):
        values[number] = integers(arrays[number], size)
    return arrays
