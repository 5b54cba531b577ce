"""Hub datasets. `datasets` says which files make up a split, and those are read by byte range."""

import io
import posixpath
import tempfile
from dataclasses import replace
from functools import partial
from typing import IO, Any

import datasets
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import (
    HfHubHTTPError,
)

from reap_hub import hub_errors, retry
from reap_hub.checkpoint.ranges import open_range
from reap_hub.data.scan import DataFile, DataSource
from reap_hub.data.spec import HubDataset
from reap_hub.errors import DataError, NetworkError

_BLOCK_BYTES = 2**20


def hub_source(dataset: HubDataset) -> DataSource:
    doing = f"reading the dataset {dataset.name}"
    with hub_errors.explained(DataError, dataset.repo, doing, dataset.revision):
        info = retry.call(
            lambda: HfApi().dataset_info(dataset.repo, revision=dataset.revision), doing
        )
        if info.gated:
            retry.call(lambda: HfApi().auth_check(info.id, repo_type="dataset"), doing)
        # The Hub answers for a renamed dataset with its present id.
        pinned = replace(dataset, repo=info.id, revision=info.sha)
        splits = retry.call(lambda: _splits(pinned), doing)
        pinned = replace(pinned, split=_choose_split(dataset, list(splits)))
        paths = splits[str(pinned.split)]
        sizes = retry.call(lambda: _sizes(pinned, paths), doing)
    files = (
        DataFile(path, sizes[path], partial(_open, pinned, path, sizes[path])) for path in paths
    )
    return DataSource(pinned, pinned.revision, tuple(files), private=bool(info.private))


def is_public(repo_id: str) -> bool:
    """Whether the Hub confirms that anyone can see this dataset."""
    try:
        return not retry.call(
            lambda: HfApi().dataset_info(repo_id), f"looking up {repo_id}"
        ).private
    except (HfHubHTTPError, NetworkError):
        return False


def _splits(dataset: HubDataset) -> dict[str, list[str]]:
    """The paths in each split. Given a commit, the client does not ask the dataset viewer."""
    root = f"hf://datasets/{dataset.repo}"
    # The download counter is on another host, and the builder leaves lock files in its cache.
    counting, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = (
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS,
        False,
    )
    try:
        with tempfile.TemporaryDirectory() as cache:
            builder = datasets.load_dataset_builder(
                root,
                dataset.subset,
                revision=dataset.revision,
                cache_dir=cache,
                download_config=datasets.DownloadConfig(cache_dir=cache),
            )
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counting
    prefix = f"{root}@{dataset.revision}/"
    splits = {str(split): list(urls) for split, urls in builder.config.data_files.items()}
    if not all(url.startswith(prefix) for urls in splits.values() for url in urls):
        raise DataError(f"{dataset.name} names files outside its repo. Name their own dataset.")
    return {split: [url.removeprefix(prefix) for url in urls] for split, urls in splits.items()}


def _choose_split(dataset: HubDataset, splits: list[str]) -> str:
    split = dataset.split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise DataError(
            f"{dataset.repo} has no split '{split}', only {', '.join(splits)}. "
            f"Name one, as in '{replace(dataset, split=splits[0]).name}'."
        )
    return split


def _sizes(dataset: HubDataset, paths: list[str]) -> dict[str, int]:
    folder = posixpath.commonpath([posixpath.dirname(path) for path in paths])
    entries = HfApi().list_repo_tree(
        dataset.repo,
        folder or None,
        recursive=any(posixpath.dirname(path) != folder for path in paths),
        revision=dataset.revision,
        repo_type="dataset",
    )
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def _open(dataset: HubDataset, path: str, size: int) -> IO[bytes]:
    return io.BufferedReader(_RemoteFile(dataset, path, size))


class _RemoteFile(io.RawIOBase):
    """Holds one block of a file in memory, and nothing on disk."""

    def __init__(self, dataset: HubDataset, path: str, size: int) -> None:
        self._dataset, self._path, self._size = dataset, path, size
        self._position, self._block_start, self._block = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._block_start < len(self._block):
            end = min(self._position + max(len(buffer), _BLOCK_BYTES), self._size)
            doing = f"reading {self._path} of the dataset {self._dataset.name}"
            with hub_errors.explained(DataError, self._dataset.repo, doing):
                self._block = retry.call(lambda: self._fetch(self._position, end), doing)
            self._block_start = self._position
        start = self._position - self._block_start
        data = self._block[start : start + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def _fetch(self, start: int, end: int) -> bytes:
        dataset = self._dataset
        url = hf_hub_url(dataset.repo, self._path, repo_type="dataset", revision=dataset.revision)
        name = f"{self._path} in {dataset.name}"
        with open_range(url, start, end, size=self._size, name=name) as response:
            if len(data := response.read()) != end - start:
                raise NetworkError(f"The Hub sent another length of {name} than was asked for.")
        return data
