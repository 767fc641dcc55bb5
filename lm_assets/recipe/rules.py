"""Combinations of keys that cannot work, or in which a key would do nothing."""

import re
from collections.abc import Callable, Iterator

from lm_assets.recipe.schema import Adapter, Evaluation, Recipe, Source

Fault = tuple[str, str]

_PASS_KEYS = ("label_mask", "tokens", "batch_size", "convergence", "min_batches", "seed", "memory_gb")
_SHAPING_KEYS = ("whiten", "scale_by_singular_values")


def impossible(recipe: Recipe) -> Iterator[Fault]:
    """Each key whose value cannot work beside the others, with the reason."""
    yield from _model(recipe)
    yield from _data(recipe)
    yield from _train(recipe)
    for index, entry in enumerate(recipe.evaluation):
        yield from ((f"evaluation.{index}.{key}", problem) for key, problem in _evaluation(entry, recipe))
    if recipe.hub and not re.fullmatch(r"[\w.-]+/[\w.-]+", recipe.hub.repo, re.ASCII):
        yield "hub.repo", "must be OWNER/NAME"
    if recipe.hub and recipe.hub.checkpoints and not recipe.train.keep_checkpoints:
        yield "hub.checkpoints", "needs `train.keep_checkpoints`; set that, or remove the key"
    if recipe.train.sharding == "fsdp":
        yield from _sharding(recipe)
    if recipe.adapter:
        yield from _adapter(recipe.adapter, recipe.model.quantize != "none")


def unused(recipe: Recipe, written: Callable[[str], bool]) -> Iterator[Fault]:
    """Each key that the recipe's own file sets to no effect. Inherited keys may lie idle."""
    data, train, adapter = recipe.data, recipe.train, recipe.adapter
    needs = [
        ("model.config", recipe.model.init == "random", "`model.init: random`"),
        ("data.min_window", data.packing == "windows", "`data.packing: windows`"),
        ("data.attention", data.packing == "blocks", "`data.packing: blocks`"),
        ("train.galore", train.optimizer == "galore", "`train.optimizer: galore`"),
        ("train.min_learning_rate", train.schedule != "constant", "a cosine or linear `train.schedule`"),
        ("train.drop_last", not (train.steps or train.tokens), "a budget in epochs"),
        ("train.validate_every", bool(data.validation), "`data.validation`"),
        ("tracking.project", "wandb" in recipe.tracking.trackers, "`wandb` in `tracking.trackers`"),
        ("tracking.every", bool(recipe.tracking.trackers), "`tracking.trackers`"),
    ]
    if adapter:
        eva, copies = adapter.eva, adapter.initialisation == "eva"
        needs += [
            ("adapter.niter", adapter.initialisation == "pissa", "`adapter.init: pissa`"),
            ("adapter.adalora", adapter.type == "adalora", "`adapter.type: adalora`"),
            ("adapter.eva", adapter.uses_svd, "`adapter.init: eva` or `adapter.eva.redistribute: true`"),
            ("adapter.eva.min_batches", eva.convergence is not None, "`adapter.eva.convergence`"),
        ]
        needs += [
            (f"adapter.eva.{key}", copies, "`adapter.init: eva`")
            for key in (*_SHAPING_KEYS, "init_components")
        ]
        needs += [
            (f"adapter.eva.{key}", adapter.redistributes, "redistribution")
            for key in ("rho", "metric", "alpha_scaling")
        ]
        needs += [
            (f"adapter.eva.{key}", eva.file is None, "a pass of its own, not `adapter.eva.file`")
            for key in (*_PASS_KEYS, *_SHAPING_KEYS, "rho", "metric")
        ]
    for key, met, requirement in needs:
        if written(key) and not met:
            yield key, f"has no effect here: it needs {requirement}. Set that, or remove the key"


def _model(recipe: Recipe) -> Iterator[Fault]:
    model = recipe.model
    if not model.name and not model.recipe:
        yield "model.name", "is required: give a Hub id or a folder"
    if model.recipe and (model.name or model.revision or model.tokenizer or model.init == "random"):
        yield "model.recipe", "cannot be combined with `name`, `revision`, `tokenizer` or `init: random`"
    if model.quantize != "none" and not recipe.adapter:
        yield "model.quantize", "4-bit weights cannot be trained; add an adapter, or remove the key"
    if not all(token.strip() for token in model.add_tokens):
        yield "model.add_tokens", "holds an empty token; remove it"


def _data(recipe: Recipe) -> Iterator[Fault]:
    data = recipe.data
    held_out = data.validation if isinstance(data.validation, tuple) else ()
    if not isinstance(data.validation, tuple) and (
        data.validation < 0 or (isinstance(data.validation, float) and data.validation >= 1)
    ):
        yield "data.validation", "must be a share below 1, a whole number of rows, or a list of sources"
    if data.min_tokens and data.max_tokens and data.min_tokens > data.max_tokens:
        yield "data.min_tokens", "is above `data.max_tokens`; lower it"
    for key, sources in (("sources", data.sources), ("validation", held_out), ("exclude", data.exclude)):
        for index, source in enumerate(sources):
            for name, problem in _source(source, trained=key == "sources"):
                yield f"data.{key}.{index}.{name}", problem


def _source(source: Source, trained: bool) -> Iterator[Fault]:
    if not source.path.strip():
        yield "path", "is empty; give a file, folder or glob"
    if source.weight != 1 and not trained:
        yield "weight", "applies only to `data.sources`; remove it"
    if source.encoding:
        try:
            "a".encode(source.encoding)
        except LookupError:
            yield "encoding", f"`{source.encoding}` is not an encoding; try `cp1252` or `utf-8`"
    if source.columns and source.format:
        yield "format", "cannot be combined with `columns`; keep one"
    if source.columns:
        named = {key for key, value in vars(source.columns).items() if value}
        pair = {"prompt", "completion"}
        if not (
            named == {"text"}
            or {"messages"} <= named <= {"messages", "tools", "system"}
            or pair <= named <= pair | {"input", "system", "history"}
        ):
            yield "columns", "must name `text` alone, `prompt` and `completion`, or `messages`"


def _evaluation(entry: Evaluation, recipe: Recipe) -> Iterator[Fault]:
    choosing = entry.metric == "multiple_choice"
    generating = not entry.task and not choosing and entry.metric != "loss"
    if entry.task and (entry.source or entry.metric != "loss"):
        yield "task", "cannot be combined with `source` or `metric`; keep one"
    if not (entry.task or entry.source) and (choosing or not recipe.data.validation):
        yield "source", f"is required {'for multiple choice' if choosing else 'without `data.validation`'}"
    if entry.source:
        yield from ((f"source.{key}", problem) for key, problem in _source(entry.source, trained=False))
    for key, met, requirement in (
        ("shots", entry.task, "a `task`"),
        ("prompt", generating or choosing, "a `metric` that asks questions"),
        ("cue", generating, "a `metric` that generates answers"),
        ("max_new_tokens", generating, "a `metric` that generates answers"),
        ("choices", choosing, "`metric: multiple_choice`"),
    ):
        if getattr(entry, key) not in (None, "") and not met:
            yield key, f"has no effect here: it needs {requirement}. Set that, or remove the key"
    if entry.prompt and "{question}" not in entry.prompt:
        yield "prompt", "lacks `{question}`; put that where the question goes"
    for key in ("at_least", "at_most") if generating or choosing else ():
        if not 0 <= (getattr(entry, key) or 0) <= 1:
            yield key, "is an accuracy, from 0 to 1; write it as 0.6 or 60%"
    if [other.label for other in recipe.evaluation].count(entry.label) > 1:
        yield "name", f"two entries are called `{entry.label}`; give each a `name` of its own"


def _train(recipe: Recipe) -> Iterator[Fault]:
    train = recipe.train
    budgets = [key for key in ("steps", "epochs", "tokens") if getattr(train, key)]
    if len(budgets) > 1:
        yield f"train.{budgets[1]}", f"cannot be combined with `train.{budgets[0]}`; keep one budget"
    for key in ("warmup", "checkpoint_every", "validate_every"):
        value = getattr(train, key) or 0
        if value > 1 and value % 1:
            yield f"train.{key}", "must be a whole number of steps, or a share below 1"
    if not all(0 <= beta < 1 for beta in train.betas):
        yield "train.betas", "must be two numbers from 0 up to, but not including, 1"
    if train.keep_checkpoints != "all" and train.keep_checkpoints < 0:
        yield "train.keep_checkpoints", "must be 0 or more, or `all`"
    if train.min_learning_rate > (train.learning_rate or 0):
        yield "train.min_learning_rate", "is above `train.learning_rate`; lower it"
    if train.processes > train.batch_size:
        yield "train.processes", "is above `train.batch_size`, so some would have no work; lower it"
    if train.optimizer == "galore" and recipe.adapter:
        yield "train.optimizer", "GaLore is for full training; set `adapter: null`, or use `adamw`"
    for key in ("keep_best", "patience"):
        if getattr(train, key) and not (recipe.data.validation and train.validate_every):
            yield f"train.{key}", "needs `data.validation` and `train.validate_every`"


def _sharding(recipe: Recipe) -> Iterator[Fault]:
    if recipe.train.processes < 2:
        yield "train.sharding", "needs two or more `train.processes`; raise that, or remove the key"
    adapter = recipe.adapter
    for key, needs_whole in (
        ("model.quantize", recipe.model.quantize != "none"),
        ("train.optimizer", recipe.train.optimizer != "adamw"),
        ("model.add_tokens", adapter and recipe.model.add_tokens),
        ("adapter.type", adapter and adapter.type == "dora"),
        ("adapter.init", adapter and adapter.initialisation in ("pissa", "olora")),
        ("adapter.also_train", adapter and adapter.also_train),
    ):
        if needs_whole:
            yield (
                key,
                "this choice needs whole weights in each process; change it, or remove `train.sharding`",
            )


def _adapter(adapter: Adapter, quantized: bool) -> Iterator[Fault]:
    init, eva = adapter.initialisation, adapter.eva
    if adapter.type == "adalora":
        if init != "default":
            yield "adapter.init", "AdaLoRA has its own initialisation; use `default`"
        if adapter.redistributes:
            yield "adapter.eva.redistribute", "AdaLoRA allocates ranks itself; remove the key"
        if (adapter.adalora.initial_rank or adapter.rank) < adapter.rank:
            yield "adapter.adalora.initial_rank", "is below `adapter.rank`; raise it"
    if init == "loftq" and not quantized:
        yield "adapter.init", "LoftQ corrects a 4-bit base; set `model.quantize: 4bit`"
    if init in ("pissa", "olora") and quantized:
        yield "adapter.init", f"`{init}` would not apply to the untouched 4-bit base; use `loftq` or `eva`"
    if eva.whiten and eva.scale_by_singular_values:
        yield "adapter.eva.whiten", "cannot be combined with `scale_by_singular_values`; keep one"
    if eva.file and not adapter.redistributes:
        yield "adapter.eva.file", "sets the ranks, so it needs `adapter.eva.redistribute: true`"
    if adapter.uses_svd and not eva.file and eva.tokens < adapter.max_rank:
        yield "adapter.eva.tokens", f"must be at least {adapter.max_rank}, the largest rank a layer may get"
