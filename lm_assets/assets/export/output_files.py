"""A model's `output` in its exports: as it is stored, and as fields of a request to llama-server or vLLM."""

import json
import shutil
from pathlib import Path
from typing import Any

from lm_assets.data.output.spec import OUTPUT_FORMAT, OutputSpec
from lm_assets.data.tokenizing.chat_template import QUESTION, ChatTemplate
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.inference.call_syntax import first_tag
from lm_assets.inference.reply_form import ReplyForm
from lm_assets.store.result import OUTPUT_REQUEST


def export_output(resolved: ResolvedRecipe, source: Path, folder: Path) -> dict[str, Path]:
    """Writes the files for the model in `source`, and returns them by name. It may have none."""
    if not (spec := OutputSpec.read(source)):
        return {}
    files = {OUTPUT_FORMAT: Path(shutil.copyfile(source / OUTPUT_FORMAT, folder / OUTPUT_FORMAT))}
    fields: dict[str, Any] = {}
    if spec.labels:  # llama-server reads the first field, and vLLM the second.
        grammar = _label_grammar(spec, ChatTemplate.of(resolved.tokenizer.load()))
        fields = {"grammar": grammar, "structured_outputs": {"choice": spec.labels}}
    elif spec.schema is not None:
        named = {"name": "output", "strict": True, "schema": spec.schema}
        fields = {"response_format": {"type": "json_schema", "json_schema": named}}
    if fields:
        files[OUTPUT_REQUEST] = folder / OUTPUT_REQUEST
        files[OUTPUT_REQUEST].write_text(json.dumps(fields, indent=2) + "\n")
    return files


def _label_grammar(spec: OutputSpec, template: ChatTemplate) -> str:
    """GBNF for a whole reply, with what the model was trained to write around its label."""
    form = ReplyForm(template)
    (before, after), opened = form.around_answer, form.thoughts.opened_by(template.prompt([QUESTION], None))
    starts = [_quoted(before)]
    if spec.reasoning and (thought := form.thought_frame(opened, thinks=True)):
        tag = first_tag(thought.before_answer)
        closing = _quoted(tag + thought.before_answer.partition(tag)[2])
        starts.append(f"{_quoted(thought.opening)} {_text_without(tag)} {closing}")
    return f"root ::= ({' | '.join(starts)}) ({' | '.join(map(_quoted, spec.labels))}) {_quoted(after)}\n"


def _text_without(tag: str) -> str:
    """GBNF for text that departs from the tag wherever it begins to spell it."""
    departures = (f"{_quoted(tag[:at])} [^{_escaped(letter)}]" for at, letter in enumerate(tag))
    return f"({' | '.join(departures)})*"


def _quoted(text: str) -> str:
    return '"' + "".join(_escaped(c) if c in '"\\' or not c.isprintable() else c for c in text) + '"'


def _escaped(character: str) -> str:
    return f"\\U{ord(character):08x}"
