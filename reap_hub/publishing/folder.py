"""A local folder as the destination. Files are staged in a hidden folder inside it."""

import hashlib
import os
import shutil
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from reap_hub.checkpoint.hub_hashes import sha256_of
from reap_hub.checkpoint.hub_source import local_home
from reap_hub.checkpoint.source import FolderSource, Source
from reap_hub.errors import TargetError
from reap_hub.paths import lies_in, printable, user_path
from reap_hub.publishing import disk
from reap_hub.publishing.destination import Destination, Publication
from reap_hub.publishing.manifest import (
    Manifest,
    StagedFile,
    check_sizes,
    damaged,
    dump_manifest,
    load_manifest,
)
from reap_hub.publishing.overwrite import holds_weights, old_model, refuse_to_replace
from reap_hub.publishing.swap import STAGING_FOLDER, Swap, staged_files
from reap_hub.report.report import CHART_FILE, RUN_FILES


class FolderDestination(Destination):
    def __init__(
        self,
        folder: str | Path,
        *,
        sources: Sequence[Source],
        overwrite: bool,
        copied: Mapping[str, int] | None = None,
        inputs: Sequence[Path] = (),
    ) -> None:
        """`copied` has the sizes of a source's files that will come along. `inputs` must stay."""
        self.folder = Path(os.path.realpath(user_path(folder)))
        self.name = printable(self.folder.name)
        self._sources, self._overwrite = sources, overwrite
        self._copied, self._inputs = copied or {}, inputs
        self._staging = self.folder / STAGING_FOLDER
        self._partial = self._staging / "partial"
        self._manifest: Manifest = {}
        self._live: tuple[str, ...] = ()
        self._hashed_at: dict[str, int] = {}
        self._adding = threading.Lock()

    @contextmanager
    def open(self, key: str) -> Iterator[None]:
        self._key = key
        self._published = False
        self._files = staged_files(self.folder, key)
        self._manifest_file = self._staging / key / "manifest.json"
        with disk.writing_to(self.folder):
            self._refuse_dangerous_folder()
            is_new = not self.folder.exists()
        try:
            with disk.locked(self._staging, self.name), disk.reporting_full_disk(self.folder):
                with disk.writing_to(self.folder):
                    self._recover()
                    self._leaving([*self._copied, *RUN_FILES], self._has_size)
                    self._load()
                try:
                    yield
                    if self._published:
                        self.clean_up(key)
                finally:
                    shutil.rmtree(self._partial, ignore_errors=True)
        finally:
            if is_new:
                with suppress(OSError):
                    self.folder.rmdir()

    @property
    def staged(self) -> Mapping[str, int]:
        return {name: file.size for name, file in self._manifest.items()}

    def read(self, name: str) -> bytes:
        self._check_hashes([name])
        return self._path(name).read_bytes()

    @contextmanager
    def download(self, names: list[str]) -> Iterator[Path]:
        yield self.folder if self._live else self._files

    def reserve(self, name: str) -> Path:
        with disk.writing_to(self.folder):
            return disk.place(self._partial, name)

    def add(self, name: str, sha256: str) -> None:
        with disk.writing_to(self.folder):
            path = self._partial / name
            file = StagedFile(size=path.stat().st_size, sha256=sha256)
            disk.sync(path)
            with self._adding:
                if self._manifest.get(name, file) != file:
                    self._unstage([name])
                self._hashed_at[name] = path.stat().st_mtime_ns
                disk.move(path, self._files / name)
                self._save(self._manifest | {name: file})

    def add_bytes(self, name: str, content: bytes) -> None:
        with disk.writing_to(self.folder):
            self.reserve(name).write_bytes(content)
        self.add(name, hashlib.sha256(content).hexdigest())

    def flush(self) -> None:
        """Files are staged as they are added."""

    def clean_up(self, key: str) -> None:
        with disk.writing_to(self.folder):
            if (swap := Swap.under_way(self.folder)) and swap.key == key:
                swap.clean_up(self.folder)
        with suppress(TargetError), disk.locked(self._staging, self.name):
            pass  # Unless this run holds it, that removes a killed run's lock.

    def discard(self) -> None:
        with disk.writing_to(self.folder):
            self._live = ()
            self._leaving([*self._copied, *RUN_FILES], self._has_size)
            self._save({})

    def publish(
        self, sizes: Mapping[str, int], *, title: str, description: str, passed: bool | None = None
    ) -> Publication:
        with disk.writing_to(self.folder):
            check_sizes(self._manifest, sizes)
            self._check_hashes(list(sizes))
            swap = Swap.begin(self.folder, self._key, sizes, self._leaving(sizes, self._has_hash))
            swap.carry_out(self.folder)
        self._published = True
        return Publication(str(self.folder))

    def _refuse_dangerous_folder(self) -> None:
        if self.folder.exists() and not self.folder.is_dir():
            raise TargetError(f"{self.folder} is a file. Give a folder for the model.")
        for source in self._sources:
            self._refuse_source(source)

    def _refuse_source(self, source: Source) -> None:
        if isinstance(source, FolderSource):
            home = source.folder
            # A source's files may be links to somewhere else.
            parts = {home, *((home / name).resolve() for name in source.files)}
        else:
            home = local_home(source.name)
            parts = {home} if home.exists() else set()
        if lies_in(self.folder, home) or any(lies_in(part, self.folder) for part in parts):
            raise TargetError(
                f"{self.folder} is, holds or lies in the source {source.name}, "
                "which is never written to. Choose a folder apart from it."
            )

    def _leaving(self, arriving: Collection[str], is_same: Callable[[str], bool]) -> set[str]:
        """The files that make way. `is_same` tells whether one equals its successor."""
        if self._live:
            return set()
        entries = sorted(path.name for path in self.folder.iterdir())
        if not (entries := [e for e in entries if not e.startswith(".") and e != "lost+found"]):
            return set()
        if not self._overwrite:
            raise TargetError(
                f"{self.folder} is not empty: it holds {entries[0]}. Choose another folder, or "
                "pass --overwrite, which replaces a model there and leaves other files alone."
            )
        old = set()
        if any(entry.endswith((".safetensors", ".bin", CHART_FILE)) for entry in entries):
            old = old_model(
                FolderSource(self.folder).files, lambda n: (self.folder / n).read_bytes()
            )
        in_the_way = {name for name in arriving if os.path.lexists(self.folder / name)} - old
        refuse_to_replace(
            str(self.folder),
            (
                name
                for name in in_the_way
                if not (self.folder / name).is_file()
                or ((name in self._copied or not holds_weights(old)) and not is_same(name))
            ),
        )
        inputs = {path.resolve() for path in self._inputs}
        if needed := [name for name in sorted(old) if (self.folder / name).resolve() in inputs]:
            raise TargetError(
                f"--overwrite would replace {needed[0]} in {self.folder}, which this run reads. "
                "Copy it elsewhere and name the copy, or choose another folder."
            )
        return old | in_the_way

    def _has_size(self, name: str) -> bool:
        return (self.folder / name).stat().st_size == self._copied.get(name)

    def _has_hash(self, name: str) -> bool:
        return sha256_of(self.folder / name) == self._manifest[name].sha256

    def _load(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)
        saved = self._manifest_file.read_bytes() if self._manifest_file.exists() else b"{}"
        self._manifest = {
            name: file
            for name, file in load_manifest(saved).items()
            if self._path(name).is_file() and self._path(name).stat().st_size == file.size
        }

    def _save(self, manifest: Manifest) -> None:
        disk.write(self._manifest_file, dump_manifest(manifest))
        self._manifest = manifest

    def _unstage(self, names: list[str]) -> None:
        self._save({name: file for name, file in self._manifest.items() if name not in names})

    def _check_hashes(self, names: list[str]) -> None:
        def is_intact(name: str) -> bool:
            path = self._path(name)
            # What this run has hashed itself is read again only if it was touched since.
            return path.is_file() and (
                path.stat().st_mtime_ns == self._hashed_at.get(name)
                or sha256_of(path) == self._manifest[name].sha256
            )

        with ThreadPoolExecutor(4) as pool:
            verdicts = list(pool.map(is_intact, names))
        if broken := [name for name, intact in zip(names, verdicts, strict=True) if not intact]:
            self._unstage(broken)
            raise damaged(broken[0])

    def _recover(self) -> None:
        """Finish a publication that was cut off. If it was this job's, its files are `_live`."""
        self._live = ()
        if swap := Swap.under_way(self.folder):
            swap.carry_out(self.folder)
            if swap.key == self._key:
                self._live = swap.arriving
            else:
                swap.clean_up(self.folder)

    def _path(self, name: str) -> Path:
        """A published file counts as staged, and stays in its place unless it is staged anew."""
        staged = self._files / name
        return self.folder / name if name in self._live and not staged.exists() else staged
