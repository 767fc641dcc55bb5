"""Writes a file's rows with their predictions. Answers are kept by request, so a stopped run resumes."""

import json
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.output.json_schema import BadSchema
from lm_assets.errors import UserError
from lm_assets.inference.label_probability import label_log_probability
from lm_assets.inference.prediction_cache import PredictionCache
from lm_assets.inference.sampling import Answer, Request
from lm_assets.progress import Log, Progress
from lm_assets.serving.chat_model import ChatModel, Prompt, Reply
from lm_assets.serving.prediction_output import Output, input_fields
from lm_assets.serving.prompt_file import PromptFile, PromptRow
from lm_assets.store.hashing import hash_value
from lm_assets.store.versioned_json import FORMAT_VERSION

_ROWS_AT_ONCE, _IMAGE_BYTES_AT_ONCE = 512, 256_000_000
_SAVE_SECONDS = 1
_SHOWN = 5
# JSON allows these in a string, but some programs end a line at them.
_LINE_ENDS = re.compile("[\x85\u2028\u2029]")


def write_predictions(
    model: ChatModel, file: PromptFile, output: Output, max_tokens: int, allow_bad_rows: bool, log: Log
) -> Counter[str]:
    """Returns the counts of rows: all, bad, computed now, cut off, with bad calls, and with a prediction."""
    progress, counts = Progress(log, "Predicting", _checked(model, file, allow_bad_rows, log)), Counter[str]()
    rows = _prompted(model, file)
    with output.writing() as out:
        answers = _Answers(model, max_tokens, output.folder, progress)
        while chunk := _next_chunk(rows):
            answers.complete([prompt for _, prompt in chunk if prompt], counts["rows"])
            for row, prompt in chunk:
                predicted, cut = answers.of(prompt) if prompt else (_failed(row), False)
                counts.update(rows=1, bad=not prompt, cut_off=cut, replaced="prediction" in row.fields)
                counts.update(bad_calls=bool(prompt) and "prediction_error" in predicted)
                line = json.dumps(_joined(input_fields(row.fields), predicted), ensure_ascii=False)
                out.write(_LINE_ENDS.sub(lambda match: json.dumps(match[0])[1:-1], line) + "\n")
    counts["computed"] = answers.computed
    return counts


def _next_chunk(rows: Iterator[tuple[PromptRow, Prompt | None]]) -> list[tuple[PromptRow, Prompt | None]]:
    chunk, size = [], 0
    for row, prompt in rows:
        chunk.append((row, prompt))
        size += sum(map(len, row.pictures.values()))
        if len(chunk) == _ROWS_AT_ONCE or size > _IMAGE_BYTES_AT_ONCE:
            break
    return chunk


def _joined(row: dict[str, Any], predicted: dict[str, Any]) -> dict[str, Any]:
    """A `confidence` of the row's own stays, and ours then takes another name."""
    if "confidence" in row and "confidence" in predicted:
        predicted["prediction_confidence"] = predicted.pop("confidence")
    return row | predicted


def _failed(row: PromptRow) -> dict[str, Any]:
    return {"prediction": None, "prediction_error": f"{row.place}: {row.fault}"}


def _prompted(model: ChatModel, file: PromptFile) -> Iterator[tuple[PromptRow, Prompt | None]]:
    for row in file:
        try:
            prompt = None if row.fault else model.prompt(row.messages, row.tools, pictures=row.pictures)
            prompt = prompt and model.held(prompt, model.output)
        except BadRow as fault:
            prompt, row.fault = None, fault
        except BadSchema as fault:
            prompt, row.fault = None, BadRow(f"the schema of its reply {fault}")
        yield row, prompt


def _checked(model: ChatModel, file: PromptFile, allow_bad_rows: bool, log: Log) -> int:
    """Counts the rows, and names the bad ones before any time is spent on answers."""
    count, bad, lines = 0, 0, []
    for row, prompt in _prompted(model, file):
        count, bad = count + 1, bad + (not prompt)
        if not prompt and bad <= _SHOWN:
            lines.append(f"{file.path}, {row.place}: {_for_this_command(row.fault)}.")
    if not count:
        raise UserError(f"{file.path} holds no rows.")
    if bad == count:
        raise UserError("\n".join([*lines, "No row of it can be used."]))
    if bad and not allow_bad_rows:
        advice = f"{bad:,} of {count:,} rows are bad. To answer the others, add --allow-bad-rows."
        raise UserError("\n".join([*lines, advice]))
    for line in lines:
        log(line)
    return count


class _Answers:
    def __init__(self, model: ChatModel, max_tokens: int, folder: Path, progress: Progress) -> None:
        self.model, self.max_tokens, self.progress = model, max_tokens, progress
        self.cache, self.computed = PredictionCache(folder, None), 0

    def _key(self, prompt: Prompt) -> str:
        model = [self.model.fingerprint, self.model.generator.network.precision]
        output = [self.model.output.identity] if self.model.output else []
        tools = [prompt.tools] if prompt.constraint and prompt.tools else []
        return hash_value(
            [FORMAT_VERSION, model, prompt.ids, self.max_tokens, *output, *tools, *prompt.media]
        )

    def _request(self, prompt: Prompt) -> Request:
        limit = min(self.max_tokens, self.model.context - len(prompt.ids))
        return self.model.request(prompt, Request(prompt.ids, limit))

    def complete(self, prompts: list[Prompt], rows_before: int) -> None:
        missing = {key: prompt for prompt in prompts if (key := self._key(prompt)) not in self.cache.known}
        requests = {key: self._request(prompt) for key, prompt in missing.items()}
        unsaved: dict[str, Any] = {}
        left, saved_at = len(requests), 0.0

        def note(key: str, answer: Answer) -> None:
            nonlocal left, saved_at
            unsaved[key], left = {"tokens": answer.tokens, "cut_off": answer.stop is None}, left - 1
            if (output := self.model.output) and output.labels:
                label = output.label_of(Reply(self.model, missing[key]).add(answer.tokens, last=True).content)
                unsaved[key]["log_probability"] = label_log_probability(answer, label, self.model.tokenizer)
            self.computed += 1
            if not left or time.monotonic() - saved_at > _SAVE_SECONDS:
                self.cache.add(unsaved)
                unsaved.clear()
                saved_at = time.monotonic()
                self.progress.update(rows_before + len(prompts) - left)

        self.model.generator.answer_each(requests, note)

    def of(self, prompt: Prompt) -> tuple[dict[str, Any], bool]:
        """A row's new fields, and whether its answer was cut off."""
        answer = self.cache.known[self._key(prompt)]
        parts = Reply(self.model, prompt).add(answer["tokens"], last=True)
        calls = [call._asdict() for call in parts.calls]
        fault = prompt.check and prompt.check.call_fault(replace(parts, cut_off=answer["cut_off"]))
        more = {
            "prediction_reasoning": parts.reasoning,
            "prediction_tool_calls": None if fault else calls,
            "prediction_error": fault and f"the model {fault}",
        }
        fields: dict[str, Any] = {"prediction": parts.content}
        fields |= {key: value for key, value in more.items() if value}
        if self.model.output and (probability := answer.get("log_probability")) is not None:
            fields["confidence"] = round(self.model.output.calibration.confidence(probability), 4)
        unfit = prompt.check and not (calls or fault or prompt.check.fits(parts.content))
        return fields, bool(answer["cut_off"] or unfit)


def _for_this_command(fault: BadRow | None) -> str:
    """A reader's fix is for a recipe's source, whose `columns` are an option here."""
    if not (fault and fault.columns):
        return str(fault)
    options = " ".join(f"--columns {role}={field}" for role, field in fault.columns.items())
    return f"{fault.cause}; add `{options}`"
