"""LLaMA-Factory's model, method and training settings, with its defaults."""

from lm_assets.recipe.peers import images, llama_factory_data, sources, training
from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion

_LOSSES = {"sigmoid": "dpo", "ipo": "ipo", "orpo": "orpo", "simpo": "simpo"}


def convert(out: Conversion) -> None:
    config = out.config
    training.model(out, config["model_name_or_path"], config["train_from_scratch"])
    added = [config["add_tokens"], config["add_special_tokens"]]
    out.put("model.add_tokens", [token for key in added for token in key.names()] or None, *added)
    _quantization(out, config["quantization_bit"], config["quantization_method"])
    if (double := config["double_quantization"]).given:
        out.differs(double, "4-bit weights are always NF4")
    if _is_lora(out, config["finetuning_type"], "lora"):
        _lora(out, config["finetuning_type"], config, alpha=2 * out.theirs("adapter.rank").number(8))
        if config["pissa_init"].flag():
            out.put("adapter.init", "pissa", config["pissa_init"])
            steps = config["pissa_iter"]
            out.put("adapter.niter", steps.number(16) if steps.number(16) > 0 else None, steps)
            out.use(steps)
    elif config["adapter_name_or_path"]:
        out.cannot(config["adapter_name_or_path"], training.MERGE_FIRST)
    stage = config["stage"]
    if stage.word() == "dpo":
        _preferences(out, stage)
    elif stage.word() == "kto":
        training.objective(out, "kto", stage)
    elif stage.word("sft") in ("sft", "pt"):
        out.put("objective.type", "sft", stage)
    else:
        out.cannot(stage, "there is no PPO, and reward models are not trained")
    llama_factory_data.convert(out, stage.word("sft"))
    images.from_llama_factory(out)

    training.budget(out, epochs=3)
    micro, steps = config["per_device_train_batch_size"], config["gradient_accumulation_steps"]
    training.batch_size(out, (micro, 8), (steps, 1), (config["ray_num_workers"], 1))
    out.copy("train.learning_rate", 5e-5)
    training.schedule(out, "linear", warmup=0)
    training.optimizer(out)
    if config["use_galore"].flag():
        for key, default in (("rank", 16), ("update_gap", 200), ("scale", 2.0)):
            out.copy(f"train.galore.{key}", default)
        if config["galore_target"].word() == "all":
            out.use(config["galore_target"])
    formats = [config[name] for name in ("bf16", "pure_bf16", "fp16")]
    chosen = next((key.name[-4:] for key in formats if key.flag()), "fp32")
    out.put("train.precision", chosen, *formats)
    off = config["disable_gradient_checkpointing"]
    out.put("train.gradient_checkpointing", not off.flag(), off, config["gradient_checkpointing"])
    training.intervals(out)
    training.reporting(out)


def convert_v1(out: Conversion) -> None:
    """The newer form, with `model`, `train_dataset` and `peft_config`."""
    config, peft = out.config, out.config["peft_config"]
    training.model(out, config["model"], config["train_from_scratch"])
    if (kind := config["model_class"]).word("llm") == "llm":
        out.needless("the classes come from the model's own files", kind)
    else:
        out.cannot(kind, "reward models and classifiers are not trained")
    _quantization(out, config["quant_config"]["quantization_bit"], config["quant_config"]["name"])
    if _is_lora(out, peft["name"], "full"):
        _lora(out, peft["name"], peft, alpha=16, dropout=0.05)
    if llama_factory_data.convert_v1(out) == "pairs":
        _preferences(out, config["train_dataset"])
    if (template := config["custom_chat_template"]).given:
        sources.written_template(out, template, template.text())

    training.budget(out, epochs=3)
    if config["global_batch_size"]:
        training.batch_size(out, (config["global_batch_size"], 1))
        out.needless("`global_batch_size` is the whole step", config["micro_batch_size"])
    else:
        training.batch_size(out, (config["micro_batch_size"], 1), (config["dp_size"], 1))
    out.copy("train.learning_rate", 1e-4)
    training.schedule(out, "constant", warmup=0)
    out.put("train.weight_decay", 0.01)  # That of torch's AdamW, which is made with no arguments.
    training.optimizer(out)
    out.put("train.precision", "bf16" if config["bf16"].flag(True) else "fp32", config["bf16"])
    recomputes = config["enable_activation_checkpointing"]
    out.put("train.gradient_checkpointing", recomputes.flag(True), recomputes)
    training.intervals(out)
    training.reporting(out)


def _quantization(out: Conversion, bits: Key, method: Key) -> None:
    if bits.number() == 4:
        out.put("model.quantize", "4bit", bits)
        if method.word() in ("bnb", "bitsandbytes"):
            out.use(method)
    elif bits.number():
        out.differs(bits, "frozen weights are held unquantized, or in 4 bits with `model.quantize: 4bit`")


def _is_lora(out: Conversion, kind: Key, default: str) -> bool:
    if kind.word(default) == "lora":
        return True
    if kind.word(default) != "full":
        out.cannot(kind, "either a LoRA adapter or every weight is trained")
    training.full(out, kind)
    return False


def _lora(out: Conversion, kind: Key, within: Key, alpha: int, dropout: float = 0) -> None:
    training.lora(out, kind, within, rank=8, alpha=alpha, dropout=dropout)
    if (targets := out.theirs("adapter.targets", within)).names() in ([], ["all"]):
        out.needless("every linear layer is adapted by default, experts included", targets)
    else:
        training.targets(out, targets.names(), targets)
    training.earlier_adapter(out, within)


def _preferences(out: Conversion, origin: Key) -> None:
    loss = out.config["pref_loss"]
    if kind := _LOSSES.get(loss.word("sigmoid")):
        training.objective(out, kind, origin, loss)
        if kind == "orpo":
            out.differs(loss, "ORPO's NLL covers the prompt too here, and only the answer in LLaMA-Factory")
    else:
        out.cannot(loss, f"the losses for pairs are {', '.join(_LOSSES)}")
