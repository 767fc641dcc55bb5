"""Learning from pictures: the `receipts` example, or scikit-learn's digits with the example's recipe.

It scores the held-out pictures, and again with the pictures shuffled among their rows.

conda-forge's llama.cpp uses no AVX, and takes most of a minute for a picture. With MTMD_BACKEND_DEVICE=BLAS
and LLAMA_ARG_FLASH_ATTN=off in the environment, it is five times as fast.
"""

import argparse
import base64
import csv
import json
import sys
from pathlib import Path
from random import Random

import numpy as np
from PIL import Image
from scratch import Project
from sklearn.datasets import load_digits

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from lm_assets.recipe.files import read_foreign
from lm_assets_tests.exports.servers import llama_server

Rows = list[dict[str, str]]

DIGITS = {"train": slice(0, 12), "held_out": slice(-5, None)}
"""Which of each digit's pictures are taken."""


def write_table(path: Path, rows: Rows) -> None:
    with path.open("w", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


def write_digits(folder: Path) -> None:
    """Their 8 by 8 pixels count ink from 0 to 16. The processor enlarges them."""
    folder.mkdir(exist_ok=True)
    digits = load_digits()
    for split, part in DIGITS.items():
        rows = []
        for digit in range(10):
            for at in np.flatnonzero(digits.target == digit)[part]:
                Image.fromarray((255 - digits.images[at] * 255 / 16).astype(np.uint8)).save(
                    folder / f"{at}.png"
                )
                rows.append({"file_name": f"{at}.png", "prompt": "Which digit is this?", "label": str(digit)})
        write_table(folder / f"{split}.csv", rows)


def held_out(folder: Path) -> Rows:
    with (folder / "held_out.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def prepare(project: Project, name: str) -> Path:
    """Writes the data and the recipe, and returns the data's folder."""
    project.root.mkdir(parents=True, exist_ok=True)
    project.run("lm-assets", "init", "--example", "receipts")
    folder, path = project.root / "data" / name, project.root / "recipes/default.yaml"
    if name == "digits":
        write_digits(folder)
    rows = held_out(folder)
    pictures = Random(0).sample([row["file_name"] for row in rows], len(rows))
    shuffled = [row | {"file_name": picture} for row, picture in zip(rows, pictures, strict=True)]
    write_table(folder / "shuffled.csv", shuffled)
    recipe = read_foreign(path, str(path))[0]
    recipe["data"] = {"sources": [f"data/{name}/train.csv"], "validation": [f"data/{name}/held_out.csv"]}
    recipe["evaluation"] = [{"name": "held_out"}, {"source": f"data/{name}/shuffled.csv"}]
    path.write_text(json.dumps(recipe))
    return folder


def transformers_answers(model: Path, folder: Path, rows: Rows) -> list[str]:
    from transformers import AutoModelForImageTextToText, AutoProcessor

    processor, answers = AutoProcessor.from_pretrained(model, backend="pil"), []
    loaded = AutoModelForImageTextToText.from_pretrained(model)
    for row in rows:
        parts = [
            {"type": "image", "path": str(folder / row["file_name"])},
            {"type": "text", "text": row["prompt"]},
        ]
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": parts}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(loaded.dtype)
        written = loaded.generate(**inputs, max_new_tokens=8, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        answers.append(processor.decode(written, skip_special_tokens=True).strip())
    return answers


def llama_cpp_answers(export: Path, folder: Path, rows: Rows, log_folder: Path) -> list[str]:
    answers = []
    with llama_server(export / "model.gguf", log_folder, "--mmproj", export / "mmproj.gguf") as ask:
        for row in rows:
            url = (
                f"data:image/png;base64,{base64.b64encode((folder / row['file_name']).read_bytes()).decode()}"
            )
            parts = [
                {"type": "image_url", "image_url": {"url": url}},
                {"type": "text", "text": row["prompt"]},
            ]
            messages = [{"role": "user", "content": parts}]
            said = ask("/v1/chat/completions", messages=messages, temperature=0, max_tokens=8)
            answers.append(said["choices"][0]["message"]["content"].strip())
    return answers


def compare_with_llama_cpp(project: Project, folder: Path, rows: Rows) -> None:
    """Both answer greedily, and neither is held to the labels."""
    project.run("lm-assets", "build", "gguf_model")
    outputs = project.root / "outputs/default"
    theirs = llama_cpp_answers(outputs / "gguf_model", folder, rows, project.root)
    for name, expected in (
        ("the label", [row["label"] for row in rows]),
        ("transformers' answer", transformers_answers(outputs / "merged_model", folder, rows)),
    ):
        same = sum(one == other for one, other in zip(theirs, expected, strict=True))
        print(f"llama.cpp gives {name} for {same} of {len(theirs)} pictures.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=("receipts", "digits"))
    parser.add_argument("--project", type=Path, required=True, help="a folder, which keeps what is built")
    parser.add_argument("--llama-cpp", action="store_true", help="compare the GGUF export's answers instead")
    parser.add_argument("--rows", type=int, help="compare only this many of the held-out rows")
    options = parser.parse_args()
    folder = prepare(project := Project(options.project.resolve()), options.set)
    if options.llama_cpp:
        return compare_with_llama_cpp(project, folder, held_out(folder)[: options.rows])
    project.run("lm-assets", "build", "evaluation")
    for name, result in project.metrics("evaluation")["results"].items():
        base, trained = (result["scores"]["accuracy"][side]["value"] for side in ("base", "trained"))
        print(f"{name}: accuracy {base:.1%} for the base and {trained:.1%} trained.")


if __name__ == "__main__":
    main()
