"""One record as a plain document or as a conversation."""

import json
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tokenstream.text.records import BadRecord, find_columns, folded, listed, shown

Message = dict[str, Any]

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    "function_call": "assistant",
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
    "developer": "system",
}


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


def parse_record(record: Any, named: Mapping[str, str]) -> str | Conversation:
    """A plain document or a conversation."""
    if isinstance(record, str):
        return _text(record, "text")
    if isinstance(record, list | tuple):
        record = {"messages": record}
    if not isinstance(record, Mapping):
        raise BadRecord(f"a record must be an object or text, not {shown(record)}. Remove it.")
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
        chat.joiner = "" if folded(columns["completion"]) == "completion" else "\n"


def _holds_messages(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value)


def _add_messages(chat: Conversation, turns: Any, column: str, *, learn: bool = True) -> None:
    for number, turn in enumerate(_list(turns, column), start=1):
        place = f"turn {number} of {column!r}"
        fields = turn.items() if isinstance(turn, Mapping) else ()
        message = {key: value for key, value in fields if value is not None}
        speaker = message.pop("from", message.get("role"))
        if not isinstance(speaker, str):
            raise BadRecord(f"{place} has no 'role' or 'from': it is {shown(turn)}. Add one.")
        if not turn.keys() & {"content", "value", "tool_calls", "function_call"}:
            raise BadRecord(f"{place} has no 'content' or 'value', only {listed(turn)}. Add one.")
        content = _content(message.pop("value", message.get("content")), place)
        message.update(role=_ROLES.get(folded(speaker), folded(speaker)), content=content)
        calls = message.pop("tool_calls", None) or message.pop("function_call", None)
        if calls:
            message["tool_calls"] = [_tool_call(call, place) for call in _list(calls, "tool_calls")]
        elif folded(speaker) == "function_call":
            _read_calls_from_content(message, place)
        weight = message.pop("weight", 1)
        chat.add(message, learn=learn and weight != 0)


def _read_calls_from_content(message: Message, place: str) -> None:
    try:
        calls = [_tool_call(call, place) for call in _list(message["content"], place)]
    except BadRecord:
        return  # Not JSON, so it is learned as it was written.
    message.update(tool_calls=calls, calls_as_text=message["content"], content="")


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    call = _tool(call)
    if not isinstance(call["function"], Mapping) or "name" not in call["function"]:
        raise BadRecord(f"{place} has a tool call with no name: {shown(call)}. Add one.")
    arguments = call["function"].get("arguments") or {}
    return {**call, "function": {**call["function"], "arguments": _from_json(arguments)}}


def _tool(tool: Any) -> dict[str, Any]:
    """A tool or a call to one, wrapped as chat templates expect."""
    tool = _from_json(tool)
    if not isinstance(tool, Mapping):
        raise BadRecord(f"a tool must be an object, not {shown(tool)}. Mend it.")
    return dict(tool) if "function" in tool else {"type": "function", "function": tool}


def _content(content: Any, place: str) -> str:
    if isinstance(content, list) and all(isinstance(p, Mapping) and "type" in p for p in content):
        for part in content:
            if part.get("text") is None:
                raise BadRecord(f"{place} holds {part['type']!r}, and only text can be tokenized.")
        return "".join(_text(part["text"], place) for part in content)
    if isinstance(content, Mapping | list):  # A tool's result.
        content = json.dumps(content, ensure_ascii=False, default=str)
    return _text(content, place)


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
    raise BadRecord(f"{column!r} must hold text, not {shown(value)}. Mend it or name another.")


def whole_characters(text: str) -> str:
    """JSON can hold half of a surrogate pair, which no tokenizer takes. It becomes U+FFFD."""
    if text.isascii():
        return text
    try:
        text.encode()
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
        raise BadRecord(f"{column!r} must hold a list, or JSON for one, not {shown(value)}.")
    return []


def _from_json(value: Any) -> Any:
    """Tables keep nested values as JSON text."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value
