"""Saved activations, from which a run on the same machine goes on."""

import json
import shutil
import time
from collections.abc import Callable, Container
from pathlib import Path

from reap_hub.publishing import disk
from reap_hub.streaming.runner import LayerwiseRunner

SAVE_FACTOR = 20
"""A save waits for this many times the duration of the last, so saving costs about 5% at most."""
MIN_SECONDS = 10.0
GUESSED_BYTES_PER_SECOND = 500e6
_STATE_FILE = "state.json"


class Snapshots:
    def __init__(self, folder: Path, key: str, num_bytes: int) -> None:
        """`key` covers all that the activations depend on, and `num_bytes` estimates them."""
        self._folder, self._key, self._num_bytes = folder, key, num_bytes
        self._note_save(num_bytes / GUESSED_BYTES_PER_SECOND)

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._next_save

    def saved(self) -> tuple[int, list[str]] | None:
        """The number of finished groups and the lanes' names, if a snapshot has the key."""
        file = self._folder / _STATE_FILE
        state = json.loads(file.read_text()) if file.exists() else {}
        return (state["finished"], state["lanes"]) if state.get("key") == self._key else None

    def save(
        self, finished: int, lanes: dict[str, LayerwiseRunner], prepare: Callable[[], None]
    ) -> None:
        """The last snapshot stays until this one is whole. Without room for both, none is made."""
        started = time.monotonic()
        self._folder.mkdir(parents=True, exist_ok=True)
        if shutil.disk_usage(self._folder).free > 2 * self._num_bytes:
            prepare()
            shutil.rmtree(self._folder / str(finished), ignore_errors=True)
            for name, lane in lanes.items():
                (folder := self._folder / str(finished) / name).mkdir(parents=True)
                for path in lane.save(folder):
                    disk.sync(path)
            state = {"key": self._key, "finished": finished, "lanes": list(lanes)}
            file = self._folder / _STATE_FILE
            disk.move(disk.write_draft(file, json.dumps(state).encode()), file)
            for path in self._folder.iterdir():
                if path.is_dir() and path.name != str(finished):
                    shutil.rmtree(path)
        self._note_save(time.monotonic() - started)

    def restore(
        self, finished: int, lanes: dict[str, LayerwiseRunner], skipped: Container[str]
    ) -> bool:
        folder = self._folder / str(finished)
        return all(lane.resume(folder / name, skipped) for name, lane in lanes.items())

    def forget(self) -> None:
        shutil.rmtree(self._folder, ignore_errors=True)

    def _note_save(self, seconds: float) -> None:
        self._next_save = time.monotonic() + max(MIN_SECONDS, SAVE_FACTOR * seconds)
