"""A conversation as one text, with the spans that the assistant said.

Most templates do not mark those spans. To find a turn, the conversation is rendered again with a
placeholder for that turn: what differs is the turn. This holds where comparing prefixes does not,
as with templates that treat the last turn specially.
"""

import json
import re
from functools import cached_property
from itertools import accumulate
from os.path import commonprefix
from typing import Any

from tokenstream.errors import DataError
from tokenstream.text.parsing import Conversation, Message, whole_characters
from tokenstream.text.records import BadRecord
from tokenstream.text.template import GENERATION_MARK, ChatTemplate
from tokenstream.text.tokenizer import Span, Tokenizer

_HOLE = "\ufdd0turn\ufdd1"
_PROBE = "probe_7f3a"
_USER = {"role": "user", "content": "Hello"}
_ASSISTANT = {"role": "assistant", "content": "Hello"}
_CALL = {"id": "call00001", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
_TOOL = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
_MATCHES_NOTHING = "(?!)"
_TOOLS_HEADING = "You can call these tools:"


class ChatFormatter:
    def __init__(self, template: ChatTemplate | None, tokenizer: Tokenizer) -> None:
        self._template, self._name = template, tokenizer.name
        self._eos = "" if tokenizer.eos_id is None else tokenizer.decode([tokenizer.eos_id])
        self._bos = "" if tokenizer.bos_id is None else tokenizer.decode([tokenizer.bos_id])
        tokens = sorted(filter(str.strip, tokenizer.added_tokens), key=len, reverse=True)
        self._special_tokens = tuple(tokens)

    def format(self, chat: Conversation) -> tuple[str, list[Span]]:
        """The text, and the assistant's turns in it, each with the token that ends it."""
        if self._template is None:
            return self._joined(chat)
        chat = self._adapted(chat)
        marked = self._template.render(chat.messages, chat.tools)
        parts = whole_characters(marked).split(GENERATION_MARK)
        text = "".join(parts)
        self._check_nothing_is_left_out(chat, text)
        learns_every_answer = chat.learn == [m["role"] == "assistant" for m in chat.messages]
        if len(parts) > 1 and learns_every_answer:
            marks = list(accumulate(map(len, parts)))
            spans = [
                (start, end if self._is_closed(text, end) else self._end_of_turn(text, end))
                for start, end in zip(marks[::2], marks[1::2], strict=False)
            ]
        else:
            spans = [self._find(chat, i, text) for i, learn in enumerate(chat.learn) if learn]
        spans = _disjoint(spans)
        if spans and chat.learn[-1] and not self._is_closed(text, spans[-1][1]):
            text = text[: spans[-1][1]] + self._eos  # Or the model would never learn to stop.
            spans[-1] = spans[-1][0], len(text)
        return text, spans

    def _joined(self, chat: Conversation) -> tuple[str, list[Span]]:
        if chat.joiner is None or chat.tools:
            raise DataError(
                f"Conversations need a chat template, and there is none for {self._name}. Use a "
                "chat model's tokenizer, or pass chat_template='plain' or a Jinja file "
                "(--chat-template)."
            )
        *before, completion = (message["content"] for message in chat.messages)
        prompt = self._bos + "\n\n".join(before) + chat.joiner
        text = prompt + completion.removesuffix(self._eos) + self._eos
        return text, [(len(prompt), len(text))]

    def _find(self, chat: Conversation, index: int, text: str) -> Span:
        earlier = chat.messages[:index]
        turn = chat.messages[index]
        later = chat.messages[index + 1 :]
        hole = {"role": "assistant", "content": _HOLE}
        with_hole = self._try([*earlier, hole, *later], chat.tools)
        before, _, after = with_hole.partition(_HOLE)
        found = _HOLE in with_hole
        start, end = len(before), len(text) - len(after)
        same_after = found and text.endswith(after)
        if same_after and text.startswith(before):
            if text[start:end].strip() == turn["content"].strip() and "tool_calls" not in turn:
                return start, self._end_of_turn(text, end)
        elif found:
            start = len(commonprefix([before, text]))  # noqa: RUF071
        # The template adds to this turn, as for a tool call. It begins where the prompt ends.
        prompt = self._try(earlier, chat.tools, prompt=True)
        if prompt and text.startswith(prompt):
            start, found = len(prompt), True
        through = self._try([*earlier, turn], chat.tools).rstrip()
        stops_here = found and text.startswith(through) and len(through) > start
        # Some templates print a tool's result inside the turn, so the earlier end counts.
        if same_after and not (stops_here and len(through) < end):
            return start, self._end_of_turn(text, end)
        if stops_here:
            return start, len(through)
        raise BadRecord(
            f"the chat template does not show where turn {index + 1} begins and ends. Pass a "
            "chat_template with {% generation %} blocks."
        )

    def _end_of_turn(self, text: str, at: int) -> int:
        if self._closing and text.startswith(self._closing, at):
            return at + len(self._closing)
        token = self._special_token.match(text, at)
        return token.end() if token else at

    def _is_closed(self, text: str, end: int) -> bool:
        return text[:end].rstrip().endswith(self._special_tokens)

    @cached_property
    def _special_token(self) -> re.Pattern[str]:
        any_token = "|".join(map(re.escape, self._special_tokens)) or _MATCHES_NOTHING
        return re.compile(rf"\s*(?:{any_token})")

    @cached_property
    def _closing(self) -> str:
        """What ends an answer both in the middle of a conversation and at its end."""
        answer = [_USER, {"role": "assistant", "content": _HOLE}]
        last, middle = (self._try(m).partition(_HOLE)[2] for m in (answer, [*answer, _USER]))
        if not middle.startswith(last) and (token := self._special_token.search(last)):
            last = last[: token.end()]
        return last.rstrip() or last

    def _try(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        """The rendered text, or "" where the template refuses."""
        try:
            text = self._template.render(messages, tools, prompt=prompt) if self._template else ""
        except BadRecord:
            return ""
        return whole_characters(text).replace(GENERATION_MARK, "")

    @cached_property
    def _shows(self) -> dict[str, bool]:
        """What the template prints. Many pass over tools, and some over system prompts, unasked."""
        tools = [{"type": "function", "function": _TOOL}]
        call = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        result = {"role": "tool", "content": "result", "tool_call_id": _CALL["id"], "name": "f"}
        other_tools = [{"type": "function", "function": {**_TOOL, "name": "f"}}]
        calls = _PROBE in self._try([_USER, call, result, _ASSISTANT], other_tools)
        exchange = [_USER, call if calls else _ASSISTANT, {**result, "content": _HOLE}, _ASSISTANT]
        return {
            "system": _HOLE in self._try([{"role": "system", "content": _HOLE}, _USER, _ASSISTANT]),
            "tools": _PROBE in self._try([_USER, _ASSISTANT], tools),
            "calls": calls,
            "results": _HOLE in self._try(exchange, other_tools),
        }

    def _adapted(self, chat: Conversation) -> Conversation:
        """The conversation, with whatever the template would leave out moved into plain text."""
        messages = [dict(message) for message in chat.messages]
        learn = list(chat.learn)
        tools = chat.tools
        for message in messages:
            as_written = message.pop("calls_as_text", None)
            if "tool_calls" in message and not self._shows["calls"]:
                calls = _as_lines(message.pop("tool_calls"))
                message["content"] = as_written or _paragraphs(message["content"], calls)
            if message["role"] == "tool" and not self._shows["results"]:
                message["role"] = "user"
        _link_results_to_calls(messages)
        if tools and not self._shows["tools"]:
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": ""})
                learn.insert(0, False)
            listing = f"{_TOOLS_HEADING}\n{_as_lines(tools)}"
            messages[0]["content"] = _paragraphs(messages[0]["content"], listing)
            tools = []
        if messages[0]["role"] == "system" and not self._shows["system"]:
            messages[0]["role"] = "user"
            if messages[1]["role"] == "user":
                messages[1]["content"] = _paragraphs(messages[0]["content"], messages[1]["content"])
                del messages[0], learn[0]
        return Conversation(messages, learn, tools)

    def _check_nothing_is_left_out(self, chat: Conversation, text: str) -> None:
        for index, message in enumerate(chat.messages):
            role = message["role"]
            usual = role in ("user", "assistant", "tool") or (role, index) == ("system", 0)
            if not usual and message["content"].strip() not in text:
                raise BadRecord(
                    f"the chat template leaves out turn {index + 1}, whose role is {role!r}. "
                    "Give it the role 'user' or 'assistant'."
                )


def _link_results_to_calls(messages: list[Message]) -> None:
    """Some templates need the ids and names that ShareGPT records lack."""
    waiting: list[dict[str, Any]] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            message["tool_calls"] = [
                {**call, "id": call.get("id") or f"c{index:05d}{n:03d}"}
                for n, call in enumerate(message["tool_calls"])
            ]
            waiting = list(message["tool_calls"])
        elif message["role"] == "tool" and waiting and "tool_call_id" not in message:
            call = waiting.pop(0)
            message.update(
                tool_call_id=call["id"], name=message.get("name", call["function"]["name"])
            )


def _disjoint(spans: list[Span]) -> list[Span]:
    result: list[Span] = []
    for start, end in spans:
        start = max(start, result[-1][1]) if result else start
        if start < end:
            result.append((start, end))
    return result


def _as_lines(tools: list[Any]) -> str:
    return "\n".join(json.dumps(t["function"], ensure_ascii=False, default=str) for t in tools)


def _paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
