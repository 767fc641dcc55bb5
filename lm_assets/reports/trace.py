"""Which files and rows each model was trained on. This reads the record of builds, which outlives results."""

import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm_assets.assets.data.packed_shards import shard_origin
from lm_assets.assets.data.raw_corpus import IMAGE_NAMES
from lm_assets.assets.data.training_set import in_index_order
from lm_assets.assets.kinds import KINDS, trained_assets
from lm_assets.data.dataset.index import Examples, Fate
from lm_assets.data.dataset.order import shuffled
from lm_assets.data.images.reading import LocalFolder
from lm_assets.data.readers.file_types import is_picture
from lm_assets.data.readers.source_file import partition_name
from lm_assets.data.tokenizing.shards import read_columns
from lm_assets.errors import UserError
from lm_assets.recipe.fingerprinting import stored_setting
from lm_assets.registry.references import is_prefix
from lm_assets.store.outputs import fingerprint_at, output_path
from lm_assets.store.records import History, Record
from lm_assets.store.store import Store


class Tracer:
    def __init__(self, store: Store) -> None:
        self.store, self.history, trained = store, History(store), trained_assets()
        self._trainings = [record for record in reversed(self.history.records) if record["asset"] in trained]
        """Newest first. A model has one for each set of files that gave its tokens."""
        self.models = _first_of_each(self._trainings)
        self._image_shards: dict[tuple[str, str], dict[str, str]] = {}
        """By recipe and training set: the shard of each file that has images."""

    def trace(self, subject: str) -> list[dict[str, Any]]:
        path = self.store.project / subject
        if models := [model for model in self.models if model["recipe"] == subject]:
            return [self.backward(model) for model in models]
        prefix = (fingerprint_at(path) or path.resolve().name) if path.is_dir() else subject
        matched = {self._trained(r) for r in self.history.records if is_prefix(prefix, r["fingerprint"])}
        if models := [model for model in self.models if model["fingerprint"] in matched]:
            return [self.backward(model) for model in models]
        if models := self._forward(subject, path):
            return models
        if path.is_file():
            return []
        raise UserError(f"`{subject}` is no recipe, output, fingerprint or source file of a trained model.")

    def backward(self, model: Record, only: set[str] | None = None) -> dict[str, Any]:
        """Where a model came from. With `only`, it lists just the files that have those hashes."""
        recipe, asset, fingerprint = model["recipe"], model["asset"], model["fingerprint"]
        data, manifest = self.history.input(model, "training_set"), self.store.manifest(asset, fingerprint)
        rows = self._rows(data, manifest) if manifest else {}
        files = [
            {"name": name, "sha256": digest, "now": self._state(name, digest)}
            | rows.get(digest, {})
            | self._changed_images(data, name)
            for name, digest in data.get("files", {}).items()
            if only is None or digest in only
        ]
        parent, linked = self._parent(model), fingerprint_at(output_path(self.store, recipe, asset))
        teachers = [
            {"name": name, "answered": answered, "model": self.backward(teacher, only) if teacher else None}
            for name, answered, teacher in self._teachers(model)
        ]
        return {
            "recipe": recipe,
            "asset": asset,
            "fingerprint": fingerprint,
            "built": manifest["created"] if manifest else model["time"],
            "state": "removed" if not manifest else "current" if linked == fingerprint else "earlier",
            "files": files,
            "derived": self._derived.get((recipe, fingerprint), {}),
            "starts_from": self.backward(parent, only) if parent else None,
        } | ({"teachers": teachers} if teachers else {})

    def _forward(self, subject: str, path: Path) -> list[dict[str, Any]]:
        """The models that have seen a file, under this name or with this content."""
        digests = {self.store.file_hashes.of(path)} if path.is_file() else set()
        for name, digest in {pair for record in self.history.records for pair in record["files"].items()}:
            named = name.partition("#")[0]
            if subject in (name, named) or (self.store.project / named).resolve() == path.resolve():
                digests.add(digest)

        def saw(model: Record) -> bool:
            if not model:
                return False
            behind = [self._parent(model), *(teacher for *_, teacher in self._teachers(model))]
            files = (data := self.history.input(model, "training_set")).get("files", {})
            naming = {
                files[name] for name in files if is_picture(subject) and names_it(self._images(data, name))
            }
            naming_it.update(naming)
            return bool(naming) or not digests.isdisjoint(files.values()) or any(map(saw, behind))

        def names_it(images: dict[Path, str | None]) -> bool:
            return path.resolve() in images or not digests.isdisjoint(images.values())

        naming_it: set[str] = set()
        models = _first_of_each(filter(saw, self._trainings))
        return [self.backward(model, digests | naming_it) for model in models]

    def _images(self, data: Record, name: str) -> dict[Path, str | None]:
        """The images that one of a training set's files named, with their hashes. Empty after `gc`."""
        if (key := (data["recipe"], data["fingerprint"])) not in self._image_shards:
            records = (self.history.latest(shard, key[0]) for shard, *_ in data["inputs"]["packed_shards"])
            self._image_shards[key] = {
                partition_name(record["partition"]): record["fingerprint"]
                for record in records
                if "processor" in record.get("inputs", ())
            }
        shard = name in self._image_shards[key] and self.store.manifest(
            "packed_shards", self._image_shards[key][name]
        )
        if not (corpus := shard and shard_origin(self.store, shard)[0]):
            return {}
        folder, hashes = (
            LocalFolder((self.store.project / name).parent),
            self.store.read_json(corpus, IMAGE_NAMES),
        )
        return {folder.locate(image).resolve(): digest for image, digest in hashes.items()}

    def _changed_images(self, data: Record, name: str) -> dict[str, Any]:
        """Marks a file as edited if an image that it names is."""
        images = self._images(data, name).items()
        changed = [
            path
            for path, digest in images
            if digest != (self.store.file_hashes.of(path) if path.is_file() else None)
        ]
        if not changed:
            return {}
        project = self.store.project.resolve()
        state = {"now": "edited"} if (self.store.project / name.partition("#")[0]).exists() else {}
        return state | {"changed_images": [os.path.relpath(path, project) for path in changed]}

    def _parent(self, model: Record) -> Record:
        """The model whose adapter or weights it started from. Empty if no recipe here trained that."""
        base = self.history.input(model, "base_weights").get("inputs", {}).get("model")
        return self._model_behind(model["inputs"].get("starting_adapter")) or self._model_behind(base)

    def _teachers(self, model: Record) -> list[tuple[str, list[str] | None, Record]]:
        """Each teacher's name, the files that it answered (None in distillation), and any record of it."""
        history, answered = self.history, dict[tuple[str, str], list[str]]()
        data = history.input(model, "training_set")
        for shard, *_ in data.get("inputs", {}).get("packed_shards", ()):
            answers = history.input(history.latest(shard, model["recipe"]), "teacher_answers")
            if name := answers.get("names", {}).get("teacher"):
                digest = history.input(answers, "raw_corpus").get("inputs", {}).get("file")
                files = answered.setdefault((name, str(answers["inputs"]["teacher"])), [])
                files += [
                    file for file in data["files"] if data["files"][file] == digest and file not in files
                ]
        teachers: list[Any] = [(name, answered[name, key], self._model_behind(key)) for name, key in answered]
        if weights := model["inputs"].get("teacher"):
            teacher = self._model_behind(weights)
            unnamed = f"the recipe {teacher['recipe']}" if teacher else f"the weights {weights}"
            teachers.append((model.get("names", {}).get("teacher", unnamed), None, teacher))
        return teachers

    def _model_behind(self, weights: str | None) -> Record:
        """The record of the trained model that these weights come from. Empty if there is none."""
        record = self.history.latest(weights)
        return record and self.history.latest(self._trained(record))

    def _trained(self, record: Record) -> str | None:
        """The trained model that this is, or was made from."""
        if record["asset"] in trained_assets():
            return record["fingerprint"]
        inputs = (record["inputs"].get(kind.name) for kind in KINDS)
        sources = (self.history.latest(source) for source in inputs if isinstance(source, str))
        return next(filter(None, map(self._trained, filter(None, sources))), None)

    @cached_property
    def _derived(self) -> dict[tuple[str, str | None], dict[str, str]]:
        """By recipe and model: the latest fingerprint of each asset that was made from it."""
        derived: dict[tuple[str, str | None], dict[str, str]] = {}
        for record in self.history.records:
            if not record["partition"] and (model := self._trained(record)) != record["fingerprint"]:
                derived.setdefault((record["recipe"], model), {})[record["asset"]] = record["fingerprint"]
        return derived

    def _state(self, name: str, digest: str) -> str | None:
        path = self.store.project / name
        path = path if path.exists() else self.store.project / name.rpartition("#")[0]
        if ":" in name.partition("/")[0]:  # It is not in a folder here.
            return None
        if not path.is_file():
            return "gone"
        return "unchanged" if self.store.file_hashes.of(path) == digest else "edited"

    def _rows(self, data: Record, manifest: dict[str, Any]) -> dict[str, dict[str, Any]]:
        """The rows used, by each file's hash. A run of less than an epoch has seen only some of them."""
        if not (index := data and self.store.find("training_set", data["fingerprint"])):
            return {}
        examples = Examples(index.path, [], "train", index.metrics["max_length"], "document")
        settings, metrics = manifest["settings"], manifest["metrics"]
        count = metrics.get("result_step", metrics["steps"]) * stored_setting(settings, "train.batch_size")
        count = min(count, max(1, round(settings.get("train.epochs", 1) * len(examples))))
        order = shuffled(len(examples), stored_setting(settings, "train.seed"), 0)
        fates = np.load(index.path / "fates.npy")
        seen = np.zeros(len(fates), bool)
        seen[examples.documents(order[:count])] = True
        kinds = {"trained_rows": seen, "validation_rows": fates == Fate.VALIDATION}
        files: dict[str, dict[str, Any]] = {}
        for place, (fingerprint, *_) in enumerate(in_index_order(data["inputs"]["packed_shards"], index)):
            shard = self.store.find("packed_shards", fingerprint)
            if shard and (corpus := shard_origin(self.store, shard.manifest)[0]):
                (rows,), part = read_columns(shard.path, ["row"]), slice(*examples.starts[place : place + 2])
                used = files.setdefault(corpus["inputs"]["file"], {kind: rows[:0] for kind in kinds})
                used |= {kind: np.union1d(used[kind], rows[chosen[part]]) for kind, chosen in kinds.items()}
        return {
            digest: {kind: _ranges(rows) for kind, rows in used.items()} for digest, used in files.items()
        }


def _first_of_each(records: Iterable[Record]) -> list[Record]:
    """One record for each recipe and fingerprint."""
    first: dict[tuple[str, str], Record] = {}
    for record in records:
        first.setdefault((record["recipe"], record["fingerprint"]), record)
    return list(first.values())


def _ranges(rows: NDArray) -> list[list[int]]:
    """Each stretch of consecutive rows, as its first and its last."""
    gaps = np.diff(rows) > 1
    return np.stack([rows[np.r_[True, gaps]], rows[np.r_[gaps, True]]], 1).tolist() if len(rows) else []
