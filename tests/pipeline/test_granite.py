"""The one trained model: from the Hub to a folder, against stock transformers."""

import json

import pytest
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

import reap_hub
from reap_hub.data.encode import Encoder
from reap_hub.evaluation.answers import AnswerCheck
from tests import oracle
from tests.evaluation import local_tasks
from tests.evaluation.test_answers import greedy_misses

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
HELD_OUT = [
    "The ferry leaves the harbour at dawn, and by noon the island is a grey line on the horizon. "
    "Most passengers stay inside, drinking tea and reading, while a few stand on the deck and "
    "watch the gulls that follow the ship for most of the way.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n"
    "    if len(ordered) % 2:\n        return ordered[middle]\n"
    "    return (ordered[middle - 1] + ordered[middle]) / 2\n",
    "A baker sells 24 rolls in the morning and half as many in the afternoon. Each roll costs 2 "
    "euros. She sells 24 + 12 = 36 rolls, and so earns 36 * 2 = 72 euros on that day.",
    "주말 아침에는 동네 도서관에 가서 책을 읽습니다. "
    "창가 자리에 앉으면 햇빛이 잘 들어와서 좋습니다.",
]


@pytest.mark.download
@pytest.mark.checks_original
def test_granite(tmp_path, monkeypatch):
    # In bfloat16, rounding would flip routers and close answers on either side.
    monkeypatch.setattr("reap_hub.streaming.device._has_bfloat16", lambda: False)
    monkeypatch.setattr("reap_hub.evaluation.answers.MAX_TOKENS", 500)
    (data := tmp_path / "eval.jsonl").write_text(
        "\n".join(json.dumps({"text": t}) for t in HELD_OUT)
    )
    source, out, tasks = (
        snapshot_download(GRANITE),
        tmp_path / "out",
        local_tasks.write(tmp_path / "tasks"),
    )
    recipe = reap_hub.Recipe(
        calibration="sample:16",
        max_length=128,
        eval_data=data,
        tasks=local_tasks.NAMES,
        task_path=tasks,
    )
    report = reap_hub.prune(GRANITE, out, recipe).report
    assert report.source.metadata["license"] == "apache-2.0"
    original, pruned = (oracle.load(folder, dtype="float32") for folder in (source, out))
    expected = oracle.quality(original, pruned, oracle.token_rows(source, data, 128))
    oracle.assert_quality(report, expected)
    assert 2 < expected["original_perplexity"] < expected["pruned_perplexity"] < 40

    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer("one, two, three, four,", return_tensors="pt")
    assert "five" in tokenizer.decode(
        pruned.generate(**prompt, max_new_tokens=4, do_sample=False)[0]
    )
    requests = AnswerCheck(Encoder(tokenizer, 4096, None), None).requests
    answered = [request for request in requests if greedy_misses(original, request) is None]
    kept = [request for request in answered if greedy_misses(pruned, request) is None]
    found = report.evaluation.answers
    assert (found.answered, found.kept) == (len(answered), len(kept))
    assert len(answered) > len(requests) / 2
    del original, pruned
    local_tasks.assert_equal_to_the_harness(report, source, out, tasks)
