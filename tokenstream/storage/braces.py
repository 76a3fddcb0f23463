"""How much a brace pattern stands for, worked out without expanding it."""

import re
from dataclasses import dataclass

MOST_NAMES = 1_000_000
MOST_CHARACTERS = 1_000_000_000
MOST_CHOICES = 3_000_000  # Each takes braceexpand a few microseconds.
DEEPEST = 32

_END = r"(-?\d+|[A-Za-z])"
_TOKEN = re.compile(rf"\{{{_END}\.\.{_END}(?:\.\.-?(\d+))?\n?\}}|[{{}},]|[^{{}},]+")
_LONGEST_RANGE = 200


@dataclass
class _Group:
    """A pair of braces as far as it has been read: its finished choices, and the current one."""

    finished_names: int = 0
    finished_length: int = 0
    finished_choices: int = 0
    names: int = 1
    length: int = 0
    choices: int = 0

    def append(self, names: int, length: int, choices: int = 0) -> None:
        self.names *= names
        self.length += length
        self.choices += choices

    def next_choice(self) -> None:
        self.finished_names, self.finished_length, self.finished_choices = self.total()
        self.names, self.length, self.choices = 1, 0, 0

    def total(self) -> tuple[int, int, int]:
        """How many names it stands for, and the most characters and choices that one takes."""
        longest = max(self.finished_length, self.length)
        return self.finished_names + self.names, longest, max(self.finished_choices, self.choices)


def excess(pattern: str) -> str | None:
    """The limit that the pattern is over, in words. None when it is safe to expand."""
    groups = [_Group()]
    strays = 0  # braceexpand pairs a "}" that closes nothing with the next "{".
    for token in _TOKEN.finditer(pattern):
        text, is_inside = token[0], len(groups) > 1
        if token[1]:
            if len(text) > _LONGEST_RANGE:
                return f"{_LONGEST_RANGE} characters in a range"
            groups[-1].append(_range_size(*token.groups()), len(text) // 2, 1)
        elif text == "}" and not is_inside:
            strays += 1
        elif text == "{" and strays:
            strays -= 1
        elif text == "{":
            groups.append(_Group())
        elif text == "}":
            names, length, choices = groups.pop().total()
            groups[-1].append(names, length, choices + 1)
        elif text == "," and is_inside:
            groups[-1].next_choice()
        else:
            groups[-1].append(1, len(text))
        names, length, choices = groups[-1].total()
        if names > MOST_NAMES:
            return f"{MOST_NAMES:,} names"
        if names * length > MOST_CHARACTERS:
            return f"{MOST_CHARACTERS:,} characters in all"
        if names * choices > MOST_CHOICES:
            return f"{MOST_CHOICES:,} names times braces in a name"
        if len(groups) > DEEPEST + 1:
            return f"{DEEPEST} braces inside each other"
    return None


def _range_size(first: str, last: str, step: str | None) -> int:
    start, end = (ord(text) if text.isalpha() else int(text) for text in (first, last))
    return abs(end - start) // (int(step or 1) or 1) + 1
