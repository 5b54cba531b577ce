"""The algorithm: read a group, score it, cut it, write it, and run both models through it."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import zip_longest

from reap_hub.architecture.layout import WeightGroup
from reap_hub.architecture.meta_model import HEAD
from reap_hub.checkpoint.memory import return_free_memory
from reap_hub.checkpoint.reader import Tensors
from reap_hub.pipeline.feed import Feed, Order
from reap_hub.pipeline.lanes import CALIBRATION, ORIGINAL, Lanes
from reap_hub.pipeline.work import Outcome, Sink, Work
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.progress import Progress, Step
from reap_hub.pruning.weight_norms import weight_norms
from reap_hub.report.layers import LayerReport

logger = logging.getLogger("reap_hub")


class SinglePass:
    def __init__(
        self, plan: PruningPlan, work: Work, sink: Sink | None, progress: Progress
    ) -> None:
        """Only the leading rank has a `sink`."""
        self._blueprint, self._layout, self._work = plan, plan.layout, work
        self._sink, self._progress = sink, progress
        self._lanes, self._feed = Lanes(plan, work), Feed(plan)
        self._measured = dict(work.measured)

    def run(self) -> Outcome:
        lanes, groups = self._lanes, self._layout.groups
        sums = lanes.no_answers()
        with lanes.opened(), self._feed:
            finished = self._start()
            for group, tensors, runs in self._visits(finished):
                if runs and group.part == HEAD:
                    sums = lanes.answer(tensors)
                elif runs:
                    lanes.run_intact(group, tensors, observe=self._is_unmeasured(group))
                if self._is_unmeasured(group):
                    self._measure(group, tensors)
                for index in range(len(self._work.variants)):
                    self._prune(index, group, tensors, runs=runs and group.part != HEAD)
                tensors.clear()
                if runs and group in self._blueprint.save_points:
                    lanes.save_if_due(groups.index(group) + 1, self._stage_repairs)
            self._feed.drain()
        variants = range(len(self._work.variants))
        layers = [[self._select(i, group) for group in groups if group.pruned] for i in variants]
        return Outcome(layers, sums.numpy())

    def _measure(self, group: WeightGroup, tensors: Tensors) -> None:
        statistics = self._lanes.statistics(group) if group.part else ()
        if group.mtp and not any(any(source.tokens) for source in statistics):
            statistics = ()
        meta_model = self._blueprint.model.meta_model
        scores = () if statistics else weight_norms(meta_model, self._layout, tensors)
        self._measured[group.name] = LayerReport(
            name=group.name, mtp=group.mtp, statistics=statistics, scores=scores, kept=()
        )
        if self._sink:
            self._sink.remember(self._measured[group.name])

    def _prune(self, index: int, group: WeightGroup, tensors: Tensors, *, runs: bool) -> None:
        variant = self._work.variants[index]
        sink = self._sink if variant.written else None
        if not (sink or runs):
            return
        kept = self._select(index, group).kept if group.pruned else ()
        rewritten = self._layout.rewriter(kept).tensors(tensors)
        if runs and self._lanes.repairs and group.pruned and not group.mtp:
            rewritten |= self._lanes.repairs.changed_tensors(index, group, rewritten)
        if runs:
            self._lanes.run_pruned(index, group, kept, rewritten)
        if sink:
            layer = self._select(index, group) if group.pruned else None
            self._feed.write(partial(sink.write, variant.size, group, layer, rewritten))

    def _select(self, index: int, group: WeightGroup) -> LayerReport:
        layer = self._work.variants[index].selector.select(self._measured[group.name])
        repair = self._lanes.repairs.records[index].get(group.name) if self._lanes.repairs else None
        return layer.model_copy(update={"repair": repair})

    def _stage_repairs(self) -> None:
        """Saved activations are of no use while a repaired layer before them is not staged."""
        if self._lanes.repairs and self._sink:
            self._feed.drain()
            self._sink.flush()

    def _start(self) -> int:
        """Load what lies before the first layer, and start the lanes."""
        inputs, lanes = self._layout.groups[0], self._lanes
        if not lanes.by_name:
            return 0
        tensors = self._feed.take(Order(inputs))
        lanes.load_inputs(tensors)
        for index in range(len(self._work.variants)):
            self._prune(index, inputs, tensors, runs=False)
        self._work.unwritten.discard(inputs.name)
        if (finished := lanes.start()) > 1:
            logger.info("Resuming after %s.", self._layout.groups[finished - 1].name)
        if self._blueprint.model.looped and CALIBRATION in lanes.by_name:
            self._measure_looped()
        if ORIGINAL not in lanes.by_name:
            for lane in lanes.by_name.values():
                lane.model.drop_embeddings()
            return_free_memory()
        return finished

    def _measure_looped(self) -> None:
        """A layer's statistics are not whole before its last visit, so this is a pass apart."""
        lanes, visited = self._lanes, {}
        everyone, lanes.by_name = lanes.by_name, {CALIBRATION: lanes.by_name[CALIBRATION]}
        try:
            while group := self._awaited():
                self._progress(Step(f"scoring {group.name}"))
                tensors = self._feed.take(Order(group))
                lanes.run_intact(group, tensors, observe=self._is_unmeasured(group))
                visited[group.name] = group
        finally:
            lanes.by_name = everyone
        for group in filter(self._is_unmeasured, visited.values()):
            self._measure(group, {})
        everyone[CALIBRATION].close()
        if lanes.repairs:
            everyone[CALIBRATION].start()
        else:
            del everyone[CALIBRATION]

    def _visits(self, finished: int) -> Iterator[tuple[WeightGroup, Tensors, bool]]:
        """The groups that are still needed, each with whether a lane runs through it."""
        groups = self._layout.groups
        running = {group.name for group in groups[finished:] if self._lanes.runs(group)}
        orders = [
            self._order(group, runs=group.name in running)
            for group in groups
            if group.name in running | self._work.unwritten or self._is_unmeasured(group)
        ]
        done, total = 0, sum(self._layout.num_bytes(order.group) for order in orders)
        for order, following in zip_longest(orders, orders[1:]):
            # A looped model goes back to layers that it has passed.
            while (again := self._awaited()) and groups.index(again) < groups.index(order.group):
                yield again, self._feed.take(Order(again)), True
            self._progress(Step(order.group.name, done, total))
            tensors = self._feed.take(order)
            if following:
                self._feed.prefetch(following)
            yield order.group, tensors, order.group.name in running
            done += self._layout.num_bytes(order.group)

    def _order(self, group: WeightGroup, *, runs: bool) -> Order:
        if runs or self._is_unmeasured(group):
            return Order(group)
        layers = [self._measured[group.name]] if group.pruned else []
        selectors = [variant.selector for variant in self._work.variants if variant.written]
        return Order(
            group, {e for s in selectors for layer in layers for e in s.select(layer).kept}
        )

    def _awaited(self) -> WeightGroup | None:
        """The group that a looped model asks for next. Any other takes them in order."""
        if not (self._blueprint.model.looped and self._lanes.by_name):
            return None
        part = self._blueprint.ranks.broadcast(next(iter(self._lanes.by_name.values())).waiting_for)
        return next((group for group in self._layout.groups if part and group.part == part), None)

    def _is_unmeasured(self, group: WeightGroup) -> bool:
        return group.pruned and group.name not in self._measured
