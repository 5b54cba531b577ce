"""The part of a report that is known before the pass."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path

from reap_hub.card.metadata import inherited_metadata
from reap_hub.planning.pruning_plan import PrunedSpec, PruningPlan
from reap_hub.planning.text import RunText
from reap_hub.report.report import CARD_FILE, FORMAT_VERSION, Report, SourceModel

LIBRARIES = ("reap-hub", "torch", "transformers", "huggingface_hub", "datasets", "tokenizers")


def describe_source(plan: PruningPlan, text: RunText) -> SourceModel:
    checkpoint, model = plan.checkpoint, plan.model
    source = checkpoint.source
    card = checkpoint.read_small(CARD_FILE) if CARD_FILE in source.files else None
    return SourceModel(
        name=source.name,
        commit=source.commit,
        fingerprint=None if source.commit else checkpoint.fingerprint(),
        model_type=model.model_type,
        auto_class=model.model_class.loader,
        dtype=str(model.stored_dtype).removeprefix("torch."),
        quantisation=model.quantisation.name if model.quantisation else None,
        has_chat_template=text.has_chat_template,
        towers=model.towers,
        metadata=inherited_metadata(card),
    )


def initial_report(
    plan: PruningPlan,
    text: RunText,
    size: PrunedSpec,
    *,
    source: SourceModel,
    target: str,
    on_hub: bool,
    omitted_files: tuple[str, ...],
) -> Report:
    pinned = text.recipe.replace(
        source=source.name,
        revision=source.commit,
        ratio=size.ratio,
        keep=None if size.ratio else size.keep,
        task_path=[Path(folder).resolve().name for folder in text.recipe.task_path],
        batch_tokens=plan.device.batch_tokens,
    )
    dtype = str(plan.model.dtype).removeprefix("torch.")
    return Report(
        recipe=type(pinned)(**pinned.portable()),
        source=source,
        target=target,
        on_hub=on_hub,
        versions={name: version(name) for name in LIBRARIES},
        device=f"{plan.device.name}, in {dtype}",
        original=plan.original,
        pruned=size.figures,
        experts_per_token=plan.model.routing.top_k,
        notes=size.notes,
        engine_limits=size.engine_limits,
        omitted_files=omitted_files,
        calibration=text.sources,
        calibration_rows=text.fingerprints,
        evaluation_data=text.evaluation.sources if text.evaluation else (),
        layers=(),
    )


def run_key(plan: PruningPlan, text: RunText, draft: Report) -> str:
    """Equal for two runs that may share staged files.

    The device and the batch size change only rounding, so a run can go on with others after it
    ran out of memory, or on another machine.
    """
    options = draft.recipe.portable()
    for name in ("batch_tokens", "benchmark"):
        options.pop(name, None)
    if draft.recipe.repair:  # Rounding shows in its weights.
        options["machine"] = [draft.device, draft.recipe.batch_tokens, draft.versions]
    identity = [FORMAT_VERSION, plan.checkpoint.source.identity, options, text.digest]
    return hashlib.sha256(json.dumps(identity).encode()).hexdigest()
