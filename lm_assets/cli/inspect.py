"""`lm-assets inspect`."""

import os
import sys
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import islice
from json import dumps
from typing import Any

import numpy as np
from PIL.Image import Image

from lm_assets.assets.data.training_set import members, tokens_per_source
from lm_assets.cli.recipe_choice import chosen_graph
from lm_assets.cli.terminal import say, warn
from lm_assets.data.dataset.index import LEFT_OUT, REMOVALS
from lm_assets.data.images.decoding import decode_image
from lm_assets.data.tokenizing.marking import marked
from lm_assets.progress import printable
from lm_assets.reports.inspection import Inspection
from lm_assets.reports.thumbnails import contact_sheet, thumbnail

_TOKENS_SHOWN, _ROWS_SHOWN, _THUMBNAILS = 600, 20, 120


def run(recipe: str, settings: list[str], json: bool, removed: bool, limit: int | None) -> None:
    inspection = Inspection(chosen_graph(recipe, settings), warn)
    if json:
        for entry in islice(inspection.removed() if removed else inspection.examples(), limit):
            print(dumps(entry))
    elif removed:
        _show_removed(inspection, 20 if limit is None else limit)
    else:
        _show_examples(inspection, 3 if limit is None else limit)


def _show_removed(inspection: Inspection, limit: int) -> None:
    reasons: Counter[str] = Counter()
    for number, entry in enumerate(inspection.removed()):
        if number < limit:
            say(f"{entry['source']}, row {entry['row']}: {entry['reason']}")
        reasons[entry["reason"]] += 1
    print(f"\n{reasons.total():,} rows are left out.")
    for reason, count in reasons.most_common(20):
        say(f"{count:>9,}  {reason}")


class _Pictures:
    """Numbers the images that are shown, and puts their thumbnails in a file, since a terminal draws none."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection, self._count = inspection, 0
        self._thumbnails: list[Image] = []

    def describe(self, source: str, image: dict[str, Any]) -> str:
        """The text that stands for an image's placeholders."""
        name, content = self._inspection.picture(source, image["sha256"])
        picture, self._count = decode_image(content), self._count + 1
        if self._count <= _THUMBNAILS:
            self._thumbnails.append(thumbnail(picture))
        size = f"{picture.width} x {picture.height} pixels, {image['end'] - image['start']:,} tokens"
        return f"[image {self._count}: {printable(name or image['sha256'][:12])}, {size}]"

    def save(self) -> None:
        if not self._thumbnails:
            return
        graph = self._inspection.graph
        path = graph.store.project / "outputs" / "reports" / f"{graph.name}.images.png"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(contact_sheet(self._thumbnails))
        except OSError as error:
            return warn(f"There are no thumbnails, since {path} cannot be written ({error.strerror}).")
        which = "these images" if self._count <= _THUMBNAILS else f"the first {_THUMBNAILS} images"
        say(f"Thumbnails of {which}: {path}")


def _show_examples(inspection: Inspection, limit: int) -> None:
    colour = (sys.stdout.isatty() or os.environ.get("FORCE_COLOR")) and not os.environ.get("NO_COLOR")
    start, end = ("\x1b[1;32m", "\x1b[0m") if colour else ("⟦", "⟧")
    decode = partial(inspection.graph.resolved.tokenizer.load().decode, skip_special_tokens=False)
    pictures = _Pictures(inspection)
    for example in islice(inspection.examples(), limit):
        size, room, at, shown = len(example["input_ids"]), _TOKENS_SHOWN, 0, ""
        kind = ", ".join(example[key] for key in ("split", "side") if key in example)
        say(f"--- {example['source']}, row {example['row']} ({kind}, {size:,} tokens)")
        for image in [*example.get("images", ()), None]:
            stop = image["start"] if image else size
            ids, mask = (np.array(example[key][at:stop][:room]) for key in ("input_ids", "loss_mask"))
            for text, on in marked(ids, mask, decode) if len(ids) else ():
                shown += (start + printable(text) + end) if on else printable(text)
            if len(ids) < stop - at:
                shown += " ..."
                break
            if image:
                shown += pictures.describe(example["source"], image)
                at, room = image["end"], room - len(ids)
        print(shown + "\n")
    pictures.save()

    metrics = inspection.index.metrics
    print(
        f"{metrics['train_rows']:,} training rows and {metrics['validation_rows']:,} validation rows. "
        f"{start}Trained tokens{end} are {metrics['trained_share']:.0%} of {metrics['tokens']:,}."
    )
    for source, tokens in tokens_per_source(inspection.graph, inspection.index).items():
        say(f"{tokens:>13,} tokens from {source}")
    counts = {"truncated": metrics["rows_truncated"], "rejected": metrics["rows_rejected"]}
    entries = members(inspection.graph, inspection.index)
    files = [inspection.results[entry.corpus].metrics for entry in entries]
    counts[f"left out: {LEFT_OUT}"] = sum(file["rows_left_out"] for file in files)
    counts |= {
        f"removed: {why}": metrics["rows_removed"].get(kind.name.lower()) for kind, why in REMOVALS.items()
    }
    for label, count in counts.items():
        if count:
            print(f"{count:>13,} rows {label}")
    if lost := metrics["targets_lost"]:
        print(f"{lost:>13,} targets, or {metrics['targets_lost_share']:.1%}, are lost to `data.max_length`")
    _show_rows(inspection.redacted(), "have a credential or personal data replaced", "redacted")
    _show_rows(
        inspection.personal_data(), "hold personal data, which `data.redact` can mask", "personal_data"
    )
    if unused := sorted({name for file in files for name in file["unused_fields"]}):
        say(f"Fields that were not used: {', '.join(unused)}")


def _show_rows(rows: Iterator[dict[str, Any]], what: str, json_key: str) -> None:
    if first := list(islice(rows, _ROWS_SHOWN)):
        more = sum(1 for _ in rows)
        print(f"{len(first) + more:>13,} rows {what}:")
        for row in first:
            say(f"{'':>14}{row['source']}, row {row['row']}: {', '.join(row['kinds'])}")
        if more:
            print(f"{'':>14}With `--json`, each such row has the key `{json_key}`.")
