"""The lanes of a pass: calibration through the intact model, and questions through every model."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from reap_hub.architecture.layout import WeightGroup
from reap_hub.architecture.meta_model import HEAD, INPUTS
from reap_hub.checkpoint.memory import recycling
from reap_hub.checkpoint.reader import Tensors
from reap_hub.evaluation.scoring import SUMS, make_eval_batches, score
from reap_hub.pipeline.repairs import Repairs
from reap_hub.pipeline.snapshots import Snapshots
from reap_hub.pipeline.work import Variant, Work
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.planning.resources import work_dir
from reap_hub.pruning.statistics import Collector
from reap_hub.report.layers import ExpertStatistics
from reap_hub.streaming.batches import Batch, make_batches
from reap_hub.streaming.model import StreamedModel
from reap_hub.streaming.offloader import ActivationOffloader
from reap_hub.streaming.runner import LayerwiseRunner

CALIBRATION, ORIGINAL = "calibration", "original"


class Lanes:
    """Each rank has its share of every lane's batches."""

    def __init__(self, plan: PruningPlan, work: Work) -> None:
        self._blueprint, self._work, self._ranks = plan, work, plan.ranks
        device, ranks = plan.device, plan.ranks
        self._scratch = work_dir(plan.recipe) / work.scratch / f"rank-{ranks.rank}"
        parking = ActivationOffloader(device, work.needs.activation_budget, self._scratch / "spill")
        self.intact = StreamedModel(plan.model.meta_model, device)
        self.by_name: dict[str, LayerwiseRunner] = {}
        asked = bool(work.held_out or work.task_questions)
        self._models = models = [
            self._pruned_model(v) for v in work.variants if asked or plan.recipe.repair
        ]
        self.repairs = None
        if plan.recipe.repair:
            self.repairs = Repairs(plan, work, models, parking, self._scratch / "spill")
            self.by_name |= {f"repair-{i}": lane for i, lane in enumerate(self.repairs.lanes)}
        if (batches := self._calibration_batches()) is not None:
            self.by_name[CALIBRATION] = LayerwiseRunner(
                self.intact, batches, parking, to_head=False
            )
        held_out, tasks = (
            ranks.shard(make_eval_batches(dict(enumerate(questions, first)), device.batch_tokens))
            for questions, first in ((work.held_out, 0), (work.task_questions, len(work.held_out)))
        )
        self._sheets = [*held_out, *tasks]
        self.pruned: list[LayerwiseRunner] = []
        if asked:
            batches = [sheet.batch for sheet in self._sheets]
            self.by_name[ORIGINAL] = LayerwiseRunner(self.intact, batches, parking, to_head=True)
            for variant, model in zip(work.variants, models, strict=True):
                share = batches if variant.written else batches[: len(held_out)]
                self.pruned.append(LayerwiseRunner(model, share, parking, to_head=True))
        self.by_name |= {f"pruned-{index}": lane for index, lane in enumerate(self.pruned)}
        machine = (device.name, device.batch_tokens, plan.model.dtype, torch.__version__)
        key = f"{work.key} {machine} {ranks.size}"
        self._snapshots = Snapshots(self._scratch / "saved", key, work.needs.activation_bytes)
        self._collectors: dict[str, Collector] = {}

    def _calibration_batches(self) -> Sequence[Batch] | None:
        work, groups = self._work, self._blueprint.layout.groups
        unmeasured = any(s.pruned and s.part and s.name not in work.measured for s in groups)
        if self.repairs:
            return [*self.repairs.batches, *(self.repairs.rows.rest if unmeasured else [])]
        if not (work.calibration and unmeasured):
            return None
        rows = [row.tokens for row in work.calibration.rows]
        return self._ranks.shard(make_batches(rows, self._blueprint.device.batch_tokens))

    def _pruned_model(self, variant: Variant) -> StreamedModel:
        size, model = self._blueprint.sizes[variant.size], self._blueprint.model
        meta_model = size.meta_model if variant.written else model.pruned_meta_model(size.keep)
        return StreamedModel(meta_model, self._blueprint.device)

    @contextmanager
    def opened(self) -> Iterator[None]:
        shutil.rmtree(self._scratch / "spill", ignore_errors=True)
        (self._scratch / "spill").mkdir(parents=True)
        try:
            with torch.no_grad(), recycling():
                yield
        finally:
            self.close()
        shutil.rmtree(self._scratch)

    def close(self) -> None:
        for lane in self.by_name.values():
            lane.close()

    def load_inputs(self, tensors: Tensors) -> None:
        for model in {lane.model for lane in self.by_name.values()}:
            model.load(INPUTS, tensors)

    def start(self) -> int:
        """Start from saved activations if possible. Returns the number of finished groups."""
        groups, saved = self._blueprint.layout.groups, self._snapshots.saved()
        if self._ranks.all_agree(saved) and saved:
            finished, names = saved
            past = groups[:finished]
            usable = self.by_name.keys() <= set(names) and all(
                group.name in self._work.measured for group in past if group.pruned
            )
            # A layer cannot be repaired again without the activations that came before it.
            usable &= not (self.repairs and any(s.name in self._work.unwritten for s in past))
            skipped = {group.part or "" for group in past}
            restored = usable and self._snapshots.restore(finished, self.by_name, skipped)
            if self._ranks.all_agree(restored) and restored:
                return finished
            self.close()
        self._snapshots.forget()
        for lane in self.by_name.values():
            lane.start()
        return 1

    def save_if_due(self, finished: int, prepare: Callable[[], None]) -> None:
        if self.by_name and self._work.saves and self._ranks.broadcast(self._snapshots.is_due):
            self._snapshots.save(finished, self.by_name, prepare)

    def runs(self, group: WeightGroup) -> bool:
        """Whether any lane passes through the group."""
        if group.part is None:
            return False
        if group.part == HEAD:
            return ORIGINAL in self.by_name
        return CALIBRATION in self.by_name if group.mtp else bool(self.by_name)

    def run_intact(self, group: WeightGroup, tensors: Tensors, *, observe: bool) -> None:
        assert group.part
        with self.intact.loaded(group.part, tensors):
            for lane in self._waiting(group, self.intact):
                if lane is not self.by_name.get(CALIBRATION):
                    lane.advance()
                    continue
                taps = self.repairs.record_intact().tap if self.repairs and group.pruned else None
                lane.advance(self._collector(group).observer if observe else None, taps)

    def run_pruned(
        self, variant: int, group: WeightGroup, kept: Sequence[int], tensors: Tensors
    ) -> None:
        if group.mtp or not self._models:
            return
        assert group.part
        model = self._models[variant]
        if self._blueprint.layout.is_mixed(group):
            self._blueprint.model.describe_mixed(model.meta_model, group, kept)
        with model.loaded(group.part, tensors):
            for lane in self._waiting(group, model):
                lane.advance()

    def _waiting(self, group: WeightGroup, model: StreamedModel) -> list[LayerwiseRunner]:
        lanes = self.by_name.values()
        return [lane for lane in lanes if lane.model is model and lane.waiting_for == group.part]

    def statistics(self, group: WeightGroup) -> tuple[ExpertStatistics, ...]:
        """Of all ranks."""
        collector = self._collector(group)
        del self._collectors[group.name]
        collector.sums = self._ranks.all_reduce(collector.sums)
        collector.maxima = self._ranks.largest(collector.maxima)
        return collector.result()

    def answer(self, head: Tensors) -> torch.Tensor:
        """[variant, question, SUMS], of all ranks."""
        work, original = self._work, self.by_name[ORIGINAL]
        with ExitStack() as stack:
            for lane in (original, *self.pruned):
                stack.enter_context(lane.model.loaded(HEAD, head))
            num_questions = len(work.held_out) + len(work.task_questions)
            return self._ranks.all_reduce(score(self._sheets, original, self.pruned, num_questions))

    def no_answers(self) -> torch.Tensor:
        return torch.zeros(len(self._work.variants), 0, len(SUMS), dtype=torch.float64)

    def _collector(self, group: WeightGroup) -> Collector:
        if group.name not in self._collectors:
            assert self._work.calibration
            self._collectors[group.name] = Collector(
                self._work.calibration,
                self._blueprint.layout.num_experts,
                self._blueprint.device.torch,
            )
        return self._collectors[group.name]
