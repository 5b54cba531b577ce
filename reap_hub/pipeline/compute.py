"""Hand out the pass's work to the ranks, and turn what it found into reports."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from numpy.typing import NDArray

from reap_hub.errors import ResourceError
from reap_hub.evaluation.quality import evaluate
from reap_hub.evaluation.scoring import SUMS
from reap_hub.pipeline.outputs import Output, Outputs
from reap_hub.pipeline.single_pass import SinglePass
from reap_hub.pipeline.work import Outcome, Variant, Work
from reap_hub.planning import resources
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.planning.text import RunText
from reap_hub.planning.workspace import Workspace, workspace_of
from reap_hub.progress import Progress, silent
from reap_hub.pruning.selection import Selector
from reap_hub.publishing import disk
from reap_hub.publishing.folder import FolderDestination
from reap_hub.recipe import Criterion
from reap_hub.streaming.ranks import Ranks


def compute(
    plan: PruningPlan,
    workspace: Workspace,
    text: RunText,
    outputs: list[Output],
    scratch: Path,
    progress: Progress,
) -> None:
    """Stage all shards, and complete each output's report."""
    finished = [output.finished_report() for output in outputs]
    if all(finished):
        plan.ranks.broadcast(None)
        for output, report in zip(outputs, filter(None, finished), strict=True):
            output.report = report.model_copy(update={"recipe": output.report.recipe})
        return
    folder = resources.work_dir(plan.recipe) / scratch
    questions = [*text.held_out, *text.task_questions]
    calibration_tokens = text.calibration.num_tokens if text.calibration else 0
    needs = resources.estimate(plan, calibration_tokens, sum(len(q.tokens) for q in questions))
    if shortage := resources.memory_shortage(plan, needs):
        raise ResourceError(shortage)
    spare = resources.check_disk([*_disk_for(plan, outputs, folder), (folder, needs.spilled_bytes)])
    with disk.writing_to(folder.parent):
        sink = Outputs(plan, outputs, folder)
        measured = text.measured or sink.measured()
        folder.mkdir(parents=True, exist_ok=True)
    work = Work(
        key=sink.key,
        scratch=scratch,
        needs=needs,
        saves=spare > 2 * needs.activation_bytes * plan.ranks.local_size,
        variants=_variants(plan, text),
        calibration=text.calibration,
        anchors=text.anchors,
        held_out=text.held_out,
        task_questions=text.task_questions,
        measured=measured,
        unwritten=sink.unwritten(),
        repairs=[{n.name: n.repair for n in output.notes if n.repair} for output in outputs],
    )
    plan.ranks.broadcast((plan.recipe, plan.checkpoint, workspace.side_files, work))
    with _explaining_shortage(plan):
        outcome = SinglePass(plan, work, sink, progress).run()
    for index, output in enumerate(outputs):
        output.report = output.report.model_copy(update=_results(index, work, outcome, text))


def follow(ranks: Ranks) -> None:
    """The whole job of a rank that does not lead."""
    if (order := ranks.broadcast(None)) is None:
        return
    recipe, checkpoint, side_files, work = order
    with workspace_of(checkpoint, side_files) as workspace:
        plan = PruningPlan(recipe, checkpoint, workspace.code, ranks)
        with _explaining_shortage(plan):
            SinglePass(plan, work, None, silent).run()


def _disk_for(plan: PruningPlan, outputs: list[Output], folder: Path) -> list[tuple[Path, int]]:
    folders = [
        (output.destination.folder, output.unstaged_bytes)
        for output in outputs
        if isinstance(output.destination, FolderDestination)
    ]
    return folders or [(folder, resources.upload_bytes(plan))]


@contextmanager
def _explaining_shortage(plan: PruningPlan) -> Iterator[None]:
    try:
        with disk.reporting_full_disk(resources.work_dir(plan.recipe)):
            yield
    except (MemoryError, RuntimeError) as error:
        on_gpu = isinstance(error, torch.OutOfMemoryError) or bool(
            re.search("CUDA error: out of memory|_ALLOC_FAILED", str(error))
        )
        if not (on_gpu or isinstance(error, MemoryError) or "allocate memory" in str(error)):
            raise
        raise ResourceError(
            f"The {'GPU' if on_gpu else 'machine'} ran out of memory. Run the command again with "
            f"--batch-tokens below {plan.device.batch_tokens}"
            f"{'' if on_gpu else ' or a lower --max-memory'}, and it resumes. "
            "A row longer than that is a batch of its own, which only --max-length shortens."
        ) from None


def _variants(plan: PruningPlan, text: RunText) -> list[Variant]:
    """The written ones come first, in the order of the sizes."""
    recipe = plan.recipe
    tokens = [source.tokens for source in text.sources]
    weights = [sum(tokens) / len(tokens) / count for count in tokens] if recipe.balance else None
    num_groups = plan.model.routing.num_groups
    written = [
        Variant(
            index, Selector(size.keep, num_groups, recipe.criterion, recipe.seed, weights), True
        )
        for index, size in enumerate(plan.sizes)
    ]
    compared = [
        Variant(variant.size, dataclasses.replace(variant.selector, criterion=criterion), False)
        for variant in written
        for criterion in get_args(Criterion)
        if recipe.compare and criterion != recipe.criterion
    ]
    return written + compared


def _results(index: int, work: Work, outcome: Outcome, text: RunText) -> dict[str, object]:
    results: dict[str, object] = {"layers": tuple(outcome.layers[index])}
    num_rows, seed = len(work.held_out), text.recipe.seed
    if text.evaluation:
        results["evaluation"] = evaluate(text.evaluation, outcome.sums[index, :num_rows], seed)
        results["comparison"] = {
            variant.selector.criterion: evaluate(text.evaluation, sums[:num_rows], seed)
            for variant, sums in zip(work.variants, outcome.sums, strict=True)
            if variant.size == index and not variant.written
        }
    if text.tasks:
        sums = outcome.sums[index, num_rows:]
        results["tasks"] = text.tasks.results(_answers(sums, "original"), _answers(sums, "pruned"))
    return results


def _answers(sums: NDArray[np.float64], model: str) -> list[tuple[float, bool]]:
    losses, misses = (sums[:, SUMS.index(f"{model}_{name}")].tolist() for name in ("nll", "misses"))
    return [(-loss, not missed) for loss, missed in zip(losses, misses, strict=True)]
