"""Rows that a Python caller gives in place of a data spec."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

WITHHELD = "<withheld>"
"""Stands for a private, labelled or in-memory source in what an output records."""


class InMemoryRows:
    """A list of rows or a `datasets.Dataset`. No output says more of it than its name."""

    name = "rows in memory"

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = rows

    def __repr__(self) -> str:
        return f"{self.name}={WITHHELD}"


def as_sources(value: Any) -> list[Any]:
    """The items of a data option, with each list of rows or Dataset wrapped as one source."""
    is_list = isinstance(value, list | tuple)
    items = [] if value is None else value if is_list and not _are_rows(value) else [value]
    return [InMemoryRows(item) if _holds_rows(item) else item for item in items]


def _are_rows(items: Sequence[Any]) -> bool:
    """Strings are specs. A list of turns is one row, and any other inner list is a source."""
    first = items[0] if items else None
    if isinstance(first, list) and first and isinstance(first[0], Mapping):
        return "role" in first[0] or "from" in first[0]
    return isinstance(first, Mapping) and not _holds_rows(next(iter(first.values()), None), ())


def _holds_rows(item: Any, lists: tuple[type, ...] = (list, tuple)) -> bool:
    # Whoever has a Dataset has imported the library, which takes a second.
    datasets = sys.modules.get("datasets")
    return isinstance(item, (*lists, datasets.Dataset) if datasets else lists)
