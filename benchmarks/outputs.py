"""Labels on BANKING77 and JSON on the restaurant bookings, with no training key but `epochs`."""

import argparse
import json
from pathlib import Path
from typing import Any

from scratch import MODEL, Project
from sklearn.metrics import accuracy_score, f1_score

from lm_assets.data.output.spec import OutputSpec
from lm_assets.evaluation.calibration import calibration_error

SLOTS = ("date", "time", "people", "first_name", "last_name")


def build(project: Project, name: str, **recipe: Any) -> None:
    project.root.mkdir(parents=True, exist_ok=True)
    project.run("lm-assets", "init")
    (project.root / f"recipes/{name}.yaml").write_text(json.dumps({"model": {"name": MODEL}} | recipe))
    print(project.run("lm-assets", "build", f"{name}/evaluation"))


def banking77(project: Project, data: Path, train: dict[str, Any], test: bool) -> None:
    """The test file is read by `predict`, so training has all of its rows, as in the data set's paper."""
    sources = [str(data / "banking77/train.csv")]
    build(project, "bank", data={"sources": sources}, output={"labels": True}, train=train)
    if not test:
        return
    file = str(data / "banking77/test.csv")
    project.run(
        "lm-assets", "predict", "bank", file, "--output", "bank.jsonl", "--overwrite", "--parallel", "64"
    )
    with (project.root / "bank.jsonl").open() as lines:
        rows = list(map(json.loads, lines))
    spec = OutputSpec.read(project.root / "outputs/bank/lora_adapter")
    truth, given, sure = ([row[key] for row in rows] for key in ("category", "prediction", "confidence"))
    right = [wanted == answer for wanted, answer in zip(truth, given, strict=True)]
    print(
        f"Predictions that are a label: {sum(answer in spec.labels for answer in given):,} of {len(rows):,}"
    )
    print(
        f"Accuracy {accuracy_score(truth, given):.4f}, macro-F1 {f1_score(truth, given, average='macro'):.4f}"
    )
    print(f"Expected calibration error {calibration_error(sure, right):.4f}, with {spec.calibration}")


def bookings(project: Project, data: Path, train: dict[str, Any]) -> None:
    properties = {slot: {"type": ["string", "null"]} for slot in SLOTS}
    schema = {"type": "object", "properties": properties, "required": SLOTS, "additionalProperties": False}
    project.root.mkdir(parents=True, exist_ok=True)
    (project.root / "booking.json").write_text(json.dumps(schema))
    columns = {"prompt": "question", "input": "asked_for", "completion": "answer"}
    build(
        project,
        "bookings",
        data={"sources": [{"path": str(data / "bookings/train.jsonl"), "columns": columns}]},
        output={"schema": "booking.json"},
        train=train,
        evaluation=[{"source": str(data / "bookings/test.jsonl")}],
    )
    manifest = json.loads((project.root / "outputs/bookings/evaluation/manifest.json").read_bytes())
    for name, field in manifest["metrics"]["results"]["test"]["fields"].items():
        print(f"{name}: {field['accuracy']:.3f} of the {field['filled']} rows that fill it")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of the public data")
    parser.add_argument("set", choices=("banking77", "bookings"))
    parser.add_argument("--project", type=Path, required=True, help="a folder, which keeps what is built")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--first-beta", type=float, help="try this, and score only the validation split")
    options = parser.parse_args()
    project, data, train = Project(options.project), options.data.resolve(), {"epochs": options.epochs}
    train |= {"betas": [options.first_beta, 0.999]} if options.first_beta else {}
    if options.set == "banking77":
        banking77(project, data, train, test=not options.first_beta)
    else:
        bookings(project, data, train)


if __name__ == "__main__":
    main()
