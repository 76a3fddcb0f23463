"""Lengths to order: shuffling, packing, bucketing, mixing and the position. No I/O."""
