"""`--repair` within the pass: one more lane per pruned model, and a record of the intact layer."""

import math
import tempfile
from pathlib import Path

import torch

from reap_hub.architecture.experts import Experts
from reap_hub.architecture.layout import WeightGroup
from reap_hub.checkpoint.memory import empty
from reap_hub.checkpoint.reader import Tensors
from reap_hub.errors import OptionError, TargetError
from reap_hub.pipeline.work import Work
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.pruning.repair import Recording, Repairer, RepairRows
from reap_hub.report.layers import Repair
from reap_hub.streaming.model import StreamedModel
from reap_hub.streaming.offloader import ActivationOffloader
from reap_hub.streaming.runner import LayerwiseRunner


def refuse_unrepairable(plan: PruningPlan) -> None:
    if not plan.recipe.repair:
        return
    model = plan.model
    forms = {type(part.experts) for part in model.meta_model.parts.values() if part.experts}
    if model.quantisation:
        reason = (
            f"would have to quantise its results again, and the source is {model.quantisation.name}"
        )
    elif plan.ranks.size > 1:
        reason = "runs in one process, and not under torchrun"
    elif forms != {Experts}:
        reason = f"needs transformers' standard experts, which {model.model_type} does not use"
    else:
        return
    raise OptionError(f"--repair {reason}. Leave it out; --criterion energy needs no refit.")


class Repairs:
    def __init__(
        self,
        plan: PruningPlan,
        work: Work,
        models: list[StreamedModel],
        parking: ActivationOffloader,
        spill: Path,
    ) -> None:
        assert work.calibration
        self.rows = RepairRows.split(work.calibration, work.anchors, plan.device.batch_tokens)
        self.batches = [*self.rows.fit, *self.rows.check]
        self._spill = spill if work.needs.spilled_bytes else None
        self._repairers = [
            Repairer(
                LayerwiseRunner(model, self.batches, parking, to_head=False),
                self.rows,
                self._allocate,
            )
            for model in models
        ]
        self.lanes = [repairer.lane for repairer in self._repairers]
        self.records: list[dict[str, Repair]] = [dict(records) for records in work.repairs]
        """By size and group."""
        self._intact: Recording | None = None
        self._looped = plan.model.looped
        self._for_next_visit: dict[tuple[int, str], Tensors] = {}

    def record_intact(self) -> Recording:
        self._intact = Recording(self.batches, self._allocate, {"mixed", "output"})
        return self._intact

    def changed_tensors(self, size: int, group: WeightGroup, tensors: Tensors) -> Tensors:
        if (size, group.name) in self._for_next_visit:
            return self._for_next_visit[size, group.name]
        assert group.part and self._intact
        changed, record = self._repairers[size].repair(group.part, tensors, self._intact.values)
        if self.records[size].setdefault(group.name, record).tensors != record.tensors:
            raise TargetError(
                f"The repair of {group.name} came out differently from the one that is staged. "
                "Start anew, with another target or --max-shard-size."
            )
        if self._looped:
            self._for_next_visit[size, group.name] = changed
        return changed

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """In a mapped file, if memory is so short that activations wait on disk."""
        if self._spill is None:
            return empty(shape, dtype, "cpu")
        with tempfile.NamedTemporaryFile(dir=self._spill) as file:
            return torch.from_file(file.name, True, math.prod(shape), dtype=dtype).view(shape)
