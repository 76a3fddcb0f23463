"""Records to examples: token ids, with a loss mask where only part of them is to be learned."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenstream.errors import DataError
from tokenstream.text.chat import ChatFormatter
from tokenstream.text.files import ReadOptions
from tokenstream.text.parsing import parse_record
from tokenstream.text.records import BadRecord, Record, column_named, plain_data
from tokenstream.text.template import ChatTemplate
from tokenstream.text.tokenizer import Ids, Mask, Span, Tokenizer

DOCUMENT, CONVERSATION = "plain document", "conversation"

_BATCH_CHARACTERS = 1_000_000
_BATCH_RECORDS = 4096


class Example(NamedTuple):
    key: str
    ids: Ids
    mask: Mask | None
    meta: dict[str, Any] | None


@dataclass
class ExampleCounts:
    samples: int = 0
    tokens: int = 0
    target_tokens: int = 0
    longest: int = 0
    empty_records: int = 0
    bad_records: int = 0
    # Where each kind of record, "empty" and "bad" among them, was first seen.
    first: dict[str, str] = field(default_factory=dict)

    def add(self, other: "ExampleCounts") -> None:
        self.samples += other.samples
        self.tokens += other.tokens
        self.target_tokens += other.target_tokens
        self.longest = max(self.longest, other.longest)
        self.empty_records += other.empty_records
        self.bad_records += other.bad_records
        self.first = other.first | self.first
        self.check_one_kind()

    def check_one_kind(self) -> None:
        """Readers put an end token after documents, and conversations hold their own."""
        if DOCUMENT in self.first and CONVERSATION in self.first:
            raise DataError(
                f"The inputs mix plain documents ({self.first[DOCUMENT]}) and conversations "
                f"({self.first[CONVERSATION]}). Write each kind to its own data set, and combine "
                "them with ts.Mix."
            )


class _Text(NamedTuple):
    record: Record
    text: str
    spans: list[Span] | None
    meta: dict[str, Any] | None


@dataclass(frozen=True)
class ExampleMaker:
    tokenizer: Tokenizer
    template: ChatTemplate | None
    options: ReadOptions
    skip_bad: bool

    def examples(self, records: Iterable[Record], tally: ExampleCounts) -> Iterator[Example]:
        batch: list[_Text] = []
        size = 0
        for text in self._texts(records, tally):
            batch.append(text)
            size += len(text.text)
            if size >= _BATCH_CHARACTERS or len(batch) >= _BATCH_RECORDS:
                yield from self._encoded(batch, tally)
                batch, size = [], 0
        if batch:
            yield from self._encoded(batch, tally)

    def _texts(self, records: Iterable[Record], tally: ExampleCounts) -> Iterator[_Text]:
        formatter = ChatFormatter(self.template, self.tokenizer)
        for record in records:
            try:
                parsed = parse_record(record.value, self.options.columns)
                has_content = parsed.strip() if isinstance(parsed, str) else any(parsed.learn)
                if not has_content:
                    _count_empty(record, tally)
                    continue
                if isinstance(parsed, str):
                    text, spans = parsed, None
                else:
                    text, spans = formatter.format(parsed)
                meta = self._meta(record.value)
            except BadRecord as fault:
                if not self.skip_bad:
                    raise DataError(
                        f"{record.label}: {fault} To leave out such records, pass "
                        "on_error='skip' (--on-error skip)."
                    ) from None
                tally.bad_records += 1
                tally.first.setdefault("bad", f"{record.label}: {fault}")
                continue
            kind = DOCUMENT if spans is None else CONVERSATION
            if kind not in tally.first:
                tally.first[kind] = record.label
                tally.check_one_kind()
            yield _Text(record, text, spans, meta)

    def _meta(self, record: Any) -> dict[str, Any] | None:
        if not self.options.meta:
            return None
        names = list(record) if isinstance(record, dict) else []
        meta = {name: record[column_named(name, names)] for name in self.options.meta}
        try:
            return dict(json.loads(json.dumps(meta, default=plain_data)))
        except (TypeError, ValueError) as error:
            raise BadRecord(f"its metadata cannot be stored: {error}") from None

    def _encoded(self, batch: list[_Text], tally: ExampleCounts) -> Iterator[Example]:
        encoded: Iterable[tuple[Ids, Mask | None]]
        if batch[0].spans is None:
            documents = self.tokenizer.encode([t.text for t in batch])
            encoded = ((self._bare(ids), None) for ids in documents)
        else:
            encoded = self.tokenizer.encode_marked([(t.text, t.spans or []) for t in batch])
        for text, (ids, mask) in zip(batch, encoded, strict=True):
            # Nothing comes before the first token, so no model can learn it.
            targets = len(ids) if mask is None else int(mask[1:].sum())
            if not targets:
                _count_empty(text.record, tally)
                continue
            tally.samples += 1
            tally.tokens += len(ids)
            tally.target_tokens += targets
            tally.longest = max(tally.longest, len(ids))
            yield Example(text.record.key, ids, mask, text.meta)

    def _bare(self, ids: Ids) -> Ids:
        """Without the begin and end tokens that a text may spell out, since readers add them."""
        if len(ids) and int(ids[0]) == self.tokenizer.bos_id:
            ids = ids[1:]
        return ids[:-1] if len(ids) and int(ids[-1]) == self.tokenizer.eos_id else ids


def _count_empty(record: Record, tally: ExampleCounts) -> None:
    tally.empty_records += 1
    tally.first.setdefault("empty", record.label)
