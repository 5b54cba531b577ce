"""Failures that a user can act on. Each has one message and its own exit code."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def one_line(error: BaseException) -> str:
    """A library's message, to quote in one of ours."""
    return " ".join(str(error).split())


class ReapHubError(Exception):
    """The base of every expected failure. The message names the cause and the remedy."""

    exit_code = 1


class OptionError(ReapHubError):
    """An option, recipe or template is wrong, by itself or for this model."""

    exit_code = 2


class ModelError(ReapHubError):
    """The model is missing, gated, damaged or of a kind that cannot be pruned."""

    exit_code = 3


class DataError(ReapHubError):
    """Calibration or evaluation data cannot be read, or there is too little of it."""

    exit_code = 4


class ResourceError(ReapHubError):
    """There is too little memory or disk, or the system refused something else."""

    exit_code = 5


class TargetError(ReapHubError):
    """The output folder or repo cannot be written, or is not safe to write."""

    exit_code = 6


class NetworkError(ReapHubError):
    """The Hub stayed out of reach for longer than the retry policy waits."""

    exit_code = 7


class QualityError(ReapHubError):
    """Perplexity rose past the limit, so the model was staged and not published."""

    exit_code = 8

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result
        """The `Result` that `push` held back."""


class Stopped(ReapHubError):
    """A background task was given up, because nobody wants its result any more."""


class VerificationError(ReapHubError):
    """A pruned model is not what its report claims."""

    exit_code = 9


@contextmanager
def explaining_os_errors() -> Iterator[None]:
    """For what no closer handler has put into words."""
    try:
        yield
    except OSError as error:
        where = f" for {error.filename}" if error.filename else ""
        raise ResourceError(
            f"The system reports '{error.strerror or type(error).__name__}'{where}. Check free "
            "space, also in TMPDIR, permissions and 'ulimit -a', then run again to resume."
        ) from error
