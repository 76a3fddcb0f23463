"""URL -> bytes: local files, R2, S3, HTTP, IPFS and fsspec, with retries and a disk cache."""

from tokenstream.storage import urls
from tokenstream.storage.backend import FileInfo, PendingFile
from tokenstream.storage.cache.folder import cache_dir
from tokenstream.storage.cache.ranges import Cache
from tokenstream.storage.storage import Storage

__all__ = ["Cache", "FileInfo", "PendingFile", "Storage", "cache_dir", "urls"]
