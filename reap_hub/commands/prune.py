"""`push` and `prune`: check all that can be checked, run the pass, and publish."""

import dataclasses
import hashlib
import logging
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reap_hub.card.render import draft_card, review_description
from reap_hub.checkpoint.side_files import left_behind_note
from reap_hub.checkpoint.source import FolderSource
from reap_hub.commands.benchmark import DOWNLOAD_FOLDER, add_benchmarks
from reap_hub.commands.card import card_files
from reap_hub.commands.option_checks import lacking_consent, refuse_ignored
from reap_hub.data.spec import local_files
from reap_hub.errors import OptionError, QualityError
from reap_hub.paths import user_path
from reap_hub.pipeline.compute import compute, follow
from reap_hub.pipeline.outputs import Output
from reap_hub.pipeline.repairs import refuse_unrepairable
from reap_hub.planning.initial_report import initial_report, run_key
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.planning.resources import work_dir
from reap_hub.planning.scores import read_scores
from reap_hub.planning.text import RunText, load_text
from reap_hub.planning.workspace import Workspace, open_workspace
from reap_hub.progress import Progress, Step
from reap_hub.publishing.destination import Destination
from reap_hub.publishing.folder import FolderDestination
from reap_hub.publishing.hub import HubDestination
from reap_hub.publishing.review import FAILED_TITLE
from reap_hub.recipe import RATIO_FIELD, Recipe
from reap_hub.report.report import CARD_FILE, RECIPE_FILE, REPORT_FILE, Report, Sibling
from reap_hub.result import Result
from reap_hub.streaming.ranks import Ranks

logger = logging.getLogger("reap_hub")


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
    if refusal := lacking_consent(recipe):
        raise OptionError(refusal)
    refuse_ignored(recipe, on_hub=on_hub)
    progress(Step("reading the headers"))
    inputs = recipe.input_files
    recipe, earlier = read_scores(recipe.replace(source=str(source)))
    with open_workspace(source, recipe.revision, recipe.include) as workspace:
        plan = PruningPlan(recipe, workspace.checkpoint, workspace.code, ranks)
        workspace.require_tokenizer()
        refuse_unrepairable(plan)
        if workspace.side_files.left_behind:
            logger.warning(left_behind_note(workspace.side_files.left_behind))
        progress(Step("loading the text"))
        text = load_text(plan, workspace, earlier)
        inputs += tuple(local_files([*recipe.calibration, *recipe.eval_data]))
        if not workspace.checkpoint.source.commit:
            progress(Step("hashing the source"))
        with _open_outputs(plan, workspace, text, target, on_hub, inputs) as outputs:
            scratch = _scratch_name(outputs)
            shutil.rmtree(work_dir(recipe) / scratch / DOWNLOAD_FOLDER, ignore_errors=True)
            compute(plan, workspace, text, outputs, scratch, progress)
            progress(Step("staging the last files"))
            for output in outputs:
                output.put_the_rest(plan, tuple(workspace.side_files.copied))
                output.put({REPORT_FILE: output.report.to_json()})
                output.destination.flush()
            shutil.rmtree(work_dir(recipe) / scratch, ignore_errors=True)
            if recipe.benchmark:
                progress(Step("benchmarking generation"))
                add_benchmarks(plan, workspace, outputs, work_dir(recipe) / scratch)
            progress(Step("publishing"))
            return _publish(recipe, outputs, on_hub)


@contextmanager
def _open_outputs(
    plan: PruningPlan,
    workspace: Workspace,
    text: RunText,
    target: str,
    on_hub: bool,
    inputs: tuple[Path, ...],
) -> Iterator[list[Output]]:
    outputs, drafts = [], []
    for size in plan.sizes:
        share = size.ratio or 1 - size.keep / plan.original.experts
        name = target.replace(RATIO_FIELD, f"{share:g}")
        destination = _destination(plan, workspace, name, on_hub, inputs)
        report = initial_report(plan, workspace, text, size, target=destination.name, on_hub=on_hub)
        drafts.append(draft_card(report, plan.recipe.card_template))
        key = run_key(plan, text, size)
        outputs.append(Output(size, destination, key, report, plan.shards(size, {})))
    with ExitStack() as stack:
        for output, draft in zip(outputs, drafts, strict=True):
            stack.enter_context(output.destination.open(output.key))
            output.destination.require_source(workspace.fingerprint)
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


def _destination(
    plan: PruningPlan, workspace: Workspace, target: str, on_hub: bool, inputs: tuple[Path, ...]
) -> Destination:
    recipe, source = plan.recipe, plan.checkpoint.source
    folders = [] if on_hub else [user_path(target).resolve()]
    scratch = work_dir(recipe).resolve()
    for folder in [*folders, *([source.folder] if isinstance(source, FolderSource) else [])]:
        if scratch.is_relative_to(folder) and recipe.work_dir:
            raise OptionError(
                f"--work-dir lies in the model's folder {folder.name}. Put it beside that."
            )
    copied = workspace.side_files.copied
    if not on_hub:
        return FolderDestination(
            target, sources=[source], overwrite=recipe.overwrite, copied=copied, inputs=inputs
        )
    return HubDestination(
        target,
        sources=[source],
        work_dir=work_dir(recipe),
        overwrite=recipe.overwrite,
        public=recipe.public,
        review=recipe.review,
        copied=copied,
    )


def _publish(recipe: Recipe, outputs: list[Output], on_hub: bool) -> Result:
    """Each card names its siblings, so one size that fails the gate holds back all."""
    limit = recipe.max_perplexity_increase
    failed = [output.report for output in outputs if _passes(output.report, limit) is False]
    held_back = failed and on_hub and not recipe.skip_gate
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
        if not held_back or recipe.review:
            title = f"Keep {report.pruned.experts} of {report.original.experts} experts"
            publication = output.destination.publish(
                output.files,
                title=f"{FAILED_TITLE}: {title.lower()}" if result.passed is False else title,
                passed=result.passed,
                description=review_description(report, result.passed),
            )
            result = dataclasses.replace(result, **dataclasses.asdict(publication))
        results.append(result)
    first = dataclasses.replace(results[0], siblings=tuple(results[1:]))
    if held_back:
        raise QualityError(_gate_message(failed[0], limit, review=recipe.review), first)
    return first


def _passes(report: Report, limit: float) -> bool | None:
    return report.evaluation.worst.increase <= limit if report.evaluation else None


def _gate_message(report: Report, limit: float, *, review: bool) -> str:
    assert report.evaluation
    worst = report.evaluation.worst
    state = "Its pull request is marked as failed" if review else "It is staged and not published"
    return (
        f"The perplexity of {report.target} rose by {worst.increase:,.1f}% on {worst.name}, from "
        f"{worst.original_perplexity:,.2f} to {worst.pruned_perplexity:,.2f}; the limit is "
        f"{limit:g}%. {state}. Prune less, or run again with --skip-gate or "
        f"--max-perplexity-increase {int(worst.increase) + 1}, which computes nothing anew."
    )
