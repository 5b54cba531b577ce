"""One batch's forward pass, which pauses before each layer."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_map_only

from reap_hub.architecture.expert_list import Observe
from reap_hub.architecture.experts import hidden_states

CHECKSUM_VALUES = 64


@dataclass(frozen=True)
class LayerHook:
    """Looks into one run of a layer."""

    record: Callable[[Tensor, dict[str, Tensor]], None]
    """Takes the mask of real tokens, and the experts' `hidden`, `ids`, `gates`, `mixed` and any
    `input_gates`, or the layer's `output`."""
    muted: bool = False
    """Whether the experts answer with zeros."""


class PausedForward(greenlet):
    def __init__(
        self, forward: Callable[[], Any], skipped: Container[str] = (), outline: Any = None
    ):
        """The layers in `skipped` do not run, and answer with blank tensors shaped as `outline`."""
        super().__init__(forward)
        self.waiting_for: str | None = None
        """The part that must be loaded before the pass can go on."""
        self.real = torch.empty(0)
        """[tokens]: false for padding."""
        self.observe: Observe | None = None
        self.hook: LayerHook | None = None
        self.calibrates = False
        """Whether only statistics are taken from it, and no logits."""
        self.outline = outline
        """What the last layer returned, on the meta device."""
        self.checksum = torch.zeros(())
        """The extremes of the last layer's output, and some of its values."""
        self.last_output: Any = None
        self.hidden: UntypedStorage | None = None
        """Of the hidden state that the awaited layer will take."""
        self._skipped, self._is_trial = skipped, False

    @staticmethod
    def is_running() -> bool:
        return isinstance(getcurrent(), PausedForward)

    @staticmethod
    def current() -> "PausedForward":
        paused = getcurrent()
        assert isinstance(paused, PausedForward)
        return paused

    def set_lengths(self, lengths: Tensor, tokens: Tensor) -> None:
        self.real = (torch.arange(tokens.shape[1]) < lengths[:, None]).flatten().to(tokens.device)

    def resume(
        self, observe: Observe | None = None, hook: LayerHook | None = None, *, trial: bool = False
    ) -> Any:
        """Run to the next pause, or in a `trial` to the same one. Gives the result at the end."""
        self.waiting_for, self.observe, self.hook, self._is_trial = None, observe, hook, trial
        try:
            return self.switch()
        finally:
            self.observe = self.hook = None

    def wait_for(self, part: str, hidden: Tensor | None) -> None:
        self.waiting_for, self.hidden = part, None if hidden is None else hidden.untyped_storage()
        assert self.parent is not None
        self.parent.switch()
        self.hidden = None

    def run_layer(self, name: str, run: Callable[[], Any], hidden: Tensor | None) -> Any:
        if name in self._skipped:
            return tree_map_only(Tensor, lambda t: _blank(t, self.real.device), self.outline)
        while True:
            self.wait_for(name, hidden)
            output = run()
            if self.hook:
                self.hook.record(self.real, {"output": hidden_states(output)})
            if not self._is_trial:
                break
            del output
        self.outline = tree_map_only(Tensor, lambda t: _blank(t, torch.device("meta")), output)
        values = hidden_states(output).flatten()
        step = len(values) // CHECKSUM_VALUES | 1
        self.checksum = torch.cat([torch.stack(values.aminmax()), values[::step]]).float()
        return output


def _blank(tensor: Tensor, device: torch.device) -> Tensor:
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return blank if blank.is_meta else blank.zero_()
