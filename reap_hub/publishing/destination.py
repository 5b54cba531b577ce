"""What a folder and a Hub repo have in common as the place a model goes to."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

SOURCE_NOTE = ".reap/source"

logger = logging.getLogger("reap_hub")


@dataclass(frozen=True)
class Publication:
    location: str
    """The folder, or the URL of the repo or the pull request."""
    commit: str | None = None
    pull_request: int | None = None


class Destination(ABC):
    """Files are staged one by one, and none shows at the destination until `publish`.

    What is staged outlives the process: a later run with the same key finds it again.
    """

    name: str
    """A Hub id, or a folder's base name. Safe to publish."""

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[None]:
        """Check that publishing will be allowed, lock out other runs, and stage under `key`.

        `key` is a hex digest of all that decides the files' content. Until the context ends
        without an error, a later run with that key may publish again. So a job with several
        destinations resumes after a failure between two of them.
        """

    @property
    @abstractmethod
    def staged(self) -> Mapping[str, int]:
        """The size of each file that is safely staged, by this run or an earlier one."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """A small file that was added, by this run or an earlier one."""

    @abstractmethod
    def download(self, names: list[str]) -> AbstractContextManager[Path]:
        """A local folder that holds these staged files, for as long as the context lasts."""

    @abstractmethod
    def reserve(self, name: str) -> Path:
        """The local path at which to write a large file. Waits until the disk has room for it."""

    @abstractmethod
    def add(self, name: str, sha256: str) -> None:
        """Stage the finished file at its reserved path, perhaps in the background."""

    @abstractmethod
    def add_bytes(self, name: str, content: bytes) -> None:
        """Stage or replace a small file, no later than the next `add` or `flush` takes effect."""

    @abstractmethod
    def flush(self) -> None:
        """Wait until all that was added is staged."""

    @abstractmethod
    def publish(
        self, sizes: Mapping[str, int], *, title: str, description: str, passed: bool | None = None
    ) -> Publication:
        """Check the sizes and hashes of these staged files, and make them the whole model.

        Staged files that `sizes` does not name are not published. `passed` is the quality gate's
        answer, which a pull request keeps.
        """

    @abstractmethod
    def clean_up(self, key: str) -> None:
        """Remove the staging of a model that is published. The end of `open` does it too."""

    @abstractmethod
    def discard(self) -> None:
        """Count nothing as staged that is so far."""

    def require_source(self, fingerprint: str | None) -> None:
        """Discard what was staged from other weights. A folder's key does not cover its bytes."""
        if fingerprint is None:
            return
        if SOURCE_NOTE in self.staged and self.read(SOURCE_NOTE) != fingerprint.encode():
            logger.warning("The source has changed since %s was begun. Starting anew.", self.name)
            self.discard()
        self.add_bytes(SOURCE_NOTE, fingerprint.encode())
