"""Rows of tokens, packed into padded batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """Padded on the right, where a causal model cannot see it, and so run without a mask."""

    rows: tuple[int, ...]
    """Which of the given rows these are."""
    tokens: Tensor
    """[rows, length]"""
    lengths: Tensor

    def blank(self) -> "Batch":
        """One row that is all padding, and counts for nothing."""
        return Batch((), self.tokens[:1], torch.zeros_like(self.lengths[:1]))


def make_batches(
    rows: Sequence[NDArray[np.int32]], max_tokens: int, only: Sequence[int] | None = None
) -> list[Batch]:
    """Rows of like length go together. A row longer than `max_tokens` goes alone."""
    order = sorted(range(len(rows)) if only is None else only, key=lambda index: -len(rows[index]))
    batches = []
    start = 0
    while start < len(order):
        length = len(rows[order[start]])
        members = order[start : start + max(1, max_tokens // length)]
        tokens = np.zeros((len(members), length), dtype=np.int64)
        for position, index in enumerate(members):
            tokens[position, : len(rows[index])] = rows[index]
        lengths = torch.tensor([len(rows[index]) for index in members])
        batches.append(Batch(tuple(members), torch.from_numpy(tokens), lengths))
        start += len(members)
    return batches
