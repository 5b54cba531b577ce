"""Where the activations of paused batches wait: in host memory while it lasts, then on disk."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from reap_hub.checkpoint.memory import memory_of
from reap_hub.heap import return_free_memory
from reap_hub.streaming.device import Device
from reap_hub.streaming.frame_tensors import FrameTensors, bytes_of
from reap_hub.streaming.ownership import Ownership
from reap_hub.streaming.paused_forward import PausedForward
from reap_hub.streaming.transfer import beside_compute

MIN_BYTES = 4096
"""Smaller storages stay where they are."""


@dataclass
class OffloadedCopy:
    storage: UntypedStorage
    version: int
    num_bytes: int
    place: Tensor | Path | None
    """None if the storage itself is in host memory, and stays there."""
    written: torch.cuda.Event | None = None


class ActivationOffloader:
    """Empties a paused batch's storages in place, and refills them before it goes on."""

    def __init__(self, device: Device, memory_bytes: int, folder: Path) -> None:
        self._device, self._free_bytes, self.folder = device, memory_bytes, folder
        self._copies: dict[PausedForward, dict[int, OffloadedCopy]] = {}
        self._ready: dict[PausedForward, torch.cuda.Event | None] = {}
        self._num_spilled = 0

    def offload(self, paused: PausedForward, held: FrameTensors, ownership: Ownership) -> None:
        old, new = self._copies.pop(paused, {}), {}
        changed = []
        for path, storage in held.storages.items():
            is_hidden, copy = storage is paused.hidden, old.get(id(storage))
            movable = storage.resizable() and storage.device.type == self._device.torch.type
            if storage.nbytes() < MIN_BYTES or not movable:
                continue
            # The embeddings, masks and rotary tables stay the same from layer to layer. The hidden
            # state may have been written by a kernel, which raises no version.
            if copy and copy.version == held.versions[path] and not is_hidden:
                new[id(storage)] = old.pop(id(storage))
            elif copy or is_hidden or ownership.is_own(path):
                changed.append((storage, held.versions[path]))
        self._discard(old)
        for storage, version in changed:
            new[id(storage)] = self._copy_out(storage, version)
        for copy in new.values():
            if copy.place is not None:
                copy.storage.resize_(0)
        self._copies[paused] = new
        self._shrink()

    def fetch(self, paused: PausedForward) -> None:
        """Start to refill. On a GPU this overlaps with the batch before."""
        if paused in self._ready:
            return
        self._ready[paused] = None
        copies = [c for c in self._copies.get(paused, {}).values() if c.place is not None]
        for copy in copies:
            copy.storage.resize_(copy.num_bytes)
        if self._device.is_host:
            for copy in copies:
                assert isinstance(copy.place, Path)
                _read(copy.place, bytes_of(copy.storage))
            return
        with beside_compute(self._device.torch, inward=True) as self._ready[paused]:
            for copy in copies:
                source = copy.place
                if isinstance(source, Path):
                    source = _read(source, _pinned(copy.num_bytes))
                assert source is not None and copy.written
                copy.written.wait(torch.cuda.current_stream(self._device.torch))
                bytes_of(copy.storage).copy_(source, non_blocking=True)

    def restore(self, paused: PausedForward) -> None:
        self.fetch(paused)
        if ready := self._ready.pop(paused):
            ready.wait(torch.cuda.current_stream(self._device.torch))

    def release(self, paused: PausedForward) -> None:
        if ready := self._ready.pop(paused, None):  # Or its memory could be reused while it fills.
            ready.wait(torch.cuda.current_stream(self._device.torch))
        self._discard(self._copies.pop(paused, {}))
        self._shrink()

    def _shrink(self) -> None:
        """A batch leaves gaps of many times its size in the heap, which matter once it is full."""
        if self._num_spilled and self._device.is_host:
            return_free_memory()

    def _copy_out(self, storage: UntypedStorage, version: int) -> OffloadedCopy:
        copy, content = OffloadedCopy(storage, version, storage.nbytes(), None), bytes_of(storage)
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
        copy.place = self.folder / f"activations-{self._num_spilled}"
        copy.place.write_bytes(memory_of(content))
        return copy

    def _cost(self, num_bytes: int) -> int:
        """torch rounds pinned memory up to a power of two."""
        return num_bytes if self._device.is_host else 1 << (num_bytes - 1).bit_length()

    def _discard(self, copies: dict[int, OffloadedCopy]) -> None:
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
