"""Writes the record of each model and stopped run that a696519 or 5b652e7 left without one.

It only adds files, each in one step and each worked out from what was there before. So it can be killed at
any point, and two commands can run it at once. What cannot be worked out yet is tried again the next time.
"""

from contextlib import suppress
from functools import cached_property
from typing import Any

from lm_assets.assets.data.packed_shards import shard_origin
from lm_assets.assets.kinds import trained_assets
from lm_assets.engine.resolve.recorded import describe_model
from lm_assets.errors import UserError
from lm_assets.migrations.lost_inputs import LostInputs, adapted_layers, first_release_identity
from lm_assets.recipe.fingerprinting import HARMLESS
from lm_assets.recipe.loader import merged
from lm_assets.recipe.overrides import as_sections
from lm_assets.recipe.stored import dump_recipe, restore_recipe
from lm_assets.store.records import History
from lm_assets.store.runs import run_record, saved_runs
from lm_assets.store.store import Store

_DONE = "migrations/run_records"
_IDENTITY = ("asset", "fingerprint", "version", "settings", "inputs", "contents")
_WEIGHTS = ("base_weights", "merged_model", "trained_model", "lora_adapter")
_INPUTS = {name: (name,) for name in ("base_weights", "training_set", "svd_checkpoint", "reference_scores")}
_INPUTS |= {"teacher": _WEIGHTS, "starting_adapter": _WEIGHTS}  # type: ignore[dict-item]
_KEY_OF_INPUT = {
    "svd_file": "adapter.eva.file",
    "starting_adapter": "adapter.start_from",
    "teacher": "objective.teacher",
}
_OUTSIDE_FINGERPRINTS = ("tracking", "evaluation", "merged", "gguf", "hub")

Identity = dict[str, Any]


def add_missing_records(store: Store) -> None:
    # Listing object storage is slow, so there a folder notes that it has done its part.
    if not store.writable or (store.url and Store.note(store, _DONE)):
        return
    models = {run: asset for asset in trained_assets() for _, run in store.everywhere(asset)}
    missing = [run for run in sorted({*models, *saved_runs(store)}) if not run_record(store, run)]
    old = _OldStore(store)
    for run in missing:
        with suppress(UserError, OSError, LookupError, ValueError), store.lock(f"record-{run}"):
            record = old.record(run, store.manifest(models[run], run) if run in models else None)
            if not run_record(store, run):
                store.set_note(f"runs/{run}/record", record)
    if store.url and store.root.exists() and all(run_record(store, run) for run in missing):
        Store.set_note(store, _DONE, {})


class _OldStore:
    """Its methods raise `LookupError` where something that a record needs is gone."""

    def __init__(self, store: Store) -> None:
        self.store, self.lost = store, LostInputs(store)

    @cached_property
    def history(self) -> History:
        return History(self.store)

    def record(self, run: str, finished: dict[str, Any] | None) -> dict[str, Any]:
        name = (self.history.latest(run) or self.store.note(f"runs/{run}/run") or {}).get("recipe")
        if not (known := finished or self.store.note(f"runs/{run}/identity")):
            name, known = first_release_identity(self.store, run, self.lost.recipes)
        identity = {key: known[key] for key in _IDENTITY if key in known}
        inputs, lineage = identity["inputs"], self._lineage(identity)
        index, shard = self._manifest(inputs["training_set"], "training_set"), self._shards(identity)[0]
        recipe = merged(lineage[0], self._outside_fingerprints(name))
        hashes, functions = inputs.get("rewards", ()), recipe["objective"].get("rewards", ())
        rewards = [
            self.lost.reward(*reward, required=not finished) for reward in zip(functions, hashes, strict=True)
        ]
        recipe["objective"]["rewards"] = [reward.name for reward in rewards]
        if not finished:
            self._prepare_to_resume(identity, recipe)
        origin = self._origin(identity)
        tokenizer = self.lost.tokenizer(shard, origin, finished)
        pretrained = self.lost.pretrained(origin) if len(lineage) == 1 else None
        # A fully trained model holds its processor's files, and none of its exports looks for them.
        processor = None if finished and recipe["adapter"] is None else self.lost.processor(origin)
        return {
            "recipe": name or run[:12],
            "identity": identity,
            "input_assets": {
                key: self._manifest(inputs[key], *assets)["asset"]
                for key, assets in _INPUTS.items()
                if key in inputs
            },
            "sources": [[source["path"], digest] for source, digest in self._sources(identity)],
            "lineage": [dump_recipe(restore_recipe(values)) for values in [recipe, *lineage[1:]]],
            "max_length": index["metrics"]["max_length"],
            "rewards": [reward.code for reward in rewards],
        } | describe_model(tokenizer, pretrained, processor)

    def _manifest(self, fingerprint: str, *assets: str) -> dict[str, Any]:
        return [manifest for asset in assets if (manifest := self.store.manifest(asset, fingerprint))][0]  # noqa: RUF015

    def _shards(self, identity: Identity) -> list[dict[str, Any]]:
        listed = self._manifest(identity["inputs"]["training_set"], "training_set")["inputs"]["packed_shards"]
        return [self._manifest(fingerprint, "packed_shards") for fingerprint, *_ in listed]

    def _sources(self, identity: Identity) -> list[tuple[dict[str, Any], str]]:
        """For each shard, its file as an entry of `data.sources`, and that file's hash."""
        files = self.history.input(identity, "training_set").get("files", {})
        names, sources = {digest: name for name, digest in files.items()}, []
        for shard in self._shards(identity):
            corpus, teacher = shard_origin(self.store, shard)
            digest, form = corpus["inputs"]["file"], corpus["settings"].get("source.format")
            sources.append(
                ({"path": names.get(digest, digest[:12]), "format": form, "answered_by": teacher}, digest)
            )
        return sources

    def _parent(self, identity: Identity) -> Identity | None:
        """The trained model that became its base."""
        source = self._manifest(identity["inputs"]["base_weights"], "base_weights")["inputs"]["model"]
        merged_from = (self.store.manifest("merged_model", source) or {}).get("inputs", {})
        manifests = (self.store.manifest(asset, merged_from.get(asset, source)) for asset in trained_assets())
        return next(filter(None, manifests), None)

    def _origin(self, identity: Identity) -> dict[str, Any]:
        """The manifest of the base that the first model of its chain started from."""
        while parent := self._parent(identity):
            identity = parent
        return self._manifest(identity["inputs"]["base_weights"], "base_weights")

    def _lineage(self, identity: Identity) -> list[dict[str, Any]]:
        """Each recipe as far as its manifests tell it. The keys left out have released defaults."""
        inputs, parent, shard = identity["inputs"], self._parent(identity), self._shards(identity)[0]
        base, index = (self._manifest(inputs[asset], asset) for asset in ("base_weights", "training_set"))
        settings = shard["settings"] | index["settings"]
        keys = {key: value for key, value in settings.items() if key.startswith("data.")}
        keys |= {key: value for key, value in identity["settings"].items() if "." in key}
        keys["data.sources"] = [source for source, _ in self._sources(identity)]
        keys["model.trust_remote_code"] = "tokenizer_code" in shard["inputs"] or any(
            name.endswith(".py") and name != "shared_llama.py" for name in base["files"]
        )
        if parent:
            keys["model.recipe"] = self.history.latest(parent["fingerprint"]).get("recipe", "another")
        elif files := self.lost.pretrained(base):
            keys["model.name"] = files.name
        else:
            keys |= {"model.init": "random", "model.config": base["settings"]["model.config"]}
        keys |= {key: inputs[name][:12] for name, key in _KEY_OF_INPUT.items() if name in inputs}
        adapter: dict[str, Any] | None = {} if identity["asset"] == "lora_adapter" else None
        recipe = {"adapter": adapter, "objective": {}} | as_sections(keys)
        return [recipe, *self._lineage(parent)] if parent else [recipe]

    def _outside_fingerprints(self, name: str | None) -> dict[str, Any]:
        """What only the recipe's file says, if that is still there."""
        if not (resolved := self.lost.recipes.get(name or "")):
            return {}
        values = dump_recipe(resolved.recipe)
        train = {key: value for key, value in values["train"].items() if f"train.{key}" in HARMLESS}
        if not (resolved.recipe.train.keep_best or resolved.recipe.train.patience):
            train["validate_every"] = values["train"]["validate_every"]
        return {key: values[key] for key in _OUTSIDE_FINGERPRINTS} | {"train": train}

    def _prepare_to_resume(self, identity: Identity, recipe: dict[str, Any]) -> None:
        run, inputs = identity["fingerprint"], identity["inputs"]
        if "svd_file" in inputs:
            self.lost.keep_svd_file(run, inputs["svd_file"])
        # a696519 keyed a run by its training set's fingerprint, and chose the layers by other rules.
        keyed_by = identity.get("contents", {}).get(inputs["training_set"], inputs["training_set"])
        chose_layers = recipe["adapter"] is not None and "starting_adapter" not in inputs
        if (
            chose_layers
            and self.store.manifest("training_set", keyed_by)
            and "experts" not in identity["settings"]
        ):
            recipe["adapter"] |= {"targets": adapted_layers(self.store, run), "ignore": []}
