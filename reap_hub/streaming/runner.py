"""All batches of one kind of text, moving through one model a layer at a time."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch

from reap_hub.architecture.expert_list import Observe
from reap_hub.architecture.meta_model import HEAD, INPUTS
from reap_hub.checkpoint.memory import memory_of
from reap_hub.errors import ModelError
from reap_hub.streaming.batches import Batch
from reap_hub.streaming.frame_tensors import bytes_of, frame_tensors
from reap_hub.streaming.model import StreamedModel
from reap_hub.streaming.offloader import ActivationOffloader
from reap_hub.streaming.ownership import Ownership
from reap_hub.streaming.paused_forward import LayerHook, PausedForward


class LayerwiseRunner:
    def __init__(
        self,
        model: StreamedModel,
        batches: Sequence[Batch],
        offloader: ActivationOffloader,
        through: str,
    ) -> None:
        """`through` is the last kind of part that the batches pass: layer, mtp or head."""
        self.model, self.batches, self._offloader, self._through = (
            model,
            batches,
            offloader,
            through,
        )
        self._forwards: list[PausedForward] = []
        self.waiting_for: str | None = INPUTS
        """The part that the batches need next. None after the end."""
        self.last_part: str | None = None

    def waits_for(self, part: str | None) -> bool:
        return part is not None and part == self.waiting_for

    def passes(self, part: str | None) -> bool:
        return bool(part) and self.model.meta_model.parts[str(part)].kind in (
            "layer",
            self._through,
        )

    def with_first_batch(self) -> "LayerwiseRunner":
        return LayerwiseRunner(self.model, self.batches[:1], self._offloader, self._through)

    def start(self) -> None:
        """Run up to the first layer."""
        self.close()
        ownership = self._first_evidence()
        for batch in self.batches:
            self._offload(self._launch(batch), batch, ownership)
        self.waiting_for = self._forwards[0].waiting_for

    def advance(
        self,
        observer: Callable[[Batch], Observe | None] | None = None,
        hooks: Callable[[int], LayerHook | None] | None = None,
    ) -> None:
        """Run every batch through the layer that it waits for, which must be loaded."""
        if (part := self.waiting_for) in (INPUTS, HEAD):
            return  # Those stay loaded, for `start` and `outputs`.
        ownership = Ownership()
        for number, (paused, batch) in enumerate(zip(self._restored(), self.batches, strict=True)):
            paused.resume(observer(batch) if observer else None, hooks(number) if hooks else None)
            self._offload(paused, batch, ownership)
        self.waiting_for, self.last_part = self._forwards[0].waiting_for, part
        if not torch.cat([paused.checksum for paused in self._forwards]).isfinite().all():
            raise ModelError(
                f"The activations are NaN or infinite after {part}. Its weights are damaged, or "
                f"overflow {self.model.meta_model.dtype}. Use another revision of the source."
            )

    def trial_forward(self, hooks: Mapping[int, LayerHook | None]) -> None:
        """Run these batches through the layer that they wait for, and leave them waiting for it."""
        for number, hook in hooks.items():
            self._offloader.restore(paused := self._forwards[number])
            paused.resume(hook=hook, trial=True)
            self._offload(paused, self.batches[number], Ownership())

    def can_run(self) -> bool:
        """Try the awaited layer on one batch. Some configs do not fit transformers' MTP layers."""
        try:
            self.trial_forward({0: None})
        except (LookupError, TypeError, AttributeError):
            return False
        return True

    def checksum(self) -> list[float]:
        """Of the first batch after the last layer."""
        return self._forwards[0].checksum.tolist()

    def outputs(self) -> Iterator[Any]:
        """End each forward pass, and give its backbone's output."""
        for paused in self._restored():
            yield paused.resume()
            self._offloader.release(paused)

    def close(self) -> None:
        """A paused greenlet is in a cycle that the garbage collector cannot see through."""
        self.waiting_for = None
        while self._forwards:
            self._end(self._forwards.pop())

    def save(self, folder: Path) -> Iterator[Path]:
        """Write what each paused batch holds, and give each file's path."""
        for number, paused in enumerate(self._restored()):
            held = frame_tensors(paused)
            state, raw = folder / f"{number}.pt", folder / f"{number}.raw"
            torch.save((paused.waiting_for, paused.outline, held.signature), state)
            with raw.open("wb") as file:
                for storage in held.storages.values():
                    file.write(memory_of(bytes_of(storage).cpu()))
            self._offload(paused, self.batches[number], Ownership())
            yield from (state, raw)

    def resume(self, folder: Path, finished: Container[str]) -> bool:
        """Start from saved batches. False if the model's state cannot be rebuilt.

        The forward runs again with the finished layers left out, and what it then holds is
        overwritten.
        """
        for number, batch in enumerate(self.batches):
            try:
                waiting_for, outline, signature = torch.load(folder / f"{number}.pt")
                if number == 0:
                    ownership = self._first_evidence(finished, outline)
                paused = self._launch(batch, finished, outline)
            except (OSError, RuntimeError, LookupError, TypeError, ValueError, AttributeError):
                return False  # The forward relied on something that a skipped layer leaves behind.
            held = frame_tensors(paused)
            if (paused.waiting_for, held.signature) != (waiting_for, signature):
                return False
            with (folder / f"{number}.raw").open("rb") as file:
                for storage in held.storages.values():
                    content = torch.empty(storage.nbytes(), dtype=torch.uint8)
                    if file.readinto(memory_of(content)) != len(content):
                        return False
                    bytes_of(storage).copy_(content)
            self._offload(paused, batch, ownership)
        self.waiting_for = self._forwards[0].waiting_for
        return True

    def _launch(
        self, batch: Batch, skipped: Container[str] = (), outline: Any = None
    ) -> PausedForward:
        paused = PausedForward(partial(self.model.forward, batch, self._through), skipped, outline)
        self._forwards.append(paused)
        paused.resume()
        return paused

    def _first_evidence(self, skipped: Container[str] = (), outline: Any = None) -> Ownership:
        """From a copy of the first batch, which may be the only one of its shape."""
        ownership, batch = Ownership(), self.batches[0]
        twin = self._launch(batch, skipped, outline)
        ownership.add(batch.tokens.shape, frame_tensors(twin).storages)
        self._end(self._forwards.pop())
        return ownership

    def _end(self, paused: PausedForward) -> None:
        self._offloader.release(paused)
        paused.throw()

    def _offload(self, paused: PausedForward, batch: Batch, ownership: Ownership) -> None:
        if paused.dead:
            paused.last_output = None
            self._offloader.release(paused)
            return
        held = frame_tensors(paused)
        ownership.add(batch.tokens.shape, held.storages)
        self._offloader.offload(paused, held, ownership)

    def _restored(self) -> Iterator[PausedForward]:
        for paused, following in pairwise([*self._forwards, None]):
            assert paused is not None
            self._offloader.restore(paused)
            if following is not None and not self.model.device.is_host:
                self._offloader.fetch(following)
            yield paused
