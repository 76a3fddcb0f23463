"""All that the assistant said is learned or counted, on published templates and on odd ones."""

import json
import re

import pytest

import tokenstream as ts
from tests.support.templates import TOOLS_LAST, published, tokenizer_for
from tests.support.text import END, answer, call, chat, learned, result, samples, texts, user
from tokenstream.text.template import ChatTemplate

SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "GIVEN0", "parameters": SCHEMA}}
    for name in ("weather", "clock")
]
# The assistant says the words that begin with SAID, and is given those that begin with GIVEN.
RECORDS = {
    "plain": chat("GIVEN1", " SAID1\n", "GIVEN2", "SAID2"),
    "think": chat("GIVEN1", "<think>\nSAID_HOW\n</think>\n\nSAID1"),
    "reasoning": {"messages": [user("GIVEN1"), answer("SAID1", reasoning_content="SAID_WHY")]},
    "earlier reasoning": {
        "messages": [
            *(user("GIVEN1"), answer("SAID1", reasoning_content="SAID_EARLIER")),
            *(user("GIVEN2"), answer("SAID2", reasoning_content="SAID_WHY")),
        ]
    },
    "text beside a call": {
        "tools": TOOLS,
        "messages": [
            *(user("GIVEN1"), answer("SAID_BESIDE", tool_calls=[call("SAID_OSLO")])),
            *(result("GIVEN2"), answer("SAID1")),
        ],
    },
    "parallel calls": {
        "tools": TOOLS,
        "messages": [
            user("GIVEN1"),
            answer("", tool_calls=[call("SAID_OSLO"), call("SAID_ROME", "clock", 1)]),
            *(result("GIVEN2"), result("GIVEN3", 1), answer("SAID1")),
        ],
    },
    "calls before later turns": {
        "tools": TOOLS,
        "messages": [
            {"role": "system", "content": "GIVEN9"},
            *(user("GIVEN1"), answer("", tool_calls=[call("SAID_OSLO")])),
            *(result("GIVEN2"), answer("SAID1")),
            *(user("GIVEN3"), answer("", tool_calls=[call("SAID_ROME", number=1)])),
            *(result("GIVEN4", 1), answer("SAID2")),
        ],
    },
}
EARLIER = {"SAID_EARLIER"}
# For each template: the tokens that end its turns, and what it has no place for.
TEMPLATES = {
    "llama3": (["<|eot_id|>"], set()),
    "llama3_1": (["<|eot_id|>"], set()),
    "llama3_2": (["<|eot_id|>"], set()),
    "qwen2_5": (["<|im_end|>"], set()),
    "qwen3": (["<|im_end|>"], EARLIER),
    "qwen3_training": (["<|im_end|>\n"], set()),
    "gemma": (["<end_of_turn>"], set()),
    "gemma3": (["<end_of_turn>"], set()),
    "gemma4": (["<turn|>", "<|tool_response>"], {"SAID_WHY", *EARLIER}),
    "mistral": (["</s>"], set()),
    "tools last": (["</s>"], set()),
    "deepseekv3": (["<\uff5cend\u2581of\u2581sentence\uff5c>"], EARLIER),
    "deepseekv3_v2": (["<\uff5cend\u2581of\u2581sentence\uff5c>"], EARLIER),
    "phi3": (["<|end|>"], set()),
    "phi4": (["<|im_end|>"], set()),
    "glm4moe": (["<|user|>", "<|observation|>", "</s>"], EARLIER),
    "gptoss": (["<|end|>", "<|call|>", "<|return|>"], {"SAID_BESIDE", *EARLIER}),
}


def source_of(name):
    return TOOLS_LAST if name == "tools last" else published(name)


def words(text, kinds="SAID|GIVEN"):
    return set(re.findall(rf"(?:{kinds})[A-Z0-9_]*", text))


def theirs(tokenizer, record, **arguments):
    """The text of apply_chat_template, or "" if it refuses."""
    try:
        return tokenizer.apply_chat_template(
            record["messages"], tools=record.get("tools"), tokenize=False, **arguments
        )
    except Exception:
        return ""


def written(folder, records, source, **options):
    """The summary, each sample's text, and each sample's learned stretches."""
    tokenizer = tokenizer_for(source)
    summary = ts.tokenize(records, folder, tokenizer=tokenizer, workers=1, **options)
    return summary, texts(folder, tokenizer.decode), learned(folder, tokenizer.decode)


@pytest.mark.parametrize("name", TEMPLATES)
def test_all_that_the_assistant_said_is_learned_or_counted(tmp_path, name):
    ends, no_place = TEMPLATES[name]
    tokenizer = tokenizer_for(source_of(name))
    summary = ts.tokenize(list(RECORDS.values()), tmp_path, tokenizer=tokenizer, workers=1)
    stored = zip(samples(tmp_path).values(), learned(tmp_path, tokenizer.decode), strict=True)
    records_with_loss = 0
    for record, (sample, stretches) in zip(RECORDS.values(), stored, strict=True):
        ids, everything = sample["tokens"].tolist(), words(json.dumps(record))
        assert words(tokenizer.decode(ids)) == everything - no_place
        assert words(" ".join(stretches)) == words(json.dumps(record), "SAID") - no_place
        assert all(stretch.endswith(tuple(ends)) for stretch in stretches)
        assert not re.search("(?i)^<[^>]*(assistant|start|turn>)|^\\[/?INST", "".join(stretches))
        records_with_loss += bool(everything & no_place)
        if words(text := theirs(tokenizer, record)) == everything:
            added = "</s>" if name == "glm4moe" else ""  # It ends its last turn with nothing.
            assert ids == tokenizer.encode(text + added)
    assert sum(summary.notices.values()) == records_with_loss


@pytest.mark.parametrize(
    ("name", "record", "expected"),
    [
        ("deepseek_r1_distill", "think", "<think>\nSAID_HOW\n</think>\n\nSAID1<"),
        ("qwen2_5", "reasoning", "<think>\nSAID_WHY\n</think>\n\nSAID1<|im_end|>"),
        ("gptoss", "reasoning", "<|channel|>analysis<|message|>SAID_WHY<|end|><|start|>assistant"),
        ("gptoss", "parallel calls", " to=functions.weather<|channel|>commentary json<|message|>"),
        ("llama3_1", "text beside a call", 'SAID_BESIDE\n\n{"name": "weather", "parameters": {'),
        ("tools last", "calls before later turns", '[CALLS] {"name": "weather"'),
    ],
)
def test_a_turn_is_learned_from_where_the_prompt_ends(tmp_path, name, record, expected):
    _, _, [stretches] = written(tmp_path, [RECORDS[record]], source_of(name))
    assert stretches[0].startswith(expected)


@pytest.mark.parametrize("name", ["tools last", "gemma3", "gptoss"])
def test_every_real_record_with_tools_is_accepted(real_data, tmp_path, name):
    path = real_data / "chat/glaive_toolcall_en_demo.json"
    summary, _, stretches = written(tmp_path, path, source_of(name))
    assert (summary.samples, summary.notices) == (300, {})
    for record, learned_turns in zip(json.loads(path.read_text()), stretches, strict=True):
        answers = [turn["value"] for turn in record["conversations"] if turn["from"] == "gpt"]
        assert all(text.strip() in "".join(learned_turns) for text in answers)


@pytest.mark.parametrize("name", ["deepseekv3", "qwen3"])
def test_arguments_that_a_template_takes_as_text_stay_as_written(tmp_path, name):
    as_text = call("Oslo") | {"function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}
    record = {"messages": [user("Cold?"), answer("", tool_calls=[as_text])]}
    _, [text], _ = written(tmp_path, [record], published(name))
    assert text == theirs(tokenizer_for(published(name)), record)


@pytest.mark.parametrize("name", ["llama3_1", "gptoss"])
def test_a_result_that_is_an_object_is_printed_in_the_templates_way(tmp_path, name):
    turns = [user("Cold?"), answer("", tool_calls=[call("Oslo")]), result({"degrees": 3})]
    record = {"messages": [*turns, answer("Yes")]}
    _, [text], [stretches] = written(tmp_path, [record], published(name))
    assert text == theirs(tokenizer_for(published(name)), record)
    assert len(stretches) == 2
    assert "degrees" not in "".join(stretches)


def test_ids_that_a_template_refuses_are_replaced_and_stay_linked(tmp_path):
    calls = [call("Oslo") | {"id": "first"}, call("Rome") | {"id": "second"}]
    results = [result(name.upper()) | {"tool_call_id": name} for name in ("second", "first")]
    record = {"messages": [user("Cold?"), answer("", tool_calls=calls), *results, answer("No")]}
    _, [text], _ = written(tmp_path, [record], TOOLS_LAST)
    oslo, rome = re.findall(r" as (\w+)", text)
    assert re.findall(r"(\w+) for (\w+)", text) == [("SECOND", rome), ("FIRST", oslo)]


def test_turns_that_a_template_inspects_are_found_too(tmp_path):
    turns = ["Q", "<think>\nwhy\n</think>\n\nA", "<tool_response>\nA\n</tool_response>", "B"]
    summary, _, [stretches] = written(tmp_path, [chat(*turns)], published("qwen3"))
    assert stretches == [turns[1] + "<|im_end|>", "B<|im_end|>"]
    assert not summary.notices


def test_a_later_system_turn_that_would_be_left_out_is_said_by_the_user(tmp_path):
    turns = [user("1"), answer("2"), {"role": "system", "content": "3"}, user("4"), answer("5")]
    _, [text], _ = written(tmp_path, [{"messages": turns}], TOOLS_LAST)
    assert text == "<s>[INST] 1[/INST] 2</s>[INST] 3\n\n4[/INST] 5</s>"


def test_a_tag_that_closes_a_call_is_no_stop_token(tmp_path):
    record = {"messages": [user("Cold?"), answer("", tool_calls=[call("Oslo")])]}
    _, _, [[stretch]] = written(tmp_path, [record], published("glm4moe"))
    assert stretch.endswith("</tool_call></s>")


def each_turn(body):
    return "{% for m in messages %}[{{ m.role }}]" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("body", "cause", "example"),
    [
        ("{{ m.content }};", "stop_token", "[assistant]first answer;"),
        ("{{ m.content | replace('first', '') }}{{ eos_token }}", "answer", "first answer"),
        ("{{ m.content if loop.index > 1 }}{{ eos_token }}", "context", "answer me"),
        ("{{ m.content if loop.index != 2 }}{{ eos_token }}", "answer", "first answer"),
    ],
)
def test_what_cannot_be_kept_is_counted_with_an_example(tmp_path, caplog, body, cause, example):
    records = [chat("answer me", "first answer", "the first answer?", "answer")] * 3
    options = {"tokenizer": "bytes", "chat_template": each_turn(body), "shard_size": 10}
    assert ts.tokenize(records, tmp_path, workers=1, **options).notices == {cause: 3}
    (warning,) = [message for message in caplog.messages if "Records with" in message]
    assert re.search(rf": 3\. The first: The input, record 0: '.*{re.escape(example)}'", warning)
    assert ts.tokenize(records, tmp_path, **options).notices == {cause: 3}


def test_arguments_that_a_template_does_not_print_are_counted(tmp_path):
    calls = "{% for c in m.tool_calls or [] %}{{ c.function.name }}{% endfor %}"
    source = each_turn("{{ m.content }}" + calls + "{{ eos_token }}")
    record = {"messages": [user("Cold in Oslo?"), answer("", tool_calls=[call("Oslo")])]}
    summary = ts.tokenize([record], tmp_path, tokenizer="bytes", chat_template=source)
    assert (summary.notices, learned(tmp_path)) == ({"call": 1}, [["weather" + END]])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_training"])
def test_only_the_last_answer_is_learned_on_request(tmp_path, name):
    records = [RECORDS["earlier reasoning"], RECORDS["calls before later turns"]]
    summary, _, stretches = written(tmp_path, records, published(name), learn="last")
    assert [words(" ".join(s)) for s in stretches] == [{"SAID_WHY", "SAID2"}, {"SAID2"}]
    assert not summary.notices
    with pytest.raises(ts.ExistsError, match="another learn"):
        written(tmp_path, records, published(name))


def test_a_template_gets_the_arguments_of_the_call_and_of_the_record(tmp_path):
    source, record = published("gptoss"), chat("Q", "A")
    cells = [
        None,
        {"reasoning_effort": "low", "other": None},
        '{"reasoning_effort": "low", "x": 1}',
    ]
    records = [record | {"chat_template_kwargs": cell} for cell in cells]
    arguments = {"reasoning_effort": "high"}
    summary, stored, _ = written(tmp_path, records, source, chat_template_kwargs=arguments)
    efforts = ("high", "low", "low")
    assert stored == [theirs(tokenizer_for(source), record, reasoning_effort=e) for e in efforts]
    assert summary.notices == {"template_argument": 1}
    with pytest.raises(ts.ExistsError, match="another chat_template_kwargs"):
        written(tmp_path, records, source)
    with pytest.raises(ValueError, match="no argument called 'effort'"):
        written(tmp_path, records, source, chat_template_kwargs={"effort": "high"})


def test_the_work_grows_no_faster_than_the_conversation(tmp_path, monkeypatch):
    rendered = []
    render = ChatTemplate.render

    def counting(self, messages, *arguments, **options):
        rendered.append(len(messages))
        return render(self, messages, *arguments, **options)

    monkeypatch.setattr(ChatTemplate, "render", counting)
    steps = [answer("", tool_calls=[call("Oslo")]), result("cold")] * 100
    written(tmp_path, [{"messages": [user("Go"), *steps, answer("Done")]}], published("qwen3"))
    assert 202 < sum(rendered) < 10 * 202
