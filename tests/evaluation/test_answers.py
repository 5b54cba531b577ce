"""The short questions: how they are put, and that teacher forcing tells what generation would."""

import json

import pytest
import torch

import reap_hub
from reap_hub import Recipe
from reap_hub.data.encode import Encoder
from reap_hub.errors import DataError
from reap_hub.evaluation import answers
from reap_hub.evaluation.answers import AnswerCheck, read_questions
from tests import oracle, zoo

pytestmark = pytest.mark.all_questions
TURNS = "{% for m in messages %}[{{ m.role }}]THINK{{ m.content }}<end>\n{% endfor %}"
TEMPLATES = {
    "base": (None, "Question: Sky?\nAnswer: It is", "\n"),
    "chat": (TURNS.replace("THINK", ""), "[user]Sky?<end>\n[assistant]It is", "<end>"),
    "reasoning": (
        TURNS.replace("THINK", "{{ '<think></think>' if m.role == 'assistant' }}")
        + "{{ '[assistant]<think>' if add_generation_prompt }}",
        "[user]Sky?<end>\n[assistant]<think></think>It is",
        "<end>",
    ),
    "long default": (
        "{{ 'Be kind. ' * 30 if messages[0].role != 'system' }}" + TURNS.replace("THINK", ""),
        f"[system]{answers.SHORT_SYSTEM_PROMPT}<end>\n[user]Sky?<end>\n[assistant]It is",
        "<end>",
    ),
}


def write(path, *questions):
    path.write_text("".join(json.dumps(question) + "\n" for question in questions))
    return path


def greedy_misses(model, request):
    """None if greedy decoding writes the targets, and otherwise what it writes."""
    tokens, count = torch.tensor(request.tokens).long(), request.num_targets
    options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    given = tokens[None, :-count]  # Without a mask, an end of turn would be taken for padding.
    written = model.generate(given, attention_mask=torch.ones_like(given), **options)[0]
    return None if torch.equal(written, tokens) else written


@pytest.mark.parametrize("name", TEMPLATES)
def test_only_the_answer_or_the_end_of_the_turn_is_asked_for(name, tmp_path):
    tokenizer = zoo.byte_tokenizer()
    tokenizer.chat_template, given, stop = TEMPLATES[name]
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    own = [{"prompt": "Sky?", "start": "It is", "answer": answer} for answer in (" blue", "")]
    check = AnswerCheck(Encoder(tokenizer, 4096, None), write(tmp_path / "q.jsonl", *own))
    for request, target in zip(check.own_requests, (" blue", stop), strict=True):
        parts = request.tokens[: -request.num_targets], request.tokens[-request.num_targets :]
        assert [tokenizer.decode(part) for part in parts] == [given, target]
    assert 9000 < sum(len(request.tokens) for request in check.requests[:-2]) <= 10_000


def test_the_built_in_questions_cover_every_kind():
    questions = read_questions(answers.BUILT_IN)
    assert len({(q.prompt, q.start) for q in questions}) == 150
    kinds = {"facts", "arithmetic", "code", "tool calls", "copying", "ending the turn", "languages"}
    assert {question.kind for question in questions} == kinds


def test_the_counts_are_those_of_real_greedy_generation(tiny, tmp_path, texts, monkeypatch):
    """The questions are made from what the original writes, so that it answers some."""
    source, tokenizer = tiny("mixtral"), zoo.byte_tokenizer()
    original, questions = oracle.load(source), []
    for number in range(200):
        prompt = tokenizer(f"Question: {number}?\nAnswer: ", return_tensors="pt").input_ids
        (token,) = original.generate(prompt, max_new_tokens=1, do_sample=False)[0, -1:].tolist()
        answer = tokenizer.decode([token])
        is_text = len(answer) == 1 and answer.isascii()
        questions.append({"prompt": f"{number}?", "answer": answer if is_text else "no"})
    monkeypatch.setattr(answers, "BUILT_IN", write(tmp_path / "built-in.jsonl", *questions))
    own = write(tmp_path / "own.jsonl", *({**q, "kind": "mine"} for q in questions))
    result = reap_hub.prune(source, tmp_path / "out", Recipe(keep=12, questions=own, **texts))

    pruned = oracle.load(tmp_path / "out")
    requests = AnswerCheck(Encoder(tokenizer, 256, None), None).requests
    answered = [request for request in requests if greedy_misses(original, request) is None]
    lost = [x for request in answered if (x := greedy_misses(pruned, request)) is not None]
    found = result.report.evaluation.answers
    assert 0 < len(lost) < len(answered)
    expected = (200, len(answered), len(answered) - len(lost))
    assert [(k.asked, k.answered, k.kept) for k in found.kinds] == [expected] * 2
    assert found.changed[0].pruned == tokenizer.decode(lost[0][-1:])
    assert b"| mine | 200 |" in result.card["README.md"]


def test_the_users_questions_are_counted_and_not_shown(tiny, tmp_path, texts):
    own = write(tmp_path / "q.jsonl", {"prompt": "The door code?", "answer": "s3cret"})
    result = reap_hub.prune(tiny("mixtral"), tmp_path / "out", Recipe(questions=own, **texts))
    assert result.report.evaluation.answers.kinds[-1].kind == "your questions"
    assert not any(
        b"s3cret" in content or bytes(tmp_path) in content for content in result.card.values()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"prompt": "a", "answer": "b"}\n{"prompt": "a"}', "line 2: answer"),
        ('{"prompt": "a", "answer": "b", "strat": ""}', "line 1: strat"),
        ("\n", "no question"),
        (json.dumps({"prompt": "a" * 300, "answer": "b"}), "the model takes 256"),
    ],
)
def test_faulty_questions_are_refused(content, message, tmp_path):
    (file := tmp_path / "q.jsonl").write_text(content, encoding="utf-8-sig", newline="\r\n")
    with pytest.raises(DataError, match=message):
        AnswerCheck(Encoder(zoo.byte_tokenizer(), 256, None), file)


def test_only_the_assistants_tokens_are_scored(tiny, tmp_path, texts):
    rows = [
        {"prompt": f"Tell me about the number {n}.", "response": f"It is {n}."} for n in range(6)
    ]
    recipe = Recipe(**texts | {"eval_data": rows})
    evaluation = reap_hub.prune(tiny("mixtral"), tmp_path / "out", recipe).report.evaluation
    model, tokenizer, losses = oracle.load(tiny("mixtral")), zoo.byte_tokenizer(), []
    for row in rows:
        text = f"User: {row['prompt']}\n\nAssistant: {row['response']}"
        tokens = torch.tensor(tokenizer(text).input_ids)
        each = torch.nn.functional.cross_entropy(
            oracle.logits(model, tokens)[:-1], tokens[1:], reduction="none"
        )
        losses += each[-len(row["response"]) :].tolist()
    assert (evaluation.conversations, evaluation.overall.tokens) == (6, len(losses))
    expected = torch.tensor(losses).mean().exp().item()
    assert evaluation.overall.original_perplexity == pytest.approx(expected, rel=1e-4)
