"""`push` and `prune`: check all that can be checked, run the pass, and publish."""

import logging
from contextlib import ExitStack
from pathlib import Path

from reap_hub.card.render import draft_card
from reap_hub.checkpoint.side_files import left_behind_note
from reap_hub.checkpoint.source import FolderSource
from reap_hub.commands.benchmark import add_benchmarks
from reap_hub.commands.compute import compute, follow
from reap_hub.commands.option_checks import lacking_consent, refuse_ignored
from reap_hub.commands.publish import finish_publishing, publish
from reap_hub.data.spec import local_files
from reap_hub.errors import OptionError
from reap_hub.paths import user_path
from reap_hub.pipeline.output import Output
from reap_hub.pipeline.resume_state import ResumeState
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
from reap_hub.recipe import RATIO_FIELD, Recipe
from reap_hub.report.report import CARD_FILE, RECIPE_FILE, REPORT_FILE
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
        if workspace.side_files.left_behind:
            logger.warning(left_behind_note(workspace.side_files.left_behind))
        progress(Step("loading the text"))
        text = load_text(plan, workspace, earlier)
        inputs += tuple(local_files([*recipe.calibration, *recipe.eval_data]))
        if not workspace.checkpoint.source.commit:
            progress(Step("hashing the source"))
        outputs, drafts = _outputs(plan, workspace, text, target, on_hub, inputs)
        resume_state = ResumeState(plan, outputs)
        with ExitStack() as stack:
            for output, draft in zip(outputs, drafts, strict=True):
                stack.enter_context(output.destination.open(output.key))
                output.destination.require_source(workspace.fingerprint)
                if result := finish_publishing(recipe, outputs, resume_state.key):
                    ranks.broadcast(None)
                    return result
                if on_hub and CARD_FILE not in output.destination.staged:
                    # The Hub validates the card's metadata now, and not hours from now.
                    output.put(
                        {CARD_FILE: draft, RECIPE_FILE: output.report.recipe.to_yaml().encode()}
                    )
                    output.destination.flush()
            compute(plan, workspace, text, outputs, resume_state, progress)
            progress(Step("staging the last files"))
            for output in outputs:
                output.put_the_rest(plan, tuple(workspace.side_files.copied))
                output.put({REPORT_FILE: output.report.to_json()})
                output.destination.flush()
            resume_state.remove()
            if recipe.benchmark:
                progress(Step("benchmarking generation"))
                add_benchmarks(plan, workspace, outputs, resume_state.folder)
            progress(Step("publishing"))
            return publish(recipe, outputs, resume_state.key)


def _outputs(
    plan: PruningPlan,
    workspace: Workspace,
    text: RunText,
    target: str,
    on_hub: bool,
    inputs: tuple[Path, ...],
) -> tuple[list[Output], list[bytes]]:
    """With a draft of each one's card, which shows that the template works."""
    outputs, drafts = [], []
    for size in plan.sizes:
        share = size.ratio or 1 - size.keep / plan.original.experts
        name = target.replace(RATIO_FIELD, f"{share:g}")
        destination = _destination(plan, workspace, name, on_hub, inputs)
        report = initial_report(plan, workspace, text, size, target=destination.name, on_hub=on_hub)
        drafts.append(draft_card(report, plan.recipe.card_template))
        key = run_key(plan, text, size)
        outputs.append(Output(size, destination, key, report, plan.shards(size, {})))
    return outputs, drafts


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
