"""fsspec: our file systems for other libraries, and the errors of theirs."""
