"""Reads the next group and writes the last one, while the current one computes."""

from collections.abc import Callable, Collection
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import TracebackType
from typing import Self

from reap_hub.architecture.cuts import OneExpert, Stacked
from reap_hub.architecture.layout import WeightGroup
from reap_hub.checkpoint.memory import as_bytes, memory_of
from reap_hub.checkpoint.reader import Span, Tensors, read_spans
from reap_hub.checkpoint.relay import Relay
from reap_hub.planning.pruning_plan import PruningPlan
from reap_hub.streaming.expert_weights import allocate_stacked

GRACE_SECONDS = 10


@dataclass(frozen=True)
class Order:
    group: WeightGroup
    experts: Collection[int] | None = None
    """If the group is not run, only the experts that are kept need to be read."""


class Feed:
    """One thread reads, one writes, and one hashes and groups what is written."""

    def __init__(self, plan: PruningPlan) -> None:
        self._blueprint, self._ranks = plan, plan.ranks
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="reap-hub-read")
        self._writer, self._stager = Relay("write"), Relay("group")
        self._reads: dict[str, Future[Tensors]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: object, traceback: TracebackType | None) -> None:
        if kind is not None:
            self._blueprint.checkpoint.source.close()
        self._reader.shutdown(wait=False, cancel_futures=True)
        # A write to a folder ends soon. One that waits for an upload ends with its destination.
        self._writer.close(GRACE_SECONDS)
        self._stager.close(GRACE_SECONDS)

    def prefetch(self, order: Order) -> None:
        def read(written: Future[None]) -> Tensors:
            written.result()  # That frees the group before last, so two are in memory at most.
            return self._read(order)

        if order.group.name not in self._reads:
            self._reads[order.group.name] = self._reader.submit(read, self._writer.last)

    def take(self, order: Order) -> Tensors:
        self.prefetch(order)
        tensors = self._reads.pop(order.group.name).result()
        if order.experts is None:
            for tensor in tensors.values():
                self._ranks.broadcast_tensor(as_bytes(tensor))
        return tensors

    def write(self, task: Callable[[Relay], None]) -> None:
        self._writer.submit(partial(task, self._stager))

    def drain(self) -> None:
        self._writer.last.result()
        self._stager.last.result()

    def _read(self, order: Order) -> Tensors:
        checkpoint, meta_model = self._blueprint.checkpoint, self._blueprint.model.meta_model
        layout, group, experts = self._blueprint.layout, order.group, order.experts
        stored = {name: checkpoint.tensors[name] for name in group.tensors}
        for name in group.tensors:
            cut = layout.cuts.get(name)
            if experts is not None and isinstance(cut, OneExpert) and cut.expert not in experts:
                del stored[name]
        part = meta_model.parts[group.part] if group.part and experts is None else None
        tensors = allocate_stacked(meta_model, part, stored)
        spans = []
        for name, info in stored.items():
            memory, cut = memory_of(tensors[name]), layout.cuts.get(name)
            runs = [range(len(memory))]
            if experts is not None and len(info.shape) > 2 and cut == Stacked(axis=0, rows=1):
                step = len(memory) // layout.num_experts
                runs = [range(expert * step, (expert + 1) * step) for expert in experts]
            spans += [
                Span(info.file, info.offset + r.start, memory[r.start : r.stop]) for r in runs
            ]
        if self._ranks.is_leader:
            read_spans(checkpoint.source, spans)
        return tensors
