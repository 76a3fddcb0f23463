"""Messages, in the spellings of the common trainers, as turns."""

from collections.abc import Mapping
from typing import Any

from tokenstream.text.conversation import REASONING_FIELDS, ROLES, Conversation, Turn, paragraphs
from tokenstream.text.records import BadRecord, folded, listed, shown
from tokenstream.text.values import as_list, as_text, from_json, is_false, to_json, without_nulls

_CALLING_ROLES = ("function_call", "tool_call", "tool_calls")
_RESULT_ROLES = ("observation", "function", "function_response", "ipython", "tool_response")
_ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(_CALLING_ROLES, "assistant"),
    **dict.fromkeys((*_RESULT_ROLES, "tool_result", "tool_results"), "tool"),
    "developer": "system",
}
_CONTENT_FIELDS = {"content", "value", "tool_calls", "function_call", "refusal", *REASONING_FIELDS}
_LEARN_FLAGS = (
    *("weight", "loss", "loss_weight", "loss_scale", "loss_mask"),
    *("train", "training", "trainable", "learn"),
)
# The first two are about characters, and trainers differ on which value of "mask" means a loss.
_UNAPPLIED_FLAGS = ("train_detail", "training_detail", "mask")
_ARGUMENT_FIELDS = ("arguments", "parameters", "args", "input")


def add_turns(chat: Conversation, messages: Any, column: str, *, learn: bool = True) -> None:
    for number, listed_message in enumerate(as_list(messages, column), start=1):
        for message in _unpaired(from_json(listed_message)):
            _add_turn(chat, message, f"turn {number} of {column!r}", learn=learn)


def system_text(chat: Conversation, cell: Any) -> str:
    """The text of a system prompt that has a column of its own."""
    if _as_parts(cell, "system") is None:
        return as_text(cell, "system")
    turn = Turn("system", "")
    _read_content(chat, turn, cell, "system")
    return turn.content


def speaker_of(message: Any) -> str | None:
    if not isinstance(message, Mapping):
        return None
    speaker = message.get("from") or message.get("role")
    return folded(speaker) if isinstance(speaker, str) else None


def _unpaired(message: Any) -> list[Any]:
    """An exchange such as {"human": ..., "assistant": ...} is two messages."""
    is_exchange = isinstance(message, Mapping) and {"human", "assistant"} <= message.keys()
    if not is_exchange or speaker_of(message):
        return [message]
    speakers = [name for name in ("system", "human", "assistant") if message.get(name) is not None]
    return [{"role": speaker, "content": message[speaker]} for speaker in speakers]


def _add_turn(chat: Conversation, message: Any, place: str, *, learn: bool) -> None:
    speaker = speaker_of(message)
    if speaker is None:
        raise BadRecord(f"{place} has no 'role' or 'from': it is {shown(message)}. Add one.")
    if not message.keys() & _CONTENT_FIELDS:
        raise BadRecord(f"{place} has no 'content' or 'value', only {listed(message)}. Add one.")
    fields = {key: value for key, value in message.items() if value is not None}
    holders = ("value", "content") if "from" in fields else ("content", "value")
    content = next((fields[n] for n in (*holders, "refusal") if fields.get(n, "") != ""), "")
    calls = fields.get("tool_calls") or fields.get("function_call")
    turn = Turn(_ROLES.get(speaker, speaker), "")
    if turn.role not in ROLES:
        chat.notices.setdefault("role", f"{place} is {shown(speaker)}")
    if reasoning := [fields[name] for name in REASONING_FIELDS if fields.get(name)]:
        turn.reasoning = as_text(reasoning[0], place)
    turn.calls = [_tool_call(call, place) for call in as_list(calls, "tool_calls")]
    _read_content(chat, turn, content, place)
    if speaker in _CALLING_ROLES and not turn.calls:
        _read_calls_from_content(turn, place)
    is_wanted = _read_flags(chat, turn, fields, place)
    turn.learn = learn and is_wanted and turn.is_answer
    read = {"from", "role", "weight", *_CONTENT_FIELDS}
    turn.fields = {key: value for key, value in fields.items() if key not in read}

    # A "tool_call" message is one call of the assistant's turn, which may have begun already.
    if speaker == "tool_call" and turn.calls and chat.turns and _continues(chat.turns[-1], turn):
        begun = chat.turns[-1]
        begun.calls += turn.calls
        begun.calls_as_text = ""
    else:
        chat.turns.append(turn)


def _continues(earlier: Turn, turn: Turn) -> bool:
    only_calls = not (turn.content or turn.reasoning)
    return earlier.role == "assistant" and earlier.learn == turn.learn and only_calls


def _read_flags(chat: Conversation, turn: Turn, fields: dict[str, Any], place: str) -> bool:
    """Whether the flags let the turn be learned."""
    is_wanted = from_json(fields.get("masked")) not in (1, "True")
    for name in _LEARN_FLAGS:
        if name not in fields:
            continue
        value = from_json(fields[name])
        if value == 0 or is_false(value):
            is_wanted = False
        elif value not in (1, "True") or turn.role != "assistant":
            chat.notices.setdefault("flag", f"{place} has {name!r}: {shown(value)}")
    for name in _UNAPPLIED_FLAGS:
        if fields.get(name, []) not in ([], ""):
            chat.notices.setdefault("flag", f"{place} has {name!r}")
    return is_wanted


def _read_content(chat: Conversation, turn: Turn, content: Any, place: str) -> None:
    if (parts := _as_parts(content, turn.role)) is not None:
        for part in parts:
            _read_part(turn, part, place)
            if flags := [name for name in _LEARN_FLAGS if part.get(name) not in (None, 1)]:
                chat.notices.setdefault("flag", f"a part of {place} has {flags[0]!r}")
    elif isinstance(content, Mapping | list):
        turn.content = as_text(to_json(content), place)
        turn.data = content if turn.role == "tool" else None
    else:
        turn.content = as_text(content, place)


def _as_parts(content: Any, role: str) -> list[Mapping[str, Any]] | None:
    """The parts of a message's content, each with its type. None if it is text or other data."""
    if isinstance(content, Mapping):
        is_part = role != "tool" and "type" in content and _is_plain_text(content)
        return [content] if is_part else None
    if not isinstance(content, list):
        return None
    if content and role != "tool" and all(map(_is_plain_text, content)):
        return [{"type": "text", "text": part["text"]} for part in content]
    typed = [part for part in content if isinstance(part, Mapping) and "type" in part]
    if any(map(_is_plain_text, typed)):
        content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in content]
    if not all(isinstance(part, Mapping) and "type" in part for part in content):
        return None
    # What a tool returns may have a field called "type" of its own.
    has_text = any(part["type"] == "text" or part.get("text") for part in content)
    return content if role != "tool" or has_text else None


def _is_plain_text(part: Any) -> bool:
    """Whether it is {"text": ...}, with or without the type "text", and nothing else."""
    if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
        return False
    return without_nulls(part).keys() <= {"type", "text"} and part.get("type") in (None, "text")


def _read_part(turn: Turn, part: Mapping[str, Any], place: str) -> None:
    kind = str(part["type"])
    values = (part.get(name) for name in ("text", "value", "content", kind))
    value = next((value for value in values if value is not None), None)
    if kind in REASONING_FIELDS:
        turn.reasoning = paragraphs(turn.reasoning, as_text(value, place))
    elif kind in (*_CALLING_ROLES, "tool_use"):
        turn.calls += [_tool_call(call, place) for call in as_list(value or part, place)]
    elif kind in ("text", "refusal") or part.get("text") is not None:
        turn.content += as_text(value, place)
    else:
        raise BadRecord(f"{place} holds {kind!r}, and only text can be tokenized.")


def _read_calls_from_content(turn: Turn, place: str) -> None:
    try:
        turn.calls = [_tool_call(call, place) for call in as_list(turn.content, place)]
    except BadRecord:
        return  # Not JSON, so it is learned as it was written.
    turn.calls_as_text = turn.content
    turn.content = ""


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    call = wrapped_tool(call)
    if not isinstance(call["function"], Mapping) or call["function"].get("name") is None:
        raise BadRecord(f"{place} has a tool call with no name: {shown(call)}. Add one.")
    function = {key: value for key, value in call["function"].items() if value is not None}
    function["name"] = as_text(function["name"], place)
    held_in = next((name for name in _ARGUMENT_FIELDS if name in function), "arguments")
    arguments = function.get(held_in) or {}
    if held_in != "arguments":
        del function[held_in]
    fields = {key: value for key, value in call.items() if value is not None}
    return {**fields, "function": {**function, "arguments": arguments}}


def wrapped_tool(tool: Any) -> dict[str, Any]:
    """A tool or a call to one, as chat templates expect it."""
    tool = from_json(tool)
    if not isinstance(tool, Mapping):
        raise BadRecord(f"a tool must be an object, not {shown(tool)}. Mend it.")
    if "function" in tool:
        return {**tool, "function": from_json(tool["function"])}
    return {"type": "function", "function": tool}
