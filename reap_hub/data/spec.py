"""The syntax of the data options: `name[subset](split)@revision:N,label=other:N`."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from reap_hub.data.formats import format_of
from reap_hub.errors import DataError, OptionError
from reap_hub.paths import printable, user_path

SAMPLE_PATH = Path(__file__).parent / "sample" / "sample.jsonl"

DEFAULT_MIX = (
    "theblackcat102/evol-codealpaca-v1(train)",
    "HuggingFaceH4/ultrachat_200k(train_sft)",
    "open-r1/Mixture-of-Thoughts[math](train)",
    "CohereLabs/aya_dataset(train)",
)

WITHHELD = "<withheld>"
"""Stands for a private or labelled source in what an output records."""
PRIVATE_LABEL = "private dataset"

_COUNTED = re.compile(r"(?P<name>.*?)(?::\s*(?P<rows>[0-9]{1,12}))?", re.DOTALL)
_DATASET = re.compile(
    r"(?P<repo>\w[\w.-]*(?:/\w[\w.-]*)?)"
    r"(?:\[(?P<subset>[^\[\]]+)\])?(?:\((?P<split>[\w.]+)\))?(?:@(?P<revision>[\w./-]+))?"
)


@dataclass(frozen=True)
class LocalFile:
    path: Path

    @property
    def name(self) -> str:
        return "sample" if self.path == SAMPLE_PATH else printable(self.path.name)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class HubDataset:
    repo: str
    subset: str | None = None
    split: str | None = None
    revision: str | None = None

    @property
    def name(self) -> str:
        subset = f"[{self.subset}]" if self.subset else ""
        return self.repo + subset + (f"({self.split})" if self.split else "")

    def __str__(self) -> str:
        return self.name + (f"@{self.revision}" if self.revision else "")


Origin = LocalFile | HubDataset


@dataclass(frozen=True)
class Spec:
    origin: Origin
    rows: int | None = None
    label: str | None = None
    """What outputs show in place of the origin."""

    def __str__(self) -> str:
        """The spec as an output records it, without any folder."""
        named = f"{self.label}={WITHHELD}" if self.label else str(self.origin)
        return named + (f":{self.rows}" if self.rows else "")


def parse_specs(texts: Sequence[str]) -> list[Spec]:
    """The sources that the values of one option name. A source named twice counts once."""
    counts: dict[Origin, int] = {}
    labels: dict[Origin, str] = {}
    for text in texts:
        # A file's own name may hold a comma.
        whole = _split_label(_split_count(text)[0])
        for part in [text] if _is_file(whole[1]) and "," not in whole[0] else text.split(","):
            name, rows = _split_count(part)
            if rows == 0:
                raise OptionError(f"'{part}' asks for no rows. Give 1 or more, or leave it out.")
            label, name = _split_label(name)
            if name == WITHHELD:
                raise OptionError(
                    f"The data '{label}' is not named in the recipe or report. Give its file or "
                    "dataset with --calibration or --eval-data, or use other data."
                )
            origin = _origin(name, text)
            counts[origin] = counts.get(origin, 0) + (rows or 0)
            if label:
                labels[origin] = printable(label)
    return [Spec(origin, rows or None, labels.get(origin)) for origin, rows in counts.items()]


def share_rows(specs: Sequence[Spec], total: int, option: str) -> list[int]:
    """Rows per source: its own N, or an equal share of `total`."""
    sharing = sum(spec.rows is None for spec in specs)
    if total < sharing:
        raise OptionError(
            f"{option} {total} is too few for {sharing} sources to share. Use {sharing} or more."
        )
    shares = iter(equal_shares(total, sharing))
    return [spec.rows or next(shares) for spec in specs]


def equal_shares(total: int, count: int) -> list[int]:
    return [total // count + (index < total % count) for index in range(count)]


def _split_count(text: str) -> tuple[str, int | None]:
    match = _COUNTED.fullmatch(text.strip())
    assert match
    return match["name"].strip(), int(match["rows"]) if match["rows"] else None


def _split_label(name: str) -> tuple[str, str]:
    """A path may hold `=` too, as a partition's folder does."""
    label, sign, rest = name.partition("=")
    if not sign or "/" in label or _is_file(name):
        return "", name
    return label.strip(), rest.strip()


def _is_file(name: str) -> bool:
    # Unlike Path's methods, these do not raise on a long mix or an unknown user.
    return bool(name) and os.path.isfile(user_path(name))  # noqa: PTH113


def _origin(name: str, text: str) -> Origin:
    if name == "sample":
        return LocalFile(SAMPLE_PATH)
    if _is_file(name):
        return LocalFile(user_path(name).absolute())
    if dataset := _DATASET.fullmatch(name):
        if not format_of(name):
            return HubDataset(**dataset.groupdict())
    elif not format_of(name) and not name.startswith(("/", ".", "~")):
        raise OptionError(
            f"Cannot understand '{name}' in the data spec '{text}'. Give a file, 'sample' or "
            "name[subset](split)@revision, each with an optional :ROWS, joined by commas."
        )
    raise DataError(f"There is no data file '{name}'. Check the path; a folder cannot be read.")


def local_files(specs: Sequence[str]) -> list[Path]:
    """The files on this machine that the specs read."""
    parts = [part for text in specs for part in (text, *text.split(","))]
    names = (_split_label(_split_count(part)[0])[1] for part in parts)
    return [user_path(name) for name in names if _is_file(name)]
