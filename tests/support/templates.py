"""Published chat templates, read from the trl package, and a tokenizer for any template."""

import importlib.util
import re
from pathlib import Path

# A template of our own with the habits of Mistral v0.3's: it lists the tools before the last user
# turn, checks the order of roles and the length of ids, and prints calls in place of their text.
TOOLS_LAST = (
    "{% set spoken = messages | rejectattr('role', 'in', ['tool', 'system']) | list %}"
    "{% for m in spoken if not m.tool_calls %}{% if m.role != loop.cycle('user', 'assistant') %}"
    "{{ raise_exception('take turns') }}{% endif %}{% endfor %}"
    "{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}{{ bos_token }}"
    "{% for m in messages %}{% if m.role == 'user' %}"
    "{% if tools and m == last %}[TOOLS]{{ tools | tojson }}[/TOOLS]{% endif %}"
    "[INST] {{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[RESULT] {{ m.content }} for {{ m.tool_call_id }}[/RESULT]"
    "{% elif m.tool_calls %}[CALLS]{% for c in m.tool_calls %}"
    "{% if c.id | length != 9 %}{{ raise_exception('bad id') }}{% endif %}"
    " {{ c.function | tojson }} as {{ c.id }}{% endfor %}{{ eos_token }}"
    "{% elif m.role == 'assistant' %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}"
)

_TAG = re.compile(r"<[^<>\s'\"{}\\]{1,40}>|\[/?[A-Z_]{4,}\]")
_ORDINARY = re.compile("think|tool_call>|arg_|tool_response>$|tool\u2581")


def published_folder():
    return Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"


def published(name):
    return (published_folder() / f"{name}.jinja").read_text(encoding="utf-8")


def tokenizer_for(template):
    """One token for each byte and for each tag in the template. Tags inside a turn are ordinary."""
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    for tag in sorted(set(_TAG.findall(template))):
        is_special = tag == "<|tool_response>" or not _ORDINARY.search(tag)
        backend.add_tokens([AddedToken(tag, special=is_special, normalized=False)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )
