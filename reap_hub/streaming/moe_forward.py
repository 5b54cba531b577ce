"""The routed experts' forward pass. Each expert runs once per token, for output and norm alike."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from reap_hub.architecture.experts import Project
from reap_hub.checkpoint.memory import empty
from reap_hub.checkpoint.reader import Tensors
from reap_hub.streaming.expert_weights import ExpertWeights

ROW_STEP = 32
"""A CPU compiles a kernel for each shape of product, so row counts are rounded up to this."""


def moe_forward(
    expert_weights: ExpertWeights,
    hidden: Tensor,
    ids: Tensor,
    gates: Tensor,
    inputs: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The gated sum of expert outputs [T, H], and each output's L2 norm [T, k].

    `hidden` is [T, H]; `ids` and `gates` are [T, k]. A slot whose gate is zero is not computed.
    `inputs` [T, k] scales what goes into each slot.
    """
    num_slots, top_k, last = ids.numel(), ids.shape[1], expert_weights.num_experts - 1
    routed = gates != 0
    experts, slots = torch.where(routed, ids, last + 1).flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(last + 1, device=ids.device), right=True)
    places = torch.empty_like(slots).scatter_(0, slots, torch.arange(num_slots, device=ids.device))
    # Spare rows for the rounding. The very last is zero, and stands for every unrouted slot.
    slots = functional.pad(slots, (0, ROW_STEP))
    experts = functional.pad(experts, (0, ROW_STEP)).clamp_(max=last)
    tokens = slots // top_k
    capacity = (
        expert_weights.device.batch_tokens * top_k + ROW_STEP
    )  # One size, so that it is recycled.
    outputs = empty((capacity, hidden.shape[1]), hidden.dtype, hidden.device)[: len(slots)]
    norms = torch.empty(len(slots), device=hidden.device)
    outputs[-1:], norms[-1:] = 0, 0
    for rows, project in (
        _grouped(expert_weights, ends, num_slots)
        if expert_weights.device.grouped
        else _each(expert_weights, ends)
    ):
        selected = hidden.index_select(0, tokens[rows])
        if inputs is not None:
            selected *= inputs.flatten()[slots[rows], None]
        outputs[rows] = result = expert_weights.experts.compute(selected, experts[rows], project)
        torch.linalg.vector_norm(result.float(), dim=1, out=norms[rows])
    places = torch.where(routed, places.view_as(ids), len(slots) - 1)
    weights = gates.to(outputs.dtype)
    mixed = functional.embedding_bag(places, outputs, per_sample_weights=weights, mode="sum")
    return mixed, norms[places]


def _each(expert_weights: ExpertWeights, ends: Tensor) -> Iterator[tuple[slice, Project]]:
    """One expert at a time. Rows past its end belong to the next, which overwrites them."""
    bounds = [0, *ends.tolist()]

    def project(matrices: Tensors, index: int, name: str, rows: Tensor) -> Tensor:
        return rows @ matrices[name][index]

    for block in expert_weights.blocks:
        if bounds[block.start] == bounds[block.stop]:
            continue
        matrices = expert_weights.matrices(block)
        for index, expert in enumerate(block):
            if count := bounds[expert + 1] - bounds[expert]:
                rows = slice(bounds[expert], bounds[expert + 1] + -count % ROW_STEP)
                yield rows, partial(project, matrices, index)


def _grouped(
    expert_weights: ExpertWeights, ends: Tensor, num_slots: int
) -> Iterator[tuple[slice, Project]]:
    """A block at a time. With a single block, the host never waits for the device."""
    bounds = {0: 0, expert_weights.num_experts: num_slots}
    if len(expert_weights.blocks) > 1:
        bounds = dict(enumerate([0, *ends.tolist()]))

    def project(matrices: Tensors, offsets: Tensor, name: str, rows: Tensor) -> Tensor:
        return functional.grouped_mm(rows, matrices[name], offs=offsets)

    for block in expert_weights.blocks:
        start, stop = bounds[block.start], bounds[block.stop]
        if start < stop:
            offsets = (ends[block.start : block.stop] - start).int()
            yield slice(start, stop), partial(project, expert_weights.matrices(block), offsets)
