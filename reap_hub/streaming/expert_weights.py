"""A layer's expert matrices, kept as stored and made ready a block of experts at a time."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from reap_hub.architecture.internals import Conversion
from reap_hub.architecture.meta_model import MetaModel, Part
from reap_hub.architecture.names import split_at_expert
from reap_hub.checkpoint.reader import Tensors, allocate
from reap_hub.checkpoint.tensors import TensorInfo
from reap_hub.streaming.device import Device


class ExpertWeights:
    def __init__(self, meta_model: MetaModel, part: Part, tensors: Tensors, device: Device) -> None:
        """`tensors` are the layer's stored tensors, on the device."""
        assert part.experts
        self.experts, self.num_experts, self.device = part.experts, meta_model.num_experts, device
        self._meta_model, self._part, self._tensors = meta_model, part, tensors
        self._conversions = [c for c in part.conversions if part.is_expert_matrix(c)]
        self._orders = {c.target: _stacking_order(c) for c in self._conversions if c.stacks}
        self._whole = {c.target: self._as_it_lies(c) for c in self._conversions}
        num_elements = sum(
            math.prod(meta_model.shape(part, c.target))
            for c in self._conversions
            if self._whole[c.target] is None
        )
        expert_bytes = max(1, num_elements * meta_model.dtype.itemsize // self.num_experts)
        size = max(1, device.block_bytes // expert_bytes)
        starts = range(0, self.num_experts, size)
        self.blocks = [range(start, min(start + size, self.num_experts)) for start in starts]
        self._num_cached = device.cache_bytes // expert_bytes
        self._cache: dict[range, Tensors] = {}

    def matrices(self, block: range) -> Tensors:
        """Each of the experts' matrices, as [experts of the block, in, out]."""
        if block in self._cache:
            return self._cache[block]
        matrices = {}
        for conversion in self._conversions:
            name = conversion.target.removeprefix(self.experts.path + ".")
            whole = self._whole[conversion.target]
            matrix = (
                self._convert(conversion, block)
                if whole is None
                else whole[block.start : block.stop]
            )
            matrix = matrix.view(len(block), -1, matrix.shape[-1]) if matrix.ndim == 2 else matrix
            matrices[name] = matrix if self.experts.matrices[name] else matrix.mT
        if block.stop <= self._num_cached:
            self._cache[block] = matrices
        return matrices

    def _convert(self, conversion: Conversion, block: range) -> Tensor:
        meta_model = self._meta_model
        if conversion.stacks:  # One copy, where the converter would make two.
            order = self._orders[conversion.target]
            each = len(order) // self.num_experts
            names = order[block.start * each : block.stop * each]
            shape = meta_model.shape(self._part, conversion.target, block)
            matrix = torch.empty(shape, dtype=meta_model.dtype, device=self.device.torch)
            pieces = matrix.flatten(0, 1).split(
                [meta_model.weights[name].shape[0] for name in names]
            )
            for name, piece in zip(names, pieces, strict=True):
                piece.copy_(decode(meta_model, name, self._tensors, dtype=torch.float32))
            return matrix
        weights = {
            name: decode(meta_model, name, self._tensors, rows).to(meta_model.dtype)
            for name, rows in meta_model.select(conversion, block).items()
        }
        return meta_model.convert(self._part, conversion, weights, block)[conversion.target]

    def _as_it_lies(self, conversion: Conversion) -> Tensor | None:
        """The whole matrix [experts, ...], if the stored bytes are that already."""
        meta_model = self._meta_model
        names = self._orders.get(conversion.target, list(conversion.sources))
        if any(meta_model.weights[name].quantised for name in names):
            return None
        pieces = [self._tensors[meta_model.weights[name].parts[0]] for name in names]
        first = pieces[0]
        if any(piece.dtype != meta_model.dtype for piece in pieces):
            return None
        if conversion.converter is None:
            return first.view(self.num_experts, -1, first.shape[-1])
        storage = first.untyped_storage()
        position = storage.data_ptr()
        for piece in pieces:
            if not conversion.stacks or piece.data_ptr() != position:
                return None
            position += piece.nbytes
        if position != storage.data_ptr() + storage.nbytes():
            return None
        return first.new_empty(0).set_(storage).view(self.num_experts, -1, first.shape[-1])


def decode(
    meta_model: MetaModel,
    name: str,
    tensors: Tensors,
    rows: slice | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """A weight, or some `rows` of its first axis, from its stored parts."""
    weight = meta_model.weights[name]
    parts = [tensors[part] for part in weight.parts]
    if rows is not None:
        parts = [part[rows] if part.shape[:1] == weight.shape[:1] else part for part in parts]
    return weight.decode(parts, dtype or meta_model.dtype)


def allocate_stacked(
    meta_model: MetaModel, part: Part | None, infos: Mapping[str, TensorInfo], device: str = "cpu"
) -> Tensors:
    """Memory for stored tensors, in which separately stored experts lie as the model stacks them.

    Once filled, the bytes to be written and the matrices to compute with are one and the same.
    """
    tensors: Tensors = {}
    for conversion in part.conversions if part else []:
        names = _stacking_order(conversion) if conversion.stacks else []
        plain = all(not meta_model.weights[name].quantised and name in infos for name in names)
        if names and plain and len({(infos[n].dtype, infos[n].shape) for n in names}) == 1:
            first = infos[names[0]]
            stack = allocate(TensorInfo(first.dtype, (len(names), *first.shape)), device)
            tensors |= dict(zip(names, stack.unbind(), strict=True))
    return {n: tensors[n] if n in tensors else allocate(info, device) for n, info in infos.items()}


def _stacking_order(conversion: Conversion) -> list[str]:
    patterns = conversion.converter.source_patterns
    places = {n: (split_at_expert(n)[1], patterns.index(p)) for n, p in conversion.sources.items()}
    return sorted(places, key=places.__getitem__)
