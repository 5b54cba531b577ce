"""How a run tells its caller where it is."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Step:
    """What starts now. Within the pass, `done` of `total` bytes of weights lie before it."""

    name: str
    done: int = 0
    total: int = 0
    tokens: int = 0
    """Within the pass: the tokens of text that go through all `total` bytes."""


Progress = Callable[[Step], None]


def silent(step: Step) -> None:
    """The default for callers of the API."""
