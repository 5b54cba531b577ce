"""Propose a staged model in a pull request, and publish exactly the commit that was reviewed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from huggingface_hub import DiscussionComment, DiscussionWithDetails

from reap_hub.errors import OptionError, QualityError, TargetError, explaining_os_errors
from reap_hub.publishing.destination import Publication
from reap_hub.publishing.history import refuse_foreign_history
from reap_hub.publishing.repo import (
    MAIN,
    Commit,
    HubRepo,
    Tree,
    differences,
    marks_of,
    operations_between,
    pull_request_ref,
    staging_branch,
    with_marks,
)
from reap_hub.report.report import CARD_FILE

FAILED_TITLE = "Failed the quality gate"


@dataclass(frozen=True)
class Proposal:
    key: str
    base: str
    """The commit of main that the model replaces."""
    staged: str
    """The commit that holds `tree`."""
    tree: Tree
    staying: Tree
    """The files of `base` that are no model's."""
    title: str
    description: str
    gated: str | None
    passed: bool | None

    @property
    def gate(self) -> dict[str, str]:
        return {"Gate": {True: "passed", False: "failed", None: "unmeasured"}[self.passed]}

    @property
    def marks(self) -> dict[str, str]:
        return {"Key": self.key, "Base": self.base} | ({"Gated": self.gated} if self.gated else {})


def propose(repo: HubRepo, proposal: Proposal) -> Publication | None:
    """Open the one pull request for this model. None if main is this model already."""
    wanted = {**proposal.staying, **proposal.tree}
    operations = operations_between(repo.tree(proposal.base), wanted, proposal.staged)
    if not operations:
        return None

    def find_or_open() -> int:
        if number := _find(repo, proposal):
            return number
        if repo.branches()[MAIN] != proposal.base:
            raise repo.moved(MAIN)
        opened = repo.api.create_commit(
            repo.id,
            operations,
            commit_message=proposal.title,
            commit_description=with_marks(proposal.description, proposal.marks | proposal.gate),
            parent_commit=proposal.base,
            create_pr=True,
        )
        if opened.pr_num is None:
            raise repo.moved(MAIN)
        return opened.pr_num

    number = repo.call(find_or_open, "opening a pull request on")
    commit = _update_files(repo, number, proposal)
    repo.call(lambda: _update_text(repo, number, proposal), "describing the pull request on")
    close_superseded(repo, f"#{number}", newest=number)
    return Publication(repo.url(number), commit, number)


def close_superseded(repo: HubRepo, successor: str, newest: int | None = None) -> None:
    """Close the other pull requests that `propose` opened, or with `newest` only older ones."""

    def close() -> None:
        for number, _ in _open_proposals(repo):
            if newest is None or number < newest:
                note = f"Superseded by {successor}."
                repo.api.change_discussion_status(repo.id, number, "closed", comment=note)

    repo.call(close, "closing superseded pull requests on")


@explaining_os_errors()
def publish_reviewed(
    repo_id: str, *, pull_request: int, commit: str, public: bool = False, skip_gate: bool = False
) -> Publication:
    """Put the files of `commit`, the head of a pull request from `push --review`, on main."""
    commit = commit.strip().lower()
    if not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        raise OptionError(f"--commit {commit} is not a commit. Give at least its first 7 digits.")
    repo = HubRepo(repo_id)
    info = repo.check_access(public=public)
    details = _details(repo, pull_request)
    history = repo.history(pull_request_ref(pull_request))
    proposed, main = _proposed(history), repo.history(MAIN)[0]
    if proposed is None:
        raise TargetError(
            f"Pull request {pull_request} of {repo.id} was not opened by 'reap-hub push --review'. "
            "Check --pr."
        )
    reviewed = next((earlier.id for earlier in history if earlier.id.startswith(commit)), None)
    head, published = history[0].id, main.id
    if reviewed is None:
        raise TargetError(
            f"{commit} is not a commit of pull request {pull_request}, whose head is {head}. "
            "Check --pr and --commit."
        )
    if public and info.private:
        added = repo.tree(reviewed).keys() - repo.tree(proposed.marks["Base"]).keys()
        refuse_foreign_history(repo, {*added, CARD_FILE}, pull_request)
    if main.marks.get("Reviewed") != reviewed:  # Otherwise, only the tidying up is left to do.
        if details.status != "open":
            raise TargetError(
                f"Pull request {pull_request} of {repo.id} is {details.status}. Only an open one "
                "is published: reopen it, or run 'reap-hub push --review' again."
            )
        if head != reviewed:
            changed = ", ".join(differences(repo.tree(reviewed), repo.tree(head))) or "no file"
            raise TargetError(
                f"Pull request {pull_request} has moved on from {commit} to {head}. "
                f"Changed: {changed}. Review that at {repo.url(pull_request)}, "
                f"then publish with --commit {head}."
            )
        if main.id != proposed.marks["Base"]:
            raise TargetError(
                f"Main of {repo.id} has moved to {main.id} since pull request {pull_request} was "
                "opened. To replace that, run 'reap-hub push --review --overwrite' again."
            )
        if _gate(details, proposed) == "failed" and not skip_gate:
            raise QualityError(
                f"The model in pull request {pull_request} of {repo.id} failed the quality gate. "
                "Prune less, or pass --skip-gate to publish it with its verdict on the card."
            )
        repo.gate(info, proposed.marks.get("Gated"))
        published = repo.commit(
            operations_between(repo.tree(main.id), repo.tree(head), head),
            ref=MAIN,
            parent=main.id,
            title=f"Publish the model reviewed in #{pull_request}",
            marks={"Reviewed": head},
        )

    def close() -> None:
        if _details(repo, pull_request).status == "open":
            note = f"Published as {published}."
            repo.api.change_discussion_status(repo.id, pull_request, "closed", comment=note)

    repo.call(close, "closing the pull request on")
    close_superseded(repo, f"#{pull_request}")
    repo.finish(proposed.marks["Key"], public=public)
    repo.delete_branch(staging_branch(proposed.marks["Key"]))
    return Publication(repo.url(), published)


def _details(repo: HubRepo, number: int) -> DiscussionWithDetails:
    if number < 1:
        raise OptionError(f"--pr {number} is no pull request. Their numbers start at 1.")
    details = repo.call(
        lambda: repo.api.get_discussion_details(repo.id, number),
        f"finding pull request {number} of",
    )
    if not details.is_pull_request:
        raise TargetError(f"#{number} of {repo.id} is a discussion, no pull request. Check --pr.")
    return details


def _proposed(history: list[Commit]) -> Commit | None:
    """The newest commit that `propose` made."""
    return next((commit for commit in history if {"Key", "Base"} <= commit.marks.keys()), None)


def _gate(details: DiscussionWithDetails, proposed: Commit) -> str:
    """The last run's answer. A run with another limit changes no file, and says so in a comment."""
    comments = (e for e in details.events if isinstance(e, DiscussionComment))
    marks = [proposed.marks, *(marks_of(c.content) for c in comments if c.author == details.author)]
    titled = "failed" if details.title.startswith(FAILED_TITLE) else "passed"
    return next((each["Gate"] for each in reversed(marks) if "Gate" in each), titled)


def _open_proposals(repo: HubRepo) -> Iterator[tuple[int, Commit]]:
    pulls = repo.api.get_repo_discussions(
        repo.id, discussion_type="pull_request", discussion_status="open"
    )
    for pull in list(pulls):
        if proposed := _proposed(repo.history(pull_request_ref(pull.num))):
            yield pull.num, proposed


def _find(repo: HubRepo, proposal: Proposal) -> int | None:
    same = (n for n, c in _open_proposals(repo) if proposal.marks.items() <= c.marks.items())
    return next(same, None)


def _update_files(repo: HubRepo, number: int, proposal: Proposal) -> str:
    """Bring an earlier run's pull request up to date. Returns its head."""
    history = repo.history(pull_request_ref(number))
    proposed, head = _proposed(history), history[0].id
    assert proposed is not None
    current = {name: f for name, f in repo.tree(head).items() if name not in proposal.staying}
    wanted = dict(proposal.tree)
    if CARD_FILE not in differences(repo.tree(proposed.id), wanted):
        # This run has nothing new to say on the card, so a reviewer's edits stay.
        current.pop(CARD_FILE, None)
        wanted.pop(CARD_FILE, None)
    return repo.commit(
        operations_between(current, wanted, proposal.staged),
        ref=pull_request_ref(number),
        parent=head,
        title=proposal.title,
        marks=proposal.marks | proposal.gate,
    )


def _update_text(repo: HubRepo, number: int, proposal: Proposal) -> None:
    """The verdict changes when a run is repeated with another limit."""
    details = _details(repo, number)
    if details.title != proposal.title:
        repo.api.rename_discussion(repo.id, number, proposal.title)
    comments = [event.content for event in details.events if isinstance(event, DiscussionComment)]
    last = next((comment for comment in reversed(comments) if marks_of(comment)), "")
    if proposal.description.strip() not in last or proposal.gate.items() - marks_of(last).items():
        text = with_marks(proposal.description, proposal.gate)
        repo.api.comment_discussion(repo.id, number, text)
