"""The tables that compare the two models. Cells are plain text."""

from collections.abc import Callable

from reap_hub.card import formatting
from reap_hub.card.markdown import Table, lines
from reap_hub.report.report import ModelSize, Report
from reap_hub.report.results import (
    Evaluation,
    GenerationBenchmark,
    GenerationRun,
    Quality,
    TaskResult,
)

Row = tuple[str, str, str, str]
HEADER: Row = ("Measure", "Original", "Pruned", "Change")
NUM_SAMPLES = 4
SAMPLE_LENGTH = 400


def comparison_rows(report: Report) -> list[Row]:
    """Everything that was measured, as (measure, original, pruned, change)."""
    rows = size_rows(report.original, report.pruned)
    if evaluation := report.evaluation:
        named = [("Perplexity", evaluation.overall)]
        if len(evaluation.sources) > 1:
            named += [(f"Perplexity, {source.name}", source) for source in evaluation.sources]
        for name, quality in named:
            measure, before, after, change = _perplexity_row(name, quality)
            interval = formatting.interval(quality.increase_interval)
            rows.append((measure, before, after, f"{change} ({interval})" if interval else change))
        rows += _divergence_rows(evaluation)
    rows += [
        (f"{_task_name(task)}, {task.metric}", *_task_scores(task), _task_change(task))
        for task in report.tasks
    ]
    return rows + (_generation_rows(report.generation) if report.generation else [])


def size_rows(original: ModelSize, pruned: ModelSize) -> list[Row]:
    def row(measure: str, field: str, show: Callable[[int], str]) -> Row:
        before, after = getattr(original, field), getattr(pruned, field)
        return measure, show(before), show(after), formatting.change(before, after)

    return [
        row("Experts per layer", "experts", formatting.count),
        row("Total parameters", "total_parameters", formatting.parameters),
        row("Active parameters", "active_parameters", formatting.parameters),
        row("Size on disk", "bytes", formatting.size),
    ]


def overall_table(report: Report) -> Table:
    """The table of the first screen. Intervals and the other sources have their own."""
    rows = size_rows(report.original, report.pruned)
    if evaluation := report.evaluation:
        rows.append(_perplexity_row("Perplexity", evaluation.overall))
        if len(evaluation.sources) > 1:
            rows.append(_perplexity_row("Perplexity, worst source", evaluation.worst))
        rows += _divergence_rows(evaluation)
    return Table(HEADER, rows)


def _perplexity_row(measure: str, quality: Quality) -> Row:
    before, after = quality.original_perplexity, quality.pruned_perplexity
    change = formatting.percent(quality.increase)
    return measure, formatting.perplexity(before), formatting.perplexity(after), change


def _divergence_rows(evaluation: Evaluation) -> list[Row]:
    quality, answers = evaluation.overall, evaluation.answers
    rows = [
        ("KL divergence", "0", f"{quality.kl_divergence:.3f}", ""),
        ("Top-1 agreement", "100%", formatting.share(quality.top1_agreement), ""),
    ]
    if answers and answers.answered:
        change = formatting.change(answers.answered, answers.kept)
        rows.append(("Short answers", str(answers.answered), str(answers.kept), change))
    return rows


def answer_table(report: Report) -> Table:
    answers = report.evaluation.answers if report.evaluation else None
    rows = [
        (
            k.kind,
            *map(str, (k.asked, k.answered, k.kept)),
            formatting.share(k.kept / k.answered) if k.answered else "",
        )
        for k in (answers.kinds if answers else ())
    ]
    return Table(("Kind", "Asked", "The original answers", "Kept", "Share kept"), rows)


def changed_answer_table(report: Report) -> Table:
    answers = report.evaluation.answers if report.evaluation else None
    rows = [
        (lines(each.prompt), lines(each.original), lines(each.pruned + "…"))
        for each in (answers.changed if answers else ())
    ]
    return Table(("Question", "Original", "Pruned"), rows, text_columns=3)


def source_table(report: Report) -> Table:
    """Quality on each evaluation source, worst first."""
    header = ("Source", "Tokens", "Perplexity", "Change", "95% interval", "KL", "Top-1")
    sources = report.evaluation.sources if report.evaluation else ()
    rows = [
        (
            source.name,
            formatting.count(source.tokens),
            f"{formatting.perplexity(source.original_perplexity)} → "
            f"{formatting.perplexity(source.pruned_perplexity)}",
            formatting.percent(source.increase),
            formatting.interval(source.increase_interval) or "one row",
            f"{source.kl_divergence:.3f}",
            formatting.share(source.top1_agreement),
        )
        for source in sorted(sources, key=lambda source: -source.increase)
    ]
    return Table(header, rows)


def task_table(report: Report) -> Table:
    header = ("Task", "Metric", "Rows", "Original", "Pruned", "Change", "Recovery")
    rows = [
        (
            _task_name(task) + " †" * task.imported,
            task.metric,
            "" if task.rows is None else formatting.count(task.rows),
            *_task_scores(task),
            _task_change(task),
            "" if task.recovery is None else formatting.share(task.recovery),
        )
        for task in report.tasks
    ]
    return Table(header, rows, text_columns=2)


def _task_name(task: TaskResult) -> str:
    return f"{task.task} ({task.shots}-shot)" if task.shots else task.task


def _task_scores(task: TaskResult) -> tuple[str, str]:
    def show(value: float, stderr: float | None) -> str:
        if task.is_accuracy:
            return formatting.share(value) + ("" if stderr is None else f" ± {100 * stderr:.1f}")
        return f"{value:.4g}" + ("" if stderr is None else f" ± {stderr:.2g}")

    return show(task.original, task.original_stderr), show(task.pruned, task.pruned_stderr)


def _task_change(task: TaskResult) -> str:
    if task.is_accuracy:
        return f"{100 * (task.pruned - task.original):+z.1f} points"
    return f"{task.pruned - task.original:+z.3g}"


def generation_table(report: Report) -> Table:
    return Table(HEADER, _generation_rows(report.generation) if report.generation else [])


def _generation_rows(benchmark: GenerationBenchmark) -> list[Row]:
    runs = benchmark.original, benchmark.pruned

    def row(
        measure: str,
        read: Callable[[GenerationRun], float],
        show: Callable[[float], str],
        compare: Callable[[float, float], str] = formatting.change,
    ) -> Row:
        before, after = (show(read(run)) if run else formatting.NOT_MEASURED for run in runs)
        change = compare(read(runs[0]), read(runs[1])) if runs[0] and runs[1] else ""
        return measure, before, after, change

    def tally(measure: str, read: Callable[[GenerationRun], float]) -> Row:
        total = len(benchmark.prompts)
        return row(
            measure, read, lambda n: f"{n} of {total}", lambda a, b: f"{b - a:+}" if a != b else "0"
        )

    return [
        row("Peak memory", lambda run: run.peak_memory_bytes, lambda n: formatting.size(int(n))),
        row("Load time", lambda run: run.load_seconds, "{:.1f} s".format),
        row("Tokens per second", lambda run: run.tokens_per_second, "{:.1f}".format),
        tally("Generations that loop", lambda run: run.num_looped),
        tally(
            f"Not stopped in {benchmark.max_new_tokens} tokens",
            lambda run: run.num_unstopped,
        ),
    ]


def sample_table(report: Report) -> Table:
    """The first few outputs side by side. They are never picked by how good they are."""
    header = ("Prompt", "Original", "Pruned")
    benchmark = report.generation
    if benchmark is None or not (benchmark.original or benchmark.pruned):
        return Table(header, [])

    def excerpt(run: GenerationRun | None, index: int) -> str:
        whole = run.outputs[index].text if run else formatting.NOT_MEASURED
        return lines(whole[:SAMPLE_LENGTH] + "…" * (len(whole) > SAMPLE_LENGTH))

    rows = [
        (lines(prompt), excerpt(benchmark.original, index), excerpt(benchmark.pruned, index))
        for index, prompt in enumerate(benchmark.prompts[:NUM_SAMPLES])
    ]
    return Table(header, rows, text_columns=3)
