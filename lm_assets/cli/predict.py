"""`lm-assets predict`."""

import codecs
from dataclasses import replace
from pathlib import Path
from typing import Any

from lm_assets.cli.terminal import quieten_libraries, say, warn
from lm_assets.data.output.json_schema import read_schema
from lm_assets.data.output.spec import OutputSpec
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.records.formats import format_code, load_format
from lm_assets.errors import UserError
from lm_assets.recipe.schema import Columns, Source
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model
from lm_assets.serving.prediction_output import Output
from lm_assets.serving.prompt_file import PromptFile, columns_of_training
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_NOTES = {
    "bad": "Bad rows, which have a `prediction_error`",
    "bad_calls": "Rows whose calls do not fit their tools, which have a `prediction_error`",
    "cut_off": "Answers cut off by --max-tokens or the model's context",
    "replaced": "Rows whose existing `prediction` was replaced",
}


def run(
    ref: str,
    file: Path,
    output: Path,
    overwrite: bool,
    allow_bad_rows: bool,
    system: str | None,
    schema: Path | None,
    max_tokens: int,
    parallel: int,
    columns: list[str],
    **reading: Any,
) -> None:
    store = open_project()
    result, source = _model(store, ref), _source(file, columns, reading)
    if file_kind(output) not in (("jsonl", None), (None, None)):
        raise UserError(f"--output: predictions are written as JSON lines; end {output.name} in .jsonl.")
    code = format_code(store.project, source.format) if source.format else None
    if source.format:
        load_format(source.format, code)
    system = system and system.encode(errors="replace").decode()
    rows = PromptFile(file, source, code, system, columns_of_training(store, result))
    origin = {"model": result.fingerprint, "set of options": [system, max_tokens, columns, reading]}
    held_to = OutputSpec(schema=read_schema(schema, "--schema")) if schema else None
    origin |= {"schema": held_to.identity} if held_to else {}
    target = Output(output.resolve(), origin, overwrite)
    target.check(rows)
    quieten_libraries()
    from lm_assets.registry.loading import image_support
    from lm_assets.serving.chat_model import ChatModel
    from lm_assets.serving.prediction_file import write_predictions

    model = ChatModel(store, result, parallel, images=image_support(store, result, rows.has_images))
    rows = replace(rows, why_blind=None if model.vision else model.why_blind)
    if held_to:
        model.output = replace(held_to, reasoning=bool(model.output and model.output.reasoning))
    counts = write_predictions(model, rows, target, max_tokens, allow_bad_rows, warn)
    say(f"Wrote {output}. Rows: {counts['rows']:,}. Answers computed now: {counts['computed']:,}.")
    for key, note in _NOTES.items():
        if counts[key]:
            warn(f"{note}: {counts[key]:,}.")


def _model(store: Store, ref: str) -> Result:
    try:
        return find_model(store, ref)
    except UserError as error:
        if store.url or any(store.stored()) or not any(store.project.glob("outputs/*/*")):
            raise
        raise UserError(
            f"{error}\nThis project has outputs/, but no results in the hidden folder {store.root.name}/, "
            "where the models lie. If it is a copy, copy that folder too."
        ) from None


def _source(file: Path, pairs: list[str], reading: dict[str, Any]) -> Source:
    if not file.is_file():
        raise UserError(f"{file} is not a file; name one that holds prompts.")
    try:
        "".encode(codecs.lookup(reading["encoding"] or "utf-8").name)
    except LookupError:
        raise UserError(f"--encoding: there is no `{reading['encoding']}`; try `cp1252`.") from None
    kind = file_kind(file)[0]
    unread = {
        "sheet": kind != "xlsx",
        "encoding": kind in ("parquet", "arrow", "xlsx", "pdf", "docx"),
        "records": kind in ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "xlsx"),
    }
    for key in (key for key, idle in unread.items() if idle and reading[key]):
        raise UserError(f"--{key} has no effect on a file of this type; leave it out.")
    by_line: dict[str, Any] = {"records": "line"} if kind == "text" and not reading["records"] else {}
    return Source(str(file), _columns(pairs), **reading | by_line)


def _columns(pairs: list[str]) -> Columns | None:
    named: dict[str, Any] = {}
    for role, _, name in (pair.partition("=") for pair in pairs):
        if role not in Columns.keys() or not name:  # noqa: SIM118
            raise UserError(f"--columns takes ROLE=FIELD, and the roles are {', '.join(Columns.keys())}.")
        named[role] = (*named.get(role, ()), name) if role == "ignore" else name
    return Columns(**named) if named else None
