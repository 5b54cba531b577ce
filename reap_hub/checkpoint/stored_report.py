"""The report that lies with a pruned model."""

from reap_hub.checkpoint.source import Source
from reap_hub.errors import ModelError
from reap_hub.report.report import REPORT_FILE, Report

MAX_REPORT_BYTES = 500_000_000


def read_report(source: Source) -> Report:
    if not 0 < source.files.get(REPORT_FILE, 0) <= MAX_REPORT_BYTES:
        raise ModelError(
            f"{source.name} has no usable {REPORT_FILE}. Name a model that reap-hub wrote."
        )
    return Report.from_json(bytes(source.read(REPORT_FILE)))
