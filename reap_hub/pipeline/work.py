"""What the single pass is given, and what it gives back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from reap_hub.architecture.layout import WeightGroup
from reap_hub.checkpoint.reader import Tensors
from reap_hub.checkpoint.relay import Relay
from reap_hub.data.corpus import Corpus
from reap_hub.evaluation.scoring import LoglikelihoodRequest
from reap_hub.planning.resources import MemoryEstimate
from reap_hub.pruning.selection import Selector
from reap_hub.report.layers import LayerReport, Repair


@dataclass(frozen=True)
class Variant:
    """One way to prune: a size and a criterion."""

    size: int
    """Which of the plan's."""
    selector: Selector
    written: bool
    """Otherwise it is only evaluated, for comparison."""


@dataclass(frozen=True)
class Work:
    """The same for every rank."""

    key: str
    scratch: Path
    """Below the work folder."""
    needs: MemoryEstimate
    saves: bool
    """Whether the disk has room for saved activations, beside all that the run will write."""
    variants: list[Variant]
    calibration: Corpus | None
    anchors: tuple[NDArray[np.int32], ...]
    held_out: list[LoglikelihoodRequest]
    task_questions: list[LoglikelihoodRequest]
    measured: dict[str, LayerReport]
    """The groups whose statistics are known already."""
    unwritten: set[str]
    """The groups that some shard still lacks."""
    repairs: list[dict[str, Repair]]
    """By size: the repairs of earlier runs."""


@dataclass(frozen=True)
class Outcome:
    layers: list[list[LayerReport]]
    """By variant."""
    sums: NDArray[np.float64]
    """[variant, question, scoring.SUMS]; the held-out rows come first."""


class Sink(Protocol):
    """Takes the pass's results as they come."""

    def remember(self, layer: LayerReport) -> None:
        """Keep a layer's statistics, before activations that depend on them are saved."""

    def write(
        self,
        size: int,
        group: WeightGroup,
        layer: LayerReport | None,
        tensors: Tensors,
        stager: Relay,
    ) -> None:
        """Called on a background thread. What is finished is staged through `stager`."""

    def flush(self) -> None:
        """Wait until every finished shard is staged."""
