"""Which parts of a source are read: all of a small one, and evenly spaced places of a large one."""

import hashlib
import random
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import IO

from reap_hub.data.formats import MAX_UNSEEKABLE, Columns, Excerpt, can_seek, read_rows
from reap_hub.data.spec import LocalFile, Origin
from reap_hub.errors import DataError

READ_WHOLE = 128 * 2**20
PLACES = 64
MAX_HASHED = 2**30


@dataclass(frozen=True)
class DataFile:
    name: str
    size: int
    open: Callable[[], IO[bytes]]


@dataclass(frozen=True)
class DataSource:
    """An origin whose files are known. A Hub dataset has its split and commit filled in."""

    origin: Origin
    revision: str | None
    files: tuple[DataFile, ...]
    private: bool = False
    """Whether it is a private Hub dataset."""


def local_source(origin: LocalFile) -> DataSource:
    path = origin.path
    try:
        with path.open("rb") as file:
            size = path.stat().st_size
            if size > MAX_UNSEEKABLE and not can_seek(path.name):
                raise DataError(
                    f"{path.name} is {size / 2**30:.1f} GiB, and a file of this format is read "
                    f"whole, up to {MAX_UNSEEKABLE >> 30} GiB. Convert it to JSONL or Parquet."
                )
            digest = hashlib.file_digest(file, "sha256").hexdigest() if size <= MAX_HASHED else None
    except OSError as error:
        raise DataError(f"Cannot read {path.name}: {error.strerror}.") from None
    return DataSource(origin, digest, (DataFile(path.name, size, lambda: path.open("rb")),))


def scan(files: Sequence[DataFile], rows: int, seed: int) -> Iterator[Columns]:
    """Rows from all over `files`, enough to draw `rows` from."""
    sizes = [file.size for file in files]
    whole = ((index, None) for index in range(len(files)))
    for index, excerpt in whole if sum(sizes) <= READ_WHOLE else _excerpts(sizes, rows, seed):
        with files[index].open() as stream:
            yield from read_rows(stream, files[index].name, files[index].size, excerpt)


def _excerpts(sizes: Sequence[int], rows: int, seed: int) -> Iterator[tuple[int, Excerpt]]:
    starts = [0, *accumulate(sizes)]
    total, few = starts[-1], len(sizes) <= PLACES
    phase = random.Random(seed).random()
    cuts = {int((place + phase) * total / PLACES) for place in range(PLACES)}
    spans: dict[int, list[tuple[int, int]]] = {}
    for start, end in pairwise(sorted(cuts.union(starts if few else [total]))):
        index = bisect_right(starts, start) - 1
        offset = starts[index]
        spans.setdefault(index, []).append((start - offset, min(end - offset, sizes[index])))
    # Twice the need leaves room for empty rows. Many files are spread enough by their heads.
    per_span = max(128, -(-2 * rows // PLACES))
    reach = MAX_UNSEEKABLE // PLACES if few else READ_WHOLE // PLACES
    for index, ranges in spans.items():
        yield index, Excerpt(tuple(ranges), per_span, reach)
