"""Hub datasets. `datasets` says which files make up a split, and those are read by byte range."""

import io
import posixpath
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import IO, Any

import datasets
from huggingface_hub import HfApi, HfFileSystem, RepoFile

from reap_hub import hub_errors, retry
from reap_hub.data.formats import DataFile
from reap_hub.data.scan import DataSource
from reap_hub.data.spec import HubDataset
from reap_hub.errors import DataError, NetworkError

_BLOCK_BYTES = 2**20
"""The read-ahead. The client's default would fetch five times as much at each place sampled."""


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
    """Holds one block of the file in memory, and nothing on disk."""
    doing = f"reading {path} of the dataset {dataset.name}"

    def patiently(request: Callable[[], Any]) -> Any:
        with hub_errors.explained(DataError, dataset.repo, doing):
            return retry.call(request, doing)

    def fetch(start: int, end: int) -> bytes:
        block: bytes = patiently(partial(fetch_once, start, end))
        if len(block) != end - start:
            raise NetworkError(
                f"Asked for {end - start} bytes of {path} in {dataset.name}, the Hub sent "
                f"{len(block)}. Check that HF_ENDPOINT and any proxy serve ranges."
            )
        return block

    url = f"datasets/{dataset.repo}@{dataset.revision}/{path}"
    file = patiently(lambda: HfFileSystem().open(url, block_size=_BLOCK_BYTES, size=size))
    # The client gives up on a range within half a minute, too soon for a long job.
    fetch_once, file.cache.fetcher = file.cache.fetcher, fetch
    return io.BufferedReader(file)
