# How kernels take and make arrays. A typed memoryview would cost more than most of their calls.

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t


cdef struct Column:
    # Whole numbers in the dtype that they were stored in, so that no caller has to widen them.
    const char* data
    Py_ssize_t size
    Py_ssize_t stride
    Py_ssize_t width


cdef inline Column column(cnp.ndarray array) except *:
    if (
        array is None
        or cnp.PyArray_NDIM(array) != 1
        or not (cnp.PyArray_ISUNSIGNED(array) or is_int64(array))
        or not cnp.PyArray_ISBEHAVED_RO(array)
    ):
        raise TypeError("a column must be an aligned array of int64 or of unsigned integers")
    return Column(
        <const char*>cnp.PyArray_DATA(array),
        cnp.PyArray_DIM(array, 0),
        cnp.PyArray_STRIDE(array, 0),
        cnp.PyArray_ITEMSIZE(array),
    )


cdef inline int64_t at(const Column* values, Py_ssize_t index) noexcept nogil:
    cdef const char* place = values.data + index * values.stride
    if values.width == 8:
        return (<const int64_t*>place)[0]
    if values.width == 4:
        return (<const uint32_t*>place)[0]
    if values.width == 2:
        return (<const uint16_t*>place)[0]
    return (<const uint8_t*>place)[0]


cdef inline bint is_int64(cnp.ndarray array) noexcept:
    return cnp.PyArray_ISSIGNED(array) and cnp.PyArray_ITEMSIZE(array) == 8


cdef inline int64_t* integers(cnp.ndarray array, Py_ssize_t size) except NULL:
    """The values of a contiguous int64 array, which must have `size` of them."""
    if array is None or not is_int64(array) or not cnp.PyArray_ISCARRAY_RO(array):
        raise TypeError("a contiguous array of int64 is needed")
    if cnp.PyArray_SIZE(array) != size:
        raise ValueError("the arrays' lengths do not match")
    return <int64_t*>cnp.PyArray_DATA(array)


cdef inline cnp.ndarray new_integers(cnp.npy_intp size):
    return cnp.PyArray_EMPTY(1, &size, cnp.NPY_INT64, 0)


cdef inline void* cells(cnp.ndarray array) except NULL:
    """The values of a contiguous array, of int64 or unsigned."""
    if (
        array is None
        or not cnp.PyArray_NDIM(array)
        or not cnp.PyArray_ISCARRAY_RO(array)
        or not (cnp.PyArray_ISUNSIGNED(array) or is_int64(array))
    ):
        raise TypeError("a contiguous array of int64 or of unsigned integers is needed")
    return cnp.PyArray_DATA(array)


cdef inline Py_ssize_t count_below(
    const int64_t* rising, Py_ssize_t size, int64_t value
) noexcept nogil:
    cdef Py_ssize_t low = 0, half
    while size > 1:
        half = size // 2
        low += half * (rising[low + half - 1] < value)
        size -= half
    return low + (size > 0 and rising[low] < value)
