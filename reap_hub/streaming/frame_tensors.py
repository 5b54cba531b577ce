"""The tensors that a paused forward pass holds, found in the local variables of its frames."""

from collections import deque
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from transformers import PreTrainedConfig

from reap_hub.streaming.paused_forward import PausedForward


@dataclass(frozen=True)
class Held:
    storages: list[UntypedStorage]
    versions: list[int]
    """Of each storage. Writing to it in place raises this."""
    signature: list[str]
    """Equal for two passes whose storages can stand in for one another."""


def find_held(flight: PausedForward, shared: Container[int]) -> Held:
    """`shared` has the addresses of storages that are the model's, and not the batch's.

    It must be current: the memory of a layer that was unloaded may hold activations by now.
    """
    held = Held([], [], [])
    indices: dict[int, int] = {}
    seen: set[int] = set()
    values = [("last", flight.last_output)]
    for frame in _frames(flight):
        values += sorted(frame.f_locals.items())
    for path, value in (leaf for name, root in values for leaf in _leaves(name, root, seen)):
        if not isinstance(value, Tensor):
            held.signature.append(f"{path}={value}")
            continue
        storage = value.untyped_storage()
        if value.is_meta or not storage.nbytes() or storage.data_ptr() in shared:
            held.signature.append(path)
            continue
        index = indices.setdefault(storage.data_ptr(), len(indices))
        if index == len(held.storages):
            held.storages.append(storage)
            held.versions.append(value._version)
        view = (value.dtype, *value.shape, *value.stride(), value.storage_offset())
        held.signature.append(f"{path}:{index},{storage.nbytes()},{view}")
    return held


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _frames(flight: PausedForward) -> Iterator[FrameType]:
    frame = flight.gr_frame
    while frame is not None:
        yield frame
        frame = frame.f_back


def _leaves(path: str, value: Any, seen: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Tensor | bool | int | float):
        yield path, value
    elif id(value) not in seen:
        seen.add(id(value))
        for key, child in _children(value):
            yield from _leaves(f"{path}.{key}", child, seen)


def _children(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, list | tuple | deque):
        return list(enumerate(value))
    if isinstance(value, partial):
        return [("args", value.args), ("keywords", value.keywords)]
    # Any other object may be a family's record of state between layers. Modules and functions,
    # which are callable, configs and this package's own objects are not.
    ours = type(value).__module__.startswith("reap_hub.")
    if ours or callable(value) or isinstance(value, PreTrainedConfig | ModuleType):
        return []
    return list(getattr(value, "__dict__", {}).items())
