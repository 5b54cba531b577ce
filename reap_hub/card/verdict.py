"""What pruning cost, in one line."""

from reap_hub.card import formatting
from reap_hub.report.report import Report

GRADES = ((5, "preserved"), (10, "slightly degraded"))
"""Each grade holds while perplexity rises by less than its number of percent."""
WORST_GRADE = "significantly degraded"


def grade(increase: float) -> str:
    return next((name for limit, name in GRADES if increase < limit), WORST_GRADE)


def verdict(report: Report) -> str:
    """Plain text. It speaks only of the text that was measured."""
    if report.evaluation is None:
        return "Perplexity was not measured, so there is no verdict on quality."
    overall, worst = report.evaluation.overall, report.evaluation.worst
    opening = f"Quality is {grade(overall.increase)}"
    result = f"perplexity {formatting.percent(overall.increase)}"
    if len(report.evaluation.sources) == 1:
        return f"{opening} on the one held-out source, {worst.name}: {result}."
    differs = grade(worst.increase) != grade(overall.increase)
    return (
        f"{opening} overall: {result} on held-out text. "
        f"The worst source is {worst.name}, at {formatting.percent(worst.increase)}"
        + (f", which is {grade(worst.increase)}." if differs else ".")
    )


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
