"""Local files that survive a crash, and the lock that keeps two runs apart."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

from reap_hub.errors import ResourceError, TargetError

LOCK_FILE = "lock"


@contextmanager
def reporting_full_disk(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EFBIG:
            raise ResourceError(
                f"A file in {folder.name} passed the size limit of this process or file system. "
                "Raise 'ulimit -f', or lower --max-shard-size."
            ) from None
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise ResourceError(
            f"The disk filled up while writing to {folder.name}. "
            "Free some space, then run the same command again to resume."
        ) from None


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn the system's refusals into messages."""
    try:
        with reporting_full_disk(folder):
            yield
    except OSError as error:
        if error.errno is None:  # The Hub client's errors are OSErrors too.
            raise
        raise TargetError(
            f"Cannot write to {folder.name}: {error.strerror}. Check its path and permissions."
        ) from None


@contextmanager
def locked(folder: Path, target: str) -> Iterator[None]:
    """Create `folder` and hold it for this run. It is removed afterwards if it is empty."""
    lock = filelock.FileLock(folder / LOCK_FILE, blocking=False, thread_local=False)
    with writing_to(folder.parent):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise TargetError(
                f"Another run is writing to {target}. Wait for it, or choose another target."
            ) from None
    try:
        yield
    finally:
        with suppress(OSError):
            if [path.name for path in folder.iterdir()] == [LOCK_FILE]:
                (folder / LOCK_FILE).unlink()
        lock.release()
        with suppress(OSError):
            folder.rmdir()


def place(folder: Path, name: str) -> Path:
    """The path of a repo's file under `folder`, with its parents made."""
    if {"", ".", ".."} & set(name.split("/")) or "\\" in name:
        raise TargetError(f"The file name {name!r} leaves the model's folder. Rename it.")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def move(old: Path, new: Path) -> None:
    """Rename, so that a power cut cannot undo it once this returns."""
    new.parent.mkdir(parents=True, exist_ok=True)
    old.replace(new)
    with suppress(OSError):  # Not every file system can sync a folder.
        sync(new.parent)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write(path: Path, content: bytes) -> None:
    """The file is whole, or as it was."""
    move(write_draft(path, content), path)


def write_draft(path: Path, content: bytes) -> Path:
    """Write `content` to a hidden file beside `path`, ready to be moved there."""
    draft = path.with_name(f".{path.name}.draft")
    draft.write_bytes(content)
    sync(draft)
    return draft
