"""Rules for `train` and `tracking`."""

from collections.abc import Iterator

from lm_assets.recipe.rules import Fault, Need
from lm_assets.recipe.schema import Recipe


def impossible(recipe: Recipe) -> Iterator[Fault]:
    train = recipe.train
    budgets = [key for key in ("steps", "epochs", "tokens") if getattr(train, key)]
    if len(budgets) > 1:
        yield f"train.{budgets[1]}", f"cannot be combined with `train.{budgets[0]}`; keep one budget"
    for key in ("warmup", "decay", "checkpoint_every", "validate_every"):
        value = getattr(train, key) or 0
        if value > 1 and value % 1:
            yield f"train.{key}", "must be a whole number of steps, or a share below 1"
    if not all(0 <= beta < 1 for beta in train.betas):
        yield "train.betas", "must be two numbers from 0 up to, but not including, 1"
    if train.keep_checkpoints != "all" and train.keep_checkpoints < 0:
        yield "train.keep_checkpoints", "must be 0 or more, or `all`"
    if train.learning_rate == "auto":
        if train.optimizer == "galore" and not recipe.adapter:
            yield "train.learning_rate", "`auto` has no rule for GaLore; give a number"
    elif (train.learning_rate or 0) <= 0:
        yield "train.learning_rate", "must be above 0, or `auto`"
    elif train.min_learning_rate > (train.learning_rate or 0):
        yield "train.min_learning_rate", "is above `train.learning_rate`; lower it"
    if train.processes > train.batch_size:
        yield "train.processes", "is above `train.batch_size`, so some would have no work; lower it"
    if train.optimizer == "galore" and recipe.adapter:
        yield "train.optimizer", "GaLore is for full training; set `adapter: null`, or use `adamw`"
    if train.optimizer == "muon" and recipe.adapter and recipe.adapter.type == "adalora":
        yield "train.optimizer", "Muon cannot train AdaLoRA's factors; use `adamw`, or another `adapter.type`"
    for key in ("keep_best", "patience"):
        if getattr(train, key) and not (recipe.data.validation and train.validate_every):
            yield f"train.{key}", "needs `data.validation` and `train.validate_every`"
    if train.sharding == "fsdp":
        yield from _sharding(recipe)


def needs(recipe: Recipe) -> list[Need]:
    data, train = recipe.data, recipe.train
    return [
        ("train.galore", train.optimizer == "galore", "`train.optimizer: galore`"),
        ("train.min_learning_rate", train.schedule != "constant", "a `train.schedule` that decays"),
        ("train.decay", train.schedule == "wsd", "`train.schedule: wsd`"),
        ("train.drop_last", not (train.steps or train.tokens), "a budget in epochs"),
        ("train.validate_every", bool(data.validation), "`data.validation`"),
        ("tracking.project", "wandb" in recipe.tracking.trackers, "`wandb` in `tracking.trackers`"),
        ("tracking.every", bool(recipe.tracking.trackers), "`tracking.trackers`"),
    ]


def _sharding(recipe: Recipe) -> Iterator[Fault]:
    if recipe.train.processes < 2:
        yield "train.sharding", "needs two or more `train.processes`; raise that, or remove the key"
    adapter = recipe.adapter
    for key, unshardable in (
        ("model.quantize", recipe.model.quantize != "none"),
        ("train.optimizer", recipe.train.optimizer != "adamw"),
        ("model.add_tokens", adapter and recipe.model.add_tokens),
        ("adapter.type", adapter and adapter.type == "dora"),
        ("adapter.init", adapter and adapter.initialisation in ("pissa", "olora")),
        ("adapter.start_from", adapter and adapter.start_from),
        ("adapter.also_train", adapter and adapter.also_train),
    ):
        if unshardable:
            yield (
                key,
                "this choice needs whole weights in each process; change it, or set `train.sharding: none`",
            )
