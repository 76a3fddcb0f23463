"""Records in the layouts that people use, as plain documents or as conversations."""

import datetime
import decimal
import json
import math
import os
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

Message = dict[str, Any]

PARTS = ("text", "messages", "prompt", "input", "completion", "system", "history", "tools")

# The first layout whose columns a record has is the one used.
_LAYOUTS: list[dict[str, str]] = [
    *({"messages": name} for name in ("messages", "conversations", "conversation")),
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "instruction", "completion": "response"},
    {"text": "text"},
    {"prompt": "prompt", "completion": "response"},
    {"prompt": "question", "completion": "answer"},
    {"prompt": "question", "completion": "response"},
    {"prompt": "query", "completion": "response"},
    {"prompt": "problem", "completion": "solution"},
    {"prompt": "input", "completion": "output"},
    {"text": "content"},
]
_OPTIONAL = {
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
}
_KNOWN_NAMES = {
    "role",
    *(name for layout in _LAYOUTS for name in layout.values()),
    *(name for names in _OPTIONAL.values() for name in names),
}
_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "developer": "system",
}


class Record(NamedTuple):
    value: Any
    key: str
    origin: str  # The file, or "The input".
    place: str  # Such as "line 7".


class BadRecord(Exception):
    """A fault in one record. The caller knows the file and line."""


@dataclass
class Conversation:
    messages: list[Message] = field(default_factory=list)
    learn: list[bool] = field(default_factory=list)  # For each message.
    tools: list[Any] = field(default_factory=list)
    # What goes between a lone prompt and its completion when there is no chat template.
    joiner: str | None = None

    def add(self, message: Message, *, learn: bool = True) -> None:
        said = message["content"].strip() or message.get("tool_calls")
        self.messages.append(message)
        self.learn.append(learn and message["role"] == "assistant" and bool(said))


def check_columns(columns: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(columns, Mapping | None):
        raise TypeError(f"columns must be a mapping such as {{'text': 'body'}}, not {columns!r}")
    named = dict(columns or {})
    for part, name in named.items():
        if part not in PARTS or not isinstance(name, str):
            raise ValueError(
                f"columns maps one of {', '.join(PARTS)} to the name of a column, "
                f"not {part!r} to {name!r}"
            )
    kinds = [{"text"}, {"messages"}, {"prompt", "completion"}]
    if sum(bool(kind & named.keys()) for kind in kinds) > 1 or ("text" in named and len(named) > 1):
        raise ValueError("columns names text, or messages, or prompt and completion: not several")
    return named


def find_columns(names: Iterable[Any], named: Mapping[str, str]) -> dict[str, Any]:
    """The column that holds each part, among `names`. Those that are `named` come first."""
    return _find_columns(tuple(names), tuple(named.items()))


@lru_cache(maxsize=256)
def _find_columns(names: tuple[Any, ...], named: tuple[tuple[str, str], ...]) -> dict[str, Any]:
    chosen = {part: column_named(name, names) for part, name in named}
    free = {_fold(name): name for name in reversed(names) if name not in chosen.values()}
    if "role" in free:  # One turn of a conversation must not pass for a plain document.
        free.pop("content", None)
    required = chosen.keys() - _OPTIONAL.keys()
    for layout in _LAYOUTS:
        if required <= layout.keys() and all(p in chosen or n in free for p, n in layout.items()):
            found = {part: free.pop(n) for part, n in layout.items() if part not in chosen} | chosen
            for part, usual in _OPTIONAL.items():
                present = [free[name] for name in usual if name in free]
                if present and "text" not in found and (part != "input" or "prompt" in found):
                    found.setdefault(part, present[0])
            return found
    raise BadRecord(
        f"no text, messages, or prompt and completion among its columns ({_listed(names)}). "
        "Name them with columns={'text': NAME} or {'prompt': NAME, 'completion': NAME} "
        "(--column text=NAME)."
    )


def columns_in_use(names: Iterable[Any], named: Iterable[str]) -> list[Any]:
    """Those of `names` that are `named`, or that some layout could read."""
    known = _KNOWN_NAMES | {_fold(name) for name in named}
    return [name for name in names if _fold(name) in known]


def column_named(name: str, names: Sequence[Any]) -> Any:
    for matches in (lambda other: other == name, lambda other: _fold(other) == _fold(name)):
        for other in filter(matches, names):
            return other
    raise BadRecord(f"no column {name!r} among its columns ({_listed(names)}). Check the name.")


def parse_record(record: Any, named: Mapping[str, str]) -> str | Conversation:
    """A plain document or a conversation."""
    if isinstance(record, str):
        return _text(record, "text")
    if isinstance(record, list | tuple):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise BadRecord(f"a record must be an object or text, not {_shown(record)}. Remove it.")
    try:
        columns = find_columns([k for k, value in record.items() if value is not None], named)
    except BadRecord:  # Tables fill the columns that a record lacks with nulls, so those come last.
        columns = find_columns(record, named)
    values = {part: record[name] for part, name in columns.items()}
    if "text" in values:
        return _text(values["text"], columns["text"])
    return _conversation(values, columns)


def _conversation(values: dict[str, Any], columns: dict[str, Any]) -> Conversation:
    chat = Conversation(tools=[_tool(tool) for tool in _list(values.get("tools"), "tools")])
    if "messages" in values:
        _add_messages(chat, values["messages"], columns["messages"])
    else:
        for pair in _list(values.get("history"), "history"):
            if isinstance(pair, list | tuple) and len(pair) == 2:
                pair = [{"role": "user", "content": pair[0]}, {"role": "gpt", "content": pair[1]}]
            _add_messages(chat, pair if isinstance(pair, list) else [pair], "history")
        _add_prompt_and_completion(chat, values, columns)
    system = _text(values.get("system"), "system")
    if system.strip() and not any(message["role"] == "system" for message in chat.messages[:1]):
        chat.messages.insert(0, {"role": "system", "content": system})
        chat.learn.insert(0, False)
    return chat


def _add_prompt_and_completion(
    chat: Conversation, values: dict[str, Any], columns: dict[str, Any]
) -> None:
    prompt, completion = values["prompt"], values["completion"]
    if _holds_messages(prompt):
        _add_messages(chat, prompt, columns["prompt"], learn=False)
    else:
        parts = [_text(prompt, columns["prompt"]), _text(values.get("input"), "input")]
        chat.add({"role": "user", "content": "\n\n".join(filter(None, parts))})
    if _holds_messages(completion):
        _add_messages(chat, completion, columns["completion"])
    else:
        chat.add({"role": "assistant", "content": _text(completion, columns["completion"])})
    if len(chat.messages) == 2 and not _holds_messages(prompt):
        chat.joiner = "" if _fold(columns["completion"]) == "completion" else "\n"


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


def _add_messages(chat: Conversation, turns: Any, column: str, *, learn: bool = True) -> None:
    for number, turn in enumerate(_list(turns, column), start=1):
        where = f"turn {number} of {column!r}"
        fields = turn.items() if isinstance(turn, Mapping) else ()
        message = {key: value for key, value in fields if value is not None}
        speaker = message.pop("from", message.get("role"))
        if not isinstance(speaker, str):
            raise BadRecord(f"{where} has no 'role' or 'from': it is {_shown(turn)}. Add one.")
        if not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
            raise BadRecord(f"{where} has no 'content' or 'value', only {_listed(turn)}. Add one.")
        content = _content(message.pop("value", message.get("content")), where)
        message.update(role=_ROLES.get(_fold(speaker), _fold(speaker)), content=content)
        calls = message.pop("tool_calls", None) or message.pop("function_call", None)
        if calls:
            message["tool_calls"] = [_tool_call(call, where) for call in _list(calls, "tool_calls")]
        elif _fold(speaker) == "function_call":
            _read_calls_from_content(message, where)
        weight = message.pop("weight", 1)
        chat.add(message, learn=learn and weight != 0)


def _read_calls_from_content(message: Message, where: str) -> None:
    try:
        calls = [_tool_call(call, where) for call in _list(message["content"], where)]
    except BadRecord:
        return  # Not JSON, so it is learned as it was written.
    message.update(tool_calls=calls, calls_as_text=message["content"], content="")


def _tool_call(call: Any, where: str) -> dict[str, Any]:
    call = _tool(call)
    if not isinstance(call["function"], Mapping) or "name" not in call["function"]:
        raise BadRecord(f"{where} has a tool call with no name: {_shown(call)}. Add one.")
    arguments = call["function"].get("arguments") or {}
    return {**call, "function": {**call["function"], "arguments": _from_json(arguments)}}


def _tool(tool: Any) -> dict[str, Any]:
    """A tool or a call to one, wrapped as chat templates expect."""
    tool = _from_json(tool)
    if not isinstance(tool, Mapping):
        raise BadRecord(f"a tool must be an object, not {_shown(tool)}. Mend it.")
    return dict(tool) if "function" in tool else {"type": "function", "function": tool}


def _content(content: Any, where: str) -> str:
    if isinstance(content, list) and all(isinstance(p, Mapping) and "type" in p for p in content):
        for part in content:
            if part.get("text") is None:
                raise BadRecord(f"{where} holds {part['type']!r}, and only text can be tokenized.")
        return "".join(_text(part["text"], where) for part in content)
    if isinstance(content, Mapping | list):  # A tool's result.
        content = json.dumps(content, ensure_ascii=False, default=str)
    return _text(content, where)


def _text(value: Any, column: str) -> str:
    if isinstance(value, str):
        return whole_characters(value)
    if isinstance(value, bytes):  # Older Parquet writers do not mark text as text.
        with suppress(UnicodeDecodeError):
            return value.decode()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, int | float | np.number):
        return str(value)
    raise BadRecord(f"{column!r} must hold text, not {_shown(value)}. Mend it or name another.")


def whole_characters(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes. It becomes U+FFFD."""
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return text


def _list(value: Any, column: str) -> Sequence[Any]:
    value = _from_json(value)
    if isinstance(value, list | tuple | np.ndarray):
        return list(value)
    if isinstance(value, Mapping):
        return [value]
    if _text(value, column).strip():
        raise BadRecord(f"{column!r} must hold a list, or JSON for one, not {_shown(value)}.")
    return []


def _from_json(value: Any) -> Any:
    """Tables keep nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _fold(name: Any) -> str:
    return str(name).strip().lower()


def _listed(names: Iterable[Any]) -> str:
    return ", ".join(_shown(name) for name in list(names)[:20]) or "none"


def _shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def plain_data(value: Any) -> Any:
    """For json.dumps: the values that tables and data sets hold, as JSON's own types."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    raise TypeError(f"a {type(value).__name__} is not text or plain data. Convert it first.")
