"""Opening a repo also opens every commit of its branches, tags and pull requests."""

from collections.abc import Container

from reap_hub.checkpoint.model_files import has_known_name
from reap_hub.errors import TargetError
from reap_hub.publishing.repo import STAGING_PREFIX, Commit, HubRepo, Tree, pull_request_ref
from reap_hub.report.report import CARD_FILE, RUN_FILES


def refuse_foreign_history(
    repo: HubRepo, publishing: Container[str], reviewed: int | None = None
) -> None:
    """Refuse to open a repo whose past holds a file that reap-hub did not write as a model's.

    `publishing` names the files that go out now. What a reviewer did to those in the pull request
    `reviewed` is meant to be seen.
    """
    trees: dict[str, Tree] = {}
    own: set[tuple[str, str]] = set()
    places: dict[tuple[str, str], tuple[str, str]] = {}
    for ref in repo.refs():
        history, in_review = repo.history(ref)[::-1], False
        before: dict[str, str] = {}
        for commit, following in zip(history, [*history[1:], None], strict=True):
            # Staging only adds files, so the last of its many commits shows them all.
            if STAGING_PREFIX in ref and commit.marks and following and following.marks:
                continue
            tree = trees[commit.id] = trees.get(commit.id) or repo.tree(commit.id)
            blobs = {name: file.blob_id for name, file in tree.items()}
            for name, blob in blobs.items() - before.items():
                places.setdefault((name, blob), (ref, commit.id))
                if _is_own(commit, name, publishing) or (in_review and name in publishing):
                    own.add((name, blob))
            before = blobs
            in_review |= "Base" in commit.marks and ref == pull_request_ref(reviewed or 0)
    for (name, blob), (ref, commit_id) in places.items():
        if (name, blob) not in own and not (name == CARD_FILE and repo.has_blank_card(commit_id)):
            raise TargetError(
                f"Making {repo.id} public would also open its history, and {name} in commit "
                f"{commit_id[:10]} of {ref} is not a model's file that reap-hub wrote. "
                "Push to a new repo, or leave out --public."
            )


def _is_own(commit: Commit, name: str, publishing: Container[str]) -> bool:
    """A commit that is not marked as screened may hold whatever lay in a source's folder."""
    if "Screened" in commit.marks:
        return True
    known = has_known_name(name) or name in RUN_FILES or name.startswith(".reap/")
    return bool(commit.marks) and (known or name in publishing)
