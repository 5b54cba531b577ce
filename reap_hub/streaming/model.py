"""A model whose parts hold weights only while they run."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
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
from reap_hub.heap import return_free_memory
from reap_hub.streaming.batches import Batch
from reap_hub.streaming.derived_tensors import assign, make_derived_tensors, tensor_at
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
        owners = [meta_model.model, *([meta_model.mtp] if meta_model.mtp else [])]
        self._dtypes = {
            owner: internals.parameter_dtypes(owner, meta_model.dtype) for owner in owners
        }
        parts = list(meta_model.parts.values())
        for owner in owners:
            stored = {c.target for part in parts if part.owner is owner for c in part.conversions}
            make_derived_tensors(meta_model, owner, stored, device.torch)
        last = [part for part in parts if part.kind == "layer"][-1]
        for part in (part for part in parts if part.kind in ("layer", "mtp")):
            self._take_over(part, is_last=part is last)
        # The head's sibling that holds the layers.
        depth = meta_model.head.count(".") + 1
        self._backbone = meta_model.model.get_submodule(
            ".".join(meta_model.stack.split(".")[:depth])
        )
        self._backbone.register_forward_hook(self._leave)

    def load(self, name: str, tensors: Tensors) -> Tensors:
        """Fill a part from its stored tensors. Returns the meta tensors that made way."""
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
        replaced = {target: tensor_at(part.owner, target) for target in loaded}
        for target, tensor in loaded.items():
            assign(part.owner, target, tensor)
        if part.experts and part.experts.matrices:
            self.expert_weights = ExpertWeights(meta_model, part, tensors, self.device)
        return replaced

    @contextmanager
    def loaded(self, name: str, tensors: Tensors) -> Iterator[None]:
        """The inputs and the head stay loaded afterwards."""
        part, replaced = self.meta_model.parts[name], self.load(name, tensors)
        del tensors
        try:
            yield
        finally:
            self.expert_weights = None
            for target, blank in replaced.items():  # New ones would scatter over the heap.
                # A norm that all MTP layers share is loaded with the first of them, and stays.
                if part.path and is_within(target, part.path):
                    assign(part.owner, target, blank)

    def drop_embeddings(self) -> None:
        """Once all batches have started, only logits and MTP layers may need them again."""
        model = self.meta_model.model
        vocabulary = model.config.get_text_config().vocab_size
        if self.meta_model.mtp is None:
            self._inputs = {}
            for name, parameter in list(model.named_parameters()):
                is_table = isinstance(model.get_submodule(name.rpartition(".")[0]), nn.Embedding)
                if (is_table and len(parameter) == vocabulary) or name in self.meta_model.tied:
                    assign(model, name, torch.empty_like(parameter, device="meta"))
        return_free_memory()

    def forward(self, batch: Batch, through: str) -> Any:
        """Runs within a paused forward, up to the end of the layers, the MTP layers or the head."""
        paused = PausedForward.current()
        paused.calibrates = through != HEAD
        tokens = batch.tokens.to(self.device.torch, copy=True)
        paused.set_lengths(batch.lengths, tokens)
        try:
            self.meta_model.model(input_ids=tokens, use_cache=False)
        except _Finished as finished:
            output = finished.args[0]
        if through == HEAD:
            paused.wait_for(HEAD, hidden_states(output))
            return output
        if through == "mtp" and (mtp := self.meta_model.mtp):
            # A model with several residual streams hands them over before it mixes them.
            streams = hasattr(mtp.layers[0], "hyper_connection_mixer")
            hidden = paused.last_output if streams else hidden_states(output)
            del output
            positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
            for depth in range(1, len(mtp.layers) + 1):
                paused.set_lengths(batch.lengths - depth, tokens)
                arguments = (hidden, positions + depth, None, tokens.roll(-depth, dims=1))
                run = partial(mtp.forward_layer, depth - 1, *arguments)
                hidden = paused.run_layer(f"mtp.layers.{depth - 1}", run, hidden)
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

    def _take_over(self, part: Part, *, is_last: bool) -> None:
        run_layer = part.module.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            paused, hidden = PausedForward.current(), _hidden_argument(args, kwargs)
            output = paused.run_layer(part.name, partial(run_layer, *args, **kwargs), hidden)
            if is_last and self.meta_model.mtp:
                paused.last_output = output
            return output

        if part.kind == "layer":
            part.module.forward = forward
        if isinstance(part.experts, ExpertList):
            part.experts.watch(self._observer)
        elif part.experts:
            part.experts.install(self._route)

    def _leave(self, backbone: nn.Module, _: Any, output: Any) -> None:
        if PausedForward.is_running():
            raise _Finished(output)

    def _observer(self) -> Observe | None:
        paused = PausedForward.current()
        if (observe := paused.observe) is None:
            return None
        return lambda ids, gates, norms: observe(ids, _without_padding(gates), norms)

    def _route(
        self, hidden: Tensor, ids: Tensor, gates: Tensor, gate_input: bool = False
    ) -> Tensor:
        assert self.expert_weights
        paused = PausedForward.current()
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
        if paused.observe:
            paused.observe(ids, gates, norms)
        if paused.hook:
            mixed = torch.zeros_like(mixed) if paused.hook.muted else mixed
            values = {"hidden": hidden, "ids": ids, "gates": gates, "mixed": mixed}
            values |= {} if inputs is None else {"input_gates": inputs}
            paused.hook.record(paused.real, values)
        return mixed


def _hidden_argument(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
    """Some code passes positions first, and those may be shared between batches."""
    values = (kwargs.get("hidden_states"), *args, *kwargs.values())
    return next((v for v in values if isinstance(v, Tensor) and v.is_floating_point()), None)


def _without_padding(gates: Tensor) -> Tensor:
    real = PausedForward.current().real
    if len(gates) != len(real):
        raise ModelError(f"The experts were given {len(gates)} rows for {len(real)} tokens.")
    return torch.where(real[:, None], gates, 0)
