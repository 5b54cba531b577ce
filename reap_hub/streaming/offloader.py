"""Where the activations of paused batches wait: in host memory while it lasts, then on disk."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from reap_hub.checkpoint.memory import memory_of, return_free_memory
from reap_hub.streaming.device import Device
from reap_hub.streaming.frame_tensors import Held, bytes_of
from reap_hub.streaming.transfer import beside_compute

MIN_BYTES = 4096
"""Smaller storages stay where they are."""


@dataclass
class Copy:
    storage: UntypedStorage
    version: int
    num_bytes: int
    place: Tensor | Path | None
    """None if the storage itself is in host memory, and stays there."""
    written: torch.cuda.Event | None = None


class ActivationOffloader:
    """Empties a paused batch's storages in place, and refills them before it goes on."""

    def __init__(self, device: Device, memory_bytes: int, folder: Path) -> None:
        self._device, self._free_bytes, self._folder = device, memory_bytes, folder
        self._copies: dict[Any, dict[int, Copy]] = {}
        self._ready: dict[Any, torch.cuda.Event | None] = {}
        self._num_spilled = 0

    def park(self, key: Any, held: Held) -> None:
        old, new = self._copies.pop(key, {}), {}
        changed = []
        for storage, version in zip(held.storages, held.versions, strict=True):
            movable = storage.resizable() and storage.device.type == self._device.torch.type
            if storage.nbytes() < MIN_BYTES or not movable:
                continue
            # The embeddings, masks and rotary tables stay the same from layer to layer.
            if id(storage) in old and old[id(storage)].version == version:
                new[id(storage)] = old.pop(id(storage))
            else:
                changed.append((storage, version))
        self._discard(old)
        for storage, version in changed:
            new[id(storage)] = self._copy_out(storage, version)
        for copy in new.values():
            if copy.place is not None:
                copy.storage.resize_(0)
        self._copies[key] = new
        self._shrink()

    def fetch(self, key: Any) -> None:
        """Start to refill. On a GPU this overlaps with the batch before."""
        if key in self._ready:
            return
        self._ready[key] = None
        copies = [c for c in self._copies.get(key, {}).values() if c.place is not None]
        for copy in copies:
            copy.storage.resize_(copy.num_bytes)
        if self._device.is_host:
            for copy in copies:
                assert isinstance(copy.place, Path)
                _read(copy.place, bytes_of(copy.storage))
            return
        with beside_compute(self._device.torch, inward=True) as self._ready[key]:
            for copy in copies:
                source = copy.place
                if isinstance(source, Path):
                    source = _read(source, _pinned(copy.num_bytes))
                assert source is not None and copy.written
                copy.written.wait(torch.cuda.current_stream(self._device.torch))
                bytes_of(copy.storage).copy_(source, non_blocking=True)

    def restore(self, key: Any) -> None:
        self.fetch(key)
        if ready := self._ready.pop(key):
            ready.wait(torch.cuda.current_stream(self._device.torch))

    def release(self, key: Any) -> None:
        self._discard(self._copies.pop(key, {}))
        self._shrink()

    def _shrink(self) -> None:
        """A batch leaves gaps of many times its size in the heap, which matter once it is full."""
        if self._num_spilled and self._device.is_host:
            return_free_memory()

    def _copy_out(self, storage: UntypedStorage, version: int) -> Copy:
        copy, content = Copy(storage, version, storage.nbytes(), None), bytes_of(storage)
        if not self._device.is_host:
            with beside_compute(self._device.torch, inward=False) as copy.written:
                content.record_stream(torch.cuda.current_stream(self._device.torch))
                copy.place = content = _pinned(len(content)).copy_(content, non_blocking=True)
        if self._cost(copy.num_bytes) <= self._free_bytes:
            self._free_bytes -= self._cost(copy.num_bytes)
            return copy
        if copy.written:
            copy.written.synchronize()
        self._num_spilled += 1
        copy.place = self._folder / f"activations-{self._num_spilled}"
        copy.place.write_bytes(memory_of(content))
        return copy

    def _cost(self, num_bytes: int) -> int:
        """torch rounds pinned memory up to a power of two."""
        return num_bytes if self._device.is_host else 1 << (num_bytes - 1).bit_length()

    def _discard(self, copies: dict[int, Copy]) -> None:
        for copy in copies.values():
            if isinstance(copy.place, Path):
                copy.place.unlink()
            else:
                self._free_bytes += self._cost(copy.num_bytes)


def _pinned(num_bytes: int) -> Tensor:
    return torch.empty(num_bytes, dtype=torch.uint8, pin_memory=True)


def _read(path: Path, into: Tensor) -> Tensor:
    with path.open("rb") as file:
        if file.readinto(memory_of(into)) != len(into):
            raise OSError(f"{path.name} was cut short")
    return into
