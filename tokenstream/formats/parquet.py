"""What pyarrow does not check of a Parquet file."""

import os
from typing import IO, Any

from tokenstream.errors import DataError

_SEAM = b"PAR1PAR1"  # The end of one file, and the start of the next.
_SEAM_WITHIN_BYTES = 1 << 24


def refuse_joined_files(file: IO[bytes], metadata: Any, label: str) -> None:
    """With the last one's footer, pyarrow would read the first one's rows and no others."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = (group.column(n) for group in groups for n in range(group.num_columns))
    data_end = sum(column.total_compressed_size for column in columns)
    spare = file.seek(0, os.SEEK_END) - data_end - metadata.serialized_size
    file.seek(data_end)
    if _SEAM in file.read(max(0, min(spare, _SEAM_WITHIN_BYTES))):
        raise DataError(f"{label} is several Parquet files joined into one. Pass each by itself.")
