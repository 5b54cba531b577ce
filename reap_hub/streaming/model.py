"""A model whose parts hold weights only while they run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from reap_hub.architecture import internals
from reap_hub.architecture.expert_list import ExpertList, Observe
from reap_hub.architecture.experts import hidden_states
from reap_hub.architecture.meta_model import HEAD, INPUTS, MetaModel, Part
from reap_hub.architecture.names import is_within
from reap_hub.checkpoint.reader import Tensors
from reap_hub.errors import ModelError
from reap_hub.streaming.attention import attend
from reap_hub.streaming.batches import Batch
from reap_hub.streaming.device import Device
from reap_hub.streaming.expert_weights import ExpertWeights, decode
from reap_hub.streaming.moe_forward import moe_forward
from reap_hub.streaming.paused_forward import PausedForward
from reap_hub.streaming.transfer import upload


class _Finished(Exception):
    """Carries the backbone's output past the head, whose logits would be too large to keep."""


class StreamedModel:
    """Runs the model's own `forward`, which pauses before each layer until that is loaded."""

    def __init__(self, meta_model: MetaModel, device: Device) -> None:
        self.meta_model, self.device = meta_model, device
        self.expert_weights: ExpertWeights | None = None
        self._inputs: Tensors = {}
        internals.wrap_sdpa(attend)
        owners = [meta_model.model, *([meta_model.mtp] if meta_model.mtp else [])]
        self._dtypes = {
            owner: internals.parameter_dtypes(owner, meta_model.dtype) for owner in owners
        }
        for owner in owners:
            self._make_derived_tensors(owner)
        for part in meta_model.parts.values():
            if part.kind in ("layer", "mtp"):
                self._take_over(part)
        # The head's sibling that holds the layers.
        depth = meta_model.head.count(".") + 1
        self._backbone = meta_model.model.get_submodule(
            ".".join(meta_model.stack.split(".")[:depth])
        )
        self._backbone.register_forward_hook(self._leave)

    def load(self, name: str, tensors: Tensors) -> list[str]:
        """Fill a part from its stored tensors. Returns the names of the parameters it set."""
        meta_model, part = self.meta_model, self.meta_model.parts[name]
        if name == INPUTS:
            self._inputs = dict(tensors)
        # An MTP layer may use a norm of the main model as well.
        tensors = upload(meta_model, part, self._inputs | tensors, self.device)
        dtypes = self._dtypes[part.owner]
        loaded: Tensors = {}
        for conversion in part.conversions:
            if not part.is_expert_matrix(conversion):
                dtype = dtypes[conversion.target]
                weights = {n: decode(meta_model, n, tensors).to(dtype) for n in conversion.sources}
                loaded |= meta_model.convert(part, conversion, weights)
        for pair in meta_model.tied.items():
            for one, other in (pair, pair[::-1]):
                if one in loaded and not meta_model.is_in_tower(other):
                    loaded.setdefault(other, loaded[one])
        for target, tensor in loaded.items():
            _assign(part.owner, target, tensor)
        if part.experts and part.experts.matrices:
            self.expert_weights = ExpertWeights(meta_model, part, tensors, self.device)
        return list(loaded)

    @contextmanager
    def loaded(self, name: str, tensors: Tensors) -> Iterator[None]:
        owner, targets = self.meta_model.parts[name].owner, self.load(name, tensors)
        del tensors
        try:
            yield
        finally:
            self.expert_weights = None
            for target in targets:
                # A norm that all MTP layers share is loaded with the first of them, and stays.
                if name == HEAD or is_within(target, self.meta_model.parts[name].path):
                    _assign(owner, target, torch.empty_like(_get(owner, target), device="meta"))

    def drop_embeddings(self) -> None:
        """Once all batches have started, only logits and MTP layers may need them again."""
        model = self.meta_model.model
        vocabulary = model.config.get_text_config().vocab_size
        if self.meta_model.mtp is None:
            self._inputs = {}
            for name, parameter in list(model.named_parameters()):
                is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
                if (is_table and len(parameter) == vocabulary) or name in self.meta_model.tied:
                    _assign(model, name, torch.empty_like(parameter, device="meta"))

    def forward(self, batch: Batch, *, to_head: bool) -> Any:
        """Runs within a flight. Either ends before the head, or goes through the MTP layers."""
        flight = PausedForward.current()
        flight.calibrates = not to_head
        tokens = batch.tokens.to(self.device.torch, copy=True)
        flight.set_lengths(batch.lengths, tokens)
        try:
            self.meta_model.model(input_ids=tokens, use_cache=False)
        except _Finished as finished:
            output = finished.args[0]
        if to_head:
            flight.wait_for(HEAD)
            return output
        if mtp := self.meta_model.mtp:
            # A model with several residual streams hands them over before it mixes them.
            streams = hasattr(mtp.layers[0], "hyper_connection_mixer")
            hidden = flight.last_output if streams else hidden_states(output)
            del output
            # A config that transformers cannot run these layers with leaves them unscored.
            with suppress(LookupError, TypeError, AttributeError):
                positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
                for depth in range(1, len(mtp.layers) + 1):
                    flight.set_lengths(batch.lengths - depth, tokens)
                    ahead = tokens.roll(-depth, dims=1)
                    hidden = mtp.forward_layer(depth - 1, hidden, positions + depth, None, ahead)
        return None

    def logits(self, output: Any, hidden: Tensor) -> Tensor:
        """[N, vocabulary] for some positions [N, H] of the backbone's `output`.

        The model's own code makes them, because some families scale or cap them.
        """
        chunk: Any = hidden[None]
        if isinstance(output, Mapping):
            chunk = type(output)(**{**output, next(iter(output)): chunk})
        elif isinstance(output, tuple):
            chunk = (chunk, *output[1:])
        tokens = torch.zeros(1, len(hidden), dtype=torch.long, device=hidden.device)
        self._backbone.forward = lambda *_, **__: chunk
        try:
            logits: Tensor = self.meta_model.model(input_ids=tokens, use_cache=False).logits[0]
        finally:
            del self._backbone.forward
        return logits

    def own_storages(self) -> set[int]:
        """The addresses of tensors that the modules hold, and all batches share."""
        return {
            value.untyped_storage().data_ptr()
            for owner in self._dtypes
            for module in owner.modules()
            for values in (module._parameters, module._buffers, vars(module))
            for value in values.values()
            if isinstance(value, Tensor) and not value.is_meta
        }

    def _make_derived_tensors(self, owner: Any) -> None:
        """Rotary tables and the like, which follow from the config and are not stored."""
        derived = [
            name
            for name, buffer in owner.named_buffers(remove_duplicate=False)
            if buffer.is_meta and not self.meta_model.is_in_tower(name)
            if name not in self._dtypes[owner] or internals.may_be_missing(owner, name)
        ]
        for name in derived:
            _assign(owner, name, torch.empty_like(_get(owner, name), device=self.device.torch))
        internals.initialise(owner, {name.rpartition(".")[0] for name in derived})

    def _take_over(self, part: Part) -> None:
        *_, last = (other for other in self.meta_model.parts.values() if other.kind == "layer")
        run_layer = part.module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            flight = PausedForward.current()
            output = flight.run_layer(part.name, partial(run_layer, *args, **kwargs))
            if part is last and self.meta_model.mtp:
                flight.last_output = output
            return output

        part.module.forward = forward
        if isinstance(part.experts, ExpertList):
            part.experts.watch(self._observer)
        elif part.experts:
            part.experts.install(self._route)

    def _leave(self, backbone: nn.Module, _: Any, output: Any) -> None:
        if PausedForward.is_running():
            raise _Finished(output)

    def _observer(self) -> Observe | None:
        flight = PausedForward.current()
        if (observe := flight.observe) is None:
            return None
        return lambda ids, gates, norms: observe(ids, _without_padding(gates), norms)

    def _route(
        self, hidden: Tensor, ids: Tensor, gates: Tensor, gate_input: bool = False
    ) -> Tensor:
        assert self.expert_weights
        flight = PausedForward.current()
        inputs, gates = (gates, torch.ones_like(gates)) if gate_input else (None, gates)
        gates = _without_padding(gates)
        size = self.device.batch_tokens
        chunks = [
            moe_forward(
                self.expert_weights,
                hidden[s].to(self.meta_model.dtype),
                ids[s],
                gates[s],
                None if inputs is None else inputs[s],
            )
            for s in (slice(start, start + size) for start in range(0, len(hidden), size))
        ]
        mixed, norms = chunks[0] if len(chunks) == 1 else map(torch.cat, zip(*chunks, strict=True))
        mixed = mixed.to(hidden.dtype)
        if flight.observe:
            flight.observe(ids, gates, norms)
        if flight.tap:
            mixed = torch.zeros_like(mixed) if flight.tap.muted else mixed
            flight.tap.record(
                flight.real, {"hidden": hidden, "ids": ids, "gates": gates, "mixed": mixed}
            )
        return mixed


def _without_padding(gates: Tensor) -> Tensor:
    real = PausedForward.current().real
    if len(gates) != len(real):
        raise ModelError(f"The experts were given {len(gates)} rows for {len(real)} tokens.")
    return torch.where(real[:, None], gates, 0)


def _get(owner: nn.Module, name: str) -> Tensor:
    path, _, attribute = name.rpartition(".")
    tensor: Tensor = getattr(owner.get_submodule(path), attribute)
    return tensor


def _assign(owner: nn.Module, name: str, tensor: Tensor) -> None:
    path, _, attribute = name.rpartition(".")
    module = owner.get_submodule(path)
    if attribute in module._parameters:
        module._parameters[attribute] = nn.Parameter(tensor, requires_grad=False)
    else:
        module._buffers[attribute] = tensor
