"""How much a brace pattern stands for, worked out without expanding it."""

import re
from dataclasses import dataclass

MOST_NAMES = 1_000_000
MOST_CHARACTERS = 1_000_000_000
DEEPEST = 32

_END = r"(-?\d+|[A-Za-z])"
_TOKEN = re.compile(rf"\{{{_END}\.\.{_END}(?:\.\.-?(\d+))?\n?\}}|[{{}},]|[^{{}},]+")
_LONGEST_RANGE = 200


@dataclass
class _Group:
    """A pair of braces as far as it has been read: its finished choices, and the current one."""

    finished_names: int = 0
    finished_length: int = 0
    names: int = 1
    length: int = 0

    def append(self, names: int, length: int) -> None:
        self.names *= names
        self.length += length

    def next_choice(self) -> None:
        self.finished_names, self.finished_length = self.total()
        self.names, self.length = 1, 0

    def total(self) -> tuple[int, int]:
        """How many names it stands for, and the length of the longest."""
        return self.finished_names + self.names, max(self.finished_length, self.length)


def excess(pattern: str) -> str | None:
    """The limit that the pattern is over, in words. None when it is safe to expand."""
    groups = [_Group()]
    strays = 0  # braceexpand pairs a "}" that closes nothing with the next "{".
    for token in _TOKEN.finditer(pattern):
        text, is_inside = token[0], len(groups) > 1
        if token[1]:
            if len(text) > _LONGEST_RANGE:
                return f"{_LONGEST_RANGE} characters in a range"
            groups[-1].append(_range_size(*token.groups()), len(text) // 2)
        elif text == "}" and not is_inside:
            strays += 1
        elif text == "{" and strays:
            strays -= 1
        elif text == "{":
            groups.append(_Group())
        elif text == "}":
            names, length = groups.pop().total()
            groups[-1].append(names, length)
        elif text == "," and is_inside:
            groups[-1].next_choice()
        else:
            groups[-1].append(1, len(text))
        names, length = groups[-1].total()
        if names > MOST_NAMES:
            return f"{MOST_NAMES:,} names"
        if names * length > MOST_CHARACTERS:
            return f"{MOST_CHARACTERS:,} characters in all"
        if len(groups) > DEEPEST + 1:
            return f"{DEEPEST} braces inside each other"
    return None


def _range_size(first: str, last: str, step: str | None) -> int:
    start, end = (ord(text) if text.isalpha() else int(text) for text in (first, last))
    return abs(end - start) // (int(step or 1) or 1) + 1
