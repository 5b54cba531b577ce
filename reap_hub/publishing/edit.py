"""Replace a few small files of a finished model, on top of the state they were read from."""

from collections.abc import Mapping
from pathlib import Path

from huggingface_hub import CommitOperationAdd

from reap_hub.checkpoint.hub_source import open_source
from reap_hub.checkpoint.source import FolderSource
from reap_hub.errors import OptionError, TargetError
from reap_hub.paths import user_path
from reap_hub.publishing import disk
from reap_hub.publishing.destination import Publication
from reap_hub.publishing.repo import MAIN, HubRepo, pull_request_ref
from reap_hub.publishing.swap import STAGING_FOLDER


class ModelEdit:
    """A folder, a repo's main or a pull request. Read from `source`, then call `replace`."""

    def __init__(self, location: str | Path, pull_request: int | None = None) -> None:
        self._pull_request = pull_request
        self._ref = None if pull_request is None else pull_request_ref(pull_request)
        if self._ref and user_path(location).is_dir():
            raise OptionError(f"--pr is for Hub repos, but {location} is a folder.")
        self.source = open_source(location, self._ref)

    def replace(self, files: Mapping[str, bytes], *, title: str) -> Publication:
        if isinstance(self.source, FolderSource):
            return _replace_in_folder(self.source, files)
        assert self.source.commit is not None
        repo = HubRepo(self.source.name)
        commit = repo.commit(
            [CommitOperationAdd(name, content) for name, content in files.items()],
            ref=self._ref or MAIN,
            parent=self.source.commit,
            title=title,
        )
        return Publication(repo.url(self._pull_request), commit, self._pull_request)


def _replace_in_folder(source: FolderSource, files: Mapping[str, bytes]) -> Publication:
    folder = source.folder
    with disk.locked(folder / STAGING_FOLDER, source.name), disk.writing_to(folder):
        if FolderSource(folder).identity != source.identity:
            raise TargetError(f"{source.name} changed while it was read. Run again.")
        drafts: dict[str, Path] = {}
        try:
            # All are written before any is replaced, so a full disk changes nothing.
            for name, content in files.items():
                drafts[name] = disk.write_draft(disk.place(folder, name), content)
            for name, draft in drafts.items():
                disk.move(draft, folder / name)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
    return Publication(str(folder))
