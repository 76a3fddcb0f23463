"""Where a template printed each piece of a conversation.

The conversation is rendered a second time, with a mark at both ends of every piece. If taking the
marks out gives the first text again, they show where each piece stands, whatever else holds the
same words. A piece whose marks are missing was left out.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import NamedTuple

from tokenstream.text.conversation import END_THINK, THINK, Turn

# The kinds of piece. A THOUGHT is reasoning that stands in the text, between think tags.
TEXT, THOUGHT, REASONING, CALL = "text", "thought", "reasoning", "call"

Render = Callable[[list[Turn]], str]


class Piece(NamedTuple):
    turn: int
    kind: str
    text: str  # With no white space at its ends. For a call, the tool's name.
    at: int  # Where it begins in its field. For a call, its number in the turn.


class Anchor(NamedTuple):
    start: int
    end: int
    piece: Piece
    end_mark: str | None  # What follows the piece when `Anchors.marked_turns` are rendered.


class Anchors:
    def __init__(self, turns: list[Turn], text: str, render: Render) -> None:
        self._turns = turns
        self._stem = "qz7j"  # Plain letters, which no template escapes.
        while self._stem in text:
            self._stem += "k"
        self._mark = re.compile(rf"({self._stem}\d+x)")
        self.pieces = [piece for index, turn in enumerate(turns) for piece in _pieces(index, turn)]
        self._numbers = {piece: number for number, piece in enumerate(self.pieces)}

        marked = self.pieces
        self.marked_turns = self._with_marks(marked)
        bare, places = self.take_marks(render(self.marked_turns))
        if bare != text:
            marked = self._harmless(text, render)
            self.marked_turns = self._with_marks(marked)
            _, places = self.take_marks(render(self.marked_turns))
        self.in_order = sorted(self._anchors(text, set(marked), places))

    def take_marks(self, text: str) -> tuple[str, dict[str, int]]:
        """The text without marks, and where each mark first stood in it."""
        parts = self._mark.split(text)
        places: dict[str, int] = {}
        at = 0
        for before, mark in zip(parts[::2], parts[1::2], strict=False):
            at += len(before)
            places.setdefault(mark, at)
        return "".join(parts[::2]), places

    def _marks_of(self, piece: Piece) -> tuple[str, str]:
        number = 2 * self._numbers[piece]
        return f"{self._stem}{number}x", f"{self._stem}{number + 1}x"

    def _with_marks(self, pieces: list[Piece]) -> list[Turn]:
        turns = [replace(turn, calls=list(turn.calls)) for turn in self._turns]
        for piece in reversed(pieces):  # So that no mark moves a piece that is still to come.
            turn = turns[piece.turn]
            marked = piece.text.join(self._marks_of(piece))
            end = piece.at + len(piece.text)
            if piece.kind == CALL:
                call = turn.calls[piece.at]
                turn.calls[piece.at] = call | {"function": call["function"] | {"name": marked}}
            elif piece.kind == REASONING:
                turn.reasoning = turn.reasoning[: piece.at] + marked + turn.reasoning[end:]
            else:
                turn.content = turn.content[: piece.at] + marked + turn.content[end:]
        return turns

    def _harmless(self, text: str, render: Render) -> list[Piece]:
        """Leaves out the pieces that the template inspects, as for how they begin."""
        pieces: list[Piece] = []
        for piece in self.pieces:
            if self.take_marks(render(self._with_marks([*pieces, piece])))[0] == text:
                pieces.append(piece)
        return pieces

    def _anchors(self, text: str, marked: set[Piece], places: dict[str, int]) -> Iterable[Anchor]:
        reached = 0
        for piece in self.pieces:
            start_mark, end_mark = self._marks_of(piece)
            ends = [places[mark] for mark in (start_mark, end_mark) if mark in places]
            if ends:
                reached = ends[-1]
                yield Anchor(ends[0], reached, piece, end_mark if end_mark in places else None)
            elif piece not in marked:
                limit = min((at for at in places.values() if at > reached), default=len(text))
                if (start := text.find(piece.text, reached, limit)) >= 0:
                    reached = start + len(piece.text)
                    yield Anchor(start, reached, piece, None)


def _pieces(index: int, turn: Turn) -> list[Piece]:
    def piece(kind: str, text: str, at: int = 0) -> Piece:
        return Piece(index, kind, text.strip(), at + len(text) - len(text.lstrip()))

    if turn.role != "assistant":
        pieces = [piece(TEXT, turn.content)] if turn.data is None else []
    else:
        head, tag, answer = turn.content.rpartition(END_THINK)
        thought = head.lstrip().removeprefix(THINK)
        pieces = [
            piece(REASONING, turn.reasoning),
            piece(THOUGHT, thought, len(head) - len(thought)),
            piece(TEXT, answer, len(head + tag)),
            *(Piece(index, CALL, c["function"]["name"], n) for n, c in enumerate(turn.calls)),
        ]
    return [piece for piece in pieces if piece.text]
