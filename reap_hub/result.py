"""What the API's functions return."""

from dataclasses import dataclass

from reap_hub.report.report import EngineLimit, ModelSize, Report


@dataclass(frozen=True)
class Result:
    report: Report
    card: dict[str, bytes]
    """README.md, its chart and the report, by file name."""
    passed: bool | None
    """Whether perplexity stayed within `max_perplexity_increase`. None if it was not measured."""
    location: str | None = None
    """The folder, or the URL of the repo or pull request. None if the model was held back."""
    commit: str | None = None
    pull_request: int | None = None
    siblings: tuple["Result", ...] = ()
    """The further sizes, if there were several ratios."""


@dataclass(frozen=True)
class PlannedSize:
    size: ModelSize
    name: str
    """A repo name in the usual form."""
    engine_limits: tuple[EngineLimit, ...]


@dataclass(frozen=True)
class Plan:
    """What a run would make and need. Memory and disk are estimates."""

    source: str
    original: ModelSize
    sizes: tuple[PlannedSize, ...]
    device: str
    calibration_tokens: int
    """Exact for local files. With a Hub dataset, each row counts at full length."""
    download_bytes: int
    memory_bytes: int
    least_memory_bytes: int
    """With all waiting activations on disk."""
    device_memory_bytes: int
    """Of the GPU, or 0."""
    prune_disk_bytes: int
    push_disk_bytes: int
    notes: tuple[str, ...]

    @property
    def pruned(self) -> ModelSize:
        """The first size."""
        return self.sizes[0].size
