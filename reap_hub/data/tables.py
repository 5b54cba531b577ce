"""Rows from Parquet and Arrow files, a few at a time. Importing pyarrow takes a moment."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from reap_hub.data.formats import Columns, Excerpt

_BATCH_BYTES = 4 * 2**20
_BATCH_ROWS = 256


def arrow_rows(stream: Any, path: Path | None, stride: int) -> Iterator[Columns]:
    """Of a stream, as `datasets` saves it, or of a file, as pandas and Polars do."""
    is_file = stream.peek(6).startswith(b"ARROW1")
    # Mapped, a batch of any size takes no memory of its own.
    source = pa.memory_map(bytes(path)) if path else stream
    if is_file and not stream.seekable():
        stream.read(8)  # After this mark, a file holds a stream.
        batches = pa.ipc.open_stream(stream)
    elif is_file:
        reader = pa.ipc.open_file(source)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = pa.ipc.open_stream(source)
    for batch in batches:
        yield from _converted(batch.take(np.arange(0, len(batch), stride)) if stride > 1 else batch)


def _converted(batch: Any) -> Iterator[Columns]:
    step = _batch_rows(len(batch), batch.nbytes)
    for start in range(0, len(batch), step):
        yield from batch.slice(start, step).to_pylist()


def _batch_rows(num_rows: int, num_bytes: int) -> int:
    return max(1, min(_BATCH_ROWS, _BATCH_BYTES * num_rows // max(num_bytes, 1)))


def parquet_rows(file: IO[bytes], size: int, excerpt: Excerpt | None) -> Iterator[Columns]:
    # Without threads or read-ahead, nothing still reads `file` once this generator is closed.
    table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
    total = table.metadata.num_rows
    wanted = None
    if excerpt:
        spans = [(start * total // size, end * total // size) for start, end in excerpt.spans]
        wanted = np.concatenate([np.arange(a, min(b, a + excerpt.rows)) for a, b in spans])
    first = 0
    for group in range(table.num_row_groups):
        count = table.metadata.row_group(group).num_rows
        step = _batch_rows(count, table.metadata.row_group(group).total_byte_size)
        batches = table.iter_batches(step, [group], use_threads=False)
        if excerpt is None or wanted is None:
            for batch in batches:
                yield from batch.to_pylist()
            continue
        picks = wanted[(wanted >= first) & (wanted < first + count)] - first
        first += count
        # A row group can only be read from its start, so a long one gives rows nearer to that.
        reach = -(-len(picks) // excerpt.rows) * excerpt.reach * total // size
        if len(picks) and picks[-1] > reach:
            picks = np.arange(len(picks)) * max(reach // len(picks), 1)
        while len(picks):
            batch = next(batches)
            yield from batch.take(picks[picks < len(batch)]).to_pylist()
            picks = picks[picks >= len(batch)] - len(batch)
