"""The verdict and the gate."""

import math
import re

import pytest

from reap_hub import Recipe
from reap_hub.card.verdict import verdict
from reap_hub.report.grading import gate_failures
from reap_hub.report.results import Answers, Evaluation, KindScore
from tests.card.reports import quality, report

pytestmark = pytest.mark.checks_original


def measured(increase=1.0, kl=0.01, kept=100, answered=100, original=100.0, vocabulary=200_000):
    figures = {
        "kl_divergence": kl,
        "original_perplexity": original,
        "pruned_perplexity": original * (1 + increase / 100),
    }
    source = quality("text", 0).model_copy(update=figures)
    kinds = (KindScore(kind="facts", asked=150, answered=answered, kept=kept),)
    answers = Answers(kinds=kinds, changed=())
    return Evaluation(overall=source, sources=(source,), answers=answers, vocabulary=vocabulary)


@pytest.mark.parametrize(
    ("figures", "grade"),
    [
        ({}, "preserved"),
        ({"increase": 4.94}, "preserved"),
        ({"increase": 4.96}, "slightly degraded"),
        ({"kl": 0.0496}, "slightly degraded"),
        ({"increase": -20, "kl": 0.5}, "significantly degraded"),
        ({"kept": 95}, "slightly degraded"),
        ({"kept": 60}, "significantly degraded"),
        ({"kept": 1, "answered": 3}, "preserved"),
        ({"original": 900.0}, "preserved"),
    ],
)
def test_the_worst_figure_decides_as_it_is_shown(figures, grade):
    assert verdict(report(evaluation=measured(**figures))).startswith(f"Quality is {grade} ")


@pytest.mark.parametrize(
    ("figures", "reason"),
    [
        ({"increase": 100.04}, None),
        ({"increase": 100.06}, "rose by 100.1%"),
        ({"increase": math.inf}, "without bound"),
        ({"kl": 2.0}, "--max-kl"),
        ({"kept": 50}, "keeps 50.0%"),
        ({"original": 900.0}, None),
        ({"original": 20_000.0, "increase": 0}, "near chance"),
        ({"original": math.inf}, "near chance"),
    ],
)
def test_the_gate(figures, reason):
    failures = " ".join(gate_failures(measured(**figures), Recipe()))
    assert re.search(reason, failures) if reason else not failures


def test_an_original_near_chance_gets_no_verdict():
    text = verdict(report(evaluation=measured(original=20_000.0, increase=0)))
    assert "no verdict" in text and "preserved" not in text


@pytest.mark.parametrize(
    ("increase", "kl", "kept", "grade", "passes"),
    [
        (13.1, 0.142, 116, "slightly degraded", True),
        (36.3, 0.361, 100, "significantly degraded", True),
        (7.2, 0.282, 74, "significantly degraded", False),
        (93.9, 1.061, 35, "significantly degraded", False),
    ],
    ids=["energy 28", "energy 24", "code 24", "code 16"],
)
def test_the_limits_sort_the_documented_granite_models(increase, kl, kept, grade, passes):
    evaluation = measured(increase, kl, kept, answered=129)
    assert verdict(report(evaluation=evaluation)).startswith(f"Quality is {grade} ")
    assert (not gate_failures(evaluation, Recipe())) == passes
