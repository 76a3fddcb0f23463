cimport numpy as cnp
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from tokenstream.kernels.compiled.arrays cimport (
    Column,
    at,
    cells,
    column,
    count_below,
    integers,
    new_integers,
)

cnp.import_array()

cdef int64_t LARGEST = 1LL << 48

cdef enum:
    SIGNED = 16
    NO_ID = -1
    MOST_CODEBOOKS = 1 << 24
    MOVE_COLUMNS = 5

cdef enum Role:
    IDS
    MASK
    BYTES

ctypedef fused Value:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

ctypedef fused Cell:
    uint8_t
    uint16_t
    uint32_t
    uint64_t

cdef struct Job:
    Role role
    int64_t positions  # of the buffer
    int64_t cells  # for each position
    bint is_stacked
    const char* data
    int64_t data_size
    const int64_t* moves
    Py_ssize_t move_count
    int64_t first_document
    Column size, offset, type, codebooks, line
    const int64_t* offsets
    Py_ssize_t offset_count
    int64_t bos_id, eos_id
    int64_t bad, whole, with_bos, with_eos  # what `copy_ids` returns

cdef struct Move:
    int64_t document, low, count, target
    bint has_bos, has_eos
    int64_t size, offset, type, codebooks, line


def group_by_block(cnp.ndarray document, cnp.ndarray start, cnp.ndarray length, block_firsts):
    cdef Py_ssize_t piece, block, pieces = len(document), blocks = len(block_firsts) - 1
    cdef const int64_t* documents = integers(document, pieces)
    cdef const int64_t* starts = integers(start, pieces)
    cdef const int64_t* lengths = integers(length, pieces)
    cdef const int64_t* firsts = integers(block_firsts, max(0, blocks) + 1)
    cdef cnp.ndarray edge_array = new_integers(pieces + 1), bound_array = new_integers(blocks + 2)
    cdef cnp.ndarray move_array = new_integers(pieces * MOVE_COLUMNS), scratch = new_integers(pieces)
    cdef int64_t* edges = integers(edge_array, pieces + 1)
    cdef int64_t* bounds = integers(bound_array, blocks + 2)
    cdef int64_t* moves = integers(move_array, pieces * MOVE_COLUMNS)
    cdef int64_t* block_of = integers(scratch, pieces)
    cdef int64_t* move
    cdef bint is_sound = True
    # It keeps the GIL, since most windows take less time than handing that over.
    # A counting sort. Each count stands two places on, so the sums end up in the right place.
    memset(bounds, 0, (blocks + 2) * sizeof(int64_t))
    edges[0] = 0
    for piece in range(pieces):
        is_sound = 0 <= lengths[piece] < LARGEST - edges[piece]
        if is_sound and documents[piece] >= 0:
            block_of[piece] = block = count_below(firsts, blocks + 1, documents[piece] + 1) - 1
            is_sound = 0 <= block < blocks
            if is_sound:
                bounds[block + 2] += 1
        if not is_sound:
            break
        edges[piece + 1] = edges[piece] + lengths[piece]
    for block in range(blocks):
        bounds[block + 2] += bounds[block + 1]
    for piece in range(pieces if is_sound else 0):
        if documents[piece] >= 0:
            move = moves + bounds[block_of[piece] + 1] * MOVE_COLUMNS
            bounds[block_of[piece] + 1] += 1
            move[0], move[1], move[2] = piece, documents[piece], starts[piece]
            move[3], move[4] = lengths[piece], edges[piece]
    if not is_sound:
        raise ValueError("a piece lies outside the blocks")
    return edge_array, move_array.reshape(-1, MOVE_COLUMNS)[: bounds[blocks]], bound_array[: blocks + 1]


def copy_ids(out, data, moves, first_document, stored, offsets, int64_t bos_id, int64_t eos_id):
    cdef Job job
    job.role, job.bos_id, job.eos_id = IDS, bos_id, eos_id
    job.offset_count = len(offsets)
    job.offsets = integers(offsets, job.offset_count)
    job.bad, job.whole, job.with_bos, job.with_eos = -1, 0, 0, 0
    _run(&job, out, data, moves, first_document, stored)
    return job.bad, job.whole, job.with_bos, job.with_eos


def copy_mask(out, data, moves, first_document, stored, bint has_bos, bint has_eos):
    cdef Job job
    job.role, job.bos_id, job.eos_id = MASK, 0 if has_bos else NO_ID, 0 if has_eos else NO_ID
    _run(&job, out, data, moves, first_document, stored)


def copy_bytes(out, data, moves, first_document, stored, bint has_bos, bint has_eos):
    cdef Job job
    job.role, job.bos_id, job.eos_id = BYTES, 0 if has_bos else NO_ID, 0 if has_eos else NO_ID
    _run(&job, out, data, moves, first_document, stored)


cdef _run(Job* job, cnp.ndarray out, data, cnp.ndarray moves, int64_t first_document, stored):
    cdef void* target = cells(out)
    cdef Py_ssize_t width = cnp.PyArray_ITEMSIZE(out)
    cdef const char* fault = NULL
    cdef Py_buffer view
    if not cnp.PyArray_ISWRITEABLE(out) or cnp.PyArray_NDIM(out) > 2 or (job.role and width > 1):
        raise TypeError("the buffer is of the wrong kind")
    job.positions, job.is_stacked = out.shape[0], cnp.PyArray_NDIM(out) == 2
    job.cells = out.shape[1] if job.is_stacked else 1
    job.move_count, job.first_document = len(moves), first_document
    job.moves = integers(moves, job.move_count * MOVE_COLUMNS)
    size, offset, type_code, codebooks, line = stored
    job.size, job.offset, job.type = column(size), column(offset), column(type_code)
    job.codebooks, job.line = column(codebooks), column(line)
    if not job.size.size == job.offset.size == job.type.size == job.codebooks.size == job.line.size:
        raise ValueError("a move names no document")
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    job.data, job.data_size = <const char*>view.buf, view.len
    with nogil:
        if width == 1:
            fault = _copy(job, <uint8_t*>target)
        elif width == 2:
            fault = _copy(job, <uint16_t*>target)
        elif width == 4:
            fault = _copy(job, <uint32_t*>target)
        else:
            fault = _copy(job, <uint64_t*>target)
    PyBuffer_Release(&view)
    if fault:
        raise ValueError(fault.decode())


cdef const char* _copy(Job* job, Cell* out) noexcept nogil:
    """Returns what is wrong, or NULL."""
    cdef Py_ssize_t number, cell
    cdef int64_t start, cells = job.cells
    cdef const char* fault
    cdef Cell* first
    cdef Cell* end
    cdef Move move
    for number in range(job.move_count):
        fault = _check(job, job.moves + number * MOVE_COLUMNS, &move)
        if fault:
            return fault
        first, end = out + move.target * cells, out + (move.target + move.count) * cells
        for cell in range(cells if job.role == IDS else 0):
            if move.has_bos:
                first[cell - cells] = <Cell>job.bos_id
            if move.has_eos:
                end[cell] = <Cell>job.eos_id
        if not move.type or not move.count:
            continue
        if job.role == BYTES:
            start = _start(job, &move, move.low, cells, move.count)
            if start < 0:
                return "an array lies outside its block"
            memcpy(first, job.data + start, move.count * cells)
            continue
        fault = _copy_lines(job, &move, first)
        if fault:
            return fault
        if job.role == MASK and move.has_eos:
            memcpy(end, end - cells, cells)
        if job.role == IDS and _is_whole(job, &move):
            job.whole += 1
            job.with_bos += move.has_bos and <int64_t>first[0] == job.bos_id
            job.with_eos += move.has_eos and <int64_t>(end - 1)[0] == job.eos_id
    return NULL


cdef inline bint _is_whole(const Job* job, const Move* move) noexcept nogil:
    return (
        move.count == move.size
        and move.has_bos == (job.bos_id != NO_ID)
        and move.has_eos == (job.eos_id != NO_ID)
    )


cdef inline const char* _check(const Job* job, const int64_t* row, Move* move) noexcept nogil:
    cdef int64_t start = row[2], length = row[3], target = row[4], width
    cdef int bos = job.bos_id != NO_ID, eos = job.eos_id != NO_ID
    move.document = <int64_t>(<uint64_t>row[1] - <uint64_t>job.first_document)
    if not 0 <= move.document < job.size.size:
        return "a move names no document"
    move.size, move.offset = at(&job.size, move.document), at(&job.offset, move.document)
    move.type, move.line = at(&job.type, move.document), at(&job.line, move.document)
    move.codebooks = at(&job.codebooks, move.document)
    width = move.type - SIGNED if move.type > SIGNED else move.type
    if not (
        0 <= move.size < LARGEST
        and -LARGEST < move.offset < LARGEST
        and 0 <= move.line < LARGEST
        and 0 <= move.codebooks < MOST_CODEBOOKS
        and width in (0, 1, 2, 4, 8)
        and start >= 0
        and 0 < length <= move.size + bos + eos - start
        and 0 <= target <= job.positions - length
    ):
        return "a move lies outside its document or its buffer"
    move.has_bos = bos and start == 0
    move.has_eos = eos and start + length == move.size + bos + 1
    move.low, move.count = start + move.has_bos - bos, length - move.has_bos - move.has_eos
    move.target = target + move.has_bos
    return NULL


cdef inline int64_t _start(
    const Job* job, const Move* move, double skipped, int64_t width, int64_t count
) noexcept nogil:
    """The byte at which `count` values begin, after `skipped` of the document's; or else -1."""
    cdef double start = move.offset + skipped * width  # exact wherever it could pass the check
    return <int64_t>start if 0 <= start <= job.data_size - count * width else -1


cdef inline const char* _copy_lines(Job* job, const Move* move, Cell* out) noexcept nogil:
    cdef int64_t place, frame, codebook, start, count, offset = 0
    cdef int64_t step = move.codebooks, width = move.type % SIGNED, total = move.count * job.cells
    cdef uint64_t bits
    cdef const char* source
    if job.role == IDS and step > job.offset_count:
        return "a codebook has no offset"
    if not step or (job.is_stacked and step != job.cells):
        return "the codebooks do not fit the buffer"
    for place in range(min(step, total)):
        frame, codebook, count = move.low, place, move.count
        if step > 1 and not job.is_stacked:
            frame, codebook = (move.low + place) // step, (move.low + place) % step
            count = (total - place + step - 1) // step
        start = _start(job, move, <double>codebook * move.line + frame, width, count)
        if start < 0:
            return "an array lies outside its block"
        source = job.data + start
        if job.role == IDS:
            offset = job.offsets[codebook]
            if step == 1 and not offset and move.type == sizeof(Cell) and width < 8:
                memcpy(out, source, count * width)
                continue
        if step == 1 and width == 1:  # With a constant step, the compiler makes vector code.
            bits = _line(job.role, <const uint8_t*>source, out, 1, count, offset)
        elif step == 1 and width == 2:
            bits = _line(job.role, <const uint16_t*>source, out, 1, count, offset)
        elif step == 1 and width == 4:
            bits = _line(job.role, <const uint32_t*>source, out, 1, count, offset)
        elif width == 1:
            bits = _line(job.role, <const uint8_t*>source, out + place, step, count, offset)
        elif width == 2:
            bits = _line(job.role, <const uint16_t*>source, out + place, step, count, offset)
        elif width == 4:
            bits = _line(job.role, <const uint32_t*>source, out + place, step, count, offset)
        else:
            bits = _line(job.role, <const uint64_t*>source, out + place, step, count, offset)
        if job.bad < 0 and (bits >> 63 or (move.type > SIGNED and bits >> (8 * width - 1))):
            job.bad = move.document
    return NULL


cdef inline uint64_t _line(
    Role role, const Value* values, Cell* out, int64_t step, int64_t count, uint64_t offset
) noexcept nogil:
    """For ids, returns the bits that are set in any, and the top one of any with its offset."""
    cdef Value value, bits = 0
    cdef uint64_t sums = 0
    cdef int64_t place
    if role == MASK:
        for place in range(count):
            memcpy(&value, values + place, sizeof(Value))  # It need not be aligned.
            out[place * step] = value != 0
        return 0
    for place in range(count):
        memcpy(&value, values + place, sizeof(Value))
        out[place * step] = <Cell>(value + offset)
        bits |= value
        if Cell is uint64_t:
            sums |= value + offset
    return bits | (sums >> 63 << 63)
