"""Words the reports on the choices' thinking, which have the same shape in every API."""

from collections.abc import Sequence

from middleware.events import ThinkingReport
from middleware.types import Json

REQUEST_FIELD = "return_thinking_report"


def report_field(reports: Sequence[ThinkingReport]) -> Json:
    """Returns the reply's field for the reports, or no field if the client asked for none."""
    return {"thinking_report": list(map(_fields, reports))} if reports else {}


def _fields(report: ThinkingReport) -> Json:
    return {
        "index": report.choice,
        "thinking_end": report.end and report.end.value,
        "budget": report.budget,
        "thinking_tokens": report.thinking_tokens,
        "answer_start": report.answer_start,
        "inserted": report.inserted,
        "estimated": report.estimated,
    }
