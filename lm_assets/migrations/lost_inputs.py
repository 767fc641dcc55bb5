"""Finds what old manifests know only by its hash, among the project's recipes, its files and its store."""

import os
import pickletools
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain, product
from pathlib import Path, PurePath
from typing import Any

from lm_assets.assets.data.training_set import first_shard
from lm_assets.assets.kinds import kind_of, trained_assets
from lm_assets.assets.model.warm_start import checkpoints_of
from lm_assets.data.tokenizing.tokenizer import TEMPLATE_NAMES, TokenizerSetup, template_source
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.engine.resolve.recorded import kept_svd_file
from lm_assets.engine.resolve.tokenizer import RecipeTokenizer
from lm_assets.errors import UserError
from lm_assets.evaluation.rewards import Reward
from lm_assets.models.families.configs import is_multimodal
from lm_assets.models.families.file_patterns import CODE, CONFIG, TOKENIZER
from lm_assets.recipe.loader import all_recipes, merged, with_dependent_defaults, written_values
from lm_assets.recipe.stored import restore_recipe
from lm_assets.store.atomic import copy_file
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.store import Store

Manifest = dict[str, Any]
_KEY, _DEEPEST = "model.name", 3


class LostInputs:
    """Its methods raise `LookupError` where nothing has the hash. They ask the Hub for nothing."""

    def __init__(self, store: Store) -> None:
        self.store = store

    @cached_property
    def recipes(self) -> dict[str, ResolvedRecipe]:
        recipes = {}
        for name in all_recipes(self.store.project):
            with suppress(UserError):
                recipes[name] = ResolvedRecipe(self.store, name)
        return recipes

    def pretrained(self, base: Manifest) -> ModelFiles | None:
        """The Hub model or folder that a base was copied from, or else the base itself. None if random."""
        if "model.config" in base["settings"]:
            return None
        commit, stored = base["metrics"].get("commit"), self._files_of(base)
        for files in self._candidates:
            hashes = files.description["files"]
            copied = "config.json" in hashes and hashes.items() <= stored.description["files"].items()
            if files.commit == commit and (commit or copied):
                return files
        return stored

    def processor(self, base: Manifest) -> ModelFiles | None:
        """A stored base lacks these files, so a multimodal model needs the folder that it was copied from."""
        files = self.pretrained(base)
        if files in self._candidates:
            return files.processor() if is_multimodal(files.config) else None
        if files and is_multimodal(self.store.read_json(base, "config.json")):
            raise LookupError
        return None

    def tokenizer(self, shard: Manifest, base: Manifest, finished: Manifest | None) -> RecipeTokenizer:
        """The one that gave this shard, or else the saved one of a model whose shards it also gave."""
        wanted = {key: shard["inputs"][key] for key in ("tokenizer", "template")}
        added, bos = shard["settings"]["model.add_tokens"], shard["settings"]["data.bos"]
        plain = TokenizerSetup(added, None, None, bos, "tokenizer_code" in shard["inputs"])
        for tokenizer in self._tokenizers(plain, base):
            with suppress(UserError):
                if tokenizer.inputs == wanted:
                    return RecipeTokenizer(
                        tokenizer.files, replace(tokenizer.full_setup, add_tokens=added, bos=bos)
                    )
        models = (model for asset in trained_assets() for model in self.store.manifests(asset))
        for model in chain([finished] if finished else [], models):
            other = first_shard(self.store, model) or {"inputs": {}}
            if wanted.items() <= other["inputs"].items() and other["settings"] == shard["settings"]:
                return RecipeTokenizer(self._files_of(model), plain)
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
        adapters = filter(None, (resolved.recipe.adapter for resolved in self.recipes.values()))
        named = [self.store.project / adapter.eva.file for adapter in adapters if adapter.eva.file]
        for path in [*named, *self._project_files(".bin")]:
            if path.is_file() and hash_file(path) == digest:
                return copy_file(path, kept_svd_file(self.store, run))
        raise LookupError

    @cached_property
    def _candidates(self) -> list[ModelFiles]:
        """Each pinned Hub model, each folder that a recipe names, and other folders that hold a config."""
        store, candidates, folders = self.store, [], list[ModelFiles]()
        for pin in filter(None, (store.note(f"pins/{name}") for name in store.notes("pins"))):
            if "config" in pin and not pin["name"].endswith(("'s processor", "'s adapter")):
                description = {key: pin[key] for key in ("commit", "files", "config")}
                candidates.append(
                    ModelFiles(store, _KEY, pin["name"].rpartition("@")[0], recorded=description)
                )
        for resolved in self.recipes.values():
            with suppress(UserError):
                folders += filter(None, [resolved.pretrained, resolved.tokenizer.files])
        hashed = (Path(name) for name in store.file_hashes.known if name.endswith("/config.json"))
        for path in [*self._project_files("config.json"), *hashed]:
            if path.is_file() and not path.is_relative_to(store.root):
                folders.append(ModelFiles(store, _KEY, str(path.parent).removeprefix(f"{store.project}/")))
        for files in folders:
            with suppress(UserError):
                candidates += [files] if files not in candidates and files.local and files.description else []
        return candidates

    def _tokenizers(self, plain: TokenizerSetup, base: Manifest) -> Iterator[RecipeTokenizer]:
        project, sources = self.store.project, [self._files_of(base), *self._candidates]
        for resolved in self.recipes.values():
            with suppress(UserError):
                yield from (replace(resolved.tokenizer, files=files) for files in sources)
        setups = [
            replace(plain, template=template_source(project, name), built_in=name) for name in TEMPLATE_NAMES
        ]
        setups += [replace(plain, template=text) for _, text in self._texts(".jinja", ".jinja2", ".j2")]
        yield from (RecipeTokenizer(files, setup) for setup, files in product([plain, *setups], sources))

    def _files_of(self, result: Manifest) -> ModelFiles:
        """The config and tokenizer that lie in a stored result."""
        names = [
            name for name in result["files"] if any(map(PurePath(name).match, TOKENIZER + CONFIG + CODE))
        ]
        hashes = {name: result["files"][name]["sha256"] for name in names}
        config = {"model_type": result["metrics"].get("architecture")}
        folder = self.store.shown(self.store.result_path(result["asset"], result["fingerprint"]))
        return ModelFiles(
            self.store, _KEY, folder, recorded={"commit": None, "files": hashes, "config": config}
        )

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
        kind = kind_of(recipe.result_asset)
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
