"""Upload in the background, and hold the writer back when the disk has its share."""

import threading
from collections.abc import Callable, Iterable, Sized

from reap_hub.publishing.branch import PendingFile
from reap_hub.retry import Stopped

MAX_FILES_PER_COMMIT = 64


class UploadQueue:
    """Files are committed in the order they came, and then deleted."""

    def __init__(self, commit: Callable[[list[PendingFile]], None]) -> None:
        self._commit = commit
        self._files: list[PendingFile] = []
        self._largest = 0
        self._failure: BaseException | None = None
        self._closed = False
        self._changed = threading.Condition()
        # A daemon, so that Ctrl-C does not wait for a shard to finish uploading.
        self._thread = threading.Thread(target=self._work, name="reap-hub upload", daemon=True)
        self._thread.start()

    def put(self, files: Iterable[PendingFile]) -> None:
        with self._changed:
            self.raise_failure()
            for file in files:
                self._files.append(file)
                self._largest = max(self._largest, file.size)
            self._changed.notify_all()

    def wait_for_room(self, being_written: Sized) -> None:
        """Until one more file as large as any so far leaves the disk under three such files."""
        self._wait(
            lambda: sum(f.size for f in self._files) < (2 - len(being_written)) * self._largest
        )

    def drain(self) -> None:
        self._wait(lambda: False)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._failure = self._failure or Stopped("The upload was stopped.")
            self._changed.notify_all()
        self._thread.join(timeout=1)

    def _wait(self, enough: Callable[[], bool]) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._failure or not self._files or enough())
            self.raise_failure()

    def _work(self) -> None:
        try:
            while batch := self._next_batch():
                self._commit(list({file.name: file for file in batch}.values()))
                for file in batch:
                    file.path.unlink()
                with self._changed:
                    del self._files[: len(batch)]
                    self._changed.notify_all()
        except BaseException as error:
            with self._changed:
                self._failure = error
                self._changed.notify_all()

    def _next_batch(self) -> list[PendingFile]:
        with self._changed:
            self._changed.wait_for(lambda: self._files or self._closed)
            return [] if self._closed else self._files[:MAX_FILES_PER_COMMIT]
