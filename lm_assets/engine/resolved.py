"""A recipe resolved against the files as they are now. Nothing here builds or writes."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from lm_assets.backends.backend import Backend
from lm_assets.backends.choice import open_backend
from lm_assets.data.readers.sources import SourceFile, source_files
from lm_assets.data.records import molecules
from lm_assets.data.tokenizing.tokenizer import TEMPLATE_NAMES, TokenizerSetup, template_source
from lm_assets.engine.model_files import ModelFiles
from lm_assets.engine.recipe_tokenizer import RecipeTokenizer
from lm_assets.models.context import checked_length
from lm_assets.recipe.lineage import lineage
from lm_assets.recipe.schema import Model, Recipe
from lm_assets.store.store import Store
from lm_assets.worker.job import Job, RunFolder, Task

AnyTask = TypeVar("AnyTask", bound=Task[Any])


class ResolvedRecipe:
    """Each part is worked out when it is first asked for, so one that needs no file reads none."""

    def __init__(self, store: Store, name: str) -> None:
        self.store, self.name = store, name
        self.lineage: list[Recipe] = lineage(store.project, name)
        """The recipe, then the one whose result it starts from, and so on."""
        self.recipe = self.lineage[0]

    @cached_property
    def parent(self) -> "ResolvedRecipe | None":
        return ResolvedRecipe(self.store, self.recipe.model.recipe) if self.recipe.model.recipe else None

    @cached_property
    def sources(self) -> list[SourceFile]:
        return source_files(self.store.project, self.recipe.data)

    @cached_property
    def model(self) -> Model:
        """With the tokens that its record formats need."""
        data, model = self.recipe.data, self.recipe.model
        model = replace(model, trust_remote_code=any(r.model.trust_remote_code for r in self.lineage))
        formats = [
            (source.format or data.format or "").lower() for source in data.sources if not source.columns
        ]
        tags = molecules.TAGS if "chemlactica" in formats else ()
        return replace(model, add_tokens=model.add_tokens + tags)

    @cached_property
    def model_files(self) -> ModelFiles:
        model = self.model
        return ModelFiles(self.store, "model.name", model.name or "", model.revision, model.trust_remote_code)

    @cached_property
    def tokenizer(self) -> RecipeTokenizer:
        """Derived from the parent recipe, if any, so that data builds before the parent trains."""
        name = self.recipe.data.template
        template = template_source(self.store.project, name) if name else None
        trusted = self.model.trust_remote_code
        built_in = name.lower() if name and name.lower() in TEMPLATE_NAMES else None
        setup = TokenizerSetup(list(self.model.add_tokens), template, built_in, self.recipe.data.bos, trusted)
        if self.parent:
            inherited = self.parent.tokenizer.setup
            added = inherited.add_tokens + setup.add_tokens
            setup = replace(setup if name else inherited, add_tokens=added, bos=setup.bos)
            return RecipeTokenizer(self.parent.tokenizer.files, setup)
        named = self.model.tokenizer
        files = ModelFiles(self.store, "model.tokenizer", named, None, trusted) if named else self.model_files
        return RecipeTokenizer(files, setup)

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.parent:
            return self.parent.config
        overrides = self.model.config if self.model.init == "random" else {}
        return overrides if "model_type" in overrides else self.model_files.config | overrides

    @cached_property
    def max_length(self) -> int:
        return checked_length(self.recipe.data.max_length, self.config)

    @cached_property
    def backend(self) -> Backend:
        return open_backend(self.store)

    @property
    def precision(self) -> str:
        return self.backend.precision(self.recipe.train.precision)

    def run_folder(self, fingerprint: str) -> RunFolder:
        return RunFolder(self.store.run_folder(fingerprint), self.store.run_url(fingerprint))

    def job(self, task: AnyTask, output: Path, base: Path) -> Job[AnyTask]:
        train = replace(self.recipe.train, precision=self.precision)  # type: ignore[arg-type]
        folder, setup = self.tokenizer.files.folder(), self.tokenizer.setup
        return Job(task, output, base, folder, setup, self.model, train, self.recipe.adapter)
