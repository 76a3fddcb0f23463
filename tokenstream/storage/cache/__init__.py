"""The two halves of the cache folder: fetched ranges, and derived data."""
