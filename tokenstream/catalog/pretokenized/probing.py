"""A pretokenized file's kind, from its first bytes and its partners. Nothing is guessed."""

import os
import re
from contextlib import closing
from dataclasses import replace

import numpy as np

from tokenstream.catalog.pretokenized import boundaries, names, tables
from tokenstream.catalog.pretokenized.layout import PretokenizedFile, TokenOptions
from tokenstream.errors import DataError
from tokenstream.formats import compression, npy, tar
from tokenstream.formats.index.manifest import checksum, digest
from tokenstream.formats.other_kinds import refuse_as_bare_ids
from tokenstream.formats.samples.documents import TOKENS
from tokenstream.formats.tokens import headers, rows
from tokenstream.formats.tokens.columns import MASK, Column, Delimiter
from tokenstream.formats.tokens.headers import Array, restore
from tokenstream.storage import FileInfo, Storage, urls
from tokenstream.storage.cache import derived

HEAD_SIZE = 16 << 10

_TAIL_SIZE = 4 << 10
# What lies beside tokens, such as README.md and nanoGPT's meta.pkl.
_NOTES = re.compile(rb"[^\0-\x08\x0e-\x1a]+|\x80[\4\5]\x95.{4}\0{4}.*", re.DOTALL)
_CSV_ROW = re.compile(rb"^\d+,(\d+),[^\n]*\s*\Z", re.MULTILINE)


def probe(
    storage: Storage, file: FileInfo, options: TokenOptions, mask: FileInfo | None = None
) -> PretokenizedFile | None:
    """None for a file that is no pretokenized file."""
    prober = _Prober(storage, file, options)
    if (found := prober.recognise()) is None:
        return None
    if options.dtype and np.dtype(options.dtype) != found.dtypes[0]:
        raise DataError(
            f"{found.label} says that it holds {found.dtypes[0]}, and dtype is "
            f"{np.dtype(options.dtype)}. Leave dtype out."
        )
    if found.is_flat:
        found = prober.with_mask(found, mask)
    elif mask:
        raise DataError(f"{found.label} is a table. Name its mask with mask_field, not mask_url.")
    if delimiter := options.delimiter:
        delimiter = Delimiter(delimiter.id, delimiter.is_first or found.format == "llm.c")
        found = replace(found, delimiter=delimiter, ends=0, documents=0)
    ids = found.columns[0]
    reading = [ids.name, ids.dtype, found.tokens, found.documents, found.delimiter]
    return replace(found, identity=digest([prober.fingerprint(), file.size, *reading]))


class _Prober:
    def __init__(self, storage: Storage, file: FileInfo, options: TokenOptions) -> None:
        self._storage, self._file, self._options = storage, file, options
        self._name, self._label = urls.name(file.url), urls.redact(file.url)
        self._ending = os.path.splitext(self._name)[1].lower()
        self.head = self._read(file, 0, HEAD_SIZE)

    def fingerprint(self) -> str:
        size = self._file.size
        tail = self._read(self._file, size - _TAIL_SIZE, size) if size > HEAD_SIZE else b""
        return checksum(self.head + tail)

    def recognise(self) -> PretokenizedFile | None:
        """Partners come first, since bare ids may begin with any bytes."""
        head, options, label = self.head, self._options, self._label
        if array := headers.read_llmc_header(head, label):
            return self._flat("llm.c", array)
        if index := self._partner(".bin", ".idx"):
            return self.megatron(index)
        if self._ending == ".ds":
            return self._datatrove()
        if array := headers.read_npy_header(head, label) if options.describes_arrays else None:
            if array.dtype == "|b1":
                raise DataError(f"{label} holds booleans, not token ids. Give a mask as mask_url.")
            return self._flat("npy", array)
        if head.startswith(npy.MAGIC) or tar.is_header(head[: tar.RECORD]):
            return None
        if spans := self._partner(".npy", ".csv.gz"):
            return self._dolma(spans)
        is_bare = options.dtype and self._ending in (".bin", ".npy")
        if (format := headers.table_format(head)) and not is_bare:
            return self._table(format)
        if self._ending in names.TABLE_ENDINGS and not compression.compression_of(head):
            refuse_as_bare_ids(head, label)
            raise restore(f"{label} does not begin as an Arrow or Parquet file does")
        if not options.describes_arrays and (
            compression.compression_of(head) or self._ending != ".bin"
        ):
            return None
        return self._flat("bare", self._bare_array())

    def with_mask(self, found: PretokenizedFile, mask: FileInfo | None) -> PretokenizedFile:
        mask = mask or self._partner(".ds", ".ds.loss")
        if mask is None and found.format == "megatron":
            mask = self._partner(names.MEGATRON_TOKENS, names.NEOX_LABELS)
        if mask is None or self._options.mask_field != MASK:
            if self._options.mask_field not in (None, MASK):
                raise DataError(
                    f"{self._label} is one array, with no field {self._options.mask_field!r}. "
                    "Name a file of masks with mask_url."
                )
            return replace(found, unused=(urls.name(mask.url),)) if mask else found
        label, role = urls.redact(mask.url), "mask"
        other = _Prober(self._storage, mask, TokenOptions())
        if index := names.partner(self._storage, mask.url, ".bin", ".idx"):
            labels = other.megatron(index)
            array, role = Array(labels.columns[0].dtype, 0, labels.tokens), "labels"
        else:
            array = headers.read_npy_header(other.head, label) or Array("|u1", 0, mask.size)
        allocated = (found.size - found.columns[0].offset) // found.dtypes[0].itemsize
        is_whole = array.offset + array.length * np.dtype(array.dtype).itemsize == mask.size
        if array.length not in (found.tokens, allocated) or not is_whole:
            raise restore(
                f"{label} should have one value for each of the {found.tokens:,} tokens of "
                f"{self._name}, and has {mask.size:,} bytes: it is cut short, or another file's"
            )
        column = Column(urls.name(mask.url), role, array.dtype, len(found.files), array.offset)
        return replace(found, files=(*found.files, mask), columns=(*found.columns, column))

    def _flat(
        self, format: str, array: Array, *partners: FileInfo, by: str = ""
    ) -> PretokenizedFile:
        """`by` names what states the number of tokens, where its own header does not."""
        expected = array.offset + array.length * np.dtype(array.dtype).itemsize
        if expected > self._file.size or (expected < self._file.size and format != "dolma"):
            raise restore(
                f"{self._label} has {self._file.size:,} bytes, and {by or 'its header'} asks for "
                f"{expected:,}: one of them was cut short or replaced"
            )
        return PretokenizedFile(
            format=format,
            identity="",
            files=(self._file, *partners),
            columns=(Column(TOKENS, "ids", array.dtype, 0, array.offset),),
            tokens=array.length,
        )

    def _bare_array(self) -> Array:
        refuse_as_bare_ids(self.head, self._label)
        if (dtype := self._options.dtype) is None:
            partner = names.INDEXES.get(self._ending)
            missing = f" If its {partner} file is missing, restore that instead." if partner else ""
            raise DataError(
                f"{self._label} does not say what type its ids have. Give it, with "
                f"Source(..., dtype='uint16') or 'uint32', or with --dtype.{missing}"
            )
        is_named_as_ids = self._ending in names.INDEXES or np.dtype(dtype).itemsize == 1
        if not is_named_as_ids and _NOTES.fullmatch(self.head):
            raise DataError(
                f"{self._label} is text or a pickle, not an array of token ids. Give a pattern "
                "that leaves it out. If it is ids after all, end its name in .bin."
            )
        count, rest = divmod(self._file.size, np.dtype(dtype).itemsize)
        if rest:
            raise restore(
                f"{self._label} has {self._file.size:,} bytes, which is no whole number of "
                f"{np.dtype(dtype)}: it was cut short, or its dtype is another"
            )
        return Array(dtype, 0, count)

    def megatron(self, index: FileInfo) -> PretokenizedFile:
        label = urls.redact(index.url)
        stated = headers.read_megatron_index(self._read(index, 0, 64), index.size, label)
        end = 0
        if last := stated.sequences:
            length = self._number(index, stated.offsets_at - 4, 4)
            end = self._number(index, stated.documents_at - 8, 8)
            end += length * np.dtype(stated.dtype).itemsize
        array = Array(stated.dtype, 0, end // np.dtype(stated.dtype).itemsize)
        found = self._flat("megatron", array, index, by=f"its index {urls.name(index.url)}")
        found = replace(found, documents=stated.documents, sequences=last, ends=1)
        if self._number(index, stated.documents_at + 8 * stated.documents, 8) != last:
            raise boundaries.disagreement(found, "its last document does not end with the data")
        return found

    def _datatrove(self) -> PretokenizedFile:
        index, metadata = self._partner(".ds", ".ds.index"), self._partner(".ds", ".ds.metadata")
        dtype, counts = self._options.dtype, {}
        if metadata:
            text, label = self._read(metadata, 0, HEAD_SIZE), urls.redact(metadata.url)
            stated = headers.read_datatrove_metadata(text, label)
            dtype, counts[urls.name(metadata.url)] = stated.dtype or dtype, stated.length
        if index:
            if index.size % 8:
                raise restore(f"{urls.redact(index.url)} ends in the middle of a number")
            last = self._number(index, index.size - 8, 8) if index.size else 0
            counts[f"its index {urls.name(index.url)}"] = last
        if not counts:
            return self._flat("datatrove", self._bare_array())
        for by, count in counts.items():
            array = Array(dtype or self._dtype_for(count, by), 0, count)
            found = self._flat("datatrove", array, *filter(None, [index]), by=by)
        return replace(found, documents=index.size // 8, ends=1) if index else found

    def _dolma(self, spans: FileInfo) -> PretokenizedFile:
        """A file that was never closed ends in zeros, so only the CSV tells its length."""
        dtype, delimiter, by = self._options.dtype, self._options.delimiter, urls.name(spans.url)
        if dtype and delimiter and self._file.size:
            array, size = self._bare_array(), np.dtype(dtype).itemsize
            if self._number(self._file, self._file.size - size, size) == delimiter.id != 0:
                return self._flat("dolma", array)
        count = _last_end(self._storage, spans)
        array = Array(dtype or self._dtype_for(count, by), 0, count)
        found = self._flat("dolma", array, spans, by=by)
        if (end := found.offsets_of(count)[0]) < found.size and any(
            self._read(self._file, end, end + HEAD_SIZE)
        ):
            cause = f"there are tokens after its last document, as {np.dtype(array.dtype)}"
            raise boundaries.disagreement(replace(found, ends=1), cause)
        return replace(found, ends=1)

    def _dtype_for(self, count: int, by: str) -> str:
        for item_size in (2, 4, 1):
            if count * item_size == self._file.size:
                return np.dtype(f"<u{item_size}").str
        raise DataError(
            f"{self._label} has {self._file.size:,} bytes for the {count:,} tokens of {by}. If it "
            "was cut short, restore it. If its writer never closed it, give Source its dtype."
        )

    def _table(self, format: str) -> PretokenizedFile:
        tables.check_ending(self._storage, self._file, self.head)
        with tables.open_table(self._storage, self._file, format) as table:
            field, mask_field = self._options.field, self._options.mask_field
            columns, unused = rows.choose_columns(table.schema, field, mask_field, self._label)
        return PretokenizedFile(
            format=format,
            identity="",
            files=(self._file,),
            columns=tuple(columns),
            unused=tuple(unused),
        )

    def _partner(self, ending: str, new_ending: str) -> FileInfo | None:
        return names.partner(self._storage, self._file.url, ending, new_ending)

    def _number(self, file: FileInfo, at: int, size: int) -> int:
        return int.from_bytes(self._read(file, at, at + size), "little")

    def _read(self, file: FileInfo, start: int, stop: int) -> bytes:
        if not file.size:
            return b""
        stop = min(stop, file.size)
        return self._storage.read_range(file.url, start, stop, object_size=file.size)


def _last_end(storage: Storage, spans: FileInfo) -> int:
    """It takes decompressing the whole CSV, so it is kept."""
    name, label = f"shards/end-{digest([*spans])}.json", urls.redact(spans.url)
    if (known := derived.load(name)) and known.isdigit():
        return int(known)
    tail = b""
    with closing(storage.stream(spans.url)) as chunks:
        for data in compression.decompressed(chunks, label):
            tail = (tail + data[-HEAD_SIZE:])[-HEAD_SIZE:]
    if row := _CSV_ROW.search(tail):
        end = int(row[1])
    else:  # Its last row has a line break in quotes, or is none.
        end = max((end for *_, end in boundaries.csv_spans(storage, spans.url)), default=0)
    derived.store(name, b"%d" % end)
    return end
