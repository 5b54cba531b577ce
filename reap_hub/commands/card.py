"""The report and the card, as files of a finished model."""

from pathlib import Path

from reap_hub.card import stamp
from reap_hub.card.render import render_card
from reap_hub.checkpoint.stored_report import read_report
from reap_hub.errors import OptionError, TargetError, explaining_os_errors
from reap_hub.evaluation.task_results import import_results
from reap_hub.publishing.destination import Publication
from reap_hub.publishing.edit import ModelEdit
from reap_hub.report.report import CARD_FILE, REPORT_FILE, Report


def card_files(report: Report, template: Path | None) -> dict[str, bytes]:
    files = render_card(report, template)
    files[CARD_FILE] = stamp.stamped(files[CARD_FILE], stamp.CUSTOM if template else stamp.BUILT_IN)
    return files | {REPORT_FILE: report.to_json()}


@explaining_os_errors()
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
    if (kind := stamp.stamp_of(card)) is None:
        raise TargetError(
            f"The card of {name} was edited by hand, and rendering it again would lose that. "
            "Move the edits into a --card-template, and pass --overwrite."
        )
    if kind == stamp.CUSTOM and template is None:
        raise TargetError(
            f"The card of {name} came from a template. Give it with --card-template, or pass "
            "--overwrite for the built-in one."
        )
