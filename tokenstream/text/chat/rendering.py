"""One conversation through a template, held to one rule.

All that the assistant said is stored and learned, and ends in a learned stop token. Where that
cannot be had, the conversation gets a notice.
"""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import Any

from tokenstream.text.chat.adapting import adapted, with_call_ids
from tokenstream.text.chat.anchors import CALL, REASONING, TEXT, THOUGHT, Piece
from tokenstream.text.chat.habits import Habits
from tokenstream.text.chat.spans import SpanFinder, Stretch
from tokenstream.text.conversation import END_THINK, ROLES, THINK_TAGS, Conversation, Turn
from tokenstream.text.records import BadRecord, shown
from tokenstream.text.template import GENERATION_MARK
from tokenstream.text.tokenizer import Span
from tokenstream.text.values import from_json

_CAUSES = {TEXT: "answer", THOUGHT: "reasoning", REASONING: "reasoning", CALL: "call"}
_WORD = re.compile(r"\w+")
_TAGS_AT_END = re.compile(THINK_TAGS.pattern + r"\Z")
_MOST_TAG_CHARACTERS = 40


class Rendering:
    def __init__(self, chat: Conversation, habits: Habits) -> None:
        self._habits = habits
        self._notices = chat.notices
        self._turns, tools = adapted(chat, habits)
        try:
            rendered = habits.render(self._turns, tools)
        except BadRecord:  # It may need the calls to have ids, or ids of another shape.
            self._turns = with_call_ids(self._turns, renumber=True)
            rendered = habits.render(self._turns, tools)
        self._blocks = rendered.split(GENERATION_MARK)
        self._text = "".join(self._blocks)
        self._finder = SpanFinder(self._turns, tools, self._text, habits)
        self._anchors = {anchor.piece: anchor for anchor in self._finder.anchors.in_order}
        self._pieces: dict[int, list[Piece]] = {}  # By turn.
        for piece in self._finder.anchors.pieces:
            self._pieces.setdefault(piece.turn, []).append(piece)

    def text_and_spans(self, eos: str) -> tuple[str, list[Span]]:
        stretches = self._stretches()
        parts: list[str] = []  # What has no loss and what has, in turn.
        learned: dict[int, str] = {}
        restored: list[Piece] = []
        reached = 0
        for stretch in stretches:
            start = stretch.start
            said = self._text[start : stretch.end]
            if stretch.turn not in learned and (missing := self._restorable(stretch.turn)):
                start, said = self._restore(stretch, missing, reached)
                restored += missing
            parts += [self._text[reached:start], said]
            learned[stretch.turn] = learned.get(stretch.turn, "") + said
            reached = stretch.end
        rest = self._text[reached:]

        unclosed = [stretch for stretch in stretches if not self._finder.is_closed(stretch.end)]
        ends_unclosed = bool(unclosed) and unclosed[-1] == stretches[-1] and self._turns[-1].learn
        if ends_unclosed and eos:
            parts[-1] += eos
            rest = ""
            unclosed.pop()
        if unclosed:
            self._notices["stop_token"] = shown(self._text[: unclosed[0].end][-40:])
        self._check_pieces(stretches, learned, set(restored))
        edges = list(accumulate(map(len, parts)))
        return "".join(parts) + rest, list(zip(edges[::2], edges[1::2], strict=True))

    def _stretches(self) -> list[Stretch]:
        """The template's generation blocks decide, unless only some answers are to be learned."""
        learns_all = all(turn.learn for turn in self._turns if turn.role == "assistant")
        if len(self._blocks) == 1 or not learns_all:
            return self._finder.stretches()
        edges = list(accumulate(map(len, self._blocks)))
        answers = [a for a in self._finder.anchors.in_order if self._turns[a.piece.turn].learn]
        stretches: list[Stretch] = []
        number = 0
        for start, end in zip(edges[::2], edges[1::2], strict=False):
            if not self._finder.is_closed(end):
                end = self._finder.end_of_answer(end)
            start = max(start, stretches[-1].end) if stretches else start
            while number + 1 < len(answers) and answers[number].end <= start:
                number += 1
            if start < end and answers:
                stretches.append(Stretch(answers[number].piece.turn, start, end))
        return stretches

    def _restorable(self, index: int) -> list[Piece]:
        """The pieces of a turn's content that were left out, and can stand at the turn's start."""
        pieces = self._pieces[index]
        missing = [p for p in pieces if p.kind in (THOUGHT, TEXT) and p not in self._anchors]
        if not missing:
            return []
        printed = {piece.kind for piece in pieces if piece in self._anchors}
        has_heading = TEXT in printed or self._habits.answers_follow_prompt
        if printed & {THOUGHT, REASONING} or not has_heading:
            return []
        # A model is not shown its reasoning from before the last prompt, so it is not trained so.
        if index < self._finder.last_prompt and self._habits.cuts_earlier_reasoning:
            return [piece for piece in missing if piece.kind != THOUGHT]
        return missing

    def _restore(self, stretch: Stretch, missing: list[Piece], earliest: int) -> tuple[int, str]:
        """The stretch's start and its text, with the pieces put back."""
        head, tag, answer = self._turns[stretch.turn].content.rpartition(END_THINK)
        kinds = {piece.kind for piece in missing}
        start = stretch.start
        said = self._text[start : stretch.end]
        if TEXT in kinds:
            tags = _leading_tags(said)
            said = f"{tags}{answer.strip()}\n\n{said[len(tags) :]}"
        if THOUGHT in kinds:
            # It takes the place of any think tags that the template printed with nothing in them.
            earliest = max(earliest, start - _MOST_TAG_CHARACTERS)
            if tags_before := _TAGS_AT_END.search(self._text, earliest, start):
                start = tags_before.start()
            space = answer[: len(answer) - len(answer.lstrip())]
            said = head.lstrip() + tag + space + said[len(_leading_tags(said)) :].lstrip()
        return start, said

    def _check_pieces(
        self, stretches: list[Stretch], learned: dict[int, str], restored: set[Piece]
    ) -> None:
        has_loss = bytearray(len(self._text))
        for _, start, end in stretches:
            has_loss[start:end] = b"\1" * (end - start)
        for piece in self._finder.anchors.pieces:
            turn = self._turns[piece.turn]
            anchor = self._anchors.get(piece)
            if not turn.learn:
                if anchor is None:
                    self._note_lost_context(turn, piece)
            elif piece not in restored:
                is_learned = anchor is not None and 0 not in has_loss[anchor.start : anchor.end]
                # A generation block may hold several turns, and is filed under the first.
                said = learned.get(piece.turn) or self._text
                if not (is_learned and _is_whole(piece, turn, said)):
                    self._notices.setdefault(_CAUSES[piece.kind], shown(piece.text))

    def _note_lost_context(self, turn: Turn, piece: Piece) -> None:
        if turn.role not in ROLES:
            raise BadRecord(
                f"the chat template leaves out turn {piece.turn + 1}, whose role is "
                f"{turn.role!r}. Give it the role 'user' or 'assistant'."
            )
        if piece.kind not in (THOUGHT, REASONING):
            self._notices.setdefault("context", shown(piece.text))


def _leading_tags(text: str) -> str:
    tags = THINK_TAGS.match(text)
    return tags.group() if tags else ""


def _is_whole(piece: Piece, turn: Turn, said: str) -> bool:
    """Whether every word of it is there, though spaced or escaped in the template's way."""
    texts = [piece.text]
    if piece.kind == CALL:
        texts += _values(from_json(turn.calls[piece.at]["function"]["arguments"]))
    words = (word for text in texts if text not in said for word in _WORD.findall(text))
    return all(word in said or json.dumps(word)[1:-1] in said for word in words)


def _values(arguments: Any) -> Iterator[str]:
    """Its texts and whole numbers. Templates spell other values in ways of their own."""
    if isinstance(arguments, Mapping | list):
        for item in arguments.values() if isinstance(arguments, Mapping) else arguments:
            yield from _values(item)
    elif isinstance(arguments, str | int) and not isinstance(arguments, bool):
        yield str(arguments)
