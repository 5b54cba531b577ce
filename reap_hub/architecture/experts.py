"""How a module of routed experts computes, and how the model calls it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from torch import Tensor

Project = Callable[[str, Tensor], Tensor]
"""Multiplies each row by the named matrix of that row's expert."""
Route = Callable[..., Tensor]
"""Takes hidden states [T, H], expert ids [T, k] and gate weights [T, k], and gives [T, H]."""


def hidden_states(output: Any) -> Tensor:
    """Of what a block, layer or backbone returned: it is the only or the first value."""
    hidden: Tensor = output if isinstance(output, Tensor) else output[0]
    return hidden


class Experts:
    """The form that transformers gives nearly every family: stacked matrices and a gate."""

    down = "down_proj"
    """The last of the matrices."""

    def __init__(self, path: str, module: Any, parent: Any) -> None:
        self.path, self.module, self.parent = path, module, parent

    @staticmethod
    def is_standard(module: Any) -> bool:
        return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))

    @cached_property
    def matrices(self) -> dict[str, bool]:
        """The stacked parameters, and whether each expert's part is [in, out] and not [out, in]."""
        first = "gate_up_proj" if self.module.has_gate else "up_proj"
        return dict.fromkeys((first, "down_proj"), self.module.is_transposed)

    def compute(self, rows: Tensor, ids: Tensor, project: Project) -> Tensor:
        """The output of expert `ids[i]` for `rows[i]`, before the gate weight."""
        rows = self._linear("down_proj", self.inner(rows, ids, project), ids, project)
        module = self.module
        return module._apply_post_expert_norm(rows, ids) if module.has_post_expert_norm else rows

    def inner(self, rows: Tensor, ids: Tensor, project: Project) -> Tensor:
        """What enters the down projection."""
        module = self.module
        gate, name = (
            (module._apply_gate, "gate_up_proj") if module.has_gate else (module.act_fn, "up_proj")
        )
        inner: Tensor = gate(self._linear(name, rows, ids, project))
        return inner

    def _linear(self, name: str, rows: Tensor, ids: Tensor, project: Project) -> Tensor:
        rows = project(name, rows)
        return (
            rows.add_(getattr(self.module, f"{name}_bias")[ids]) if self.module.has_bias else rows
        )

    def install(self, route: Route) -> None:
        """Make the model call `route` in place of its own experts."""

        def forward(hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
            ids, gates = (t.flatten(0, -2) for t in (top_k_index, top_k_weights))
            rows = route(hidden_states.flatten(0, -2), ids, gates)
            return rows.view(*hidden_states.shape[:-1], -1)

        self.module.forward = forward
