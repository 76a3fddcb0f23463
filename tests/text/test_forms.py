"""Conversations as other trainers and table formats keep them."""

import json
import subprocess
import sys

import pyarrow
import pyarrow.parquet
import pytest

import tokenstream as ts
from tests.support.templates import published
from tests.support.text import (
    END,
    answer,
    call,
    chat,
    learned,
    manifest,
    result,
    sentencepiece_like,
    texts,
    user,
    write_lines,
)

OSLO, ROME = ({"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Rome"))
CALLS = [{"type": "function", "function": function} for function in (OSLO, ROME)]
STANDARD = [
    user("Q"),
    answer("Wait", reasoning_content="Why", tool_calls=CALLS),
    *({"role": "tool", "content": text} for text in ("cold", "warm")),
    answer("A"),
]


def parts(*pairs):
    return [{"type": kind, "value": value} for kind, value in pairs]


FORMS = {
    "parts with values": {
        "messages": [
            user(parts(("text", "Q"))) | {"loss_weight": 0.0},
            answer(
                parts(
                    *(("reasoning", "Why"), ("text", "Wait")),
                    *(("tool_call", json.dumps(function)) for function in (OSLO, ROME)),
                ),
                loss_weight=1.0,
            ),
            *({"role": "tool", "content": parts(("text", text))} for text in ("cold", "warm")),
            answer(parts(("text", "A"))),
        ]
    },
    "parts in other shapes": {
        "messages": [
            user([{"text": "Q"}]),
            STANDARD[1] | {"content": ["Wa", {"type": "text", "text": "it"}]},
            *STANDARD[2:4],
            answer({"type": "text", "text": "A"}),
        ]
    },
    "a refusal": {"messages": [*STANDARD[:4], answer(None, refusal="A")]},
    "a refusal as a part": {
        "messages": [*STANDARD[:4], answer([{"type": "refusal", "refusal": "A"}])]
    },
    "a score beside the text": {"messages": [*STANDARD[:4], answer("A", value=0.5)]},
    "a message for each call": {
        "messages": [
            user("Q"),
            answer("Wait", thinking="Why"),
            *({"role": "tool_call", "content": json.dumps(function)} for function in (OSLO, ROME)),
            *({"role": "tool_response", "content": text} for text in ("cold", "warm")),
            answer("A"),
        ]
    },
    "JSON for each message": {"messages": [json.dumps(message) for message in STANDARD]},
    "JSON for the calls": {
        "messages": [
            user("Q") | {"tool_calls": "[]"},
            answer("Wait", reasoning="Why", tool_calls=json.dumps(CALLS)),
            *STANDARD[2:4],
            answer("A", tool_calls="[]"),
        ]
    },
    "parameters": {
        "messages": [
            user("Q"),
            STANDARD[1]
            | {
                "tool_calls": [
                    {"name": "weather", "parameters": f["arguments"]} for f in (OSLO, ROME)
                ]
            },
            *STANDARD[2:],
        ]
    },
    "JSON in two cells": {
        "prompt": json.dumps(STANDARD[:1]),
        "completion": json.dumps(STANDARD[1:]),
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_sample(tmp_path, form):
    source = published("qwen3").replace("<|im_end|>", END)
    records = [{"messages": STANDARD}, FORMS[form]]
    summary = ts.tokenize(records, tmp_path, tokenizer="bytes", chat_template=source)
    assert texts(tmp_path)[0] == texts(tmp_path)[1]
    assert learned(tmp_path)[0] == learned(tmp_path)[1]
    assert not summary.notices


def test_exchanges_are_read_as_two_turns(tmp_path):
    record = {"conversation": [{"human": "1", "assistant": "2"}, {"human": "3", "assistant": "4"}]}
    ts.tokenize([record, chat("1", "2", "3", "4")], tmp_path, tokenizer="bytes")
    assert len(set(texts(tmp_path))) == 1


def test_a_system_column_may_hold_parts(tmp_path):
    forms = ("S", [{"text": "S"}], [{"type": "text", "text": "S"}])
    ts.tokenize([chat("Q", "A") | {"system": form} for form in forms], tmp_path, tokenizer="bytes")
    assert len(set(texts(tmp_path))) == 1


def test_an_answer_that_is_data_is_learned_as_json(tmp_path):
    answers = [
        ["a", "b"],
        [{"text": "Oslo", "label": "city"}],
        {"type": "text", "text": "a", "n": 1},
    ]
    answers += [{"text": "a"}, {"type": "city", "value": "Oslo"}]
    ts.tokenize([chat("Q", data) for data in answers], tmp_path, tokenizer="bytes")
    assert learned(tmp_path) == [[json.dumps(data) + END] for data in answers]


def test_a_turn_that_is_flagged_off_is_not_learned(tmp_path):
    flags = [{"loss": False}, {"train": False}, {"training": "False"}, {"loss_weight": 0.0}]
    flags += [{"weight": "0"}, {"masked": True}, {"masked": "true"}, {"masked": 1}]
    flags += [{"trainable": False}, {"learn": False}]
    records = [{"messages": [user("1"), answer("2", **f), user("3"), answer("4")]} for f in flags]
    assert not ts.tokenize(records, tmp_path, tokenizer="bytes").notices
    assert learned(tmp_path) == [["4" + END]] * len(flags)


@pytest.mark.parametrize(
    ("record", "cause", "named"),
    [
        ({"messages": [user("Q"), answer("A", loss_weight=0.5)]}, "flag", "'loss_weight': 0.5"),
        ({"messages": [user("Q") | {"train": True}, answer("A")]}, "flag", "'train': True"),
        ({"messages": [user("Q"), answer("A", train_detail=[{}])]}, "flag", "train_detail"),
        ({"messages": [user("Q"), {"role": "agent", "content": "A"}]}, "role", "'agent'"),
        ({"messages": [user("Q"), answer("A", mask=True)]}, "flag", "'mask'"),
        (chat("Q", "A", "R") | {"chosen": answer("B")}, "column", "'chosen'"),
        (chat("Q", "A", "R") | {"response": "B"}, "column", "'response'"),
        ({"prompt": str([user("Q")]), "completion": str([answer("A")])}, "not_json", "'prompt'"),
        (chat("Q", "A") | {"label": False}, "label", "'label' is false"),
        ({"prompt": "Q", "completion": "A", "kto_tag": "False"}, "label", "'kto_tag' is false"),
        (
            {"system": "S", "messages": [{"role": "system", "content": "T"}, answer("A")]},
            "system",
            "'S'",
        ),
    ],
)
def test_what_is_not_applied_is_counted_and_named(tmp_path, caplog, record, cause, named):
    summary = ts.tokenize([record, chat("Q", "A") | {"label": True}], tmp_path, tokenizer="bytes")
    assert summary.notices == {cause: 1}
    assert named in caplog.text


def test_false_labels_in_a_file_are_counted_unless_a_reader_can_select(tmp_path):
    records = [chat("Q", text) | {"label": text == "good"} for text in ("good", "bad", "bad")]
    path = tmp_path / "in.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    assert ts.tokenize(path, tmp_path / "a", tokenizer="bytes").notices == {"label": 2}
    assert not ts.tokenize(path, tmp_path / "b", tokenizer="bytes", meta="label").notices
    source = ts.Source(tmp_path / "b", where={"label": True})
    (batch,) = ts.PackedDataset(source, seq_len=128, batch_size=1)
    assert batch.num_targets == len("good") + 1


def test_an_answer_in_a_column_of_its_own_is_counted_until_it_is_named(tmp_path):
    path = tmp_path / "in.parquet"
    records = [chat("Q", "A", "R") | {"chosen": answer("B")}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), path)
    assert ts.tokenize(path, tmp_path / "a", tokenizer="bytes").notices == {"column": 1}
    columns = {"prompt": "messages", "completion": "chosen"}
    assert not ts.tokenize(path, tmp_path / "b", tokenizer="bytes", columns=columns).notices
    assert learned(tmp_path / "b") == [["B" + END]]


def calling(arguments, **properties):
    function = {"name": "f", "arguments": arguments}
    record = {"messages": [user("Q"), answer("", tool_calls=[{"function": function}])]}
    tool = {"name": "f", "parameters": {"type": "object", "properties": properties}}
    return record | {"tools": [tool]} if properties else record


@pytest.mark.parametrize("with_tools", [False, True])
def test_the_nulls_that_parquet_pads_with_are_not_learned(tmp_path, with_tools):
    arguments = [{"city": "Oslo", "at": {"x": 1}}, {"n": 2, "at": {"y": 2}}]
    records = [calling(a, **{name: {"type": "any"} for name in a if with_tools}) for a in arguments]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "in.parquet")
    ts.tokenize(tmp_path / "in.parquet", tmp_path / "padded", tokenizer="bytes")
    ts.tokenize(records, tmp_path / "clean", tokenizer="bytes")
    assert "null" not in "".join(texts(tmp_path / "padded"))
    padded, clean = (
        [json.loads(text.removesuffix(END)) for (text,) in learned(tmp_path / name)]
        for name in ("padded", "clean")
    )
    assert padded == clean


def test_a_null_that_is_meant_is_kept(tmp_path):
    records = [
        calling({"n": None}, n={"default": None}),
        calling({"n": None}),
        calling('{"n": null}'),
    ]
    records[2]["messages"][0]["tool_calls"] = None
    ts.tokenize(records, tmp_path, tokenizer="bytes")
    assert learned(tmp_path) == [['{"name": "f", "arguments": {"n": null}}' + END]] * 3
    assert '"default": null' in texts(tmp_path)[0]


def test_results_become_one_user_turn_where_roles_must_alternate(tmp_path):
    turns = [user("Q"), answer("", tool_calls=[call("Oslo")]), result("1"), result("2"), user("3")]
    record = {"messages": [*turns, answer("A")]}
    ts.tokenize([record], tmp_path, tokenizer="bytes", chat_template=published("gemma3"))
    assert "user\n1\n\n2\n\n3<end_of_turn>" in texts(tmp_path)[0]


@pytest.mark.parametrize(
    ("template", "expected"),
    [(None, "<s>one two</s>"), ("plain", "<s>User:\none</s>\nAssistant:\n two</s>\n")],
)
def test_a_record_that_spells_out_bos_and_eos_gets_one_of_each(tmp_path, template, expected):
    tokenizer, record = sentencepiece_like(), {"prompt": "<s>one", "completion": " two</s>\n"}
    ts.tokenize([record], tmp_path, tokenizer=tokenizer, chat_template=template)
    assert texts(tmp_path, tokenizer.decode) == [expected]


def test_a_document_that_ends_in_eos_and_a_line_break_is_stored_without_them(tmp_path):
    tokenizer = sentencepiece_like()
    records = [{"text": text} for text in ("one</s>\n", "\n<s> one</s></s> ", "one\n")]
    ts.tokenize(records, tmp_path, tokenizer=tokenizer)
    assert texts(tmp_path, tokenizer.decode) == ["one", "one", "one\n"]


@pytest.mark.parametrize("with_folder", [True, False])
def test_a_tokenizers_file_is_used_and_not_its_neighbour(tmp_path, with_folder):
    import tokenizers

    if with_folder:
        sentencepiece_like().save_pretrained(tmp_path)
    vocabulary = {"<s>": 0, "</s>": 1, "two": 2, "one": 3}
    other = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "two"))
    other.save(str(tmp_path / "v2.json"))
    ts.tokenize([{"text": "one"}], tmp_path / "out", tokenizer=tmp_path / "v2.json")
    assert texts(tmp_path / "out", list) == [[3]]
    assert manifest(tmp_path / "out")["info"].get("eos_id") == (1 if with_folder else None)
    (tmp_path / "notes.json").write_text("{}")
    with pytest.raises(ts.NotFoundError, match=r"notes\.json"):
        ts.tokenize([{"text": "one"}], tmp_path / "other", tokenizer=tmp_path / "notes.json")


@pytest.mark.parametrize("shuffle", [True, False])
def test_the_manifest_says_when_samples_are_shuffled(tmp_path, shuffle):
    ts.tokenize([{"text": "one"}], tmp_path, tokenizer="bytes", shuffle=shuffle)
    assert manifest(tmp_path)["info"].get("shuffled") is (shuffle or None)


def write(tmp_path, records, *arguments):
    path = write_lines(tmp_path / "in.jsonl", records)
    command = ["write", str(path), "--out", str(tmp_path / "out"), "--tokenizer", "bytes"]
    program = [sys.executable, "-m", "tokenstream"]
    return subprocess.run([*program, *command, *arguments], capture_output=True, text=True)


def test_write_reports_the_layout_and_the_notices(tmp_path):
    records = [{"question": "Q", "answer": "A", "label": False}, chat("1", "2", "3", "4")]
    source = (
        "{{ 'on' if loud is true }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    )
    options = ["--learn", "last", "--template-arg", "loud=true", "--chat-template", source]
    outcome = write(tmp_path, records, *options)
    assert "conversations, from prompt='question', completion='answer': 1." in outcome.stderr
    assert "a label of false, which are learned like the others (1)" in outcome.stdout
    assert learned(tmp_path / "out") == [["A" + END], ["4" + END]]
    assert texts(tmp_path / "out")[0].startswith("onQ")


def test_write_refuses_two_columns_for_one_part(tmp_path):
    outcome = write(tmp_path, [{"a": "1", "b": "2"}], "--column", "text=a", "--column", "text=b")
    assert outcome.returncode == 2
    assert "given twice" in outcome.stderr
