"""Paths as users give them, and their names as others may see them."""

import os
from pathlib import Path

from reap_hub.errors import OptionError


def user_path(path: str | Path) -> Path:
    """With `~` expanded. An empty path would mean the current folder, and is refused."""
    if not str(path).strip():
        raise OptionError("A path is empty, perhaps from an unset variable. Name a file or folder.")
    return Path(os.path.expanduser(path))  # noqa: PTH111  Path raises on an unknown user.


def printable(name: str) -> str:
    """A file name as text. Bytes that are not UTF-8 are spelt out, as in `caf\\xe9`."""
    return os.fsencode(name).decode(errors="backslashreplace")


def lies_in(path: Path, folder: Path) -> bool:
    """By identity, since one folder can have several names, or ignore letter case."""
    return folder.exists() and any(
        place.exists() and place.samefile(folder) for place in (path, *path.parents)
    )
