"""The manifest, the index file and each run's table."""
