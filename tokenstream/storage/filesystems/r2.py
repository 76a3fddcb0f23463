"""r2:// for other libraries that use fsspec."""

from typing import Any

import s3fs

from tokenstream.storage.s3.settings import r2_arguments


class R2FileSystem(s3fs.S3FileSystem):  # type: ignore[misc]
    """s3fs, with R2's endpoint, keys and equal upload parts."""

    protocol = ("r2",)
    cachable = False  # The environment, which fsspec's cache does not see, chooses the account.

    def __init__(self, **options: Any) -> None:
        super().__init__(**r2_arguments(options))
