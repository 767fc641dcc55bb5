"""Writes docs/reference/keys.md from the recipe schema."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lm_assets.recipe.loader import json_schema
from lm_assets.recipe.tuned_defaults import TUNED

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "keys.md"
TUNED_WHERE = "for [a supervised adapter](../training.md#the-defaults)"
SECTIONS = {
    "Model": "model",
    "Data": "data",
    "Source": "data.sources[]",
    "Columns": "data.sources[].columns",
    "Answers": "data.sources[].answers",
    "Images": "images",
    "Output": "output",
    "Adapter": "adapter",
    "Eva": "adapter.eva",
    "AdaLora": "adapter.adalora",
    "Objective": "objective",
    "Train": "train",
    "Galore": "train.galore",
    "Tracking": "tracking",
    "Evaluation": "evaluation[]",
    "Merged": "merged",
    "Gguf": "gguf",
    "Hub": "hub",
    "Halving": "halving",
}


def table(section: dict[str, Any], tuned: dict[str, Any]) -> Iterator[str]:
    """`tuned` has the section's defaults for a supervised adapter."""
    yield "| Key | Default | Meaning |\n|-|-|-|"
    for key, entry in section["properties"].items():
        forms = [entry, entry.get("items", {}), *entry.get("anyOf", ())]
        choices = [f"`{choice}`" for form in forms for choice in form.get("enum", ())]
        meaning = entry.get("description", "See below.").replace("\n", " ") + (
            f" Choices: {', '.join(choices)}." if choices else ""
        )
        default = entry.get("default")
        shown = "" if default is None or isinstance(default, list | dict) else json.dumps(default).strip('"')
        shown = json.dumps(default) if default and isinstance(default, list) else shown
        defaults = [f"`{shown}`"] if shown else []
        defaults += [f"`{json.dumps(tuned[key]).strip(chr(34))}` {TUNED_WHERE}"] if key in tuned else []
        yield f"| `{key}` | {'; '.join(defaults)} | {meaning} |"


def page() -> str:
    schema = json_schema()
    lines = ["# Recipe keys", "", "`scripts/write_key_reference.py` writes this page from the schema.", ""]
    lines += table(schema, {})
    for name, path in SECTIONS.items():
        section = schema["$defs"][name].get("anyOf", [schema["$defs"][name]])[-1]
        lines += ["", f"## `{path}`", "", section["description"], "", *table(section, TUNED.get(name, {}))]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
