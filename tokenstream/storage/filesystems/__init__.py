"""fsspec adapters, for other libraries."""
