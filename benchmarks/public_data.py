"""Checks that public data is read in full and scored rightly, against counts taken from the files."""

import argparse
import json
import tempfile
from contextlib import suppress
from pathlib import Path

from lm_assets.data.corpus import RowRules, read_records, write_corpus
from lm_assets.data.readers.file_types import file_kind
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.records.record import Record
from lm_assets.data.redaction.redactor import Redactor
from lm_assets.errors import UserError
from lm_assets.evaluation.answer_rules import RULES
from lm_assets.recipe.schema import RowForm, Source

RECORDS: dict[tuple[str, RowForm], int] = {
    ("gsm8k/train.jsonl", "answers"): 7473,
    ("gsm8k/test.jsonl", "prompts"): 1319,
    ("openai_chat/toy_chat_fine_tuning.jsonl", "answers"): 5,
    ("openai_chat/drone_training.jsonl", "answers"): 103,
    ("preferences/dpo_en_demo.json", "answers"): 300,
    ("preferences/kto_en_demo.json", "answers"): 150,  # The others are labelled as bad.
    ("preferences/kto_en_demo.json", "thumbs"): 300,
    ("reasoning/glaive_toolcall_first_40.json", "answers"): 40,
    ("reasoning/reason_tool_use_demo_50.jsonl", "answers"): 50,
    ("self_instruct/seed_tasks.jsonl", "answers"): 175,
    ("self_instruct/user_oriented_instructions.jsonl", "answers"): 252,
    ("self_instruct/alpaca_format.json", "answers"): 427,
    ("sharegpt/dummy_conversation.json", "answers"): 200,
}


def records(path: Path, form: RowForm = "answers", source: Source | None = None) -> list[Record]:
    file = SourceFile(path, path.name, source or Source(str(path)), "train", rows=form)
    with tempfile.TemporaryDirectory() as folder:
        write_corpus(file, None, 0, Path(folder), print, False)
        return [record for *_, record in read_records(Path(folder))]


def false_alarms(data: Path) -> dict[str, bool]:
    """No file holds a credential, and only Banking77 has labels that plain text would leave out."""
    files = [path for path in sorted(data.rglob("*")) if path.is_file()]
    texts = [path.read_text(errors="replace") for path in files]
    tables = [path for path in files if file_kind(path)[0]]
    lenient = {path: redacted_rows(path, RowRules(refuse_unused_labels=False)) for path in tables}
    refused = [path.parent.name for path in tables if redacted_rows(path, RowRules()) != lenient[path]]
    unchanged = not any(lenient.values()) and list(map(Redactor().text, texts)) == texts
    return {
        f"no credential in {len(files)} files": unchanged,
        f"unused labels in Banking77 alone, of {len(tables)} files": refused == ["banking77"] * 2,
    }


def redacted_rows(path: Path, rules: RowRules) -> int | None:
    """None if the file is refused."""
    file = SourceFile(path, path.name, Source(str(path)), "train")
    with tempfile.TemporaryDirectory() as folder, suppress(UserError):
        return write_corpus(file, None, 0, Path(folder), print, False, None, rules)["rows_redacted"]
    return None


def gsm8k_right(path: Path, offset: int) -> float:
    """How many of GSM8K's solutions are scored as right once their final number is moved by `offset`."""
    rule, right = RULES["gsm8k"], 0.0
    for line in path.read_text().splitlines():
        steps, _, total = (reference := json.loads(line)["answer"]).rpartition("#### ")
        answer = f"{steps}#### {int(total.replace(',', '')) + offset:,}"
        right += rule.score(rule.prediction(answer), rule.reference(reference) or "")
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    data = parser.parse_args().data
    checks = {
        f"{name}, as {form}": len(records(data / name, form)) == count
        for (name, form), count in RECORDS.items()
    }
    for name in ("wikitext2/valid.txt", "wikitext2/test.txt"):
        lines = [line for line in (data / name).read_text().split("\n") if line.strip()]
        read = records(data / name, source=Source(name, records="line"))
        checks[f"{name}, line by line"] = [record.text for record in read] == lines
    scores = [gsm8k_right(data / "gsm8k/test.jsonl", offset) for offset in (0, 1, -1)]
    checks["GSM8K's solutions are right, and wrong when off by one"] = scores == [1319, 0, 0]
    for name, passed in (checks := checks | false_alarms(data)).items():
        print(f"{'ok' if passed else 'FAILED':6}  {name}")
    raise SystemExit(not all(checks.values()))


if __name__ == "__main__":
    main()
