"""The one translation of the Hub's refusals into messages."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

from reap_hub import retry
from reap_hub.errors import DataError, ModelError, ReapHubError, TargetError

_SIGN_IN = "set HF_TOKEN or run 'hf auth login'"
_MISSING = {ModelError: "folder or Hub model", DataError: "file or Hub dataset"}
_REMEDIES = {
    ModelError: f"Check that the repo is available, and {_SIGN_IN}",
    DataError: "Check it against the dataset's card; the form is name[subset](split)",
    TargetError: "Put that right, then run the same command again",
}


@contextmanager
def explained(
    kind: type[ModelError | DataError | TargetError],
    repo_id: str,
    doing: str,
    revision: str | None = None,
) -> Iterator[None]:
    """`kind` says whether the repo is the source, a dataset or the target.

    `doing` continues a sentence: "reading config.json of owner/name".
    """
    try:
        yield
    except Exception as error:
        # The client's errors are OSErrors too, but only the system's have a number.
        if isinstance(error, ReapHubError) or getattr(error, "errno", None):
            raise
        failed = f"Failed {doing} ({retry.describe(error)})"
        if kind is TargetError:
            denied = retry.status(error) in (401, 403) or isinstance(error, RepositoryNotFoundError)
            token = "Set HF_TOKEN to a token that may write to it, and check its storage quota"
            message = f"{failed}. {token if denied else _REMEDIES[kind]}."
        elif isinstance(error, GatedRepoError):
            message = f"{repo_id} is gated. Accept its terms on the Hub, and {_SIGN_IN}."
        elif isinstance(error, RevisionNotFoundError):
            message = f"{repo_id} has no branch, tag or commit '{revision or 'main'}'. Check it."
        elif isinstance(error, RepositoryNotFoundError):
            message = (
                f"There is no {_MISSING[kind]} {repo_id}. Check the spelling; "
                f"if it is private, {_SIGN_IN}."
            )
        else:
            message = f"{failed}. {_REMEDIES[kind]}."
        raise kind(message) from None
