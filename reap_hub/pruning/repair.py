"""Refit a pruned layer toward the intact one, and keep the refit only if held-out rows gain."""

import hashlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from reap_hub.architecture.meta_model import MetaModel, Part
from reap_hub.checkpoint.memory import memory_of
from reap_hub.checkpoint.reader import Tensors
from reap_hub.data.corpus import Corpus
from reap_hub.pruning.refit import CHUNK_ROWS, DOWN, Samples, refit
from reap_hub.report.layers import Repair
from reap_hub.streaming.batches import Batch, make_batches
from reap_hub.streaming.paused_forward import LayerHook
from reap_hub.streaming.runner import LayerwiseRunner

MAX_TOKENS = 1 << 18
TOKENS_PER_ANCHOR = 14
CHECK_EVERY = 10
"""One calibration row in this many is kept out of the fit, to check it."""

Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]


@dataclass(frozen=True)
class RepairRows:
    """The calibration batches: those to fit on, those to check on, and any beyond the limit."""

    fit: list[Batch]
    check: list[Batch]
    rest: list[Batch]

    @classmethod
    def split(
        cls, corpus: Corpus, anchors: Sequence[NDArray[np.int32]], batch_tokens: int
    ) -> "RepairRows":
        """Rows are in shuffled order within each source, so a stride samples them all."""
        rows = [row.tokens for row in corpus.rows]
        used = range(0, len(rows), math.ceil(sum(map(len, rows)) / MAX_TOKENS))
        check = used[::-CHECK_EVERY]
        groups = (set(used) - set(check), set(check), set(range(len(rows))) - set(used))
        fit, checked, rest = (make_batches(rows, batch_tokens, sorted(group)) for group in groups)
        anchored = [replace(batch, rows=()) for batch in make_batches(anchors, batch_tokens)]
        return cls([*fit, *anchored], checked, rest)


class Recording:
    """What a layer's experts took and gave, and what the layer gave, for each real token."""

    def __init__(self, batches: Sequence[Batch], allocate: Allocate, names: set[str]) -> None:
        self._allocate, self._names = allocate, names
        self._starts = [0, *torch.tensor([b.lengths.sum() for b in batches]).cumsum(0).tolist()]
        self.values: Tensors = {}

    def tap(self, number: int, *, muted: bool = False) -> LayerHook | None:
        if number + 1 >= len(self._starts):
            return None
        return LayerHook(partial(self._record, slice(*self._starts[number : number + 2])), muted)

    def _record(self, rows: slice, real: Tensor, values: Tensors) -> None:
        (places,) = torch.where(real)
        for name in values.keys() & self._names:
            value = values[name].reshape(len(real), -1).index_select(0, places)
            if name not in self.values:
                self.values[name] = self._allocate((self._starts[-1], value.shape[1]), value.dtype)
            self.values[name][rows] = value


class Repairer:
    """Has a lane of the fit and check batches through one pruned model."""

    def __init__(self, lane: LayerwiseRunner, rows: RepairRows, allocate: Allocate) -> None:
        self.lane, self._allocate = lane, allocate
        self._num_fit = len(rows.fit)
        self._num_fit_tokens = sum(int(batch.lengths.sum()) for batch in rows.fit)

    def repair(self, name: str, tensors: Tensors, intact: Tensors) -> tuple[Tensors, Repair]:
        """The stored tensors that changed. `intact` is a recording of the original layer."""
        model, checked = self.lane.model, slice(self._num_fit_tokens, None)
        with model.loaded(name, tensors):
            pruned = self._rehearse(
                range(len(self.lane.batches)), {"hidden", "ids", "gates", "mixed", "output"}
            )
            # Every token has the same say, however large its state. A few are enormous.
            weights = torch.cat([1 / _norms(part) for part in intact["output"].split(CHUNK_ROWS)])
            errors = _errors(pruned["output"], intact["output"], weights, slice(None))
            before = _overall(errors[checked])
            assert model.expert_weights
            # A token that is enormous in the pruned model alone would decide the whole fit.
            trusted = weights / errors.clamp_min(1).square()
            trusted /= weights.median()  # Or their squares could underflow in float16.
            changes = refit(model.expert_weights, self._samples(pruned, intact, trusted))
        del pruned
        changed = _changed_tensors(model.meta_model, model.meta_model.parts[name], tensors, changes)
        with model.loaded(name, tensors | changed):
            repaired = self._rehearse(range(self._num_fit, len(self.lane.batches)), {"output"})
        after = _overall(_errors(repaired["output"], intact["output"], weights, checked))
        changed = changed if after < before else {}
        hashes = {n: hashlib.sha256(memory_of(t)).hexdigest() for n, t in changed.items()}
        return changed, Repair(
            error_before=before, error_after=after if math.isfinite(after) else None, tensors=hashes
        )

    def _rehearse(self, numbers: range, names: set[str], *, muted: bool = False) -> Tensors:
        recording = Recording(self.lane.batches, self._allocate, names)
        self.lane.rehearse({number: recording.tap(number, muted=muted) for number in numbers})
        return recording.values

    def _samples(self, pruned: Tensors, intact: Tensors, weights: Tensor) -> Samples:
        """The target is the intact layer's output, which also undoes what earlier layers lost.

        Where the experts' output is not simply added to that, it is the intact experts' output.
        """
        fit, gain = slice(self._num_fit_tokens), self._gain(pruned, weights)
        target = "output" if gain else "mixed"
        residual = self._allocate(pruned["mixed"][fit].shape, torch.float32)
        parts = (residual, intact[target][fit], pruned[target][fit], weights[fit] / (gain or 1))
        for out, wanted, got, weight in zip(*(t.split(CHUNK_ROWS) for t in parts), strict=True):
            out.copy_(wanted).sub_(got).mul_(weight)
        gates = pruned["gates"][fit] * weights[fit]
        return Samples(pruned["hidden"][fit], pruned["ids"][fit], gates, residual)

    def _gain(self, pruned: Tensors, weights: Tensor) -> float | None:
        """The factor with which the layer adds its experts' output, seen by muting them."""
        if pruned["mixed"].shape != pruned["output"].shape:
            return None
        rows = slice(int(self.lane.batches[0].lengths.sum()))
        muted = self._rehearse(range(1), {"output"}, muted=True)["output"]
        effect = (pruned["output"][rows].float() - muted[rows]) * weights[rows]
        cause = pruned["mixed"][rows] * weights[rows]
        gain = (effect * cause).sum() / cause.square().sum()
        return float(gain) if (effect - gain * cause).norm() < 0.2 * effect.norm() else None


def _norms(rows: Tensor) -> Tensor:
    norms: Tensor = rows.float().norm(dim=1, keepdim=True)
    return norms.clamp_min(1e-12)


def _errors(output: Tensor, target: Tensor, weights: Tensor, rows: slice) -> Tensor:
    """Each token's distance from the intact state, relative to its size."""
    parts = zip(*(t[rows].split(CHUNK_ROWS) for t in (output, target, weights)), strict=True)
    return torch.cat([_norms(got.float() - wanted) * weight for got, wanted, weight in parts])


def _overall(errors: Tensor) -> float:
    """The root mean square. A token that is wholly lost counts as 1, however far off it is."""
    return float(torch.where(errors.isfinite(), errors.clamp_max(1), errors).square().mean().sqrt())


def _changed_tensors(
    meta_model: MetaModel, part: Part, tensors: Tensors, changes: list[Tensor]
) -> Tensors:
    """Add the changes to copies of the stored tensors, in whatever layout those have."""
    assert part.experts
    conversion = next(c for c in part.conversions if c.target == f"{part.experts.path}.{DOWN}")
    changed = {name: tensors[name].clone() for name in conversion.sources}
    for expert, change in enumerate(changes):
        block = range(expert, expert + 1)
        ((name, rows),) = meta_model.select(conversion, block).items()
        stored = changed[name] if rows is None else changed[name][rows]
        # Converting the positions shows where each stored value goes.
        positions = torch.arange(stored.numel()).view(stored.shape)
        (places,) = meta_model.convert(part, conversion, {name: positions}, block)[
            conversion.target
        ]
        change = change if part.experts.matrices[DOWN] else change.T
        stored.copy_(
            stored.flatten()
            .float()
            .index_add(0, places.flatten(), change.flatten())
            .view_as(stored)
        )
    return changed
