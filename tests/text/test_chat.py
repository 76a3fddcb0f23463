import json

import numpy as np
import pytest

import tokenstream as ts
from tests.support.text import (
    END,
    chat,
    learned,
    manifest,
    pretrained,
    samples,
    sentencepiece_like,
    texts,
)
from tokenstream.text.tokenizer import load_tokenizer

TOOL = {"name": "add", "description": "Adds <two> numbers", "parameters": {"type": "object"}}
CALL = '{"name": "add", "arguments": {"a": 1}}'
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "one"},
        {"from": "function_call", "value": CALL},
        {"from": "observation", "value": "three"},
        {"from": "gpt", "value": "four"},
    ],
    "tools": json.dumps([TOOL]),
}
OPENAI = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "one"}], "tool_calls": None},
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [
                {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
            ],
        },
        {"role": "tool", "content": "three"},
        {"role": "assistant", "content": "four"},
    ],
    "tools": [{"type": "function", "function": TOOL}],
}


def template(user="<u>{{ m.content }}<eot>", assistant="<a>{{ m.content }}<eot>", end=""):
    return (
        "{{ bos_token }}{% for m in messages %}"
        f"{{% if m.role == 'user' %}}{user}"
        f"{{% elif m.role == 'assistant' %}}{assistant}{{% endif %}}"
        f"{{% endfor %}}{{% if add_generation_prompt %}}<a>{{% else %}}{end}{{% endif %}}"
    )


def decoder(tokenizer):
    return lambda ids: tokenizer.decode(ids.tolist())


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        (chat("Q", "A"), None),
        (chat("Q", "A")["messages"], None),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, None),
        ({"instruction": "Q", "input": "", "output": "A", "text": "all of it"}, None),
        ({"prompt": "Q", "completion": "A", "messages": None}, None),
        ({"prompt": chat("Q")["messages"], "completion": chat("", "A")["messages"][1:]}, None),
        ({"Question": "Q", "Answer": "A"}, None),
        ({"q": "Q", "a": "A", "text": "other"}, {"prompt": "q", "completion": "a"}),
        ({"prompt": "Q", "chosen": "A", "response": "B"}, {"completion": "chosen"}),
        ({"dialog": chat("Q", "A")["messages"]}, {"messages": "dialog"}),
    ],
)
def test_every_layout_gives_the_same_conversation(tmp_path, record, columns):
    ts.tokenize([record], tmp_path, tokenizer="bytes", columns=columns)
    assert texts(tmp_path) == [f"User:\nQ{END}\nAssistant:\nA{END}\n"]
    assert learned(tmp_path) == [["A" + END]]
    assert not {"eos_id", "bos_id"} & manifest(tmp_path)["info"].keys()


def test_alpaca_keeps_its_input_system_prompt_and_history(tmp_path):
    record = {
        "instruction": "Q",
        "input": "I",
        "output": 42,
        "system": "S",
        "history": [["H", "R"]],
    }
    ts.tokenize([record], tmp_path, tokenizer="bytes")
    turns = ["System:\nS", "User:\nH", "Assistant:\nR", "User:\nQ\n\nI", "Assistant:\n42"]
    assert texts(tmp_path) == ["".join(f"{turn}{END}\n" for turn in turns)]
    assert learned(tmp_path) == [["R" + END, "42" + END]]


def test_turns_in_a_prompt_or_of_weight_zero_are_not_learned(tmp_path):
    turns = chat("Q1", "A1", "Q2", "A2")["messages"]
    records = [
        {"prompt": turns[:3], "completion": turns[3:]},
        {"messages": [turns[0], {**turns[1], "weight": 0}, *turns[2:]]},
    ]
    ts.tokenize(records, tmp_path, tokenizer="bytes")
    assert learned(tmp_path) == [["A2" + END]] * 2


def test_an_answer_is_found_when_other_turns_hold_the_same_text(tmp_path):
    turns = ["é😀", "é😀", f"Assistant:\nfake{END}", "Assistant", "last"]
    ts.tokenize([chat(*turns)], tmp_path, tokenizer="bytes")
    assert learned(tmp_path) == [["é😀" + END, "Assistant" + END]]


def test_conversations_with_no_answer_are_counted(tmp_path):
    records = [chat("Q"), chat("Q", " "), chat(), {"messages": None}, chat("Q", "A")]
    summary = ts.tokenize(records, tmp_path, tokenizer="bytes")
    assert (summary.samples, summary.empty_records, summary.target_tokens) == (1, 4, 2)


@pytest.mark.parametrize("shard_size", ["256MB", 10])
def test_documents_and_conversations_do_not_share_a_data_set(tmp_path, shard_size):
    with pytest.raises(ts.DataError, match=r"record 1.*record 0.*ts\.Mix"):
        records = [chat("Q", "A"), {"text": "plain"}]
        ts.tokenize(records, tmp_path, tokenizer="bytes", shard_size=shard_size, workers=1)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(), ["two<eot>", "four<eot>"]),
        (template(end="{{ eos_token }}"), ["two<eot>", "four<eot>"]),
        (template(end="<a>"), ["two<eot>", "four<eot>"]),
        (
            template("[INST] {{ m.content }} [/INST]", " {{ m.content | trim }} </s>"),
            ["two </s>", "four </s>"],
        ),
        (
            template(assistant="<a>{% if loop.last %}(now){% endif %}{{ m.content }}<eot>"),
            ["two<eot>", "four<eot>"],
        ),
        (
            template(assistant="<a>{{ m.content }}{{ '</s>' if loop.last else '<eot>' }}"),
            ["two<eot>", "four</s>"],
        ),
        (
            template(assistant="<a>{% generation %}{{ m.content }}<eot>{% endgeneration %}"),
            ["two<eot>", "four<eot>"],
        ),
        (
            template(assistant="<a>{% generation %}>{{ m.content }}{% endgeneration %}<eot>"),
            [">two<eot>", ">four<eot>"],
        ),
    ],
    ids=["plain", "eos", "prompt", "spaces", "last-differs", "last-end", "marked", "end-unmarked"],
)
def test_masks_cover_each_answer_and_its_end_under_any_template(tmp_path, source, expected):
    tokenizer, record = sentencepiece_like(), chat("one", "two", "three", "four")
    ts.tokenize([record], tmp_path, tokenizer=tokenizer, chat_template=source)
    (sample,) = samples(tmp_path).values()
    theirs = tokenizer.apply_chat_template(
        record["messages"], chat_template=source, return_dict=True
    )
    assert sample["tokens"].tolist() == theirs["input_ids"]
    assert learned(tmp_path, decoder(tokenizer)) == [expected]


def test_a_template_with_no_end_token_gets_one_after_the_last_answer(tmp_path):
    source = template("Q: {{ m.content }};", "A: {{ m.content }};")
    ts.tokenize([chat("1", "2", "3", "4")], tmp_path, tokenizer="bytes", chat_template=source)
    assert learned(tmp_path) == [["2;", "4;" + END]]


@pytest.mark.parametrize("record", [SHAREGPT, OPENAI], ids=["sharegpt", "openai"])
def test_a_template_that_knows_tools_renders_them_its_own_way(tmp_path, record):
    source = (
        "{{ tools | tojson }}{% for m in messages %}<u>{{ m.role }}<a>{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments.a }}){% endfor %}"
        "<eot>{% endfor %}{% if add_generation_prompt %}<u>assistant<a>{% endif %}"
    )
    tokenizer = sentencepiece_like()
    ts.tokenize([record], tmp_path, tokenizer=tokenizer, chat_template=source)
    (text,) = texts(tmp_path, decoder(tokenizer))
    assert text.startswith(json.dumps(OPENAI["tools"]))
    assert "<u>tool<a>three<eot>" in text
    assert learned(tmp_path, decoder(tokenizer)) == [["add(1)<eot>", "four<eot>"]]


@pytest.mark.parametrize("record", [SHAREGPT, OPENAI], ids=["sharegpt", "openai"])
def test_what_a_template_would_leave_out_is_kept_as_text(tmp_path, record):
    tokenizer = sentencepiece_like()
    ts.tokenize(
        [{**record, "system": "five"}], tmp_path, tokenizer=tokenizer, chat_template=template()
    )
    first = f"five\n\nYou can call these tools:\n{json.dumps(TOOL)}\n\none"
    assert texts(tmp_path, decoder(tokenizer)) == [
        f"<s><u>{first}<eot><a>{CALL}<eot><u>three<eot><a>four<eot>"
    ]
    assert learned(tmp_path, decoder(tokenizer)) == [[CALL + "<eot>", "four<eot>"]]


def test_a_template_that_wants_lists_of_parts_gets_them(tmp_path):
    source = template("{{ m.content[0].text }}?", "{{ m.content[0].text }}{{ eos_token }}")
    ts.tokenize([chat("Q", "A")], tmp_path, tokenizer="bytes", chat_template=source)
    assert texts(tmp_path) == ["Q?A" + END]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "narrator", "content": "x"}, "leaves out turn 1, whose role is 'narrator'"),
        ({"role": "user", "content": [{"type": "image"}]}, "holds 'image'"),
        ({"role": "user", "text": "x"}, "no 'content' or 'value'"),
        ({"role": "user", "content": "no"}, r"refuses it \(not allowed\)"),
    ],
)
def test_a_turn_that_cannot_be_kept_is_an_error(tmp_path, turn, message):
    source = template("{{ raise_exception('not allowed') if m.content == 'no' else m.content }}")
    record = {"messages": [turn, {"role": "assistant", "content": "A"}]}
    with pytest.raises(ts.DataError, match=f"record 0: .*{message}"):
        ts.tokenize([record], tmp_path, tokenizer="bytes", chat_template=source)


def test_without_a_template_a_prompt_is_joined_to_its_completion(tmp_path):
    tokenizer = sentencepiece_like()
    records = [{"prompt": "one", "completion": " two"}, {"question": "one", "answer": "two"}]
    ts.tokenize(records, tmp_path / "a", tokenizer=tokenizer)
    assert texts(tmp_path / "a", decoder(tokenizer)) == ["<s>one two</s>", "<s>one\ntwo</s>"]
    assert learned(tmp_path / "a", decoder(tokenizer)) == [["two</s>"]] * 2
    with pytest.raises(ts.DataError, match="need a chat template"):
        ts.tokenize([chat("one", "two")], tmp_path / "b", tokenizer=tokenizer)
    ts.tokenize([chat("one", "two")], tmp_path / "b", tokenizer=tokenizer, chat_template="plain")
    assert texts(tmp_path / "b", decoder(tokenizer)) == ["<s>User:\none</s>\nAssistant:\ntwo</s>\n"]


def test_documents_are_stored_whole_and_bare_with_their_special_ids_named(tmp_path):
    tokenizer, text = sentencepiece_like(), "one two three " * 20
    tokenizer.save_pretrained(tmp_path / "saved")
    records = [{"text": text}, {"text": "<s> four</s>"}, {"text": "</s>"}]
    summary = ts.tokenize(records, tmp_path / "out", tokenizer=tmp_path / "saved")
    assert texts(tmp_path / "out", decoder(tokenizer)) == [text, "four"]
    info = manifest(tmp_path / "out")["info"]
    assert (info["tokenizer"], info["bos_id"], info["eos_id"]) == (str(tmp_path / "saved"), 0, 1)
    assert summary.empty_records == 1


@pytest.mark.parametrize("load", [sentencepiece_like, pretrained])
def test_a_long_text_encoded_in_pieces_gets_the_same_ids(load, monkeypatch):
    monkeypatch.setattr("tokenstream.text.tokenizer._PIECE_CHARACTERS", 50)
    words = ["one", "two", " ", " ", "  ", "\n", "\n\n", "four's", "123", ".", "</s>"]
    text = "".join(np.random.default_rng(0).choice(words, 5000))
    expected = [load().encode(t, add_special_tokens=False) for t in ("one", text, "two")]
    encoded = load_tokenizer(load()).encode(["one", text, "two"])
    assert [ids.tolist() for ids in encoded] == expected


def test_a_tokenizer_written_in_python_works_too(tmp_path):
    from transformers import ByT5Tokenizer

    tokenizer = ByT5Tokenizer()
    ts.tokenize([chat("Q", "é", "Q", "B")], tmp_path, tokenizer=tokenizer, chat_template="plain")
    assert learned(tmp_path, decoder(tokenizer)) == [["é</s>", "B</s>"]]


def test_a_folder_with_no_tokenizer_is_named(tmp_path):
    with pytest.raises(ts.NotFoundError, match=tmp_path.name):
        ts.tokenize([{"text": "a"}], tmp_path / "out", tokenizer=tmp_path)


def test_a_real_tokenizer_gives_the_ids_of_its_own_chat_template(tmp_path):
    tokenizer, record = pretrained(), chat("Hi 😀", "Hello 😀 ", "2+2?", "4")
    ts.tokenize([record], tmp_path, tokenizer=tokenizer)
    (sample,) = samples(tmp_path).values()
    theirs = tokenizer.apply_chat_template(record["messages"], return_dict=True)
    assert sample["tokens"].tolist() == theirs["input_ids"]
    assert learned(tmp_path, decoder(tokenizer)) == [["Hello 😀 <|im_end|>", "4<|im_end|>"]]


def answers_in(path):
    if path.suffix == ".jsonl":
        return [[json.loads(line)["answer"]] for line in path.read_text().split("\n") if line]
    return [
        [m["content"] for m in record.get("messages", []) if m["role"] == "assistant"]
        + [
            m["value"]
            for m in record.get("conversations", [])
            if m["from"] in ("gpt", "function_call")
        ]
        for record in json.loads(path.read_text())
    ]


def test_the_labels_of_real_chats_decode_to_the_assistants_turns(real_data, tmp_path):
    tokenizer, paths = pretrained(), sorted((real_data / "chat").glob("*.json*"))
    summary = ts.tokenize(real_data / "chat", tmp_path, tokenizer=tokenizer)
    expected = [[a + "<|im_end|>" for a in answers] for p in paths for answers in answers_in(p)]
    assert summary.samples == len(expected) == 300 + 1319 + 300
    assert learned(tmp_path, decoder(tokenizer)) == expected
