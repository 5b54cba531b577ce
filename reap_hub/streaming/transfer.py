"""Copies between host and GPU, through pinned memory and on streams of their own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from reap_hub.architecture.meta_model import MetaModel, Part
from reap_hub.checkpoint.memory import as_bytes
from reap_hub.checkpoint.reader import Tensors
from reap_hub.checkpoint.tensors import DTYPES, TensorInfo
from reap_hub.streaming.device import MIB, Device
from reap_hub.streaming.expert_weights import allocate_stacked

PIECE_BYTES = 64 * MIB
"""Weights pass through pinned memory in pieces, so that no whole layer has to be pinned."""

_CODES = {getattr(torch, name): code for code, (bits, name) in DTYPES.items() if bits >= 8}


def upload(meta_model: MetaModel, part: Part, tensors: Tensors, device: Device) -> Tensors:
    """The part's stored tensors, on the device."""
    if device.is_host:
        return tensors
    names = [stored for weight in part.weights for stored in meta_model.weights[weight].parts]
    infos = {n: TensorInfo(_CODES[tensors[n].dtype], tuple(tensors[n].shape)) for n in names}
    uploaded = allocate_stacked(meta_model, part, infos, str(device.torch))
    in_flight = 0
    for name, target in uploaded.items():
        pieces = (as_bytes(t).split(PIECE_BYTES) for t in (target, tensors[name]))
        for to, piece in zip(*pieces, strict=True):
            to.copy_(piece.pin_memory(), non_blocking=True)
            if (in_flight := in_flight + len(piece)) > 4 * PIECE_BYTES:
                torch.cuda.current_stream(device.torch).synchronize()
                in_flight = 0
    return uploaded


@cache
def _copy_stream(device: torch.device, inward: bool) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def beside_compute(device: torch.device, *, inward: bool) -> Iterator[torch.cuda.Event]:
    """Copies made within start after the compute queued so far, and overlap what follows.

    Each direction has a stream, so that both are busy at once. The event marks the copies' end.
    """
    stream, done = _copy_stream(device, inward), torch.cuda.Event()
    stream.wait_stream(torch.cuda.current_stream(device))
    with torch.cuda.stream(stream):
        yield done
    done.record(stream)
