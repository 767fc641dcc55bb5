"""Holds an answer to a recipe's `output` once `data.redact` has masked it."""

from lm_assets.data.limits import BadRow
from lm_assets.data.output.rows import OutputRules, trained_replies
from lm_assets.data.records.inline_thoughts import thought_and_answer
from lm_assets.data.records.record import Record
from lm_assets.data.redaction.personal_data import PersonalData
from lm_assets.data.redaction.redactor import Redactor


def check_masked(record: Record, redactor: Redactor, output: OutputRules) -> None:
    """Raises `BadRow` if masking would teach an answer that decoding forbids, or would merge labels."""
    if output.lenient or not (output.labels or output.schema or output.tool_calls):
        return
    detectors = tuple(detector for detector in redactor.detectors if isinstance(detector, PersonalData))
    masked, kinds = Redactor(detectors).record(record) if detectors else (record, [])
    if not kinds:
        return
    instead = f"take {' or '.join(f'`{kind}`' for kind in kinds)} out of `data.redact`"
    if output.labels and _answers(masked, output) != _answers(record, output):
        raise BadRow("its label would be masked", f"rename the label, or {instead}")
    try:
        output.conform(masked)
    except BadRow as fault:
        raise BadRow(
            f"once it is masked, {fault.cause}", f"let that field be any text, or {instead}"
        ) from None


def _answers(record: Record, output: OutputRules) -> list[str]:
    return [thought_and_answer(reply)[1] for reply in trained_replies(record, output.last_turn)]
