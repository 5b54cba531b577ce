"""The report and the card, as files of a finished model."""

import hashlib
import re
from pathlib import Path

from reap_hub.card.render import render_card
from reap_hub.checkpoint.stored_report import read_report
from reap_hub.errors import OptionError, TargetError
from reap_hub.evaluation.task_results import import_results
from reap_hub.publishing.destination import Publication
from reap_hub.publishing.edit import ModelEdit
from reap_hub.report.report import CARD_FILE, REPORT_FILE, Report

_STAMP = re.compile(rb"(?s)(.*)\n<!-- reap-hub (built-in|custom) card, sha256 (\w+) -->\s*")


def card_files(report: Report, template: Path | None) -> dict[str, bytes]:
    """The card ends in its own hash, by which a later edit shows."""
    files = render_card(report, template)
    kind, digest = b"custom" if template else b"built-in", _digest(files[CARD_FILE])
    files[CARD_FILE] += b"\n<!-- reap-hub %b card, sha256 %b -->\n" % (kind, digest)
    return files | {REPORT_FILE: report.to_json()}


def update_card(
    model: str | Path,
    *,
    original_results: Path | None = None,
    pruned_results: Path | None = None,
    pull_request: int | None = None,
    card_template: Path | None = None,
    overwrite: bool = False,
) -> Publication:
    """Add lm-eval result files to a pruned model's report, and render its card again."""
    if (original_results is None) != (pruned_results is None):
        raise OptionError("Give both --original-results and --pruned-results, or neither.")
    edit = ModelEdit(model, pull_request)
    report = read_report(edit.source)
    if CARD_FILE in edit.source.files and not overwrite:
        _refuse_to_lose(bytes(edit.source.read(CARD_FILE)), edit.source.name, card_template)
    if original_results and pruned_results:
        added = import_results(original_results, pruned_results)
        replaced = {(task.task, task.metric) for task in added}
        others = [t for t in report.tasks if not (t.imported and (t.task, t.metric) in replaced)]
        report = report.model_copy(update={"tasks": (*others, *added)})
    return edit.replace(card_files(report, card_template), title="Update the model card")


def _refuse_to_lose(card: bytes, name: str, template: Path | None) -> None:
    stamp = _STAMP.fullmatch(card.replace(b"\r\n", b"\n"))
    if stamp is None or _digest(stamp[1]) != stamp[3]:
        raise TargetError(
            f"The card of {name} was edited by hand, and rendering it again would lose that. "
            "Move the edits into a --card-template, and pass --overwrite."
        )
    if stamp[2] == b"custom" and template is None:
        raise TargetError(
            f"The card of {name} came from a template. Give it with --card-template, or pass "
            "--overwrite for the built-in one."
        )


def _digest(card: bytes) -> bytes:
    return hashlib.sha256(card.replace(b"\r\n", b"\n")).hexdigest().encode()
