"""Finds a model's files in a folder, under a tag or on the Hub, and identifies them by content."""

import json
import os
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from lm_assets.engine.resolve.tagged import config_and_tokenizer, tagged_model
from lm_assets.errors import UserError, first_line
from lm_assets.importing import IMPORT_LOCK
from lm_assets.models.families.file_patterns import CODE, CONFIG, PROCESSOR, TOKENIZER, WEIGHTS, matching
from lm_assets.store.atomic import copy_file
from lm_assets.store.hashing import hash_file, hash_value
from lm_assets.store.hub_lock import Reference, is_commit, read_lock, reference_to
from lm_assets.store.result import Result
from lm_assets.store.store import Store

_WITH_MODEL_FILES = ("base_weights", "lora_adapter", "trained_model", "merged_model")


@dataclass
class ModelFiles:
    store: Store
    key: str
    """The recipe key that named it."""
    name: str
    revision: str | None = None
    with_code: bool = False
    of_processor: bool = False
    recorded: dict[str, Any] | None = None
    """Its `description` as a run's record has it, whatever the folder or the Hub has now."""

    @cached_property
    def tagged(self) -> Result | None:
        return None if self.recorded else tagged_model(self.store, self.name)

    @cached_property
    def local(self) -> Path | None:
        folder = self.store.project / os.path.expanduser(self.name)
        if self.recorded:
            return None if self.recorded["commit"] else folder
        if self.tagged:
            return config_and_tokenizer(self.store, self.tagged)
        if not folder.is_dir():
            if self.name.startswith((".", "/", "~")) or self.name.count("/") > 1 or folder.exists():
                raise UserError(
                    f"{self.key}: there is no folder {folder}; give a model's folder, a tag or a Hub id."
                )
            return None
        if self.revision:
            raise UserError("model.revision: applies to a Hub model, and this is a folder; remove the key.")
        if (folder / "adapter_config.json").exists() and self.key == "model.name":
            raise UserError(
                f"model.name: {self.name} holds an adapter; use `model.recipe`, or a merged model."
            )
        return folder

    @cached_property
    def description(self) -> dict[str, Any]:
        """A Hub model's is of the commit in `lm_assets.lock`, and is stored so that builds work offline."""
        if self.recorded:
            return self.recorded
        description = (None if self.local else self.pin) or self._describe()
        if description["commit"] and not is_commit(self.revision):
            self.store.commits_used[self._reference] = description["commit"]
        return description

    def _describe(self) -> dict[str, Any]:
        folder = self.local or self._download(self._locked or self.revision, self._small)
        digest = self.store.file_hashes.of if self.local else hash_file
        files = {name: digest(path) for name, path in matching(folder, self._small).items()}
        try:
            config = json.loads((folder / "config.json").read_bytes()) if "config.json" in files else None
        except ValueError as error:
            raise UserError(f"{self.key}: its config.json is not valid JSON ({error}); mend it.") from None
        return {"commit": None if self.local else folder.name, "files": files, "config": config}

    @property
    def pin(self) -> dict[str, Any] | None:
        """A Hub model's `description`, once a build has used it."""
        first = self.store.pin(self._pin_name(self.revision))
        if not self._locked or (first and first["commit"] == self._locked):
            return first
        return self.store.pin(self._pin_name(self._locked))

    @property
    def _reference(self) -> Reference:
        return reference_to("models", self.name, self.revision)

    @cached_property
    def _locked(self) -> str | None:
        return read_lock(self.store.project).get(self._reference)

    @property
    def commit(self) -> str | None:
        return self.description["commit"]

    @property
    def config(self) -> dict[str, Any]:
        if self.description["config"] is None:
            raise UserError(f"{self.key}: {self.name} has no config.json; name a transformers model.")
        return self.description["config"]

    def config_at_hand(self) -> dict[str, Any] | None:
        """Its config, unless that would have to be downloaded."""
        if self.local:
            return json.loads((self.local / "config.json").read_bytes())
        return (self.pin or {}).get("config")

    @cached_property
    def tokenizer_hash(self) -> str:
        files = self.description["files"]
        hashes = {name: digest for name, digest in files.items() if any(fnmatch(name, p) for p in TOKENIZER)}
        if not hashes:
            raise UserError(f"{self.key}: {self.name} has no tokenizer; name one in `model.tokenizer`.")
        return hash_value([hashes, (self.description["config"] or {}).get("model_type")])

    @property
    def code_hash(self) -> str | None:
        """The hash of the model's Python files, if the recipe lets them run."""
        hashes = {name: digest for name, digest in self.description["files"].items() if name.endswith(".py")}
        return hash_value(hashes) if hashes else None

    def model_hash(self) -> str:
        weights = self.weights().items() if self.local else ()
        hashes = {name: self.store.file_hashes.of(path) for name, path in weights}
        return hash_value([self.description["files"], hashes, self.commit])

    def folder(self) -> Path:
        """Holds the config and the tokenizer, exactly as they were hashed.

        The store keeps a copy, since a user may edit their folder and the Hub's cache may go.
        """
        files = self.description["files"]
        if self.commit and not self.recorded:
            self.store.set_pin(self._pin_name(self._locked or self.revision), self.description)
        if self._holds(kept := self.store.root / "model_files" / hash_value(files), files):
            return kept
        results = (
            path for path in self.store.root.glob("results/*/*") if path.parent.name in _WITH_MODEL_FILES
        )
        source = next(
            (path for path in chain(filter(None, [self.local]), results) if self._holds(path, files)), None
        )
        if self.commit:
            source = source or self._cached(tuple(files)) or self._download(self.commit, tuple(files))
        if source and not self.store.writable:
            return source
        for name, digest in files.items():
            if source and not self._holds(kept, {name: digest}):
                copy_file(source / name, kept / name)
        if not self._holds(kept, files):
            raise UserError(
                f"{self.key}: {self.name} has changed since it was read; run again, or put it back."
            )
        return kept

    def _holds(self, folder: Path, files: dict[str, str]) -> bool:
        hashes = self.store.file_hashes
        return all(
            (folder / name).is_file() and hashes.of(folder / name) == digest for name, digest in files.items()
        )

    def _cached(self, names: tuple[str, ...]) -> Path | None:
        with IMPORT_LOCK:
            from huggingface_hub import try_to_load_from_cache

        cached = [try_to_load_from_cache(self.name, name, revision=self.commit) for name in names]
        complete = cached and all(isinstance(path, str) for path in cached)
        return Path(str(cached[0]).removesuffix(names[0])) if complete else None

    def small_files(self) -> dict[str, Path]:
        return matching(self.folder(), self._small)

    def processor(self) -> "ModelFiles":
        """The same model's config and processor files, which are pinned and kept apart from the rest."""
        return replace(self, revision=self.commit, with_code=False, of_processor=True, recorded=None)

    def weights(self, afresh: bool = False) -> dict[str, Path]:
        for patterns in WEIGHTS:
            if files := matching(self.local or self._download(self.commit, patterns, afresh), patterns):
                return files
        raise UserError(f"{self.key}: {self.name} has no weights; name another, or set `model.init: random`.")

    @property
    def _small(self) -> tuple[str, ...]:
        if self.of_processor:
            return (CONFIG[0], *PROCESSOR)
        return TOKENIZER + CONFIG + (CODE if self.with_code else ())

    def _pin_name(self, revision: str | None) -> str:
        part = " with its code" if self.with_code else "'s processor" if self.of_processor else ""
        return f"{self.name}@{revision or 'main'}{part}"

    def _download(self, revision: str | None, patterns: tuple[str, ...], afresh: bool = False) -> Path:
        with IMPORT_LOCK:
            from huggingface_hub import hf_hub_download, snapshot_download
            from huggingface_hub.errors import EntryNotFoundError, GatedRepoError, RevisionNotFoundError
            from huggingface_hub.utils import disable_progress_bars

        try:
            # The commit is the one that `from_pretrained` gets. A mirror's listing may name another.
            with suppress(EntryNotFoundError), disable_progress_bars():
                revision = Path(hf_hub_download(self.name, "config.json", revision=revision)).parent.name
            with nullcontext() if patterns in WEIGHTS else disable_progress_bars():
                return Path(
                    snapshot_download(
                        self.name, revision=revision, allow_patterns=list(patterns), force_download=afresh
                    )
                )
        except GatedRepoError:
            advice = (
                f"is gated; accept its terms at https://huggingface.co/{self.name}, then run `hf auth login`"
            )
        except RevisionNotFoundError:
            advice = f"has no revision `{revision}`; mend `model.revision`"
        except Exception as error:
            advice = (
                f"is no folder here, and cannot be downloaded ({first_line(error)}); check the name and "
                "the network, and for a private or gated model run `hf auth login`"
            )
        raise UserError(f"{self.key}: {self.name} {advice}.")


def latest_commit(kind: str, reference: str) -> str:
    """Asks the Hub where a branch or a tag of one of its `models` or `datasets` stands now."""
    from huggingface_hub import dataset_info, get_hf_file_metadata, hf_hub_url, model_info
    from huggingface_hub.errors import EntryNotFoundError

    name, _, revision = reference.rpartition("@")
    try:
        if kind == "datasets":
            return str(dataset_info(name, revision=revision).sha)
        with suppress(EntryNotFoundError):  # As in `_download`.
            return str(get_hf_file_metadata(hf_hub_url(name, "config.json", revision=revision)).commit_hash)
        return str(model_info(name, revision=revision).sha)
    except Exception as error:
        raise UserError(
            f"{reference} cannot be looked up ({first_line(error)}); nothing was updated."
        ) from None
