"""`--outputs`: a copy of the card and the report, and result.json, for a CI job to pick up."""

import glob
import json
import os
from contextlib import suppress
from pathlib import Path

from reap_hub.card.stamp import stamp_of
from reap_hub.checkpoint.hub_source import local_home
from reap_hub.errors import TargetError
from reap_hub.paths import lies_in, user_path
from reap_hub.publishing import disk
from reap_hub.recipe import Recipe
from reap_hub.report.report import CARD_FILE, CHART_FILE, REPORT_FILE, SCORES_CHART_FILE
from reap_hub.result import Result
from reap_hub.targets import PLACEHOLDER

RESULT_FILE = "result.json"
_FIELDS = ("location", "commit", "pull_request", "passed")


def check_outputs(folder: Path, source: str, target: str, recipe: Recipe, *, on_hub: bool) -> None:
    """Before the run, so that it is not refused hours later."""
    places = [folder]
    if max(len(recipe.ratio), len(recipe.keeps)) > 1:
        places += folder.glob(PLACEHOLDER.sub("*", glob.escape(Path(target).name)))
    for place in places:
        if lies_in(place.resolve(), local_home(source)):
            raise TargetError(
                f"--outputs {place} lies in the source, which is never written to. "
                "Choose another folder."
            )
        pattern = PLACEHOLDER.sub("*", glob.escape(str(user_path(target).resolve())))
        is_model = not on_hub and place.resolve().match(pattern)
        _writable_files(place, is_model, recipe.input_files)


def write_outputs(folder: Path, first: Result) -> None:
    """Further sizes go into subfolders, named as their targets."""
    results = (first, *first.siblings)
    models = [Path(r.location) for r in results if r.location and not r.report.on_hub]
    for result in results:
        place = folder if result is first else folder / result.report.target.rpartition("/")[2]
        summary = {name: getattr(result, name) for name in _FIELDS}
        if any(lies_in(place.resolve(), model) for model in models):  # It is published with that.
            summary["location"] = os.path.relpath(str(result.location), place.resolve())
        files = result.card | {RESULT_FILE: json.dumps(summary).encode()}
        is_model = bool(models) and _is_same(place, str(result.location))
        with disk.writing_to(place):
            for name in filter(files.__contains__, _writable_files(place, is_model, ())):
                path = disk.place(place, name)
                disk.write(path, files[name])


def _is_same(folder: Path, other: str) -> bool:
    return folder.resolve() == user_path(other).resolve()


def _writable_files(folder: Path, is_model: bool, inputs: tuple[Path, ...]) -> list[str]:
    """result.json comes first, since it shows that the others are from `--outputs`."""
    names = [RESULT_FILE] + (
        [] if is_model else [CARD_FILE, CHART_FILE, SCORES_CHART_FILE, REPORT_FILE]
    )
    for path in (folder / name for name in names if os.path.lexists(folder / name)):
        is_input = any(path.resolve() == file.resolve() for file in inputs)
        if is_input or not _is_own(path):
            fault = "which this run reads" if is_input else "which it did not write, or was edited"
            raise TargetError(f"--outputs would replace {path}, {fault}. Choose another folder.")
    return names


def _is_own(path: Path) -> bool:
    with suppress(OSError, ValueError, TypeError):
        if set(json.loads(path.with_name(RESULT_FILE).read_bytes())) != set(_FIELDS):
            return False
        if path.name != RESULT_FILE and any(path.parent.glob("*.safetensors")):
            return False  # It is another model's.
        return path.name != CARD_FILE or stamp_of(path.read_bytes()) is not None
    return False
