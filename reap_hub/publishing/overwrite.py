"""What `--overwrite` may replace in a folder or repo: a model's files, and no others."""

import re
from collections.abc import Callable, Collection, Iterable

from reap_hub.checkpoint.model_files import model_files
from reap_hub.errors import TargetError
from reap_hub.report.report import CHART_FILE, REPORT_FILE, RUN_FILES

_WEIGHTS = re.compile(
    r"(model(-\d+(-of-\d+)?)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin)(\.index\.json)?"
)


def old_model(names: Collection[str], read: Callable[[str], bytes]) -> set[str]:
    """Without weights beside them, a README.md or a config.json could be anything's."""
    weights = set(filter(_WEIGHTS.fullmatch, names))
    if not weights:  # But these two together are what `explore` leaves.
        return {REPORT_FILE, CHART_FILE} if {REPORT_FILE, CHART_FILE} <= set(names) else set()
    results = {name for name in names if name in RUN_FILES or name.startswith(".eval_results/")}
    # Weights under another name, such as model-backup.safetensors, are someone's own copy.
    others = {n for n in model_files(names, read) if "/" in n or ".safetensors" not in n}
    return weights | results | others


def holds_weights(names: Iterable[str]) -> bool:
    return any(map(_WEIGHTS.fullmatch, names))


def refuse_to_replace(target: str, names: Iterable[str]) -> None:
    if name := min(names, default=None):
        raise TargetError(
            f"{target} holds a {name} that is not known to belong to a model, and the new model "
            "has another of that name. Move it away, or choose another target."
        )
