"""Chat templates, rendered as transformers renders them.

Rendering them here keeps transformers and torch out of the workers, and fixes the date that some
templates print for the whole job.
"""

import json
import os
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from tokenstream.formats.text import read_text
from tokenstream.text.records import BadRecord, listed
from tokenstream.text.tokenizer import Tokenizer

Message = dict[str, Any]

# Stands at both ends of what a template's {% generation %} block printed.
GENERATION_MARK = "\ufdd0generation\ufdd1"

# The variables that a template gets from the record, and so never as arguments.
_FROM_THE_RECORD = {"messages", "tools", "add_generation_prompt"}

_PLAIN = (
    "{{ bos }}{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}Assistant:\n{% endif %}"
)


class ChatTemplate:
    def __init__(
        self, sources: str | Mapping[str, str], tokenizer: Tokenizer, arguments: Mapping[str, Any]
    ) -> None:
        if sources == "plain":
            sources = _PLAIN.replace("bos", "''" if tokenizer.bos_id is None else "bos_token")
        self.sources = {"default": sources} if isinstance(sources, str) else dict(sources)
        if "default" not in self.sources:
            raise ValueError(
                f"{tokenizer.name} has the chat templates {sorted(self.sources)} and no default. "
                "Pass one as chat_template."
            )
        for source in self.sources.values():
            _compile(source)
        self.argument_names = (
            set().union(*map(_names_read, self.sources.values())) - _FROM_THE_RECORD
        )
        if unread := arguments.keys() - self.argument_names:
            raise ValueError(
                f"The chat template takes no argument called {listed(sorted(unread))}. Check "
                "chat_template_kwargs (--template-arg) against the template's text."
            )
        self._variables = {
            **tokenizer.named_tokens,
            "strftime_now": datetime.now().strftime,
            "documents": None,
            **arguments,
        }
        self._wants_parts = False
        if not self._prints_content():  # Some, made for images, print only lists of parts.
            self._wants_parts = True
            self._wants_parts = self._prints_content()

    def render(
        self,
        messages: list[Message],
        tools: list[Any] | None,
        arguments: Mapping[str, Any],
        *,
        prompt: bool = False,
    ) -> str:
        """`prompt` adds what opens the assistant's next turn."""
        source = self.sources["default"]
        if tools:
            source = self.sources.get("tool_use") or source
        if self._wants_parts:
            messages = [
                {**m, "content": [{"type": "text", "text": m["content"]}]}
                if isinstance(m["content"], str)
                else m
                for m in messages
            ]
        try:
            return _compile(source).render(
                messages=messages,
                tools=tools or None,
                add_generation_prompt=prompt,
                **{**self._variables, **arguments},
            )
        except Exception as error:  # A template is a program, and may fail in any way.
            raise BadRecord(f"the chat template refuses it ({error}). Mend it.") from None

    def _prints_content(self) -> bool:
        try:
            return "probe_7f3a" in self.render(
                [{"role": "user", "content": "probe_7f3a"}], None, {}
            )
        except BadRecord:
            return False


def check_template_arguments(arguments: Mapping[str, Any] | None) -> dict[str, Any]:
    """As the plain data that a manifest holds."""
    if not isinstance(arguments, Mapping | None):
        raise TypeError(
            "chat_template_kwargs must be a mapping such as {'enable_thinking': False}, "
            f"not {arguments!r}"
        )
    try:
        return dict(json.loads(json.dumps(dict(arguments or {}))))
    except TypeError as error:
        raise TypeError(f"chat_template_kwargs must hold what JSON can: {error}") from None


def choose_template(
    choice: "str | os.PathLike[str] | None", tokenizer: Tokenizer, arguments: Mapping[str, Any]
) -> ChatTemplate | None:
    """The tokenizer's own, or `choice`: "plain", "none", Jinja text or a file of it."""
    if sources := tokenizer.chat_template if choice is None else _chosen_source(choice):
        return ChatTemplate(sources, tokenizer, arguments)
    if arguments:
        raise ValueError(
            "chat_template_kwargs (--template-arg) needs a chat template, and there is none. "
            "Pass one as chat_template (--chat-template)."
        )
    return None


def _chosen_source(choice: "str | os.PathLike[str]") -> str | None:
    text = os.fspath(choice)
    if text == "none":
        return None
    if text != "plain" and "{{" not in text:
        if not os.path.isfile(os.path.expanduser(text)):
            raise ValueError(
                f"chat_template must be 'plain', 'none', Jinja text or a file of it, not {text!r}"
            )
        text = "".join(read_text([Path(text).expanduser().read_bytes()], text))
        if not text.strip():
            raise ValueError(f"The chat template {os.fspath(choice)!r} is an empty file.")
    return text


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("mark"), [], [], body).set_lineno(line)

    def mark(self, caller: Callable[[], str]) -> str:
        return GENERATION_MARK + caller() + GENERATION_MARK


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _names_read(source: str) -> set[str]:
    names = _compile(source).environment.parse(source).find_all(nodes.Name)
    return {name.name for name in names if name.ctx == "load"}


@lru_cache(maxsize=8)
def _compile(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    environment.filters["tojson"] = _to_json  # Jinja's own escapes HTML and sorts keys.
    try:
        return environment.from_string(source, globals={"raise_exception": _refuse})
    except jinja2.TemplateSyntaxError as error:
        raise ValueError(
            f"The chat template is not valid at line {error.lineno}: {error}"
        ) from None
