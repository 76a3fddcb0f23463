"""One record as a plain document or as a conversation."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenstream.text.conversation import Conversation, Turn, paragraphs
from tokenstream.text.parsing.padding import is_padded, remove_padding
from tokenstream.text.parsing.turns import add_turns, speaker_of, system_text, wrapped_tool
from tokenstream.text.records import ANSWER_NAMES, BadRecord, find_columns, folded, shown
from tokenstream.text.values import as_list, as_text, from_json, is_false

# How a list of messages starts when pandas has written it to a CSV file.
_PRINTED_MESSAGES = ("[{'role': ", "[{'content': ", "[{'from': ")


class Parsed(NamedTuple):
    content: str | Conversation
    columns: Mapping[str, Any]  # The one that held each part.


def parse_record(record: Any, named: Mapping[str, str]) -> Parsed:
    if isinstance(record, str):
        return Parsed(as_text(record, "text"), {})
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
        return Parsed(as_text(values["text"], columns["text"]), columns)
    chat = _conversation(values, columns)
    if "messages" in values and chat.turns and chat.turns[-1].role != "assistant":
        unread = [name for name in record if folded(name) in ANSWER_NAMES]
        if unread := [name for name in unread if name not in columns.values()]:
            chat.notices["column"] = shown(unread[0])
    return Parsed(chat, columns)


def _conversation(values: dict[str, Any], columns: dict[str, Any]) -> Conversation:
    chat = Conversation(
        tools=[wrapped_tool(tool) for tool in as_list(values.get("tools"), "tools")],
        template_arguments=_template_arguments(values.get("chat_template_kwargs")),
    )
    if "messages" in values:
        add_turns(chat, values["messages"], columns["messages"])
    else:
        for pair in as_list(values.get("history"), "history"):
            if isinstance(pair, list | tuple) and len(pair) == 2 and not _messages_in(pair):
                pair = [{"role": "user", "content": pair[0]}, {"role": "gpt", "content": pair[1]}]
            add_turns(chat, pair if isinstance(pair, list) else [pair], "history")
        _add_prompt_and_completion(chat, values, columns)
    _add_system_prompt(chat, system_text(chat, values.get("system")))
    if is_padded(values, chat):
        remove_padding(values, chat)
    if is_false(values.get("label")):
        chat.notices["label"] = f"{columns['label']!r} is false"
    return chat


def _template_arguments(cell: Any) -> dict[str, Any]:
    objects = as_list(cell, "chat_template_kwargs")
    if not all(isinstance(item, Mapping) for item in objects):
        raise BadRecord(f"'chat_template_kwargs' must hold an object, not {shown(cell)}. Mend it.")
    return {name: value for item in objects for name, value in item.items() if value is not None}


def _add_system_prompt(chat: Conversation, system: str) -> None:
    if not system.strip():
        return
    if not chat.turns or chat.turns[0].role != "system":
        chat.turns.insert(0, Turn("system", system))
    elif system.strip() not in chat.turns[0].content:
        chat.notices["system"] = shown(system)


def _add_prompt_and_completion(
    chat: Conversation, values: dict[str, Any], columns: dict[str, Any]
) -> None:
    prompt, completion = values["prompt"], values["completion"]
    if prompt_messages := _messages_in(prompt):
        add_turns(chat, prompt_messages, columns["prompt"], learn=False)
    else:
        parts = [as_text(prompt, columns["prompt"]), as_text(values.get("input"), "input")]
        if parts[0].startswith(_PRINTED_MESSAGES):
            chat.notices["not_json"] = f"{columns['prompt']!r} is {shown(parts[0])}"
        chat.turns.append(Turn("user", paragraphs(*parts)))
    # After a prompt of plain text, JSON is the answer itself, whatever it holds.
    is_plain = isinstance(completion, str) and not prompt_messages
    if not is_plain and (messages := _messages_in(completion)):
        add_turns(chat, messages, columns["completion"])
    else:
        answer = Turn("assistant", as_text(completion, columns["completion"]))
        answer.learn = answer.is_answer
        chat.turns.append(answer)
    if len(chat.turns) == 2 and not prompt_messages:
        chat.joiner = "" if folded(columns["completion"]) == "completion" else "\n"


def _messages_in(cell: Any) -> list[Any]:
    """The messages of a cell that may hold those or plain text."""
    if isinstance(cell, str):
        items = from_json(cell) if cell.startswith("[") else None
        return items if isinstance(items, list) and all(map(_is_message, items)) else []
    if isinstance(cell, list | tuple) and any(isinstance(item, Mapping) for item in cell):
        return list(cell)
    return [cell] if _is_message(cell) else []


def _is_message(item: Any) -> bool:
    return speaker_of(item) is not None and bool(item.keys() & {"content", "value", "tool_calls"})
