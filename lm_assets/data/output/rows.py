"""Reads rows as a recipe's `output` suggests, and holds their answers to it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from lm_assets.data.limits import BadRow
from lm_assets.data.output.json_schema import BadSchema, compiled_schema, parse_json
from lm_assets.data.output.spec import MAX_LABEL_CHARACTERS, OutputSpec
from lm_assets.data.records.conversations import is_turn
from lm_assets.data.records.fields import ANSWER_FIELDS, field_name, field_of
from lm_assets.data.records.inline_thoughts import inline, thought_and_answer
from lm_assets.data.records.labels import text_and_label
from lm_assets.data.records.record import Message, Record
from lm_assets.recipe.schema import Columns
from lm_assets.recipe.spelling import did_you_mean

_LABELS_LISTED = 10


@dataclass(frozen=True)
class OutputRules:
    """What `output` and the `json` metric ask of a file's rows. The default asks nothing."""

    labels: bool | tuple[str, ...] = False
    schema: str | None = None
    """As JSON text."""
    tool_calls: bool = False
    objects: bool = False
    """An answer may be a JSON object or list, and not only text."""
    last_turn: bool = False
    """Only the last reply is trained on."""
    lenient: bool = False
    """An answer that does not fit stays as it is. An evaluation's file may have labels that are new."""

    def columns(self, row: Any, named: Columns | None) -> Columns | None:
        """With labels, a text and a label need no `columns`: the text is the prompt."""
        if not self.labels or not isinstance(row, dict) or (named and named.gives_shape):
            return named
        return _labelling(tuple(row), named)

    def with_text_answers(self, row: Any, columns: Columns | None) -> Any:
        """The row, with JSON text in place of each answer that is an object or a list."""
        if not self.objects or not isinstance(row, dict | list):
            return row
        if isinstance(row, list):
            return _turns_as_text(row)
        roles = columns.roles if columns else {}
        names = [roles[role] for role in ("completion", "chosen", "rejected") if role in roles]
        names += [] if "completion" in roles else [key for key in row if field_name(key) in ANSWER_FIELDS]
        answers = {name: _as_json(value) for name in names if _is_data(value := field_of(row, name))}
        spelt = {field_name(name): name for name in answers}
        others = {key: _turns_as_text(value) for key, value in row.items() if field_name(key) not in spelt}
        return others | answers

    def conform(self, record: Record) -> None:
        """Respells each answer that is trained on as the model must write it, or raises `BadRow`."""
        if not (self.labels or self.schema or self.tool_calls):
            return
        hashed = dict(zip(map(id, record.messages or ()), record.hashed or (), strict=False))
        for reply in trained_replies(record, self.last_turn):
            try:
                for call in reply.get("tool_calls") or () if self.tool_calls else ():
                    _conform_call(call["function"], record.tools or [])
                if (self.labels or self.schema) and not reply.get("tool_calls"):
                    self._conform_answer(reply, hashed.get(id(reply), reply))
            except BadRow:
                if not self.lenient:
                    raise

    def _conform_answer(self, reply: Message, hashed: Message) -> None:
        answer = thought_and_answer(reply)[1]
        conformed = self._json(answer) if self.schema else self._label(answer)
        if conformed != answer and not reply.get("untrained"):  # Those spans count characters.
            thought = reply["content"][: len(reply["content"]) - len(answer)] if inline(reply) else ""
            reply["content"] = hashed["content"] = thought + conformed

    def _label(self, answer: str) -> str:
        if not isinstance(self.labels, tuple):
            if len(answer.strip()) > MAX_LABEL_CHARACTERS:
                too_long = f"its answer has more than {MAX_LABEL_CHARACTERS} characters, too many for a label"
                raise BadRow(too_long, "mend it, or name the label's field under `columns`")
            return answer.strip()
        if label := self._spec.label_of(answer):
            return label
        some = ", ".join(self.labels[:_LABELS_LISTED]) + ", ..." * bool(self.labels[_LABELS_LISTED:])
        close = did_you_mean(answer.strip()[:MAX_LABEL_CHARACTERS], self.labels).strip("; ?")
        raise BadRow(
            f"its answer {answer[:60]!r} is not one of `output.labels` ({close or some})",
            "mend it, or add it to that list",
        )

    def _json(self, answer: str) -> str:
        try:
            value = parse_json(_unfenced(answer))
        except ValueError as error:
            raise BadRow(f"its answer is not JSON ({error}), as `output.schema` asks", "mend it") from None
        try:
            return compiled_schema(self.schema).written(value)
        except ValueError as fault:
            raise BadRow(f"its answer does not fit `output.schema`: {fault}", "mend one of them") from None

    @cached_property
    def _spec(self) -> OutputSpec:
        return OutputSpec(self.labels if isinstance(self.labels, tuple) else ())


def trained_replies(record: Record, last_turn: bool) -> Iterator[Message]:
    """The replies that a model learns to write. A rejected answer is none."""
    turns = record.chosen or ([] if record.rejected else record.messages or [])
    replies = [turn for turn in turns if turn["role"] == "assistant"]
    only_last = last_turn or record.chosen or record.fields
    if record.fields and turns[-1]["role"] != "assistant":  # A prompt without a reference.
        return iter(())
    return (reply for reply in replies[-1 if only_last else 0 :] if reply.get("weight", 1))


def _conform_call(function: dict[str, Any], tools: list[Any]) -> None:
    offered = {tool["function"].get("name"): tool["function"] for tool in tools}
    if (name := function["name"]) not in offered:
        raise BadRow(f"calls `{name}`, which is not among its tools", "add that tool to the row")
    given = function.get("arguments") or {}
    try:
        schema = compiled_schema(json.dumps(offered[name].get("parameters") or {"type": "object"}))
        written = schema.written(parse_json(given) if isinstance(given, str) else given)
    except BadSchema as fault:
        raise BadRow(f"the `parameters` of its tool `{name}` {fault}") from None
    except ValueError as fault:
        raise BadRow(f"its call of `{name}` does not fit that tool: {fault}", "mend one of them") from None
    function["arguments"] = written if isinstance(given, str) else json.loads(written)


@lru_cache(maxsize=256)
def _labelling(keys: tuple[str, ...], named: Columns | None) -> Columns | None:
    ignored = set(map(field_name, named.ignore if named else ()))
    pair = text_and_label([key for key in keys if field_name(key) not in ignored])
    return replace(named or Columns(), prompt=pair[0], completion=pair[1]) if pair else named


def _unfenced(answer: str) -> str:
    """Chat models put JSON in a Markdown code block."""
    text = answer.strip()
    return text[3:-3].removeprefix("json") if text.startswith("```") and text.endswith("```") else text


def _is_data(value: Any) -> bool:
    """Whether it is an object or a list, other than a message or a conversation."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(value, dict | list) and not is_turn(first)


def _turns_as_text(value: Any) -> Any:
    def converted(turn: Any) -> Any:
        key = "content" if "content" in turn else "value"
        content = turn.get(key)
        is_part = isinstance(content, dict) and content.get("type") == "text" and "text" in content
        is_answer = is_turn(turn, replying=True) and isinstance(content, dict) and not is_part
        return turn | {key: _as_json(content)} if is_answer else turn

    return (
        [converted(turn) if is_turn(turn) else turn for turn in value] if isinstance(value, list) else value
    )


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
