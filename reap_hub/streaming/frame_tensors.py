"""The tensors that a paused forward pass holds, found in the local variables of its frames."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from transformers import PreTrainedConfig

from reap_hub.streaming.paused_forward import PausedForward


@dataclass
class FrameTensors:
    storages: dict[str, UntypedStorage] = field(default_factory=dict)
    """By the first path that leads to each, such as `forward.hidden_states`."""
    versions: dict[str, int] = field(default_factory=dict)
    """Writing to a storage through its tensor raises this."""
    signature: list[str] = field(default_factory=list)
    """Equal for two passes whose storages can stand in for one another."""


def frame_tensors(paused: PausedForward) -> FrameTensors:
    found = FrameTensors()
    paths: dict[int, str] = {}
    seen: set[int] = set()
    roots = [("last", paused.last_output)]
    for depth, frame in enumerate(_frames(paused)):
        roots += [(f"{depth}.{name}", value) for name, value in sorted(frame.f_locals.items())]
    for path, value in (leaf for name, root in roots for leaf in _leaves(name, root, seen)):
        if not isinstance(value, Tensor):
            found.signature.append(f"{path}={value}")
            continue
        storage = value.untyped_storage()
        if value.is_meta or not storage.nbytes() or isinstance(value, torch.nn.Parameter):
            found.signature.append(path)
            continue
        if (first := paths.setdefault(storage.data_ptr(), path)) == path:
            found.storages[path], found.versions[path] = storage, value._version
        view = (value.dtype, *value.shape, *value.stride(), value.storage_offset())
        found.signature.append(f"{path}:{first},{storage.nbytes()},{view}")
    return found


def bytes_of(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _frames(paused: PausedForward) -> Iterator[FrameType]:
    frame = paused.gr_frame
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
    children = list(getattr(value, "__dict__", {}).items())
    for name in getattr(type(value), "__slots__", ()):
        with suppress(AttributeError):
            children.append((name, getattr(value, name)))
    return children
