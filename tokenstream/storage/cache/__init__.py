"""The cache folder, with fetched ranges and derived data; and the shared cache behind it."""
