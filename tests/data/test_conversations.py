import pytest

from reap_hub.errors import OptionError
from tests.data import templates
from tests.data.support import chat, load, prose, replies, templated, texts, write

CALLS = [
    {"id": f"c{n}", "function": {"name": f"Call{n}", "arguments": {"port": f"Argument{n}"}}}
    for n in (1, 2)
]
TOOLS = [{"name": "ToolName", "description": "ToolAbout", "parameters": {}}]
OPENAI = [
    {"role": "system", "content": "SystemText"},
    {"role": "developer", "content": "DeveloperText"},
    {"role": "user", "content": [{"type": "text", "text": "Question1"}]},
    {"role": "assistant", "content": "Aside", "reasoning": "Thought1", "tool_calls": CALLS},
    {"role": "tool", "content": "Result1", "tool_call_id": "c1"},
    {"role": "tool", "content": "Result2", "tool_call_id": "c2"},
    {"role": "assistant", "content": "<think>Thought2</think>Answer1"},
    {"role": "user", "content": "Question2"},
    {"role": "assistant", "content": "Answer2", "thinking": "Thought3"},
]
USES = [{"type": "tool_use", "name": f"Call{n}", "input": {"p": f"Argument{n}"}} for n in (1, 2)]
BLOCKS = [
    *OPENAI[:3],
    {
        "role": "assistant",
        "content": [{"type": "thinking", "thinking": "Thought1"}, "Aside", *USES],
    },
    {"role": "user", "content": [{"type": "tool_result", "content": f"Result{n}"} for n in (1, 2)]},
    *OPENAI[6:],
]
WRITTEN = "Thought1 Aside Call1 Argument1 Call2 Argument2 Thought2 Answer1 Thought3 Answer2"
GIVEN = "SystemText DeveloperText ToolName ToolAbout Question1 Result1 Result2 Question2"


def corpus_of(rows, template, max_length=2000, **options):
    return load(rows, templated(template), max_length, no_eval=True, **options).calibration


@pytest.mark.parametrize("turns", [OPENAI, BLOCKS], ids=["openai", "blocks"])
@pytest.mark.parametrize("family", templates.FAMILIES)
def test_every_part_survives_once_and_only_the_assistants_are_marked(family, turns, caplog):
    corpus = corpus_of([{"messages": turns, "tools": TOOLS}], templates.FAMILIES[family])
    (text,), written = texts(corpus), replies(corpus.rows[0])
    parts = f"{WRITTEN} {GIVEN}".split()
    assert {part: text.count(part) for part in parts} == dict.fromkeys(parts, 1)
    assert [part for part in parts if part in written] == WRITTEN.split()
    assert not caplog.text


@pytest.mark.parametrize("field", ["thinking", "reasoning", "reasoning_content", "inline"])
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (templates.R1, "<think>\nR\n</think>\n\nA</s>"),
        (templates.V31, "<think>R</think>A</s>"),
        (
            templates.GPT_OSS,
            "<channel>analysis<msg>R<end><start>assistant<channel>final<msg>A<return>",
        ),
        (templates.QWEN3, "<think>\nR\n</think>\n\nA<im_end>"),
        (templates.GLM, "\n<think>R</think>\nA"),
        (templates.GEMMA, "<think>\nR\n</think>\n\nA</turn>"),
        (templates.GRANITE, "<think>\nR\n</think>\n\nA</s>"),
    ],
    ids=list(templates.FAMILIES)[:7],
)
def test_reasoning_is_as_the_model_generates_it(template, expected, field):
    inline = chat("Q", "<think>\nR\n</think>\n\nA")
    row = inline if field == "inline" else chat("Q", "A", **{field: "R"})
    assert replies(corpus_of([row], template).rows[0]) == expected


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (templates.R1, '<call>Call2<sep>{"port": "Argument2"}</call></s>'),
        (templates.V31, '<call>Call2<sep>{"port": "Argument2"}</call></s>'),
        (templates.GPT_OSS, ' to=Call2<channel>commentary<msg>{"port": "Argument2"}<call>'),
        (templates.GLM, "<tool_call>Call2<key>port<value>Argument2</tool_call>"),
    ],
    ids=["r1", "v3.1", "gpt-oss", "glm"],
)
def test_parallel_calls_keep_the_templates_own_form(template, expected):
    assert replies(corpus_of([chat("Q", None, tool_calls=CALLS)], template).rows[0]).endswith(
        expected
    )


def test_a_tokenizer_without_offsets_gives_the_same_marks(monkeypatch):
    tokenizer = templated(templates.QWEN3)
    fast = load([{"messages": OPENAI}], tokenizer, no_eval=True).calibration.rows[0]
    monkeypatch.setattr(type(tokenizer), "is_fast", False)
    slow = load([{"messages": OPENAI}], tokenizer, no_eval=True).calibration.rows[0]
    assert replies(slow) == replies(fast)


@pytest.mark.parametrize("length", [400, 100_000])
def test_a_long_system_prompt_does_not_crowd_out_the_turns(length):
    system = {"role": "system", "content": prose(length)}
    rows = [{"messages": [system, *chat(f"Why {n}?", prose(80, n))["messages"]]} for n in range(60)]
    data = load(rows, templated(templates.GRANITE), 256)
    both = data.calibration.rows + data.evaluation.rows
    assert {replies(row) for row in both} == {prose(80, n) + "</s>" for n in range(60)}
    assert all("Why" in text for text in texts(data.calibration))
    assert {len(row.tokens) for row in both} == {256}
    assert data.calibration.sources[0].cut_rows == 54


def test_long_reasoning_keeps_its_answer():
    row = chat(prose(3000), "So it is 4.", thinking=prose(50_000))
    written = replies(corpus_of([row], templates.R1, 256).rows[0])
    assert written.startswith("<think>") and written.endswith("</think>\n\nSo it is 4.</s>")


@pytest.mark.parametrize("turns", [40, 1000])
def test_long_conversations_are_sampled_throughout(turns):
    rows = [
        {"messages": [m for t in range(turns) for m in chat(f"{n}?", f"{n} #{t}.")["messages"]]}
        for n in range(30)
    ]
    last = [replies(row).rpartition("#")[2] for row in corpus_of(rows, templates.GRANITE, 256).rows]
    assert {int(text.partition(".")[0]) * 2 // turns for text in last} == {0, 1}


def test_pictures_are_announced(caplog):
    corpus_of([chat([{"type": "image_url", "image_url": "x"}, "Q"], "A")], None)
    assert "1 pictures, sounds or files are left out" in caplog.text


@pytest.mark.parametrize("own", [None, templates.GEMMA], ids=["none", "other"])
def test_a_template_file_takes_the_place_of_the_models(tmp_path, own):
    (tmp_path / "t.jinja").write_text("\ufeff" + templates.V31, newline="\r\n")
    corpus = corpus_of([chat("Q", "A")], own, chat_template=tmp_path / "t.jinja")
    assert texts(corpus) == ["<s><User>Q<Assistant></think>A</s>"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "No such file"), ("{% if", "Cannot use"), ("{}", "does not print")],
)
def test_a_bad_template_file_is_refused(tmp_path, content, cause):
    if content:
        (tmp_path / "t.jinja").write_text(content)
    with pytest.raises(OptionError, match=cause):
        load(write(tmp_path / "a.jsonl", [chat("Q", "A")]), chat_template=tmp_path / "t.jinja")
