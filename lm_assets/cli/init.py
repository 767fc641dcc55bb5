"""`lm-assets init`."""

import json
import re
from collections import Counter
from itertools import chain, count
from pathlib import Path

from lm_assets.cli.arguments import EXAMPLES
from lm_assets.data.readers.file_types import is_picture
from lm_assets.data.readers.finding import SAMPLES
from lm_assets.errors import UserError
from lm_assets.examples.shop import shop_files
from lm_assets.recipe.loader import BUILT_IN_DEFAULT, is_built_in, json_schema, load_recipe, recipe_files
from lm_assets.recipe.peers import writing
from lm_assets.recipe.peers.converting import convert

SCAFFOLD = Path(__file__).parent / "scaffold"
_SCHEMA_LINE = "# yaml-language-server: $schema=../recipe.schema.json\n"


def run(folder: Path, example: str | None, config: Path | None = None) -> None:
    existing = recipe_files(folder)
    name = example if example and not is_built_in(folder, "default") else "default"
    files = {
        **{name: (SCAFFOLD / name).read_bytes() for name in ("dagster.yaml", "workspace.yaml", "dg.toml")},
        ".gitignore": (SCAFFOLD / "gitignore").read_bytes(),
        "recipe.schema.json": (json.dumps(json_schema(), indent=2) + "\n").encode(),
    }
    report = []
    if config:
        conversion = convert(config, folder)
        recipe = (_SCHEMA_LINE + writing.recipe_text(conversion, config)).encode()
        name, report = _free_name(existing, config, recipe), ["", *writing.report(conversion)]
        files[f"recipes/{name}.yaml"] = recipe
        files |= {path: text.encode(errors="replace") for path, text in conversion.files.items()}
    elif existing.get(name, [BUILT_IN_DEFAULT]) == [BUILT_IN_DEFAULT]:
        example_file = EXAMPLES / f"{example}.yaml" if example else BUILT_IN_DEFAULT
        files |= _recipe_and_samples(name, example_file.read_text())
        files |= _generated_data(example)
    _write(folder, files)
    for line in report:
        print(line)
    try:
        asset = load_recipe(folder, name).result_asset
    except UserError:
        asset = "lora_adapter"
    selection = asset if name == "default" else f"{name}/{asset}"
    print(f"\nIn {folder.resolve()}, train with:\n  dagster asset materialize --select {selection}")
    print("or open the UI with:\n  dagster dev")


def _generated_data(example: str | None) -> dict[str, bytes]:
    if example == "receipts":
        from lm_assets.examples.receipts import receipt_files

        return receipt_files()
    return shop_files(str(SAMPLES / "shop.py")) if example == "agent" else {}


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """Writes the files that do not exist yet, and says which. A folder's pictures share one line."""
    pictures: Counter[tuple[str, Path]] = Counter()
    for relative, content in files.items():
        path = folder / relative
        done = "Kept" if path.exists() else "Wrote"
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        if is_picture(relative):
            pictures[done, path.parent] += 1
        else:
            print(f"{done} {path}")
    for (done, parent), number in pictures.items():
        print(f"{done} {number} picture{'s' * (number != 1)} in {parent}")


def _free_name(existing: dict[str, list[Path]], config: Path, recipe: bytes) -> str:
    """The first name that is unused, or whose file is this very recipe."""
    stem = "_".join(re.findall(r"[A-Za-z0-9_]+", config.stem)) or "converted"
    for name in chain(["default", stem], (f"{stem}_{number}" for number in count(2))):
        path = existing.get(name, [BUILT_IN_DEFAULT])[0]
        if path == BUILT_IN_DEFAULT or (path.suffix == ".yaml" and path.read_bytes() == recipe):
            break
    return name


def _recipe_and_samples(name: str, recipe: str) -> dict[str, bytes]:
    """An example's recipe and data files, with those of the recipe that it starts from."""
    files = {f"recipes/{name}.yaml": (_SCHEMA_LINE + recipe.replace("bundled:", "data/")).encode()}
    for sample in re.findall(r"bundled:([\w.]+)", recipe):
        files[f"data/{sample}"] = (SAMPLES / sample).read_bytes()
    for parent in re.findall(r"^  recipe: (\w+)", recipe, re.MULTILINE):
        files |= _recipe_and_samples(parent, (EXAMPLES / "parents" / f"{parent}.yaml").read_text())
    return files
