"""The pruned models of one run, on their way to their destinations."""

import hashlib
import shutil
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from reap_hub.architecture.layout import WeightGroup
from reap_hub.checkpoint.checkpoint import MAX_SMALL_BYTES, Checkpoint
from reap_hub.checkpoint.reader import Tensors
from reap_hub.checkpoint.relay import Relay
from reap_hub.checkpoint.shards import Shard, ShardWriter, index_file
from reap_hub.errors import TargetError
from reap_hub.planning.pruning_plan import PrunedSpec, PruningPlan
from reap_hub.publishing import disk
from reap_hub.publishing.destination import Destination
from reap_hub.report.layers import LayerReport
from reap_hub.report.report import RECIPE_FILE, REPORT_FILE, Report

NOTES = ".reap/layers/"
"""A layer's selection is staged before its weights. Scored again, it could differ by rounding."""


@dataclass
class Output:
    size: PrunedSpec
    destination: Destination
    key: str
    report: Report
    shards: list[Shard]
    files: dict[str, int] = field(default_factory=dict)
    """The size of each file of the model that has been put."""

    def put(self, files: dict[str, bytes]) -> None:
        for name, content in files.items():
            self.destination.add_bytes(name, content)
            self.files[name] = len(content)

    @property
    def unstaged_bytes(self) -> int:
        return sum(s.num_bytes for s in self.shards if s.name not in self.destination.staged)

    @cached_property
    def notes(self) -> list[LayerReport]:
        """Of the layers that earlier runs staged."""
        names = [name for name in self.destination.staged if name.startswith(NOTES)]
        return [LayerReport.model_validate_json(self.destination.read(name)) for name in names]

    def finished_report(self) -> Report | None:
        """The report of an earlier run that computed all and published nothing."""
        if self.unstaged_bytes or REPORT_FILE not in self.destination.staged:
            return None
        return Report.from_json(self.destination.read(REPORT_FILE))

    def put_the_rest(self, plan: PruningPlan, side_files: tuple[str, ...]) -> None:
        """All but the shards and the card."""
        kept = {layer.name: layer.kept for layer in self.report.layers}
        self.shards = plan.shards(self.size, kept)
        self.files |= {shard.name: shard.num_bytes for shard in self.shards}
        num_bytes = sum(t.num_bytes for shard in self.shards for t in shard.tensors.values())
        pruned = self.report.pruned.model_copy(update={"bytes": num_bytes})
        self.report = self.report.model_copy(update={"pruned": pruned})
        own = plan.model.config_files(self.size.keep, kept) | index_file(self.shards)
        own[RECIPE_FILE] = self.report.recipe.to_yaml().encode()
        for name in side_files:
            if name not in own:
                self._copy(plan.checkpoint, name)
        self.put(own)

    def _copy(self, checkpoint: Checkpoint, name: str) -> None:
        self.files[name] = size = checkpoint.source.files[name]
        if name in self.destination.staged:
            return
        if size <= MAX_SMALL_BYTES // 4:
            self.destination.add_bytes(name, checkpoint.read_small(name))
        else:
            self.destination.add(name, checkpoint.source.copy(name, self.destination.reserve(name)))


class Outputs:
    """The sink of the pass."""

    def __init__(self, plan: PruningPlan, outputs: list[Output], scratch: Path) -> None:
        self._blueprint, self._outputs, self._scratch = plan, outputs, scratch
        self.key = hashlib.sha256(" ".join(output.key for output in outputs).encode()).hexdigest()
        note = scratch / "source"
        if (fingerprint := outputs[0].report.source.fingerprint) is not None:
            if note.exists() and note.read_text() != fingerprint:
                shutil.rmtree(scratch)
        self._fingerprint = fingerprint
        self._local_notes = scratch / self.key
        self._writers = [
            ShardWriter(
                output.shards,
                reserve=output.destination.reserve,
                finish=output.destination.add,
                skip=output.destination.staged,
            )
            for output in outputs
        ]

    def remember(self, layer: LayerReport) -> None:
        """A Hub gets notes only with its next shard, and a kill should not lose those between."""
        disk.place(self._scratch, "source").write_text(self._fingerprint or "")
        path = disk.place(self._local_notes, _note_name(layer))
        disk.move(disk.write_draft(path, layer.model_dump_json().encode()), path)

    def write(
        self,
        size: int,
        group: WeightGroup,
        layer: LayerReport | None,
        tensors: Tensors,
        stager: Relay,
    ) -> None:
        output, writer = self._outputs[size], self._writers[size]
        if layer:
            note = layer.model_dump_json().encode()
            stager.submit(partial(output.destination.add_bytes, NOTES + _note_name(layer), note))
            if self._blueprint.layout.is_mixed(group):
                writer.replan(self._blueprint.shards(output.size, {group.name: layer.kept}))
        writer.write(tensors, stager)

    def flush(self) -> None:
        for output in self._outputs:
            output.destination.flush()

    def unwritten(self) -> set[str]:
        layout = self._blueprint.layout
        return {
            group.name
            for output, writer in zip(self._outputs, self._writers, strict=True)
            for group in layout.groups
            for name in layout.pruned_group(group, range(output.size.keep))
            if name in writer.missing
        }

    def measured(self) -> dict[str, LayerReport]:
        """The layers that earlier runs scored. Local state that disagrees with them is dropped."""
        staged: dict[str, LayerReport] = {}
        for output in self._outputs:
            for layer in output.notes:
                if staged.setdefault(layer.name, layer).statistics != layer.statistics:
                    raise TargetError(
                        "These sizes were begun by separate runs, whose scores differ by rounding. "
                        "Finish them with one --ratio at a time."
                    )
        files = self._local_notes.glob("*.json")
        local = {
            n.name: n for n in (LayerReport.model_validate_json(f.read_bytes()) for f in files)
        }
        if not local or any(staged.get(n, x).statistics != x.statistics for n, x in local.items()):
            shutil.rmtree(self._scratch, ignore_errors=True)
            return staged
        return local | staged


def _note_name(layer: LayerReport) -> str:
    return hashlib.sha256(layer.name.encode()).hexdigest()[:16] + ".json"
