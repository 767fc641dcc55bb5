"""Finds what old manifests know only by its hash, among the project's recipes, its files and its store."""

import os
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cached_property
from itertools import product
from pathlib import Path, PurePath
from typing import Any

from lm_assets.assets.data.training_set import first_shard
from lm_assets.assets.kinds import KINDS, trained_assets
from lm_assets.assets.model.warm_start import checkpoints_of
from lm_assets.data.tokenizing.tokenizer import TEMPLATE_NAMES, TokenizerSetup, template_source
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.engine.resolve.recorded import describe_files, kept_svd_file
from lm_assets.engine.resolve.tokenizer import RecipeTokenizer
from lm_assets.errors import UserError
from lm_assets.evaluation.rewards import Reward
from lm_assets.models.families.configs import is_wrapped
from lm_assets.models.families.file_patterns import CODE, CONFIG, TOKENIZER
from lm_assets.recipe.loader import merged, recipe_names, with_dependent_defaults, written_values
from lm_assets.recipe.overrides import saved_overrides
from lm_assets.recipe.stored import restore_recipe
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.spares import copy_file
from lm_assets.store.store import Store

Manifest = dict[str, Any]
_DEEPEST = 3


class LostInputs:
    """Its methods raise `LookupError` where nothing has the hash. They ask the Hub for nothing."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def recipes(self) -> dict[str, ResolvedRecipe]:
        recipes = {}
        for name in [*recipe_names(self.store.project), *saved_overrides(self.store.project)]:
            with suppress(UserError):
                recipes[name] = ResolvedRecipe(self.store, name)
        return recipes

    def pretrained(self, base: Manifest) -> dict[str, Any] | None:
        """As `describe_files` gives it."""
        if "model.config" in base["settings"]:
            return None
        commit = base["metrics"].get("commit")
        named = (files for files in self._named_files if commit and files.commit == commit)
        folders = (files for files in self._named_files if files.local and self._is_copy(files, base))
        files = next(named, None) or next(folders, None) or self._files_of(base)
        return {"key": files.key, "name": files.name, "recorded": files.description}

    def processor(self, base: Manifest) -> dict[str, Any] | None:
        name = (self.pretrained(base) or {}).get("name")
        for resolved in self.recipes.values():
            if resolved.model.name == name and resolved.model_files in self._named_files:
                return describe_files(resolved.processor)
        pins = (files for files in self._named_files if files.commit and files.name == name)
        return next((describe_files(files.processor()) for files in pins if is_wrapped(files.config)), None)

    def tokenizer(self, shard: Manifest, base: Manifest, finished: Manifest | None) -> dict[str, Any]:
        """What gave this shard, or else the saved tokenizer of a model whose shards it also gave."""
        wanted = {key: shard["inputs"][key] for key in ("tokenizer", "template")}
        plain = TokenizerSetup(
            shard["settings"]["model.add_tokens"],
            None,
            None,
            shard["settings"]["data.bos"],
            "tokenizer_code" in shard["inputs"],
        )
        for tokenizer in self._tokenizers(plain, base):
            with suppress(UserError):
                if tokenizer.inputs == wanted:
                    setup = replace(tokenizer.whole_setup, add_tokens=plain.add_tokens, bos=plain.bos)
                    return {"tokenizer": _described(tokenizer.files), "tokenizer_setup": asdict(setup)}
        models = (
            self.store.manifest(*entry) for asset in trained_assets() for entry in self.store.stored(asset)
        )
        for model in filter(None, [finished, *models]):
            other = first_shard(self.store, model) or {"inputs": {}}
            if wanted.items() <= other["inputs"].items() and other["settings"] == shard["settings"]:
                return {"tokenizer": _described(self._files_of(model)), "tokenizer_setup": asdict(plain)}
        raise LookupError

    def reward(self, function: str, digest: str | None, required: bool) -> Reward:
        if not digest:
            return Reward(function)
        for name, code in self._texts(".py"):
            if hash_value(code) == digest:
                return Reward(f"{name}:{function}", code)
        if required:
            raise LookupError
        return Reward(f"rewards.py:{function}")

    def keep_svd_file(self, run: str, digest: str) -> None:
        named = (
            resolved.recipe.adapter.eva.file for resolved in self.recipes.values() if resolved.recipe.adapter
        )
        paths = [*(self.store.project / name for name in named if name), *self._project_files(".bin")]
        matches = [path for path in paths if path.is_file() and hash_file(path) == digest]
        copy_file(matches[0], kept_svd_file(self.store, run))

    @cached_property
    def _named_files(self) -> list[ModelFiles]:
        """Each pinned Hub model, and each folder that a recipe names as a model or a tokenizer."""
        pins = (self.store.note(f"pins/{name}") for name in self.store.notes("pins"))
        named = [
            ModelFiles(
                self.store,
                "model.name",
                pin["name"].rpartition("@")[0],
                recorded={key: pin[key] for key in ("commit", "files", "config")},
            )
            for pin in pins
            if pin and "config" in pin and not pin["name"].endswith(("'s processor", "'s adapter"))
        ]
        for resolved in self.recipes.values():
            with suppress(UserError):
                files = [resolved.pretrained, resolved.tokenizer.files]
                named += [own for own in files if own and own.local and own.description and own not in named]
        return named

    def _tokenizers(self, plain: TokenizerSetup, base: Manifest) -> Iterator[RecipeTokenizer]:
        project, sources = self.store.project, [self._files_of(base), *self._named_files]
        setups = [
            plain,
            *(
                replace(plain, template=template_source(project, name), built_in=name)
                for name in TEMPLATE_NAMES
            ),
        ]
        for resolved in self.recipes.values():
            with suppress(UserError):
                yield from (replace(resolved.tokenizer, files=files) for files in sources)
        setups += [replace(plain, template=text) for _, text in self._texts(".jinja", ".jinja2", ".j2")]
        yield from (RecipeTokenizer(files, setup) for setup, files in product(setups, sources))

    def _files_of(self, result: Manifest) -> ModelFiles:
        """The config and tokenizer that lie in a stored result."""
        small = {
            name: file["sha256"]
            for name, file in result["files"].items()
            if any(map(PurePath(name).match, TOKENIZER + CONFIG + CODE))
        }
        description = {
            "commit": None,
            "files": small,
            "config": {"model_type": result["metrics"].get("architecture")},
        }
        folder = self.store.shown(self.store.result_path(result["asset"], result["fingerprint"]))
        return ModelFiles(self.store, "model.name", folder, recorded=description)

    def _is_copy(self, files: ModelFiles, base: Manifest) -> bool:
        return files.description["files"].items() <= self._files_of(base).description["files"].items()

    def _texts(self, *suffixes: str) -> Iterator[tuple[str, str]]:
        for path in self._project_files(*suffixes):
            with suppress(OSError, UnicodeError):
                yield path.relative_to(self.store.project).as_posix(), path.read_text(encoding="utf-8-sig")

    def _project_files(self, *suffixes: str) -> Iterator[Path]:
        for folder, inner, names in os.walk(self.store.project):
            deep = len(Path(folder).relative_to(self.store.project).parts) >= _DEEPEST
            inner[:] = [] if deep else [name for name in inner if not name.startswith(".")]
            yield from (Path(folder, name) for name in names if name.endswith(suffixes))


def first_release_identity(
    store: Store, run: str, recipes: dict[str, ResolvedRecipe]
) -> tuple[str, Manifest]:
    """a696519 kept only a run's checkpoints. This finds the recipe that had its fingerprint there."""
    for name, resolved in recipes.items():
        written = written_values(store.project, name)
        rate = 5e-5 if written.get("adapter", {}) is None else 5e-4
        recipe = with_dependent_defaults(restore_recipe(merged({"train": {"learning_rate": rate}}, written)))
        kind = next(kind for kind in KINDS if kind.name == recipe.result_asset)
        assets, file = kind.inputs([recipe]) or [], {}
        with suppress(UserError):
            file = {"svd_file": hash_file(resolved.svd_file)} if resolved.svd_file else {}
        stored = [[fingerprint for _, fingerprint in store.everywhere(asset)] for asset in assets]
        for precision in ("fp32", "bf16"):
            settings = kind.settings(recipe) | {"train.precision": precision}
            for fingerprints in product(*stored):
                inputs = dict(zip(assets, fingerprints, strict=True)) | file
                if hash_value([kind.name, 1, settings, inputs]) == run:
                    identity = {"asset": kind.name, "fingerprint": run, "version": 1}
                    return name, identity | {"settings": settings, "inputs": inputs}
    raise LookupError


def adapted_layers(store: Store, run: str) -> list[str]:
    """By the names in its last checkpoint, which are read without loading a tensor."""
    checkpoints = checkpoints_of(store, run)
    for name in checkpoints.names():
        with checkpoints.opened(name) as saved:
            if saved:
                with zipfile.ZipFile(saved[1]["weights"]) as archive:
                    (pickled,) = (
                        archive.read(part) for part in archive.namelist() if part.endswith("data.pkl")
                    )
                texts = (value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str))
                return list(dict.fromkeys(text.partition(".lora_")[0] for text in texts if ".lora_" in text))
    raise LookupError


def _described(files: ModelFiles) -> dict[str, Any]:
    """A result's files need no copy, and may not be on this machine yet."""
    if files.recorded:
        return {"key": files.key, "name": files.name, "recorded": files.recorded}
    return describe_files(files) or {}
