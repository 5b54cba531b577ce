"""The files that a folder or a glob stands for."""

import glob
import os
import re
from pathlib import Path

from reap_hub.data.formats import is_running_text
from reap_hub.errors import DataError
from reap_hub.paths import printable

_SPLITS_FILE = "dataset_dict.json"
_METADATA = re.compile(r"dataset_(infos?|dict)\.json|state\.json")
_PAPERS = re.compile(r"(readme|licen[cs]e|notice)(\.md|\.txt)?", re.IGNORECASE)


def is_pattern(name: str) -> bool:
    return any(sign in name for sign in "*?[")


def files_at(path: Path) -> list[Path]:
    """The file itself, or those in a folder or a glob's matches, without hidden ones."""
    if os.path.isdir(path):  # noqa: PTH112  Path raises on a name that is too long.
        matches = [path / name for name in glob.glob("**", root_dir=path, recursive=True)]  # noqa: PTH207
        return sorted(match for match in matches if match.is_file())
    if os.path.lexists(path):
        return [path]
    # A folder that exists may have brackets in its own name.
    root = next(parent for parent in path.absolute().parents if os.path.isdir(parent))  # noqa: PTH112
    names = glob.glob(str(path.absolute().relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    return sorted({file for name in names for file in files_at(root / name)})


def data_files(path: Path) -> list[Path]:
    """`files_at`, less what only describes a dataset, and less its other splits."""
    if (path / _SPLITS_FILE).is_file():
        path = saved_split(path, None, path.name)
    files = files_at(path)
    if special := next((file for file in files if file.exists() and not file.is_file()), None):
        raise DataError(f"{printable(special.name)} is a pipe or a device. Save it to a file.")
    if files == [path]:
        return files
    saved = {file.parent for file in files if file.name == "dataset_info.json"}
    files = [
        file
        for file in files
        if not (saved and _METADATA.fullmatch(file.name))
        # `Dataset.map` keeps its results beside the rows that it read.
        and not (file.parent in saved and file.name.startswith("cache-"))
    ]
    if all(is_running_text(file.name) for file in files):
        return files
    return [file for file in files if not _PAPERS.fullmatch(file.name)]


def saved_split(folder: Path, split: str | None, spec: str) -> Path:
    """A split's folder in the output of `DatasetDict.save_to_disk`."""
    name = printable(folder.name)
    if not (folder / _SPLITS_FILE).is_file():
        raise DataError(
            f"{name} exists here, and has no subsets or splits. Name it alone, "
            f"or write '{spec}@main' for the dataset on the Hub."
        )
    splits = sorted(each.parent.name for each in folder.glob("*/state.json"))
    split = split or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise DataError(
            f"{name} has no split '{split}', only {', '.join(splits)}. Name the folder of one."
        )
    return folder / split
