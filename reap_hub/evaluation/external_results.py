"""Results of any benchmark, from a small JSON file that the user writes."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError, model_validator

from reap_hub.errors import DataError, one_line
from reap_hub.record import Record
from reap_hub.report.results import TaskResult

_FULL_SCORES = {"percent": 100, "share": 1}


class ExternalResult(Record):
    benchmark: str = Field(min_length=1)
    metric: str = Field(min_length=1)
    unit: Literal["percent", "share", "other"]
    """Asked for, since 0.9 may be either of the first two."""
    original: FiniteFloat
    pruned: FiniteFloat
    rows: int | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        full = _FULL_SCORES.get(self.unit)
        if full and not all(0 <= score <= full for score in (self.original, self.pruned)):
            raise ValueError(f"a {self.unit} lies between 0 and {full}")
        return self


def read_external_results(path: Path) -> tuple[TaskResult, ...]:
    try:
        entries = TypeAdapter(list[ExternalResult]).validate_json(path.read_text("utf-8-sig"))
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"])) or "the file"
        raise DataError(
            f"{path.name} is no list of results ({place}: {problem['msg']}). "
            "Each has benchmark, metric, unit, original and pruned."
        ) from None
    except (OSError, UnicodeDecodeError) as error:
        raise DataError(f"Cannot read {path.name}: {one_line(error)}") from None
    if len({(entry.benchmark, entry.metric) for entry in entries}) < max(len(entries), 1):
        raise DataError(f"{path.name} is empty, or repeats a benchmark's metric. Give each once.")
    return tuple(
        TaskResult(
            task=entry.benchmark,
            metric=entry.metric,
            rows=entry.rows,
            original=entry.original / _FULL_SCORES.get(entry.unit, 1),
            pruned=entry.pruned / _FULL_SCORES.get(entry.unit, 1),
            original_stderr=None,
            pruned_stderr=None,
            imported=True,
            is_share=entry.unit in _FULL_SCORES,
        )
        for entry in entries
    )
