"""axolotl's model, adapter, objective and training settings, with its defaults."""

import re

from lm_assets.recipe.peers import axolotl_data, images, target_patterns, training
from lm_assets.recipe.peers.config import Key
from lm_assets.recipe.peers.conversion import Conversion

_SPEED_PLUGINS = ("cut_cross_entropy", "liger", "kernels", "expert_parallel", "densemixer")
_METHOD_PLUGINS = ("diffusion", "kd", "llm_compressor", "spectrum")


def convert(out: Conversion) -> None:
    config = out.config
    training.model(out, config["base_model"], config["reinit_weights"])
    _model(out)
    _adapter(out)
    _objective(out)
    axolotl_data.convert(out)
    images.from_axolotl(out)

    training.budget(out, epochs=1)
    devices = [(config[name], 1) for name in ("dp_shard_size", "dp_replicate_size")]
    if config["use_ray"].flag() and not any(key for key, _ in devices):
        devices = [(config["ray_num_workers"], 1)]
    if config["batch_size"] and not config["gradient_accumulation_steps"]:
        training.batch_size(out, (config["batch_size"], 1), *devices)
        out.needless("`batch_size` is the whole step", config["micro_batch_size"])
    else:
        micro, steps = config["micro_batch_size"], config["gradient_accumulation_steps"]
        training.batch_size(out, (micro, 1), (steps, 1), *devices)
    out.copy("train.learning_rate")
    training.schedule(out, "cosine", warmup=0.03)
    training.optimizer(out)
    _precision(out)
    recomputes = [config["gradient_checkpointing"]]
    recomputes += [config["fsdp_config"].first("activation_checkpointing fsdp_activation_checkpointing")]
    out.put(
        "train.gradient_checkpointing",
        any(recomputes) if any(key.given for key in recomputes) else None,
        *recomputes,
    )
    training.intervals(out)
    training.reporting(out)
    _plugins(out, config["plugins"])


def _model(out: Conversion) -> None:
    config = out.config
    if (router := config["model_config"]["output_router_logits"]).flag():
        weight = config["model_config"]["router_aux_loss_coef"]
        out.put("model.router_loss", weight.number("auto"), router, weight)
    listed = [config["tokens"], config["special_tokens"]["additional_special_tokens"]]
    if listed := [key for key in listed if key and isinstance(key.value, list)]:
        out.put("model.add_tokens", [token.text() for key in listed for token in key.children()], *listed)
    unfrozen = config["unfrozen_parameters"]
    if any(re.fullmatch(r"\^?(model\.)?language_model\.\*", name) for name in unfrozen.names()):
        out.differs(unfrozen, "nothing is frozen by name, and only the language model is trained")
    if config["load_in_4bit"].flag():
        out.put("model.quantize", "4bit", config["load_in_4bit"])
    if (experts := config["quantize_moe_experts"]).given:
        out.put("model.quantize_experts", experts.flag(), experts)


def _adapter(out: Conversion) -> None:
    config, kind = out.config, out.config["adapter"]
    if not kind:
        training.full(out, kind)
        return
    if kind.word() not in ("lora", "qlora"):
        out.cannot(kind, "the adapters are LoRA and its variants")
    training.lora(out, kind, config, rank=8, alpha=8)
    if kind.word() == "qlora":
        out.put("model.quantize", "4bit", kind)
    _targets(out)
    init, loftq = config["peft_init_lora_weights"], config["peft"]["loftq_config"]["loftq_bits"]
    if loftq.number() == 4:
        out.put("model.quantize", "4bit", loftq)
        out.put("adapter.init", "loftq", loftq)
    elif known := re.fullmatch(r"(gaussian|olora|eva|pissa)(?:_niter_(\d+))?|true", init.word()):
        out.put("adapter.init", known[1] or "default", init)
        out.put("adapter.niter", known[2] and int(known[2]), init)
    elif init.given:
        out.differs(init, "there is no such initialisation, so peft's default is used")
    training.earlier_adapter(out, config)


def _targets(out: Conversion) -> None:
    every, modules = out.config["lora_target_linear"], out.config["lora_target_modules"]
    parameters = out.config["lora_target_parameters"]
    if every.flag() or modules.value == "all-linear":
        if isinstance(modules.value, list) and {"embed_tokens", "lm_head"} & set(modules.names()):
            out.differs(modules, training.NO_ADAPTER_ON_EMBEDDINGS)
        out.needless("every linear layer is adapted by default, experts included", every, modules, parameters)
    elif isinstance(modules.value, str) and modules:
        if names := target_patterns.suffixes(modules.value):
            training.targets(out, names + parameters.names(), modules, parameters)
            out.differs(modules, "`adapter.targets` has names in place of the pattern; check them")
        else:
            out.cannot(modules, "this pattern cannot be turned into names; list the layers")
    elif modules or parameters:
        training.targets(out, modules.names() + parameters.names(), modules, parameters)
    else:
        out.put("adapter.targets", ["q_proj", "v_proj"])
        out.differs(modules, "peft chooses by architecture; `adapter.targets` has its choice for Llama")


def _objective(out: Conversion) -> None:
    config, method = out.config, out.config["rl"]
    if not method:
        return
    kind, losses = method.word(), config["dpo_loss_type"]
    if kind in ("grpo", "gdpo"):
        out.cannot(method, "reward functions take other arguments here; write a `grpo` recipe by hand")
    elif kind not in ("dpo", "ipo", "kto", "orpo", "simpo"):
        out.cannot(method, "there is no such objective")
    elif kind == "dpo" and losses.names() not in ([], ["sigmoid"], ["ipo"]):
        out.cannot(losses, "DPO's losses here are `sigmoid` and `ipo`")
    else:
        training.objective(
            out, "ipo" if kind == "dpo" and losses.names() == ["ipo"] else kind, method, losses
        )
        out.put("objective.beta", config["trl"]["beta"].number(), config["trl"]["beta"])
        if kind == "simpo" and config["cpo_alpha"].number(1):
            out.differs(
                config["cpo_alpha"], "axolotl adds the chosen answer's loss to SimPO's, unless this is 0"
            )


def _precision(out: Conversion) -> None:
    keys = [out.config[name] for name in ("float32", "bf16", "bfloat16", "fp16", "float16")]
    chosen = next((key for key in keys if key), keys[1])
    if chosen.word() == "auto":
        out.put("train.precision", "auto", *keys)
    elif chosen.given:
        name = "bf16" if "b" in chosen.name else "fp16"
        out.put("train.precision", name if chosen and chosen is not keys[0] else "fp32", *keys)


def _plugins(out: Conversion, plugins: Key) -> None:
    for plugin in plugins.children():
        name = plugin.text().removeprefix("axolotl.integrations.").partition(".")[0]
        if name in _SPEED_PLUGINS:
            out.needless("kernels and number formats are chosen for the machine", plugin)
        elif name in _METHOD_PLUGINS:
            out.cannot(plugin, f"the `{name}` plugin trains in another way")
        else:
            out.differs(plugin, "there are no plugins")
    out.use(plugins)
