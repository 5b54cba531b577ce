import json

import pytest
from tokenizers import processors

from reap_hub.errors import DataError, OptionError
from tests.data.support import read, write
from tests.zoo import byte_tokenizer

TURNS = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]
EXCHANGE = "User: Q\n\nAssistant: A"
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"


def tokenizer_with(chat_template=None):
    tokenizer = byte_tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", tokenizer.bos_token_id)]
    )
    tokenizer.chat_template = chat_template
    return tokenizer


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"TEXT": "T", "title": "other"}, "T"),
        ({"id": 3, "day": "2024-01-02", "Sentence": "T"}, "T"),
        ({"prompt": "Q", "Messages": TURNS}, EXCHANGE),
        ({"messages": json.dumps(TURNS)}, EXCHANGE),
        (
            {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
            EXCHANGE,
        ),
        ({"instruction": "Q", "input": "", "output": "A"}, EXCHANGE),
        ({"Instruction": "Q", "Input": "I", "Output": "A"}, "User: Q\n\nI\n\nAssistant: A"),
        ({"prompt": "Q", "response": "A", "system": "S"}, "System: S\n\n" + EXCHANGE),
        ({"question": "Q", "answer": 0}, "User: Q\n\nAssistant: 0"),
        ({"inputs": "Q", "targets": "A", "language": "English"}, EXCHANGE),
        ({"id": "request-1", "dialog": TURNS}, EXCHANGE),
        ({"id": "request-1", "dialog": json.dumps(TURNS)}, EXCHANGE),
        ({"id": "a", "link": "https://example.org/a", "body": "T"}, "T"),
        ({"name": "doc-1", "data": {"text": "T"}}, "T"),
        ({"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": TURNS}}, EXCHANGE),
        ({"id": "a", "response": {"body": {"choices": [{"message": TURNS[1]}]}}}, "Assistant: A"),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, EXCHANGE),
        ({"prompt": "Q", "chosen": TURNS, "rejected": TURNS[:1]}, EXCHANGE),
        ({"prompt": "Q", "chosen": TURNS[1:], "rejected": TURNS[1:]}, EXCHANGE),
        ({"chosen": "T", "rejected": "U"}, "T"),
        ({"completion": TURNS[1:], "prompt": TURNS[:1]}, EXCHANGE),
        ({"input": {"messages": TURNS[:1]}, "preferred_output": TURNS[1:]}, EXCHANGE),
        ({"messages": TURNS[:1], "response": "A"}, EXCHANGE),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, f"{EXCHANGE}\n\n{EXCHANGE}"),
        ({"question": "Q", "reasoning": "R", "answer": "A"}, "User: Q\n\nAssistant: R\nA"),
    ],
)
def test_usual_rows_need_no_options(tmp_path, kind, row, expected):
    assert read(write(tmp_path / f"a.{kind}", [row])) == [expected]


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"title": "a", "body": "b"}], "columns 'title', 'body'.*--row-template"),
        ([{"id": 1}], "columns 'id'"),
        ([{"id": "request-a", "lines": ["One.", "Two."]}], "columns 'id', 'lines'"),
        ([{"title": "A", "lines": ["One.", "Two."]}], "columns 'title', 'lines'"),
        ([{"page": "https://example.org/a"}], "columns 'page'"),
        (
            [{"a": TURNS, "b": [TURNS[0] | {"content": "R"}, TURNS[1]], "c": TURNS[1:]}],
            "cannot tell",
        ),
        ([{"input_ids": [1, 999]}], "token id 999"),
        ([{"input_ids": [1, -2]}], "not a list of whole numbers"),
        ([{"prompt": "a", "response": "b", "question": "c", "answer": "d"}], "cannot tell"),
        ([{"text": "a"}] * 100 + [{"body": "b"}], "row 101: cannot tell.*'body'"),
        ([{"text": "a"}, {"body": "b"}], "row 2: cannot tell.*'body'"),
        ([{"messages": "[{'role': 'user'}]"}], "not a JSON list"),
        ([{"messages": [{"speaker": "a"}]}], "neither 'role' nor 'from'"),
        ([{"text": ["a", "b"]}], "'text' holds a list"),
        ([{"messages": [{"role": "user", "content": ""}]}], "no usable rows"),
    ],
)
def test_unclear_rows_are_refused(tmp_path, rows, cause):
    with pytest.raises(DataError, match=cause):
        read(write(tmp_path / "a.jsonl", rows))


def test_every_row_has_one_bos(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": TURNS}, {"text": "T"}, {"text": "<s>U"}])
    assert read(path, tokenizer=tokenizer_with(TEMPLATE)) == [
        "<s>T",
        "<s>U",
        "<s>[user]Q[assistant]A",
    ]
    assert read(path, tokenizer=tokenizer_with()) == ["<s>T", "<s>U", "<s>" + EXCHANGE]


def test_a_chat_template_sees_the_same_date_every_day(tmp_path):
    tokenizer = tokenizer_with("{{ 'On ' + strftime_now('%d %b %Y') }}" + TEMPLATE)
    path = write(tmp_path / "a.jsonl", [{"messages": TURNS}])
    assert read(path, tokenizer=tokenizer) == ["On 01 Jan 2025<s>[user]Q[assistant]A"]


def test_a_refused_conversation_is_kept_and_announced(tmp_path, caplog):
    tokenizer = tokenizer_with("{{ raise_exception('roles must alternate') }}")
    path = write(tmp_path / "a.jsonl", [{"messages": TURNS}])
    assert read(path, tokenizer=tokenizer) == ["<s>" + EXCHANGE]
    assert "refuses 1 of 1 conversations (roles must alternate)" in caplog.text


def test_tool_calls_survive_a_template_that_knows_none(tmp_path):
    row = {"query": "Q", "tools": "[]", "answers": '[{"name": "f", "arguments": {}}]'}
    assert read(write(tmp_path / "a.csv", [row]), tokenizer=tokenizer_with(TEMPLATE)) == [
        '<s>[user]Q[assistant]{"name": "f", "arguments": {}}'
    ]


def test_a_row_template_applies_to_the_sources_that_it_fits(tmp_path):
    rows = [{"Title": "a", "main text": "b"}, {"Title": None, "main text": "c"}]
    mix = [write(tmp_path / "a.jsonl", rows), write(tmp_path / "b.jsonl", [{"text": "T"}])]
    assert read(mix, row_template="{{ title }}:{{ row['main text'] }}") == [":c", "T", "a:b"]


@pytest.mark.parametrize(
    ("snippet", "cause"),
    [
        ("{{ txet }}", "'txet' is undefined.*columns are 'text'"),
        ("{{ text", "not valid Jinja"),
        ("{{ text.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_bad_row_template_is_refused(tmp_path, snippet, cause):
    with pytest.raises(OptionError, match=cause):
        read(write(tmp_path / "a.jsonl", [{"text": "T"}]), row_template=snippet)
