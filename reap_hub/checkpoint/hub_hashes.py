"""The hashes by which the Hub knows a file: SHA-256 for LFS, Xet's own, or git's."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.hf_api import RepoFile

from reap_hub.errors import ReapHubError


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def xet_hash(path: Path) -> str:
    import hf_xet  # type: ignore[import-untyped]

    return str(hf_xet.hash_files([str(path)])[0].hash)


@contextmanager
def checking(
    listed: RepoFile, mismatch: ReapHubError
) -> Iterator[Callable[[bytes | bytearray | memoryview], object]]:
    """Gives a function that takes the file's bytes in order. Raises `mismatch` at the end."""
    if listed.xet_hash and not listed.lfs:
        with tempfile.NamedTemporaryFile() as copy:  # hf_xet hashes only files.
            yield copy.write
            copy.flush()
            same = xet_hash(Path(copy.name)) == listed.xet_hash
    else:
        expected = listed.lfs.sha256 if listed.lfs else listed.blob_id
        digest = hashlib.sha1() if len(expected) == 40 else hashlib.sha256()
        digest.update(b"" if listed.lfs else b"blob %d\0" % listed.size)
        yield digest.update
        same = digest.hexdigest() == expected
    if not same:
        raise mismatch
