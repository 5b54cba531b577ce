"""`plan`: what a run would make and need, from the headers alone."""

from functools import partial
from pathlib import Path

from reap_hub.card.formatting import size as format_size
from reap_hub.card.naming import suggest_name
from reap_hub.checkpoint.side_files import left_behind_note
from reap_hub.commands.benchmark import loaded_bytes
from reap_hub.commands.option_checks import lacking_consent, refuse_ignored
from reap_hub.data.load import estimate_tokens
from reap_hub.evaluation import answers
from reap_hub.evaluation.generation import fits
from reap_hub.planning import resources
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.planning.scores import read_scores
from reap_hub.planning.workspace import open_workspace
from reap_hub.recipe import Recipe
from reap_hub.result import Plan, PlannedSize
from reap_hub.streaming.ranks import Ranks

FREE_PRIVATE_BYTES = 100_000_000_000


def make_plan(location: str | Path, recipe: Recipe) -> Plan:
    refuse_ignored(recipe, "push")
    remarks = list(filter(None, [lacking_consent(recipe)]))
    withdrawn = {name: Recipe.model_fields[name].default for name in recipe.unconfirmed}
    recipe, earlier = read_scores(recipe.replace(source=str(location), **withdrawn))
    with open_workspace(location, recipe.revision, recipe.include) as workspace:
        if workspace.side_files.left_behind:
            remarks.append(left_behind_note(workspace.side_files.left_behind))
        plan = PruningPlan(recipe, workspace.checkpoint, workspace.code, Ranks())
        workspace.require_tokenizer()
        if earlier:
            earlier.layers(plan, workspace)
        calibration = evaluation = 0
        if not earlier or recipe.repair or not recipe.no_eval:
            tokenizer = partial(workspace.tokenizer, trust_remote_code=recipe.trust_remote_code)
            calibration, evaluation = estimate_tokens(
                recipe, tokenizer, plan.max_length, eval_only=bool(earlier and earlier.eval_only)
            )
    evaluation += 0 if recipe.no_eval else answers.MAX_TOKENS
    source = plan.checkpoint.source
    calibration = 0 if earlier and not recipe.repair else calibration
    estimate = resources.estimate(plan, calibration, evaluation)
    # Activations are saved between two layers, and one snapshot stays until the next is complete.
    num_saved = min(2, len(plan.save_points))
    scratch = estimate.spilled_bytes + num_saved * estimate.activation_bytes
    runs = calibration or evaluation or recipe.tasks
    read = plan.original if runs else max((s.figures for s in plan.sizes), key=lambda s: s.bytes)
    return Plan(
        source=source.name,
        original=plan.original,
        sizes=tuple(
            PlannedSize(size.figures, suggest_name(source.name, size.figures), size.engine_limits)
            for size in plan.sizes
        ),
        device=plan.device.name,
        calibration_tokens=calibration,
        download_bytes=read.bytes if source.commit else 0,
        memory_bytes=estimate.memory_bytes,
        least_memory_bytes=estimate.working_bytes,
        device_memory_bytes=estimate.device_bytes,
        prune_disk_bytes=scratch + sum(size.figures.bytes for size in plan.sizes),
        push_disk_bytes=scratch + resources.upload_bytes(plan),
        notes=tuple(dict.fromkeys([*_notes(plan, estimate), *remarks])),
    )


def _notes(plan: PruningPlan, estimate: resources.MemoryEstimate) -> list[str]:
    notes = [note for size in plan.sizes for note in size.notes]
    if shortage := resources.memory_shortage(plan, estimate):
        notes.append(shortage)
    elif estimate.spilled_bytes:
        notes.append(
            f"Up to {format_size(estimate.spilled_bytes)} of activations will wait on disk."
        )
    if (total := sum(size.figures.bytes for size in plan.sizes)) > FREE_PRIVATE_BYTES:
        notes.append(
            f"The output's {format_size(total)} pass the 100 GB of private storage that a free Hub "
            "account has. Use a paid plan, or push with --public to a repo that is public already."
        )
    if plan.recipe.benchmark:
        models = {"original": plan.original} | {
            f"model of {size.keep} experts": size.figures for size in plan.sizes
        }
        for name, figures in models.items():
            fitting = fits(loaded_bytes(plan, figures), str(plan.device.torch))
            notes.append(
                f"--benchmark fetches and loads the {name} whole, {format_size(figures.bytes)}. "
                + (
                    "It fits in memory."
                    if fitting
                    else "It does not fit, and will not be measured."
                )
            )
    return notes
