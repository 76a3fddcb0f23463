"""Cython, without the GIL. The twin of each module says what its functions do."""
