"""The settings that both peers pass on to TrainingArguments, peft and TRL."""

import math
import re

from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion

NO_ADAPTER_ON_EMBEDDINGS = "the embeddings and the head get no adapter; see `adapter.also_train`"
MERGE_FIRST = "an adapter is not merged into the base before training; merge it, and name that model"
_SCHEDULES = {
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "warmup_stable_decay": "wsd",
    "linear": "linear",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_TRACKERS = ("wandb", "tensorboard")
_REFUSED_WEIGHTS = re.compile(r"(?<![a-z])(gptq|awq|aqlm)(?![a-z])", re.IGNORECASE)


def model(out: Conversion, name: Key, from_scratch: Key) -> None:
    out.put("model.name", out.path_or_hub_id(name), name)
    if _REFUSED_WEIGHTS.search(name.text().rstrip("/").rpartition("/")[2]):
        out.cannot(name, "GPTQ, AWQ and AQLM weights are not loaded; name the plain model, and use 4 bits")
    out.copy("model.revision", read=Key.text)
    out.copy("model.tokenizer", read=out.path_or_hub_id)
    out.copy("model.trust_remote_code", read=Key.flag)
    if from_scratch.flag():
        out.put("model.init", "random", from_scratch)
    out.copy("model.router_loss", 0)


def lora(out: Conversion, kind: Key, within: Key, rank: int, alpha: int, dropout: float = 0) -> None:
    """Converts a LoRA adapter with the peer's defaults: no EVA, and no training of the end-of-turn token."""
    out.put("adapter.type", "lora", kind)
    out.copy("adapter.rank", rank, within=within)
    out.copy("adapter.alpha", alpha, within=within)
    out.copy("adapter.dropout", dropout or None, within=within)
    out.copy("adapter.lora_plus")
    out.put("adapter.init", "default")
    out.put("adapter.train_end_of_turn", False)
    out.copy("adapter.also_train", read=Key.names, within=within)
    for variant in ("rslora", "dora"):
        if (key := within.first(f"use_{variant} peft_use_{variant}")).flag():
            if out.values["adapter.type"] != "lora":
                out.cannot(key, "an adapter is DoRA or rsLoRA, not both")
            out.put("adapter.type", variant, key)


def full(out: Conversion, origin: Key) -> None:
    out.values["adapter"] = None
    out.credit("adapter", origin)
    out.use(origin)
    unused = [key for key in out.config.children() if key.name.startswith(("lora_", "peft_use"))]
    out.needless("every weight is trained, so there is no adapter", *unused)


def targets(out: Conversion, names: list[str], *origins: Key) -> None:
    layers = [name for name in names if name.rpartition(".")[2] not in ("embed_tokens", "lm_head")]
    if layers != names:
        (out.differs if layers else out.cannot)(origins[0], NO_ADAPTER_ON_EMBEDDINGS)
    out.put("adapter.targets", list(dict.fromkeys(layers)), *origins)


def earlier_adapter(out: Conversion, within: Key) -> None:
    key = out.theirs("adapter.start_from", within)
    if len(key.names()) > 1 or (key and out.config["create_new_adapter"].flag()):
        out.cannot(key, MERGE_FIRST)
    elif key:
        out.put("adapter.start_from", out.path_or_hub_id(key), key, out.config["create_new_adapter"])


def objective(out: Conversion, kind: str, *origins: Key) -> None:
    out.put("objective.type", kind, *origins)
    out.copy("objective.beta", 0.1)
    out.copy("objective.gamma", 0.5 if kind == "simpo" else None)
    out.copy("objective.desirable_weight")
    out.copy("objective.undesirable_weight")


def budget(out: Conversion, epochs: int) -> None:
    steps = out.theirs("train.steps")
    if steps.number(0) > 0:
        out.copy("train.steps")
        out.needless("`max_steps` takes its place", out.theirs("train.epochs"))
    else:
        out.needless("switched off", steps)
        out.copy("train.epochs", epochs)
    out.copy("train.drop_last", read=Key.flag)


def batch_size(out: Conversion, *factors: tuple[Key, int]) -> None:
    """Sets the batch size to a product of the peer's keys, each given with its default."""
    size = math.prod(key.number(default) for key, default in factors)
    out.put("train.batch_size", size, *(key for key, _ in factors))


def schedule(out: Conversion, default: str, warmup: float) -> None:
    config, key = out.config, out.theirs("train.schedule")
    name, options = key.word(default), config["lr_scheduler_kwargs"]
    if name not in _SCHEDULES:
        out.differs(key, "there is no such schedule, so the cosine is used")
    out.put("train.schedule", _SCHEDULES.get(name, "cosine"), key)

    if _SCHEDULES.get(name) == "wsd":
        out.put("train.decay", options["num_decay_steps"].number(), options["num_decay_steps"])
        if options["decay_type"].word() == "linear":
            out.use(options["decay_type"])
        else:
            out.differs(options["decay_type"], "the rate of `wsd` falls in a straight line")

    steps, share = config["warmup_steps"], config["warmup_ratio"]
    if name == "constant":
        out.put("train.warmup", 0, key)
        out.needless("the `constant` schedule of transformers has no warmup", steps, share)
    elif steps.number() or (steps.given and not share.given):
        out.put("train.warmup", steps.number(), steps)
        out.needless("`warmup_steps` takes its place", share)
    else:  # A share of 1 would be read as one step.
        out.put("train.warmup", min(share.number(warmup), 0.999), share)

    ratio = config["cosine_min_lr_ratio"] or options.first("min_lr_rate min_lr_ratio")
    if options["min_lr"]:
        out.put("train.min_learning_rate", options["min_lr"].number(), options["min_lr"])
    elif ratio and (peak := out.values.get("train.learning_rate")):
        out.put("train.min_learning_rate", float(f"{ratio.number() * peak:.12g}"), ratio)


def optimizer(out: Conversion) -> None:
    config, key = out.config, out.theirs("train.optimizer")
    name = key.word("adamw")
    if name.startswith("galore_adamw") or config["use_galore"].flag():
        out.put("train.optimizer", "galore", key, config["use_galore"])
    elif name == "muon" or config["use_muon"].flag():
        out.put("train.optimizer", "muon", key, config["use_muon"])
    elif re.match(r"(paged_|ao_)?adamw", name):
        small = name.endswith(("8bit", "4bit", "fp8"))
        out.put("train.optimizer", "adamw_8bit" if small else "adamw" if key.given else None, key)
        if small and not name.endswith("8bit"):
            out.differs(key, "the optimizer's state is held in 8 bits")
    else:
        out.differs(key, "AdamW is used, so the learning rate may need to change")
    first, second = config["adam_beta1"], config["adam_beta2"]
    if first.given or second.given or "adapter.type" in out.values:  # Ours differ for an adapter.
        out.put("train.betas", [first.number(0.9), second.number(0.999)], first, second)
    out.copy("train.weight_decay")
    out.copy("train.max_grad_norm")
    out.copy("train.seed", 42)


def validation(out: Conversion, sources: list[dict[str, object]], origin: Key) -> None:
    if sources:
        out.put("data.validation", sources)
        out.credit("data.validation", origin)
        out.needless(f"`{origin.name}` takes its place", out.theirs("data.validation"))
    else:
        out.copy("data.validation", 0)
        out.put("data.split_by", "row" if out.values["data.validation"] else None)


def intervals(out: Conversion) -> None:
    """Converts the checkpoint and validation intervals. Call it after `budget` and `validation`."""
    config, epochs = out.config, out.theirs("train.epochs").number(out.values.get("train.epochs", 1))
    for ours, count, strategy in (
        ("train.checkpoint_every", config["saves_per_epoch"], config["save_strategy"]),
        (
            "train.validate_every",
            config["evals_per_epoch"],
            config.first("eval_strategy evaluation_strategy"),
        ),
    ):
        steps, times = out.theirs(ours), count.number(strategy.word() == "epoch") * epochs
        if strategy.given and not strategy:
            out.needless("switched off", strategy, steps, count)
        elif times > 1:
            out.put(ours, float(f"{1 / times:.4g}"), count, strategy)
            out.needless("the interval is given by the epoch", steps)
        elif steps.number() and not times:
            out.put(ours, steps.number(), steps, strategy)
        elif times:
            out.needless("the end of a run is always saved and validated", count, strategy, steps)
    out.copy("train.keep_checkpoints")

    best, patience = out.theirs("train.keep_best"), out.theirs("train.patience")
    if not (out.values.get("data.validation") and "train.validate_every" in out.values):
        out.needless("nothing is validated during the run", best, patience, config["do_eval"])
    elif best.flag() or patience.number():
        out.put("train.keep_best", True, best, patience)
        out.put("train.patience", patience.number() or None, patience)


def reporting(out: Conversion) -> None:
    config, project = out.config, out.theirs("tracking.project")
    listed = [name.lower() for name in config["report_to"].names()]
    switches = {"wandb": config.first("use_wandb wandb_project"), "tensorboard": config["use_tensorboard"]}
    if set(listed) - {*_TRACKERS, "none"}:
        out.differs(config["report_to"], "only wandb and tensorboard are reported to")
    if trackers := [name for name in _TRACKERS if name in listed or switches[name]]:
        out.put("tracking.trackers", trackers, config["report_to"], *switches.values())
    out.put("tracking.project", project.text() or None, project)
    if (every := out.theirs("tracking.every")).number(1) >= 1:
        out.copy("tracking.every")
    else:
        out.differs(every, "`tracking.every` is a number of steps, not a share")

    if re.fullmatch(r"[\w.-]+/[\w.-]+", out.theirs("hub.repo").text()):
        out.copy("hub.repo", read=Key.text)
        out.copy("hub.private", read=Key.flag)
        out.put("hub.asset", None if "adapter" in out.values else "lora_adapter")
