"""`verify`: prove that a pruned model is the slice of its source that its report claims."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import torch

from reap_hub.architecture.layout import Kept, WeightGroup
from reap_hub.architecture.model import MoeModel
from reap_hub.card.render import CHART_FILE
from reap_hub.checkpoint.checkpoint import INDEX_FILE, Checkpoint
from reap_hub.checkpoint.hub_source import open_source
from reap_hub.checkpoint.memory import as_bytes, memory_of
from reap_hub.checkpoint.reader import Tensors, read_tensors
from reap_hub.checkpoint.side_files import sort_side_files
from reap_hub.checkpoint.source import COPY_BYTES, Source
from reap_hub.checkpoint.stored_report import read_report
from reap_hub.checkpoint.tensors import TensorInfo
from reap_hub.errors import ModelError, OptionError, VerificationError
from reap_hub.planning.workspace import open_workspace
from reap_hub.progress import Progress, Step
from reap_hub.report.layers import LayerReport
from reap_hub.report.report import CARD_FILE, RECIPE_FILE, REPORT_FILE, Report


def verify(
    location: str | Path,
    *,
    revision: str | None,
    source: str | Path | None,
    trust_remote_code: bool,
    progress: Progress,
) -> Report:
    with closing(open_source(location, revision)) as files:
        report = read_report(files)
        try:
            pruned = Checkpoint(files)
        except ModelError as error:
            raise VerificationError(str(error)) from None
        claimed = report.source
        if source is None and claimed.commit is None:
            raise OptionError(f"The source was a folder, {claimed.name}. Name it with --source.")
        pinned = None if source and Path(source).is_dir() else claimed.commit
        with open_workspace(source or claimed.name, pinned) as original:
            model = MoeModel(original.checkpoint, code=original.code if trust_remote_code else None)
            kept = _check_report(model, report)
            _check_headers(model, pruned, report.pruned.experts, kept)
            _check_files(model, files, model.config_files(report.pruned.experts, kept))
            done, layers = 0, {layer.name: layer for layer in report.layers}
            for group in model.layout.groups:
                progress(Step(group.name, done, report.original.bytes))
                _check_group(model, pruned, group, layers.get(group.name))
                done += model.layout.num_bytes(group)
    return report


def _check_report(model: MoeModel, report: Report) -> dict[str, tuple[int, ...]]:
    kept, routing = {layer.name: layer.kept for layer in report.layers}, model.routing
    if kept.keys() != {group.name for group in model.layout.groups if group.pruned}:
        raise VerificationError("The report's layers are not the MoE layers of the source.")
    group_size, keep = routing.num_experts // routing.num_groups, report.pruned.experts
    groups = [index * routing.num_groups // keep for index in range(keep)]
    for name, ids in kept.items():
        if list(ids) != sorted(set(ids)) or [expert // group_size for expert in ids] != groups:
            raise VerificationError(
                f"The report keeps {list(ids)} in {name}, not {keep} experts in order."
            )
    return kept


def _check_headers(model: MoeModel, pruned: Checkpoint, keep: int, kept: Kept) -> None:
    expected = model.layout.pruned_tensors(keep, kept)
    found = {name: TensorInfo(info.dtype, info.shape) for name, info in pruned.tensors.items()}
    for name in sorted(expected.keys() | found.keys()):
        if expected.get(name) != found.get(name):
            raise VerificationError(
                f"{name} should be {_describe(expected.get(name))}, "
                f"but is {_describe(found.get(name))}."
            )
    try:
        model.pruned_meta_model(keep)
    except ModelError as error:
        raise VerificationError(str(error)) from None


def _describe(info: TensorInfo | None) -> str:
    return f"{info.dtype} {list(info.shape)}" if info else "absent"


def _check_files(model: MoeModel, pruned: Source, patched: Mapping[str, bytes]) -> None:
    source = model.checkpoint.source
    own = {CARD_FILE, CHART_FILE, REPORT_FILE, RECIPE_FILE, INDEX_FILE}
    for name in sort_side_files(model.checkpoint).copied:
        if name in own:
            continue
        if name not in pruned.files:
            raise VerificationError(f"{name} of the source is missing.")
        if name in patched:
            same = pruned.read(name) == patched[name]
        else:
            size = source.files[name]
            spans = [(at, min(COPY_BYTES, size - at)) for at in range(0, size, COPY_BYTES)]
            same = pruned.files[name] == size and all(
                source.read(name, *span) == pruned.read(name, *span) for span in spans
            )
        if not same:
            raise VerificationError(f"{name} is not what the source and the report give.")


def _check_group(
    model: MoeModel, pruned: Checkpoint, group: WeightGroup, layer: LayerReport | None
) -> None:
    """A repaired tensor is held to its hash in the report."""
    rewriter = model.layout.rewriter(layer.kept if layer else ())
    hashes = layer.repair.tensors if layer and layer.repair else {}
    names = rewriter.names(group.tensors)

    def read(checkpoint: Checkpoint, wanted: list[str]) -> Tensors:
        return read_tensors(checkpoint.source, {name: checkpoint.tensors[name] for name in wanted})

    with ThreadPoolExecutor(2) as pool:
        original, found = pool.map(
            read, (model.checkpoint, pruned), (list(names), list(names.values()))
        )
    for name, expected in rewriter.tensors(original).items():
        if name in hashes:
            same = hashlib.sha256(memory_of(found[name])).hexdigest() == hashes[name]
        else:
            same = torch.equal(as_bytes(expected), as_bytes(found[name]))
        if not same:
            claim = "the repair's" if name in hashes else "the source's"
            raise VerificationError(
                f"{name} in {pruned.tensors[name].file} is not {claim} bytes. "
                "The model is damaged, or was changed after pruning."
            )
