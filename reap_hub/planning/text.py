"""The text of a run: calibration rows, held-out rows and tasks, or an earlier run's statistics."""

import hashlib
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from reap_hub.checkpoint.hub_source import open_source
from reap_hub.checkpoint.stored_report import read_report
from reap_hub.data.anchors import anchor_rows
from reap_hub.data.corpus import Corpus, fingerprint
from reap_hub.data.load import load_data
from reap_hub.errors import DataError, ModelError, OptionError
from reap_hub.evaluation.scoring import LoglikelihoodRequest
from reap_hub.paths import user_path
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.planning.workspace import Workspace
from reap_hub.pruning.repair import MAX_TOKENS, TOKENS_PER_ANCHOR
from reap_hub.recipe import Recipe, flag
from reap_hub.report.data import DataUse
from reap_hub.report.layers import FEW_TOKENS, LayerReport
from reap_hub.report.report import REPORT_FILE, Report

if TYPE_CHECKING:
    from reap_hub.evaluation.tasks import TaskSuite

_CALIBRATION_OPTIONS = ("calibration", "samples", "max_length", "row_template", "seed")


@dataclass(frozen=True)
class RunText:
    recipe: Recipe
    """With the data pinned, as the output records it."""
    sources: tuple[DataUse, ...]
    fingerprints: tuple[str, ...]
    """Of the rows that the statistics come from."""
    calibration: Corpus | None = None
    evaluation: Corpus | None = None
    tasks: "TaskSuite | None" = None
    measured: dict[str, LayerReport] = field(default_factory=dict)
    has_chat_template: bool = False
    anchors: tuple[NDArray[np.int32], ...] = ()
    """Further rows that a repair is fitted on. They play no part in the statistics."""

    @property
    def held_out(self) -> list[LoglikelihoodRequest]:
        rows = self.evaluation.rows if self.evaluation else ()
        return [LoglikelihoodRequest(row.tokens, len(row.tokens) - 1) for row in rows]

    @property
    def task_questions(self) -> list[LoglikelihoodRequest]:
        return self.tasks.requests if self.tasks else []

    @property
    def digest(self) -> str:
        parts = [corpus.digest.encode() for corpus in (self.calibration, self.evaluation) if corpus]
        parts += [b"%d %b" % (q.num_targets, q.tokens.tobytes()) for q in self.task_questions]
        parts += [
            layer.model_dump_json(include={"statistics"}).encode()
            for layer in self.measured.values()
        ]
        return hashlib.sha256(b"\n".join(parts)).hexdigest()


def read_scores(recipe: Recipe) -> tuple[Recipe, Report | None]:
    """With --scores: the earlier report, and the recipe completed by how that was calibrated."""
    if recipe.scores is None:
        return recipe, None
    recorded = REPORT_FILE  # The output's own report will hold the same statistics.
    if (path := user_path(recipe.scores)).is_file():
        report = Report.from_json(path.read_bytes())
    else:
        with closing(open_source(recipe.scores, None)) as source:
            report = read_report(source)
            recorded = source.name if source.commit else recorded
    inherited = [*_CALIBRATION_OPTIONS, "eval_samples", *([] if recipe.no_eval else ["eval_data"])]
    if report.source.commit and not Path(recipe.source or "").is_dir():
        inherited.append("revision")
    given = recipe.model_fields_set
    recipe = recipe.replace(**{n: getattr(report.recipe, n) for n in inherited if n not in given})
    for name in ("max_length", "row_template"):
        if getattr(recipe, name) != getattr(report.recipe, name):
            raise OptionError(
                f"{flag(name)} must be as in the report of --scores, "
                f"{getattr(report.recipe, name)}. Leave it out, or calibrate again."
            )
    return recipe.replace(scores=recorded), report


def load_text(plan: PruningPlan, workspace: Workspace, earlier: Report | None) -> RunText:
    recipe = plan.recipe.replace(max_length=plan.max_length)
    measured = earlier_layers(plan, earlier) if earlier else {}
    if earlier and recipe.no_eval and not (recipe.tasks or recipe.repair):
        return RunText(
            recipe.replace(calibration=earlier.recipe.calibration),
            earlier.calibration,
            earlier.calibration_rows,
            measured=measured,
            has_chat_template=earlier.source.has_chat_template,
        )
    tokenizer = workspace.tokenizer(trust_remote_code=recipe.trust_remote_code)
    tasks = None
    if recipe.tasks:
        from reap_hub.evaluation.tasks import TaskSuite

        tasks = TaskSuite(
            recipe.tasks,
            limit=recipe.task_limit,
            folders=recipe.task_path,
            tokenizer=tokenizer,
            max_length=plan.context_length,
            seed=recipe.seed,
        )
    try:
        data = load_data(
            recipe, tokenizer, recipe.max_length, set(earlier.calibration_rows if earlier else ())
        )
    except DataError as error:
        if earlier is None:
            raise
        raise DataError(
            f"{error} With --scores, the report's calibration data is read again, and rows that it "
            "calibrated on cannot be evaluated on."
        ) from None
    _check_vocabulary(plan, filter(None, (data.calibration, data.evaluation)))
    pinned = recipe.replace(calibration=data.calibration_specs, eval_data=data.eval_specs)
    if recipe.repair or not earlier:
        _check_enough_tokens(plan, data.calibration)
    anchors: tuple[NDArray[np.int32], ...] = ()
    if recipe.repair:
        anchors = anchor_rows(
            tokenizer,
            data.calibration,
            num_tokens=min(data.calibration.num_tokens, MAX_TOKENS) // TOKENS_PER_ANCHOR,
            vocabulary=plan.text_config.vocab_size,
            seed=recipe.seed,
        )
    return RunText(
        pinned,
        earlier.calibration if earlier else data.calibration.sources,
        earlier.calibration_rows
        if earlier
        else tuple(fingerprint(row.tokens) for row in data.calibration.rows),
        None if earlier and not recipe.repair else data.calibration,
        data.evaluation,
        tasks,
        measured,
        bool(tokenizer.chat_template),
        anchors,
    )


def earlier_layers(plan: PruningPlan, earlier: Report) -> dict[str, LayerReport]:
    checkpoint, theirs = plan.checkpoint, earlier.source
    ours = checkpoint.source.commit or checkpoint.fingerprint()
    layers = {layer.name: layer for layer in earlier.layers}
    groups = {group.name for group in plan.layout.groups if group.pruned}
    if ours != (theirs.commit or theirs.fingerprint) or layers.keys() != groups:
        where = f"at commit {theirs.commit}" if theirs.commit else "as a folder"
        raise OptionError(
            f"--scores was measured on {theirs.name} {where}, which {checkpoint.source.name} "
            f"({ours[:12]}) is not. Name that source, or calibrate again."
        )
    return layers


def _check_vocabulary(plan: PruningPlan, corpora: Iterable[Corpus]) -> None:
    largest = max(int(row.tokens.max()) for corpus in corpora for row in corpus.rows)
    if largest >= (size := plan.text_config.vocab_size):
        raise ModelError(
            f"The tokenizer gives the id {largest}, but the model has {size} tokens. "
            "Use the tokenizer that belongs to the model."
        )


def _check_enough_tokens(plan: PruningPlan, calibration: Corpus) -> None:
    routing, tokens = plan.model.routing, calibration.num_tokens
    needed = -(-FEW_TOKENS * routing.num_experts // routing.top_k)
    if tokens < needed:
        raise DataError(
            f"The calibration data has {tokens:,} tokens, so each expert would see "
            f"{tokens * routing.top_k / routing.num_experts:.1f} on average and the choice would "
            f"be arbitrary. Give at least {needed:,} tokens, and far more for a good result."
        )
    if plan.recipe.repair and len(calibration.rows) < 2:
        raise DataError("--repair needs two calibration rows or more, to check on one of them.")
