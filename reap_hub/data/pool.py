"""The start of a source's seeded shuffle, in bounded memory."""

import heapq
import random
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice

from reap_hub.data.columns import Example, RowReader, RowTemplate
from reap_hub.data.scan import DataSource, scan
from reap_hub.errors import DataError

_HEAD_ROWS = 100


@dataclass(frozen=True)
class Pool:
    source: DataSource
    examples: list[Example]
    """In shuffled order."""
    skipped_rows: int
    """Rows without text, among those that were read."""
    template_problem: str | None


def draw_pool(source: DataSource, size: int, seed: int, template: RowTemplate | None) -> Pool:
    name = source.origin.name
    rows = scan(source.files, size, seed)
    head = list(islice(rows, _HEAD_ROWS))
    try:
        layout = RowReader(head, template)
    except ValueError as error:
        raise DataError(f"{name}: {error}.") from None
    skipped = 0

    def examples() -> Iterator[Example]:
        nonlocal skipped
        for number, row in enumerate(chain(head, rows), 1):
            try:
                example = layout.read(row)
            except ValueError as error:
                raise DataError(f"{name}, row {number}: {error}.") from None
            if example is None:
                skipped += 1
            else:
                yield example

    # Only rows with text take a number, so blank rows and the file's format change nothing.
    generator = random.Random(seed)
    drawn = heapq.nsmallest(size, examples(), key=lambda _: generator.random())
    if not drawn:
        found = f"all {skipped} that were read are empty" if skipped else "it is empty"
        raise DataError(f"{name} has no usable rows: {found}. Give data that holds text.")
    return Pool(source, drawn, skipped, layout.template_problem)
