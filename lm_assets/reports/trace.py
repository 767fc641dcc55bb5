"""Which files and rows each model was trained on. This reads the record of builds, which outlives results."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_assets.assets.data.training_set import in_index_order
from lm_assets.assets.kinds import KINDS, trained_assets
from lm_assets.data.dataset.index import Examples, Fate
from lm_assets.data.dataset.order import shuffled
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.errors import UserError
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.store.outputs import fingerprint_at, output_path
from lm_assets.store.records import Record, all_builds
from lm_assets.store.store import Store

_SHORTEST_PREFIX = 6


@dataclass
class Tracer:
    store: Store

    @cached_property
    def history(self) -> list[Record]:
        return sorted(all_builds(self.store), key=lambda record: record["time"])

    @cached_property
    def records(self) -> dict[Any, Record]:
        """The latest for each fingerprint, and for each recipe and fingerprint."""
        latest: dict[Any, Record] = {record["fingerprint"]: record for record in self.history}
        return latest | {(record["recipe"], record["fingerprint"]): record for record in self.history}

    @cached_property
    def _trainings(self) -> list[Record]:
        """Newest first. A model has one for each set of files that was found to give its tokens."""
        trained = trained_assets()
        return [record for record in reversed(self.history) if record["asset"] in trained]

    @cached_property
    def models(self) -> list[Record]:
        return self._newest(self._trainings)

    @staticmethod
    def _newest(records: Iterable[Record]) -> list[Record]:
        first: dict[tuple[str, str], Record] = {}
        for record in records:
            first.setdefault((record["recipe"], record["fingerprint"]), record)
        return list(first.values())

    def trace(self, subject: str) -> list[dict[str, Any]]:
        path = self.store.project / subject
        if models := [model for model in self.models if model["recipe"] == subject]:
            return [self.backward(model) for model in models]
        prefix = (fingerprint_at(path) or path.resolve().name) if path.is_dir() else subject.lower()
        if len(prefix) >= _SHORTEST_PREFIX:
            matched = {self._trained(r) for r in self.history if r["fingerprint"].startswith(prefix)}
            if models := [model for model in self.models if model["fingerprint"] in matched]:
                return [self.backward(model) for model in models]
        if found := self._forward(subject, path):
            return found
        if path.is_file():
            return []
        raise UserError(f"`{subject}` is no recipe, output, fingerprint or source file of a trained model.")

    def backward(self, model: Record, only: set[str] | None = None) -> dict[str, Any]:
        """With `only`, just the files that have those hashes."""
        recipe, asset, fingerprint = model["recipe"], model["asset"], model["fingerprint"]
        data, manifest = self._data(model), self.store.manifest(asset, fingerprint)
        rows = self._rows(data, manifest) if manifest else {}
        files = [
            {"name": name, "sha256": digest, "now": self._state(name, digest)} | rows.get(digest, {})
            for name, digest in data.get("files", {}).items()
            if only is None or digest in only
        ]
        parent = self._parent(model)
        teachers = [
            {"name": name, "answered": answered, "model": teacher and self.backward(teacher, only)}
            for name, answered, teacher in self._teachers(model)
        ]
        return {
            "recipe": recipe,
            "asset": asset,
            "fingerprint": fingerprint,
            "built": manifest["created"] if manifest else model["time"],
            "state": "removed" if not manifest else "current" if self._current(model) else "earlier",
            "files": files,
            "derived": self._derived.get((recipe, fingerprint), {}),
            "starts_from": parent and self.backward(parent, only),
        } | ({"teachers": teachers} if teachers else {})

    def _forward(self, subject: str, path: Path) -> list[dict[str, Any]]:
        """By the file's name, and by its content under any other name."""
        own = {self.store.file_hashes.of(path)} if path.is_file() else set()
        for name, digest in {pair for record in self.history for pair in record["files"].items()}:
            named = name.partition("#")[0]
            if subject in (name, named) or (self.store.project / named).resolve() == path.resolve():
                own.add(digest)

        def saw(model: Record | None) -> bool:
            if not model:
                return False
            behind = [self._parent(model), *(teacher for *_, teacher in self._teachers(model))]
            return not own.isdisjoint(self._data(model).get("files", {}).values()) or any(map(saw, behind))

        return [self.backward(model, own) for model in self._newest(filter(saw, self._trainings))]

    def _current(self, model: Record) -> bool:
        return (
            fingerprint_at(output_path(self.store, model["recipe"], model["asset"])) == model["fingerprint"]
        )

    def _data(self, model: Record) -> Record:
        index = model["inputs"]["training_set"]
        return self.records.get((model["recipe"], index)) or self.records.get(index, {})

    def _parent(self, model: Record) -> Record | None:
        base = self.records.get(model["inputs"]["base_weights"], {})
        adapter = self._model_behind(model["inputs"].get("starting_adapter"))
        return adapter or self._model_behind(base.get("inputs", {}).get("model"))

    def _teachers(self, model: Record) -> list[tuple[str, list[str] | None, Record | None]]:
        """Each one's name, the files that it answered (None in distillation), and any record of it."""
        data, files = self._data(model), dict[tuple[str, str], list[str]]()
        for shard, *_ in data.get("inputs", {}).get("packed_shards", ()):
            answers = self._input(self.records.get((model["recipe"], shard), {}), "teacher_answers")
            if name := answers.get("names", {}).get("teacher"):
                digest = self._input(answers, "raw_corpus").get("inputs", {}).get("file")
                own = files.setdefault((name, str(answers["inputs"]["teacher"])), [])
                own += [file for file, known in data["files"].items() if known == digest and file not in own]
        found: list[Any] = [
            (name, own, self._model_behind(weights)) for (name, weights), own in files.items()
        ]
        if weights := model["inputs"].get("teacher"):
            teacher = self._model_behind(weights)
            unnamed = f"the recipe {teacher['recipe']}" if teacher else f"the weights {weights}"
            found.append((model.get("names", {}).get("teacher", unnamed), None, teacher))
        return found

    def _input(self, record: Record, name: str) -> Record:
        return self.records.get((record.get("recipe"), record.get("inputs", {}).get(name)), {})

    def _model_behind(self, weights: str | None) -> Record | None:
        """Where a recipe trained these weights."""
        record = self.records.get(weights)
        return self.records.get(self._trained(record)) if record else None

    def _trained(self, record: Record) -> str | None:
        """The trained model that this is, or was made from."""
        if record["asset"] in trained_assets():
            return record["fingerprint"]
        inputs = (record["inputs"].get(kind.name) for kind in KINDS)
        sources = (self.records.get(source) for source in inputs if isinstance(source, str))
        return next(filter(None, map(self._trained, filter(None, sources))), None)

    @cached_property
    def _derived(self) -> dict[tuple[str, str | None], dict[str, str]]:
        """By recipe and model: the latest fingerprint of each asset that was made from it."""
        found: dict[tuple[str, str | None], dict[str, str]] = {}
        for record in self.history:
            if not record["partition"] and (model := self._trained(record)) != record["fingerprint"]:
                found.setdefault((record["recipe"], model), {})[record["asset"]] = record["fingerprint"]
        return found

    def _state(self, name: str, digest: str) -> str | None:
        path = self.store.project / name
        path = path if path.exists() else self.store.project / name.rpartition("#")[0]
        if ":" in name.partition("/")[0]:  # It is not in a folder here.
            return None
        if not path.is_file():
            return "gone"
        return "unchanged" if self.store.file_hashes.of(path) == digest else "edited"

    def _rows(self, data: Record, manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """By each file's hash. A run of less than an epoch has seen only some of its training rows."""
        if not (index := data and self.store.find("training_set", data["fingerprint"])):
            return {}
        examples = Examples(index.path, [], "train", index.metrics["max_length"], "document")
        settings, metrics, fates = (
            manifest["settings"],
            manifest["metrics"],
            np.load(index.path / "fates.npy"),
        )
        count = metrics.get("result_step", metrics["steps"]) * stored_setting(settings, "train.batch_size")
        count = min(count, max(1, round(settings.get("train.epochs", 1) * len(examples))))
        seen = np.zeros(len(fates), bool)
        seen[
            examples.documents(shuffled(len(examples), stored_setting(settings, "train.seed"), 0)[:count])
        ] = True
        kinds = {"trained_rows": seen, "validation_rows": fates == Fate.VALIDATION}
        found: dict[str, dict[str, Any]] = {}
        for place, (fingerprint, *_) in enumerate(in_index_order(data["inputs"]["packed_shards"], index)):
            shard = self.store.find("packed_shards", fingerprint)
            if shard and (corpus := self._corpus(shard.manifest["inputs"])):
                (rows,), part = read_columns(shard.path, ["row"]), slice(*examples.starts[place : place + 2])
                own = found.setdefault(corpus["inputs"]["file"], {kind: rows[:0] for kind in kinds})
                own |= {kind: np.union1d(own[kind], rows[chosen[part]]) for kind, chosen in kinds.items()}
        return {digest: {kind: _ranges(rows) for kind, rows in own.items()} for digest, own in found.items()}

    def _corpus(self, inputs: dict[str, Any]) -> dict[str, Any] | None:
        """The manifest of the `raw_corpus` behind a shard's inputs."""
        if answers := inputs.get("teacher_answers"):
            inputs = (self.store.manifest("teacher_answers", answers) or {}).get("inputs", {})
        return self.store.manifest("raw_corpus", inputs["raw_corpus"]) if "raw_corpus" in inputs else None


def _ranges(rows: NDArray) -> list[list[int]]:
    """Each run of neighbours, as its first and its last."""
    gaps = np.diff(rows) > 1
    return np.stack([rows[np.r_[True, gaps]], rows[np.r_[gaps, True]]], 1).tolist() if len(rows) else []
