"""A recipe resolved against the files as they are now. Nothing here builds or writes."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from lm_assets.agents.spec import AgentSpec
from lm_assets.backends.backend import Backend
from lm_assets.backends.choice import open_backend
from lm_assets.data.dataset.lengths import Lengths
from lm_assets.data.images.families import FAMILIES, why_blind
from lm_assets.data.images.processor import ImageSetup
from lm_assets.data.output.json_schema import read_schema
from lm_assets.data.output.rows import OutputRules
from lm_assets.data.readers.source_file import SourceFile
from lm_assets.data.readers.sources import Entries, EvaluationFiles, find_sources, source_files
from lm_assets.data.records import molecules
from lm_assets.data.tokenizing.tokenizer import TEMPLATE_NAMES, TokenizerSetup, names_a_model, template_source
from lm_assets.engine.resolve.images import FileImages, ImageFinder, starts_with_images
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.tokenizer import RecipeTokenizer
from lm_assets.errors import UserError
from lm_assets.evaluation.rewards import Reward
from lm_assets.models.families.configs import expert_count, is_multimodal, quantization
from lm_assets.models.families.context import checked_length, context_length
from lm_assets.recipe.lineage import lineage
from lm_assets.recipe.schema import Model, Output, Recipe
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets.store.hashing import hash_value
from lm_assets.store.records import last_builds
from lm_assets.store.store import Store
from lm_assets.worker.job import Job, RunFolder, Task

AnyTask = TypeVar("AnyTask", bound=Task[Any])


class ResolvedRecipe:
    """Each part is worked out when it is first asked for, so one that needs no file reads none."""

    def __init__(self, store: Store, name: str, recipes: list[Recipe] | None = None) -> None:
        """`recipes` takes the place of the lineage that the project's files give."""
        self.store, self.name = store, name
        self.lineage = recipes or lineage(store.project, name)
        """The recipe, then the one whose result it starts from, and so on."""
        self.recipe = self.lineage[0]

    @cached_property
    def parent(self) -> "ResolvedRecipe | None":
        return ResolvedRecipe(self.store, self.recipe.model.recipe) if self.recipe.model.recipe else None

    @cached_property
    def evaluation_files(self) -> EvaluationFiles:
        return EvaluationFiles.of(self.store.project, self.recipe)

    @cached_property
    def source_entries(self) -> Entries:
        return find_sources(self.store.project, self.recipe.data, self.evaluation_files.files)

    @cached_property
    def sources(self) -> list[SourceFile]:
        rows = self.recipe.objective.rows
        return [
            replace(file, rows=file.source.answers.rows if file.source.answered_by else rows)
            if file.split
            else file
            for file in source_files(self.source_entries)
        ]

    @cached_property
    def model(self) -> Model:
        """The `model` section, with the added tokens that the record formats need and inherited trust."""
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
    def pretrained(self) -> ModelFiles | None:
        """The base's files, unless it is random or another recipe's result."""
        return None if self.model.recipe or self.model.init == "random" else self.model_files

    @cached_property
    def processor(self) -> ModelFiles | None:
        """The files that prepare a multimodal model's images and sound. A Hub model's are fetched on use."""
        if self.parent:
            return self.parent.processor
        return self.pretrained.processor() if self.pretrained and is_multimodal(self.config) else None

    @cached_property
    def why_blind(self) -> str | None:
        """Why the model cannot be trained on images, or None if it can."""
        try:
            return why_blind(self.config) or (None if self.processor else "a random model has no processor")
        except UserError as error:  # Whatever needs the model reports this.
            return str(error)

    def images_in(self, file: SourceFile, in_full: bool = False) -> FileImages | None:
        """None for a file that has no images, and for every file if the model cannot see."""
        return None if self.why_blind else self._image_finder.find(file, in_full)

    @cached_property
    def _image_finder(self) -> ImageFinder:
        return ImageFinder(self.store, self.recipe, self.sources)

    @cached_property
    def has_images(self) -> bool:
        """Whether any row that is trained or validated on has an image."""
        with suppress(UserError):  # Whatever needs the data reports this.
            return not self.why_blind and any(file.split and self.images_in(file) for file in self.sources)
        return False

    @cached_property
    def seems_to_have_images(self) -> bool:
        """A quick guess at `has_images` for the graph's layout, which must need no network."""
        origin, data = self.lineage[-1].model, self.recipe.data
        with suppress(UserError, OSError, ValueError):
            config = ModelFiles(self.store, "model.name", origin.name or "", origin.revision).config_at_hand()
            if origin.init == "random" or (config and why_blind(config)):
                return False
            if self.recipe.images or (config and "image_features" in last_builds(self.store, self.name)):
                return True
            sources = [
                *data.listed.values(),
                *filter(None, (entry.source for entry in self.recipe.evaluation)),
            ]
            if not any(source.dataset or "://" in source.path for source in sources):
                files = source_files(find_sources(self.store.project, data))
                return starts_with_images(self.store.project, files)
        return False

    @property
    def resolution(self) -> int | None:
        """That of `images.resolution`, here or in the nearest recipe that this one starts from."""
        sections = (recipe.images for recipe in self.lineage)
        return next((images.resolution for images in sections if images and images.resolution), None)

    @cached_property
    def image_key(self) -> str:
        """Identifies how an image is prepared. The model must be able to see."""
        assert self.processor
        kind, files = self.processor.config["model_type"], self.processor.description["files"]
        if self.resolution and not FAMILIES[kind].resize:
            raise UserError(f"images.resolution: a `{kind}` takes images of one size only; remove the key.")
        return hash_value([{name: files[name] for name in files if name != "config.json"}, self.resolution])

    @cached_property
    def image_setup(self) -> ImageSetup:
        assert self.processor
        return ImageSetup.read(self.image_key, self.processor.folder()).resized(self.resolution)

    @cached_property
    def rewards(self) -> list[Reward]:
        """The objective's rules and functions."""
        return [Reward.named(self.store.project, name) for name in self.recipe.objective.reward_functions]

    @cached_property
    def agent(self) -> AgentSpec | None:
        return self.agent_of(self.recipe.objective, "objective")

    def agent_of(self, keys: AgentKeys, section: str) -> AgentSpec | None:
        return AgentSpec.read(self.store.project, keys, section, self.recipe.data)

    @cached_property
    def output_rules(self) -> OutputRules:
        recipe, output = self.recipe, self.recipe.output or Output()
        schema = output.schema and read_schema(self.store.project / output.schema, "output.schema")
        scored_by = {*recipe.objective.rewards, *(entry.metric for entry in recipe.evaluation)}
        scored_by |= {source.answers.reward or "" for source in recipe.data.taught.values()}
        last_turn = bool(recipe.output) and recipe.data.train_on == "last_turn"
        text = json.dumps(schema) if schema else None
        return OutputRules(
            output.labels, text, output.tool_calls, bool(text) or "json" in scored_by, last_turn
        )

    @cached_property
    def output_key(self) -> str | None:
        """Identifies the recipe's `output`. With the training tokens, it decides what a model saves."""
        rules = self.output_rules
        return hash_value([rules.labels, rules.schema, rules.tool_calls]) if self.recipe.output else None

    @cached_property
    def svd_file(self) -> Path | None:
        adapter = self.recipe.adapter
        if not (adapter and adapter.uses_svd and adapter.eva.file):
            return None
        if not (path := self.store.project / adapter.eva.file).is_file():
            raise UserError(f"adapter.eva.file: there is no file {path}; mend the path.")
        return path

    @cached_property
    def tokenizer(self) -> RecipeTokenizer:
        """Derived from the parent recipe, if any, so that data builds before the parent trains."""
        data, project, trusted = self.recipe.data, self.store.project, self.model.trust_remote_code
        name = data.template
        template_model = self._template_model(name) if name else None
        template = template_source(project, name) if name and not template_model else None
        built_in = name.lower() if name and name.lower() in TEMPLATE_NAMES else None
        setup = TokenizerSetup(list(self.model.add_tokens), template, built_in, data.bos, trusted)
        if self.parent:
            files, inherited = self.parent.tokenizer.files, self.parent.tokenizer.setup
            added = inherited.add_tokens + setup.add_tokens
            setup = replace(setup if name else inherited, add_tokens=added, bos=setup.bos)
            template_model = template_model if name else self.parent.tokenizer.template_model
        elif named := self.model.tokenizer:
            files = ModelFiles(self.store, "model.tokenizer", named, None, trusted)
        else:
            files = self.model_files
        variables = setup.variables | (data.template_variables or {})
        setup = replace(
            setup,
            variables=variables,
            system=data.system or setup.system,
            date=data.template_date or setup.date,
            for_images=setup.for_images or self.has_images,
        )
        return RecipeTokenizer(files, setup, template_model)

    def _template_model(self, name: str) -> ModelFiles | None:
        """The model that `data.template` names. A built-in template or a file comes before a tag."""
        files, project = ModelFiles(self.store, "data.template", name), self.store.project
        may_be_tag = name.lower() not in TEMPLATE_NAMES and not (project / name).exists()
        return files if names_a_model(project, name) or (may_be_tag and files.tagged) else None

    @cached_property
    def config(self) -> dict[str, Any]:
        if self.parent:
            return self.parent.config
        overrides = self.model.config if self.model.init == "random" else {}
        return overrides if "model_type" in overrides else self.model_files.config | overrides

    @cached_property
    def quantizes_experts(self) -> bool:
        """Whether `model.quantize_experts` takes effect. A quantized checkpoint stays as it is."""
        if self.model.quantize == "none" or not self.model.quantize_experts:
            return False
        return bool(expert_count(self.config)) and not (self.pretrained and quantization(self.config))

    @property
    def expert_settings(self) -> dict[str, Any]:
        """What 4-bit experts add to the fingerprint of a result that runs the model."""
        return {"model.quantize_experts": True} if self.quantizes_experts else {}

    @cached_property
    def max_length(self) -> int:
        """The length of a block of text. `lengths` says how long a conversation may be."""
        return checked_length(self.recipe.data.max_length, self.config)

    @cached_property
    def lengths(self) -> Lengths:
        if self.recipe.data.max_length:
            return Lengths(self.max_length)
        room = self.recipe.objective.rollout_tokens
        return Lengths(self.max_length, False, context_length(self.config), room)

    @cached_property
    def backend(self) -> Backend:
        return open_backend(self.store)

    @cached_property
    def precision(self) -> str:
        return self.backend.precision(self.recipe.train.precision)

    def run_folder(self, fingerprint: str) -> RunFolder:
        return RunFolder(self.store.run_folder(fingerprint), self.store.run_url(fingerprint))

    def job(self, task: AnyTask, output: Path, base: Path) -> Job[AnyTask]:
        train = replace(self.recipe.train, precision=self.precision)  # type: ignore[arg-type]
        folder, setup = self.tokenizer.files.folder(), self.tokenizer.full_setup
        model = replace(self.model, quantize_experts=self.quantizes_experts)
        return Job(task, output, base, folder, setup, model, train, self.recipe.adapter)
