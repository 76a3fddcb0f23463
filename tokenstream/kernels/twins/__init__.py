"""The kernels in NumPy: the reference for tests, and what runs where nothing was compiled."""
