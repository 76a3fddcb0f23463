"""Bytes to samples and back: tar, zstd frames, arrays, indexes and manifests. No I/O."""
