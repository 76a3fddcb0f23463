"""Records to examples: token ids, with a loss mask where only part of them is to be learned."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tokenstream.errors import DataError
from tokenstream.text.chat.formatter import ChatFormatter
from tokenstream.text.conversation import Conversation
from tokenstream.text.files import ReadOptions
from tokenstream.text.parsing.record import parse_record
from tokenstream.text.records import BadRecord, Record, column_named, folded, plain_data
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
    layouts: dict[str, int] = field(default_factory=dict)  # Records taken for each.
    notices: dict[str, int] = field(default_factory=dict)  # Records with each cause.
    # Where each kind of record, "empty" and "bad" among them, and each cause was first seen.
    first: dict[str, str] = field(default_factory=dict)

    def add(self, other: "ExampleCounts") -> None:
        self.samples += other.samples
        self.tokens += other.tokens
        self.target_tokens += other.target_tokens
        self.longest = max(self.longest, other.longest)
        self.empty_records += other.empty_records
        self.bad_records += other.bad_records
        self.layouts = dict(Counter(self.layouts) + Counter(other.layouts))
        self.notices = dict(Counter(self.notices) + Counter(other.notices))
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
    learn_last: bool = False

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
                content, columns = parse_record(record.value, self.options.columns)
                if isinstance(content, str):
                    text, spans = self._trimmed(content), None
                else:
                    text, spans = self._formatted(content, formatter)
                    self._count_notices(content, columns, record, tally)
                if not text.strip():
                    _count_empty(record, tally)
                    continue
                meta = self._meta(record.value)
            except (BadRecord, RecursionError) as error:
                fault = str(error) if isinstance(error, BadRecord) else "it is nested too deeply."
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
            layout = _layout(kind, tuple(columns.items()))
            tally.layouts[layout] = tally.layouts.get(layout, 0) + 1
            yield _Text(record, text, spans, meta)

    def _formatted(self, chat: Conversation, formatter: ChatFormatter) -> tuple[str, list[Span]]:
        if self.learn_last:
            chat.learn_only_last_answer()
        return formatter.format(chat) if any(turn.learn for turn in chat.turns) else ("", [])

    def _count_notices(
        self, chat: Conversation, columns: Mapping[str, Any], record: Record, tally: ExampleCounts
    ) -> None:
        for cause, example in chat.notices.items():
            if cause == "label" and folded(columns["label"]) in map(folded, self.options.meta):
                continue  # A reader can select by it.
            tally.notices[cause] = tally.notices.get(cause, 0) + 1
            tally.first.setdefault(cause, f"{record.label}: {example}")

    def _trimmed(self, text: str) -> str:
        """Without white space outside of the begin and end tokens that a text may spell out."""
        bos, eos = self._spelled_tokens
        if bos and text.lstrip().startswith(bos):
            text = text.lstrip()
        return text.rstrip() if eos and text.rstrip().endswith(eos) else text

    @cached_property
    def _spelled_tokens(self) -> list[str]:
        """The texts of the begin and end tokens, if a document can spell them."""
        texts = [self.tokenizer.bos_text, self.tokenizer.eos_text]
        encoded = self.tokenizer.encode(texts)
        return [text if len(ids) == 1 else "" for text, ids in zip(texts, encoded, strict=True)]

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
        while len(ids) and int(ids[0]) == self.tokenizer.bos_id:
            ids = ids[1:]
        while len(ids) and int(ids[-1]) == self.tokenizer.eos_id:
            ids = ids[:-1]
        return ids


@lru_cache(maxsize=256)
def _layout(kind: str, columns: tuple[tuple[str, Any], ...]) -> str:
    """Such as "conversations, from prompt='question', completion='answer'"."""
    parts = ", ".join(f"{part}={name!r}" for part, name in columns if part != "label")
    return f"{kind}s, from {parts}" if parts else f"{kind}s"


def _count_empty(record: Record, tally: ExampleCounts) -> None:
    tally.empty_records += 1
    tally.first.setdefault("empty", record.label)
