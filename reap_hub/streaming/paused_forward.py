"""One batch on its way through the model: a forward pass that can pause between layers."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.utils._pytree import tree_map_only

from reap_hub.architecture.expert_list import Observe
from reap_hub.architecture.experts import hidden_states


@dataclass(frozen=True)
class LayerHook:
    """Looks into one run of a layer."""

    record: Callable[[Tensor, dict[str, Tensor]], None]
    """Takes the mask of real tokens, and the experts' `hidden`, `ids`, `gates` and `mixed`, or the
    layer's `output`."""
    muted: bool = False
    """Whether the experts answer with zeros."""


class PausedForward(greenlet):
    def __init__(
        self, forward: Callable[[], Any], skipped: Container[str] = (), outline: Any = None
    ):
        """The layers in `skipped` do not run, and answer with blank tensors shaped as `outline`."""
        super().__init__(forward)
        self.waiting_for: str | None = None
        """The part that must be loaded before the flight can go on."""
        self.real = torch.empty(0)
        """[tokens]: false for padding."""
        self.observe: Observe | None = None
        self.tap: LayerHook | None = None
        self.rehearses = False
        """Whether to stay before the layer after running it."""
        self.calibrates = False
        """Whether only statistics are taken from it, and no logits."""
        self.outline = outline
        """What the last layer returned, on the meta device."""
        self.checksum = torch.zeros(())
        """Finite if the last layer's output was."""
        self.last_output: Any = None
        self._skipped = skipped

    @staticmethod
    def is_running() -> bool:
        return isinstance(getcurrent(), PausedForward)

    @staticmethod
    def current() -> "PausedForward":
        flight = getcurrent()
        assert isinstance(flight, PausedForward)
        return flight

    def set_lengths(self, lengths: Tensor, tokens: Tensor) -> None:
        self.real = (torch.arange(tokens.shape[1]) < lengths[:, None]).flatten().to(tokens.device)

    def resume(
        self,
        observe: Observe | None = None,
        tap: LayerHook | None = None,
        *,
        rehearse: bool = False,
    ) -> Any:
        """Run until the next pause. Returns the forward's result once it has ended."""
        self.waiting_for, self.observe, self.tap, self.rehearses = None, observe, tap, rehearse
        try:
            return self.switch()
        finally:
            self.observe = self.tap = None

    def wait_for(self, part: str) -> None:
        self.waiting_for = part
        assert self.parent is not None
        self.parent.switch()

    def run_layer(self, name: str, run: Callable[[], Any]) -> Any:
        if name in self._skipped:
            return tree_map_only(Tensor, lambda t: _blank(t, self.real.device), self.outline)
        while True:
            self.wait_for(name)
            output = run()
            if self.tap:
                self.tap.record(self.real, {"output": hidden_states(output)})
            if not self.rehearses:
                break
            del output
        self.outline = tree_map_only(Tensor, lambda t: _blank(t, torch.device("meta")), output)
        self.checksum = torch.stack(hidden_states(output).aminmax())
        return output


def _blank(tensor: Tensor, device: torch.device) -> Tensor:
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
    return blank if blank.is_meta else blank.zero_()
