"""Which of a paused batch's tensors are its own, and so may be emptied while it waits."""

from torch import Size, UntypedStorage


class Ownership:
    """The evidence of one pause. A mask or a rotary table may come from a cache that all share.

    A variable is a batch's own if two batches of one shape hold different storages in it. Where
    that has not been seen, a storage is left in place, which costs memory and nothing else.
    """

    def __init__(self) -> None:
        self._own: set[str] = set()
        self._shared: set[str] = set()
        self._shape: Size | None = None
        self._previous: dict[str, UntypedStorage] = {}

    def add(self, shape: Size, storages: dict[str, UntypedStorage]) -> None:
        """Batches of one shape follow each other, so even a cache of one entry shows."""
        for path in storages.keys() & self._previous.keys():
            if storages[path] is self._previous[path]:
                self._shared.add(path)
            elif shape == self._shape:
                self._own.add(path)
        self._shape, self._previous = shape, storages

    def is_own(self, path: str) -> bool:
        return path in self._own and path not in self._shared
