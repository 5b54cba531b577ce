"""The report and the card, as files of a finished model."""

from pathlib import Path

from reap_hub.card import sections, stamp
from reap_hub.card.render import render_card
from reap_hub.checkpoint.stored_report import read_report
from reap_hub.errors import OptionError, TargetError, explaining_os_errors
from reap_hub.evaluation.external_results import read_external_results
from reap_hub.evaluation.task_results import import_results
from reap_hub.paths import user_path
from reap_hub.publishing.destination import Publication
from reap_hub.publishing.edit import ModelEdit
from reap_hub.report.report import CARD_FILE, REPORT_FILE, Report


def card_files(report: Report, template: Path | None) -> dict[str, bytes]:
    files = render_card(report, template, mark_sections=True)
    files[CARD_FILE] = stamp.stamped(files[CARD_FILE], stamp.CUSTOM if template else stamp.BUILT_IN)
    return files | {REPORT_FILE: report.to_json()}


@explaining_os_errors()
def update_card(
    model: str | Path,
    *,
    original_results: Path | None = None,
    pruned_results: Path | None = None,
    results: Path | None = None,
    pull_request: int | None = None,
    card_template: Path | None = None,
    overwrite: bool = False,
) -> Publication:
    """Add results to a pruned model's report, and render its card's sections again."""
    if (original_results is None) != (pruned_results is None):
        raise OptionError("Give both --original-results and --pruned-results, or neither.")
    edit = ModelEdit(model, pull_request)
    report = read_report(edit.source)
    added = read_external_results(user_path(results)) if results else ()
    if original_results and pruned_results:
        added += import_results(original_results, pruned_results)
    replaced = {(task.task, task.metric) for task in added}
    others = [t for t in report.tasks if not (t.imported and (t.task, t.metric) in replaced)]
    files = card_files(report.model_copy(update={"tasks": (*others, *added)}), card_template)
    if CARD_FILE in edit.source.files and not overwrite:
        old, name = bytes(edit.source.read(CARD_FILE)), edit.source.name
        if stamp.is_custom(old) and card_template is None:
            raise TargetError(
                f"The card of {name} came from a template. Give it with --card-template, or pass "
                "--overwrite for the built-in one."
            )
        if stamp.stamp_of(old) is None:
            text = sections.merged(
                old.decode(errors="surrogateescape"), files[CARD_FILE].decode(), name
            )
            files[CARD_FILE] = stamp.restamped(
                text.encode(errors="surrogateescape"), files[CARD_FILE]
            )
    return edit.replace(files, title="Update the model card")
