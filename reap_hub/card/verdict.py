"""What pruning cost, in one line."""

from reap_hub.card import formatting
from reap_hub.report import grading
from reap_hub.report.grading import GRADES, answers_kept, grade_of, is_near_chance
from reap_hub.report.report import Report
from reap_hub.report.results import Evaluation


def grade(evaluation: Evaluation) -> str:
    if is_near_chance(evaluation):
        return "no verdict"
    return GRADES[grade_of(evaluation.overall, answers_kept(evaluation))]


def verdict(report: Report) -> str:
    """Plain text. It speaks only of what was measured."""
    if (evaluation := report.evaluation) is None:
        return "Perplexity was not measured, so there is no verdict on quality."
    overall, worst = evaluation.overall, evaluation.worst
    if is_near_chance(evaluation):
        return (
            "There is no verdict on quality: the original itself predicts near chance on every "
            f"source, with a perplexity of {formatting.perplexity(overall.original_perplexity)} "
            f"where guessing has {evaluation.vocabulary:,}."
        )
    figures = [
        f"perplexity {formatting.percent(overall.increase)}",
        f"KL divergence {overall.kl_divergence:.3f}",
    ]
    if (kept := answers_kept(evaluation)) is not None:
        figures.append(f"{kept:.1f}% of short answers kept")
    opening, result = f"Quality is {grade(evaluation)}", formatting.listing(figures)
    if len(evaluation.sources) == 1:
        return f"{opening} on the one held-out source, {worst.name}: {result}."
    worst = max(evaluation.sources, key=lambda source: (grade_of(source), source is worst))
    is_worse = grade_of(worst) > grade_of(overall, kept)
    return (
        f"{opening} overall: {result}. The worst source is {worst.name}, at "
        f"{formatting.percent(worst.increase)} and KL {worst.kl_divergence:.3f}"
        + (f", which is {GRADES[grade_of(worst)]}." if is_worse else ".")
    )


def grading_rule() -> str:
    limits = zip(
        grading.INCREASE_LIMITS, grading.KL_LIMITS, grading.LOST_ANSWER_LIMITS, strict=True
    )
    clauses = [
        f"{name} while perplexity rises by less than {rise}%, KL divergence is under {kl} and "
        f"less than {lost}% of the short answers are lost"
        for name, (rise, kl, lost) in zip(GRADES, limits, strict=False)
    ]
    return f"Quality is {'; '.join(clauses)}; and otherwise {GRADES[-1]}."


def other_findings(report: Report) -> list[str]:
    """What belongs beside the verdict, since a model can keep its perplexity and still fail."""
    findings = []
    if tasks := [task for task in report.tasks if task.recovery is not None]:
        worst = min(tasks, key=lambda task: task.recovery or 0)
        which = "The lowest task recovery is on" if len(tasks) > 1 else "Task accuracy on"
        findings.append(
            f"{which} {worst.task} ({worst.metric}): {formatting.share(worst.pruned)}, "
            f"against the original's {formatting.share(worst.original)}."
        )
    if report.generation and (pruned := report.generation.pruned) and pruned.num_looped:
        original = report.generation.original
        findings.append(
            f"It looped in {pruned.num_looped} of {len(pruned.outputs)} test generations"
            + (f", and the original in {original.num_looped}." if original else ".")
        )
    return findings
