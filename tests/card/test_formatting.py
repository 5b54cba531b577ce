import pytest

from reap_hub.card import formatting
from reap_hub.card.naming import suggest_name
from reap_hub.card.table import comparison_rows, size_rows, task_table
from reap_hub.card.verdict import verdict
from tests.card.reports import ORIGINAL, PRUNED, evaluation, report, task


@pytest.mark.parametrize(
    ("number", "text"),
    [(0, "0 B"), (999, "999 B"), (999_600, "1.00 MB"), (2_669_256_704, "2.67 GB")],
)
def test_sizes(number, text):
    assert formatting.size(number) == text


def test_size_rows_lead_the_comparison():
    expected = [
        ("Experts per layer", "4", "3", "-25.0%"),
        ("Total parameters", "30.5B", "23.3B", "-23.8%"),
        ("Active parameters", "3.35B", "3.35B", "-0.1%"),
        ("Size on disk", "8.00 GB", "6.00 GB", "-25.0%"),
    ]
    assert size_rows(ORIGINAL, PRUNED) == comparison_rows(report(evaluation=None)) == expected


def test_only_accuracies_have_a_recovery():
    tasks = task(), task("words", "perplexity", 4, 5), task("none", original=0)
    accuracy, perplexity, zero = task_table(report(tasks=tasks)).rows
    assert accuracy[3:] == ("80.0% ± 4.0", "60.0% ± 5.0", "-20.0 points", "75.0%")
    assert perplexity[3:] == ("4 ± 0.04", "5 ± 0.05", "+1", "")
    assert zero[-1] == ""


def test_a_lost_language_shows_in_a_good_verdict():
    assert verdict(report(evaluation=evaluation(3, code=1, korean=80))) == (
        "Quality is preserved overall: perplexity +3.0% and KL divergence 0.025. "
        "The worst source is korean, at +80.0% and KL 0.025, which is significantly degraded."
    )


@pytest.mark.parametrize(
    ("source", "family"),
    [
        ("Qwen/Qwen3-Coder-30B-A3B-Instruct", "Qwen3-Coder-Instruct"),
        ("mistralai/Mixtral-8x7B-v0.1", "Mixtral-v0.1"),
        ("ibm-granite/granite-3.1-1b-a400m-instruct", "granite-3.1-instruct"),
        ("meta-llama/Llama-4-Scout-17B-16E", "Llama-4-Scout"),
        ("lab/GLM-4.5-REAP-82B-A12B", "GLM-4.5"),
        ("my model (copy)..", "my-model-copy"),
        ("모델", "Model"),
        ("x" * 96, "x" * 81),
    ],
)
def test_suggested_names(source, family):
    assert suggest_name(source, PRUNED) == f"{family}-REAP-23B-A3.4B"
