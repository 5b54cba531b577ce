"""`push` and `prune`: check all that can be checked, run the pass, and publish."""

import dataclasses
import hashlib
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reap_hub.card.render import CHART_FILE, draft_card, review_description
from reap_hub.checkpoint.side_files import sort_side_files
from reap_hub.checkpoint.source import FolderSource
from reap_hub.commands.benchmark import add_benchmarks
from reap_hub.commands.card import card_files
from reap_hub.errors import OptionError, QualityError
from reap_hub.paths import user_path
from reap_hub.pipeline.compute import compute, follow
from reap_hub.pipeline.outputs import Output
from reap_hub.pipeline.repairs import refuse_unrepairable
from reap_hub.planning.initial_report import describe_source, initial_report, run_key
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.planning.resources import work_dir
from reap_hub.planning.text import RunText, load_text, read_scores
from reap_hub.planning.workspace import open_workspace
from reap_hub.progress import Progress, Step
from reap_hub.publishing.destination import Destination
from reap_hub.publishing.folder import FolderDestination
from reap_hub.publishing.hub import HubDestination
from reap_hub.recipe import Recipe
from reap_hub.report.report import CARD_FILE, RECIPE_FILE, REPORT_FILE, Report, Sibling
from reap_hub.result import Result
from reap_hub.streaming.ranks import Ranks

RATIO_FIELD = "{ratio}"


def run(
    source: str | Path, target: str, recipe: Recipe, progress: Progress, *, on_hub: bool
) -> Result:
    ranks = Ranks.from_environment()
    with ranks.connected():
        if not ranks.is_leader:
            follow(ranks)
            raise SystemExit(0)
        return _lead(source, target, recipe, progress, ranks, on_hub)


def _lead(
    source: str | Path, target: str, recipe: Recipe, progress: Progress, ranks: Ranks, on_hub: bool
) -> Result:
    if len(recipe.ratio) > 1 and RATIO_FIELD not in target:
        raise OptionError(
            f"Several ratios need {RATIO_FIELD} in the target, as in {target}-{RATIO_FIELD}."
        )
    if recipe.review and not on_hub:
        raise OptionError("--review opens a pull request on the Hub. Use it with push.")
    progress(Step("reading the headers"))
    recipe, earlier = read_scores(recipe.replace(source=str(source)))
    with open_workspace(source, recipe.revision) as workspace:
        plan = PruningPlan(recipe, workspace.checkpoint, workspace.code, ranks)
        workspace.require_tokenizer()
        refuse_unrepairable(plan)
        side_files = sort_side_files(workspace.checkpoint)
        progress(Step("loading the text"))
        text = load_text(plan, workspace, earlier)
        with _open_outputs(plan, text, target, on_hub, side_files.omitted) as outputs:
            scratch = _scratch_name(outputs)
            compute(plan, text, outputs, scratch, progress)
            progress(Step("staging the last files"))
            rewritten = {CARD_FILE, CHART_FILE, REPORT_FILE}
            for output in outputs:
                output.put_the_rest(plan, tuple(n for n in side_files.copied if n not in rewritten))
                output.put({REPORT_FILE: output.report.to_json()})
                output.destination.flush()
            shutil.rmtree(work_dir(recipe) / scratch, ignore_errors=True)
            if recipe.benchmark:
                progress(Step("benchmarking generation"))
                add_benchmarks(plan, outputs)
            progress(Step("publishing"))
            return _publish(recipe, outputs, on_hub)


@contextmanager
def _open_outputs(
    plan: PruningPlan, text: RunText, target: str, on_hub: bool, omitted: tuple[str, ...]
) -> Iterator[list[Output]]:
    source, outputs, drafts = describe_source(plan, text), [], []
    for size in plan.sizes:
        share = size.ratio or 1 - size.keep / plan.original.experts
        destination = _destination(plan, target.replace(RATIO_FIELD, f"{share:g}"), on_hub)
        report = initial_report(
            plan,
            text,
            size,
            source=source,
            target=destination.name,
            on_hub=on_hub,
            omitted_files=omitted,
        )
        drafts.append(draft_card(report, plan.recipe.card_template))
        key = run_key(plan, text, report)
        outputs.append(Output(size, destination, key, report, plan.shards(size, {})))
    with ExitStack() as stack:
        for output, draft in zip(outputs, drafts, strict=True):
            stack.enter_context(output.destination.open(output.key))
            if on_hub and CARD_FILE not in output.destination.staged:
                # The Hub validates the card's metadata now, and not hours from now.
                output.put({CARD_FILE: draft, RECIPE_FILE: output.report.recipe.to_yaml().encode()})
                output.destination.flush()
        yield outputs


def _scratch_name(outputs: list[Output]) -> Path:
    """By the destinations, whose locks then guard the scratch folder too."""
    places = [
        str(each.folder) if isinstance(each, FolderDestination) else each.name.casefold()
        for each in (output.destination for output in outputs)
    ]
    return Path(f"run-{hashlib.sha256(repr(places).encode()).hexdigest()[:16]}")


def _destination(plan: PruningPlan, target: str, on_hub: bool) -> Destination:
    recipe, source = plan.recipe, plan.checkpoint.source
    folders = [] if on_hub else [user_path(target).resolve()]
    scratch = work_dir(recipe).resolve()
    for folder in [*folders, *([source.folder] if isinstance(source, FolderSource) else [])]:
        if scratch.is_relative_to(folder) and recipe.work_dir:
            raise OptionError(
                f"--work-dir lies in the model's folder {folder.name}. Put it beside that."
            )
    if not on_hub:
        return FolderDestination(Path(target), sources=[source], overwrite=recipe.overwrite)
    return HubDestination(
        target,
        sources=[source],
        work_dir=work_dir(recipe),
        overwrite=recipe.overwrite,
        public=recipe.public,
        review=recipe.review,
    )


def _publish(recipe: Recipe, outputs: list[Output], on_hub: bool) -> Result:
    """Each card names its siblings, so one size that fails the gate holds back all."""
    limit = recipe.max_perplexity_increase
    failed = [output.report for output in outputs if not _passes(output.report, limit)]
    results = []
    for output in outputs:
        siblings = tuple(
            Sibling(target=report.target, size=report.pruned, evaluation=report.evaluation)
            for report in (other.report for other in outputs if other is not output)
        )
        report = output.report.model_copy(update={"siblings": siblings})
        result = Result(report, card_files(report, recipe.card_template), _passes(report, limit))
        output.put(result.card)
        output.destination.flush()
        if not (failed and on_hub) or recipe.review:
            title = f"Keep {report.pruned.experts} of {report.original.experts} experts"
            publication = output.destination.publish(
                output.files,
                title=title if result.passed else f"Failed the quality gate: {title.lower()}",
                description=review_description(report, result.passed),
            )
            result = dataclasses.replace(result, **dataclasses.asdict(publication))
        results.append(result)
    first = dataclasses.replace(results[0], siblings=tuple(results[1:]))
    if failed and on_hub:
        raise QualityError(_gate_message(failed[0], limit, review=recipe.review), first)
    return first


def _passes(report: Report, limit: float) -> bool:
    return report.evaluation is None or report.evaluation.worst.increase <= limit


def _gate_message(report: Report, limit: float, *, review: bool) -> str:
    assert report.evaluation
    worst = report.evaluation.worst
    state = "Its pull request is marked as failed" if review else "It is staged and not published"
    return (
        f"The perplexity of {report.target} rose by {worst.increase:,.1f}% on {worst.name}, from "
        f"{worst.original_perplexity:,.2f} to {worst.pruned_perplexity:,.2f}; the limit is "
        f"{limit:g}%. {state}. Prune less, or run again with --max-perplexity-increase "
        f"{int(worst.increase) + 1}, which computes nothing anew."
    )
