"""What `metric: json` says of an answer besides whether it is wholly right."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from lm_assets.data.output.json_schema import Schema

_FIELDS_SCORED = 100
_ABSENT = object()

FieldPath = tuple[str, ...]


def add_field_scores(rows: list[dict[str, Any]], sides: tuple[str, ...], schema: Schema | None) -> None:
    """Gives each side of each row its `scores`: whether it is `valid`, and whether each field is right.

    A field that the reference lacks is right if the answer lacks it too. A list counts as one field.
    """
    references = [json.loads(row["reference"]) for row in rows]
    counts = Counter(path for reference in references for path in _leaves(reference) if path)
    inner = {path[:depth] for path in counts for depth in range(1, len(path))}
    paths = sorted(path for path, _ in counts.most_common(_FIELDS_SCORED) if path not in inner)
    for row, reference in zip(rows, references, strict=True):
        for prediction in map(row.__getitem__, sides):
            parsed = prediction["answer"] is not None
            answer = json.loads(prediction["answer"]) if parsed else None
            scores = {"valid": parsed and not (schema and schema.fault(answer))}
            for path in paths:
                scores[f"field {'.'.join(path)}"] = parsed and _text(answer, path) == _text(reference, path)
            prediction["scores"] = scores


def filled_fields(rows: list[dict[str, Any]], side: str) -> dict[str, dict[str, float]]:
    """For each field, the rows whose reference fills it, and the share of those that are right.

    A field that is mostly null has a high score even if the model never fills it.
    """
    filled, right = Counter[str](), Counter[str]()
    for row in rows:
        reference = json.loads(row["reference"])
        for path in _leaves(reference):
            name, scores = ".".join(path), row[side]["scores"]
            if f"field {name}" in scores and _text(reference, path) not in ("null", '""', "[]"):
                filled[name] += 1
                right[name] += scores[f"field {name}"]
    return {name: {"filled": filled[name], "accuracy": right[name] / filled[name]} for name in sorted(filled)}


def _leaves(value: Any, path: FieldPath = ()) -> Iterator[FieldPath]:
    if not (isinstance(value, dict) and value):
        yield path
        return
    for key, item in value.items():
        yield from _leaves(item, (*path, key))


def _text(value: Any, path: FieldPath) -> str | None:
    """As JSON, since Python takes `true` for 1."""
    for key in path:
        value = value.get(key, _ABSENT) if isinstance(value, dict) else _ABSENT
    return None if value is _ABSENT else json.dumps(value, sort_keys=True)
