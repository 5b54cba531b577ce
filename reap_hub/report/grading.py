"""From figures to a grade and to the quality gate's answer. docs/evaluation.md has the evidence.

Every comparison is of a figure as it is shown, so a rounded one never contradicts its verdict.
"""

import math

from reap_hub.recipe import Recipe, flag
from reap_hub.report.results import Evaluation, Quality

GRADES = ("preserved", "slightly degraded", "significantly degraded")
INCREASE_LIMITS = (5, 15)
"""Each grade but the last holds while perplexity rises by less than this, in percent."""
KL_LIMITS = (0.05, 0.2)
LOST_ANSWER_LIMITS = (5, 15)
MIN_ANSWERED = 20
"""With fewer that the original answers, the share that is kept says little."""
CHANCE_LOSS = 0.75
"""Of the loss of guessing. With 200,000 words that is a perplexity of 9,500."""


def is_near_chance(evaluation: Evaluation) -> bool:
    """Both models share a decoder and a tokenizer, so garbage over garbage would look like +0%."""
    if evaluation.vocabulary is None:
        return False
    limit = evaluation.vocabulary**CHANCE_LOSS
    return not any(source.original_perplexity < limit for source in evaluation.sources)


def answers_kept(evaluation: Evaluation) -> float | None:
    """In percent of those that the original answers."""
    answers = evaluation.answers
    if answers is None or answers.answered < MIN_ANSWERED:
        return None
    return round(100 * answers.kept / answers.answered, 1)


def grade_of(quality: Quality, kept: float | None = None) -> int:
    """An index into GRADES: the worst that any figure gives."""
    figures = [(round(quality.increase, 1), INCREASE_LIMITS), (_kl(quality), KL_LIMITS)]
    figures += [] if kept is None else [(round(100 - kept, 1), LOST_ANSWER_LIMITS)]
    return max(sum(not value < limit for limit in limits) for value, limits in figures)


def gate_failures(evaluation: Evaluation, recipe: Recipe) -> list[str]:
    """Why the model is held back, as clauses. Empty if it passes."""
    if is_near_chance(evaluation):
        return ["the original itself predicts near chance on every source, so nothing is known"]
    failures = []
    worst, furthest = evaluation.worst, max(evaluation.sources, key=_kl)
    if not round(worst.increase, 1) <= recipe.max_perplexity_increase:
        rise = f"by {worst.increase:,.1f}%" if math.isfinite(worst.increase) else "without bound"
        failures.append(
            f"perplexity rose {rise} on {worst.name} "
            f"({flag('max_perplexity_increase')} is {recipe.max_perplexity_increase:g}%)"
        )
    if not _kl(furthest) <= recipe.max_kl:
        failures.append(
            f"KL divergence is {_kl(furthest):.3f} on {furthest.name} "
            f"({flag('max_kl')} is {recipe.max_kl:g})"
        )
    if (kept := answers_kept(evaluation)) is not None and kept < recipe.min_answers_kept:
        failures.append(
            f"it keeps {kept:.1f}% of the original's short answers "
            f"({flag('min_answers_kept')} is {recipe.min_answers_kept:g}%)"
        )
    return failures


def _kl(quality: Quality) -> float:
    return round(quality.kl_divergence, 3)
