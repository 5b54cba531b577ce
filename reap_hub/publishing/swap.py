"""Exchange a folder's content for staged files, so that any later run can finish the exchange."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from reap_hub.publishing import disk
from reap_hub.record import Record

STAGING_FOLDER = ".reap-staging"
KEYSTONE = "config.json"
"""Nothing loads without it, so it is the first file to leave a folder and the last to arrive."""
_JOURNAL = Path(STAGING_FOLDER, "swap.json")


class Swap(Record):
    """It is written down before any file moves."""

    key: str
    arriving: tuple[str, ...]
    leaving: tuple[str, ...]
    attic: str
    """Where the old entries wait until the new model is whole."""

    @classmethod
    def begin(cls, folder: Path, key: str, arriving: Iterable[str], leaving: Iterable[str]) -> Self:
        swap = cls(
            key=key,
            arriving=_keystone_first(arriving)[::-1],
            leaving=_keystone_first(leaving),
            attic=f"old-{uuid.uuid4().hex}",
        )
        swap._note(folder)
        return swap

    @classmethod
    def under_way(cls, folder: Path) -> Self | None:
        journal = folder / _JOURNAL
        return cls.model_validate_json(journal.read_bytes()) if journal.exists() else None

    def carry_out(self, folder: Path) -> None:
        """Safe to repeat from any point."""
        attic, files = folder / STAGING_FOLDER / self.attic, staged_files(folder, self.key)
        for name in self.leaving:
            if os.path.lexists(folder / name) and not os.path.lexists(attic / name):
                disk.move(folder / name, attic / name)
        self.model_copy(update={"leaving": ()})._note(folder)
        for name in self.arriving:
            if (files / name).exists():
                disk.move(files / name, folder / name)

    def clean_up(self, folder: Path) -> None:
        """What lets a later run finish this one goes last."""
        folders = [path for path in (folder / STAGING_FOLDER).iterdir() if path.is_dir()]
        for path in sorted(folders, key=lambda path: path.name == self.key):
            shutil.rmtree(path)
        (folder / _JOURNAL).unlink()

    def _note(self, folder: Path) -> None:
        journal = folder / _JOURNAL
        disk.write(journal, self.model_dump_json().encode())


def staged_files(folder: Path, key: str) -> Path:
    return folder / STAGING_FOLDER / key / "files"


def _keystone_first(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: name != KEYSTONE))
