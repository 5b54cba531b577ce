"""All batches of one kind of text, moving through one model a layer at a time."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from reap_hub.architecture.expert_list import Observe
from reap_hub.checkpoint.memory import memory_of
from reap_hub.errors import ModelError
from reap_hub.streaming.batches import Batch
from reap_hub.streaming.frame_tensors import Held, bytes_of, find_held
from reap_hub.streaming.model import StreamedModel
from reap_hub.streaming.offloader import ActivationOffloader
from reap_hub.streaming.paused_forward import LayerHook, PausedForward


class LayerwiseRunner:
    def __init__(
        self,
        model: StreamedModel,
        batches: Sequence[Batch],
        parking: ActivationOffloader,
        *,
        to_head: bool,
    ) -> None:
        self.model, self.batches, self._parking, self._to_head = model, batches, parking, to_head
        self._flights: list[PausedForward] = []
        self._shared: set[int] = set()

    @property
    def waiting_for(self) -> str | None:
        """The part that the batches need next. None before the start and after the end."""
        return self._flights[0].waiting_for if self._flights else None

    def start(self) -> None:
        """Run up to the first layer."""
        self._shared = self.model.own_storages()
        for batch in self.batches:
            self._settle(self._launch(batch))

    def advance(
        self,
        observer: Callable[[Batch], Observe | None] | None = None,
        taps: Callable[[int], LayerHook | None] | None = None,
    ) -> None:
        """Run every batch through the layer that it waits for, which must be loaded."""
        name = self.waiting_for
        self._shared = self.model.own_storages()
        for number, flight in enumerate(self._restored()):
            flight.resume(
                observer(self.batches[number]) if observer else None, taps(number) if taps else None
            )
            self._settle(flight)
        if not torch.stack([flight.checksum.float() for flight in self._flights]).isfinite().all():
            raise ModelError(
                f"The activations are NaN or infinite after {name}. Its weights are damaged, or "
                f"overflow {self.model.meta_model.dtype}. Use another revision of the source."
            )

    def rehearse(self, taps: Mapping[int, LayerHook | None]) -> None:
        """Run these batches through the layer that they wait for, and leave them waiting for it."""
        self._shared = self.model.own_storages()
        for number, tap in taps.items():
            self._parking.restore(flight := self._flights[number])
            flight.resume(tap=tap, rehearse=True)
            self._settle(flight)

    def outputs(self) -> Iterator[Any]:
        """End each flight, and give its backbone's output."""
        for flight in self._restored():
            yield flight.resume()
            self._parking.release(flight)

    def close(self) -> None:
        """A paused flight is in a cycle that the garbage collector cannot see through."""
        while self._flights:
            flight = self._flights.pop()
            self._parking.release(flight)
            flight.throw()

    def save(self, folder: Path) -> Iterator[Path]:
        """Write what each paused batch holds, and give each file's path."""
        self._shared = self.model.own_storages()
        for number, flight in enumerate(self._restored()):
            held = find_held(flight, self._shared)
            state, raw = folder / f"{number}.pt", folder / f"{number}.raw"
            torch.save((flight.waiting_for, flight.outline, held.signature), state)
            with raw.open("wb") as file:
                for storage in held.storages:
                    content = bytes_of(storage).cpu()
                    file.write(memory_of(content))
            self._parking.park(flight, held)
            yield from (state, raw)

    def resume(self, folder: Path, finished: Container[str]) -> bool:
        """Start from saved batches. False if the model's state cannot be rebuilt exactly.

        The forward runs again with the finished layers left out, and what it then holds is
        overwritten.
        """
        self._shared = self.model.own_storages()
        for number, batch in enumerate(self.batches):
            waiting_for, outline, signature = torch.load(folder / f"{number}.pt")
            try:
                flight = self._launch(batch, finished, outline)
            except (RuntimeError, LookupError, TypeError, ValueError, AttributeError):
                return False  # The forward relied on something that a skipped layer leaves behind.
            held = find_held(flight, self._shared)
            if (flight.waiting_for, held.signature) != (waiting_for, signature):
                return False
            with (folder / f"{number}.raw").open("rb") as file:
                for storage in held.storages:
                    content = torch.empty(storage.nbytes(), dtype=torch.uint8)
                    if file.readinto(memory_of(content)) != len(content):
                        return False
                    bytes_of(storage).copy_(content)
            self._settle(flight, held)
        return True

    def _launch(
        self, batch: Batch, skipped: Container[str] = (), outline: Any = None
    ) -> PausedForward:
        flight = PausedForward(
            partial(self.model.forward, batch, to_head=self._to_head), skipped, outline
        )
        self._flights.append(flight)
        flight.resume()
        return flight

    def _settle(self, flight: PausedForward, held: Held | None = None) -> None:
        if flight.dead:
            flight.last_output = None
            self._parking.release(flight)
        else:
            self._parking.park(flight, held or find_held(flight, self._shared))

    def _restored(self) -> Iterator[PausedForward]:
        for flight, following in pairwise([*self._flights, None]):
            assert flight is not None
            self._parking.restore(flight)
            if following is not None and not self.model.device.is_host:
                self._parking.fetch(following)
            yield flight
