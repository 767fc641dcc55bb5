"""A teacher or a judge, whether it runs here or behind a server."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lm_assets.assets.base.base_weights import BaseMetrics, BaseWeights, copy_result, place
from lm_assets.assets.base.plain_model import plain_model
from lm_assets.data.images.families import why_blind
from lm_assets.data.images.packs import Packs
from lm_assets.data.tokenizing.tokenizer import TokenizerSetup
from lm_assets.engine.node import Node, Nodes, Work
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.inference.asking.reply_cache import ReplyCache
from lm_assets.models.families.file_patterns import PROCESSOR, matching
from lm_assets.recipe.lineage import lineage
from lm_assets.recipe.schema import Model, Train
from lm_assets.recipe.schema.named_model import NamedModel, Server, model_label, recipe_of, server_of
from lm_assets.store.hashing import hash_value
from lm_assets.store.store import Store
from lm_assets.worker.job import AnswerTask, Job, RunFolder, SamplingServer, Task

REPLIES, KNOWN_MODELS = "replies", "answering_models"


def server_identity(server: Server) -> dict[str, str]:
    return {"url": server.address, "name": server.name, "extra_body": hash_value(server.extra_body)}


def replies_folder(store: Store, name: str) -> RunFolder:
    return RunFolder(store.root / REPLIES / name, store.url and f"{store.url}/{REPLIES}/{name}")


def borrowed_assets(resolved: ResolvedRecipe, model: NamedModel | None) -> list[str]:
    """For a kind's `borrows`: the other recipe's asset, where the model is one."""
    name = recipe_of(model)
    return [f"{name}/{plain_model(lineage(resolved.store.project, name))}"] if name else []


@dataclass
class AnsweringModel:
    graph: Nodes
    key: str
    """The recipe key that names it."""
    model: NamedModel
    with_images: bool = False
    """Whether the rows that it is given may have any."""
    sampler: SamplingServer | None = None
    """Writes a local model's tokens, in the worker's place."""

    @cached_property
    def weights(self) -> Node | None:
        """A plain transformers folder, unless a server holds the model. For images, it has a processor."""
        resolved = self.graph.resolved
        if not isinstance(self.model, str):
            borrowed = next(map(self.graph.node, borrowed_assets(resolved, self.model)), None)
            if borrowed and self.with_images:
                self._refuse_if_blind(borrowed.graph.resolved.why_blind)
            return borrowed
        files = ModelFiles(resolved.store, self.key, self.model, None, resolved.model.trust_remote_code)
        named = f"{self.key}: {self.model}"
        if files.local and (files.local / "adapter_config.json").exists():
            raise UserError(f"{named} holds an adapter; use `{{recipe: NAME}}`, or a merged model.")
        has_tokenizer = any(name.startswith(("tokenizer", "vocab")) for name in files.description["files"])
        if files.config and not has_tokenizer:
            raise UserError(f"{named} has no tokenizer; add one to its folder.")
        # It is stored as that model would be as a base, and so only once.
        weights = replace(BaseWeights().pretrained(self.graph, files), settings={}, hidden=True)
        if self.with_images:
            self._refuse_if_blind(why_blind(files.config))
        return self._with_processor(weights, files) if self.with_images and not files.tagged else weights

    def _refuse_if_blind(self, reason: str | None) -> None:
        if reason:
            raise UserError(
                f"{self.key}: the rows have images, and {model_label(self.model)} cannot see ({reason}); "
                "name a vision-language model."
            )

    def _with_processor(self, weights: Node, files: ModelFiles) -> Node:
        """Links to the stored weights, beside the processor's files, which a base is stored without."""
        processor = files.processor()

        def build(work: Work) -> BaseMetrics:
            if not (paths := matching(processor.folder(), PROCESSOR)):
                raise UserError(
                    f"{self.key}: {files.name} has no processor to prepare images by; add its files."
                )
            copy_result(result := work.result(weights), work.folder, without=set())
            for name, path in paths.items():
                place(path, work.folder / name, link=False)
            return {"size_gb": result.metrics["size_gb"]}

        inputs = {
            "model": weights,
            "processor": processor.revision or hash_value(processor.description["files"]),
        }
        return BaseWeights().hidden_node(self.graph, build, inputs, {})

    @property
    def input(self) -> Any:
        """Identifies it among the inputs of a node that asks it."""
        return server_identity(server) if (server := server_of(self.model)) else self.weights

    def missing(self, requests: list[ChatRequest]) -> int:
        """How many of the requests have no kept reply. Nothing is sent."""
        if self.weights and self.weights.pending:
            return len({request.key for request in requests})
        return len(self._kept().missing(requests))

    def answer(self, requests: list[ChatRequest], work: Work, rows: Node) -> list[ChatReply]:
        """One reply for each. Only what was never answered is asked, and each reply is kept as it arrives.

        The result of `rows` holds the requests' images.
        """
        label, unkept = model_label(self.model), {}
        pictures = work.result(rows).path if self.with_images else None
        waits = f"Waiting for another build that asks {label}."
        store, name = self.graph.resolved.store, self.kept_in.path.name
        with store.lock(f"{REPLIES}-{name}", lambda: work.log(waits)):
            store.set_note(f"{KNOWN_MODELS}/{name}", {"model": label})  # Says whose replies the folder holds.
            kept = self._kept()
            if missing := kept.missing(requests):
                known = len({request.key for request in requests}) - len(missing)
                work.log(f"Asking {label} for {len(missing):,} answers; {known:,} are kept from before.")
                if server := server_of(self.model):
                    from lm_assets.inference.asking.server_run import ServerRun

                    run = ServerRun(server, self.key, kept, work.log, Packs([pictures] if pictures else []))
                    unkept = run.ask([*missing.values()], known > 0)
                else:
                    self.run(AnswerTask(missing, self.kept_in, pictures, self.sampler), work)
                    kept = self._kept()
                kept.compact()
        return [kept.get(request) or unkept[request.key] for request in requests]

    @property
    def kept_in(self) -> RunFolder:
        """Where its replies are kept. A sampler's are apart, since it may have other weights."""
        name = self.weights.fingerprint if self.weights else hash_value(self.input)
        name = hash_value([name, self.sampler.server.name]) if self.sampler else name
        return replies_folder(self.graph.resolved.store, name)

    def _kept(self) -> ReplyCache:
        return ReplyCache(self.kept_in.path, self.kept_in.url)

    def run(self, task: Task[Any], work: Work) -> None:
        """Runs a task on its weights, with its own tokenizer and template."""
        assert self.weights
        resolved, folder = self.graph.resolved, work.result(self.weights).path
        trusted = resolved.model.trust_remote_code
        tokenizer = TokenizerSetup([], None, None, "auto", trusted, for_images=self.with_images)
        model = Model(trust_remote_code=trusted)
        train = Train(precision=resolved.precision)  # type: ignore[arg-type]
        resolved.backend.run(Job(task, work.folder, folder, folder, tokenizer, model, train, None), work.log)
