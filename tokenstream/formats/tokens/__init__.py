"""The files in which other trainers keep tokens: flat arrays, Arrow and Parquet."""
