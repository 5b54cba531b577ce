"""`reap-hub card` on a card that a reviewer has worked on."""

import json

import pytest
from huggingface_hub import ModelCard

import reap_hub
from reap_hub import cli
from reap_hub.commands.card import card_files
from reap_hub.errors import DataError, TargetError
from tests.card.reports import report

SWE = {"benchmark": "SWE-bench", "metric": "resolved", "unit": "percent"}


@pytest.fixture
def readme(tmp_path):
    for name, content in card_files(report(on_hub=False), None).items():
        (tmp_path / name).write_bytes(content)
    return tmp_path / "README.md"


def add_results(folder, *entries):
    (file := folder / "results.json").write_text(json.dumps(entries), encoding="utf-8-sig")
    return reap_hub.update_card(folder, results=file)


def test_edits_and_tags_survive(readme, tmp_path):
    own = "- task: {type: chat}\n    dataset: {name: arena, type: arena}\n"
    own += "    metrics: [{type: elo, value: 1200}]"
    edited = (
        readme.read_text()
        .replace("- moe\n", "- code-review\nlanguage: 'no'\n")
        .replace("  results:\n", f"  results:\n  {own}\n")
        .replace("<!-- reap-hub end title -->", "<!-- reap-hub end title -->\nBy the team.")
        .replace("## Run it", "## How we serve it")
    )
    readme.write_text(edited + "Last words.\n", newline="\r\n")
    for score in (48.0, 45.0):
        add_results(tmp_path, SWE | {"original": 50.0, "pruned": score, "rows": 500})
    card = ModelCard.load(readme)
    assert all(x in card.text for x in ("By the team.", "## How we serve it", "Last words."))
    assert "| SWE-bench † | resolved | 500 | 50.0% | 45.0% | -5.0 points | 90.0% |" in card.text
    assert "lm-evaluation-harness" not in card.text and "48.0%" not in card.text
    assert (card.data.tags[-1], card.data.language) == ("code-review", "no")
    results = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert (results["resolved"], results["elo"]) == (0.45, 1200)


def test_an_edit_in_a_section_that_must_change_is_not_lost(readme, tmp_path):
    readme.write_text(edited := readme.read_text().replace("## Limits", "## Our limits"))
    with pytest.raises(TargetError, match="section 'limits'"):
        add_results(tmp_path, SWE | {"original": 50.0, "pruned": 45.0})
    assert readme.read_text() == edited
    assert (
        cli.run(["card", str(tmp_path), f"--results={tmp_path}/results.json", "--overwrite"]) == 0
    )
    assert "## Limits" in readme.read_text()


def test_an_edited_card_without_marks_is_not_lost(readme, tmp_path):
    readme.write_text("# Mine")
    with pytest.raises(TargetError, match="no marks"):
        reap_hub.update_card(tmp_path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([{"benchmark": "b", "metric": "m", "original": 1, "pruned": 1}], "0.unit"),
        ([SWE | {"unit": "share", "original": 50, "pruned": 45}], "between 0 and 1"),
        ([SWE | {"original": 50, "pruned": 45}] * 2, "repeats"),
        ([], "empty"),
    ],
)
def test_faulty_results_are_refused(entries, message, readme, tmp_path):
    with pytest.raises(DataError, match=message):
        add_results(tmp_path, *entries)
