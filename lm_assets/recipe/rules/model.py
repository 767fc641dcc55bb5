"""Rules for `model` and `adapter`."""

from collections.abc import Iterator

from lm_assets.recipe.rules import Fault, Need, named_model
from lm_assets.recipe.schema import Adapter, Recipe

_PASS_KEYS = ("label_mask", "tokens", "batch_size", "convergence", "min_batches", "seed", "memory_gb")
_SHAPING_KEYS = ("whiten", "scale_by_singular_values")


def impossible(recipe: Recipe) -> Iterator[Fault]:
    model = recipe.model
    if not model.name and not model.recipe:
        yield "model.name", "is required: give a Hub id or a folder"
    if model.recipe and (model.name or model.revision or model.tokenizer or model.init == "random"):
        yield "model.recipe", "cannot be combined with `name`, `revision`, `tokenizer` or `init: random`"
    if model.quantize != "none" and not recipe.adapter:
        yield "model.quantize", "4-bit weights cannot be trained; add an adapter, or remove the key"
    if not all(token.strip() for token in model.add_tokens):
        yield "model.add_tokens", "holds an empty token; remove it"
    if model.router_loss != "auto" and model.router_loss < 0:
        yield "model.router_loss", "is below 0; give 0, a weight such as 0.001, or `auto`"
    if recipe.adapter:
        yield from _adapter(recipe.adapter, model.quantize != "none")


def needs(recipe: Recipe) -> list[Need]:
    rules = [("model.config", recipe.model.init == "random", "`model.init: random`")]
    rules += [("model.quantize_experts", recipe.model.quantize != "none", "`model.quantize: 4bit`")]
    if (adapter := recipe.adapter) and adapter.start_from:
        fresh = "a new adapter, since that of `adapter.start_from` has its own config"
        rules += [(f"adapter.{key}", False, fresh) for key in adapter.form_keys()]
    elif adapter:
        eva, copies = adapter.eva, adapter.initialisation == "eva"
        rules += [
            ("adapter.niter", adapter.initialisation == "pissa", "`adapter.init: pissa`"),
            ("adapter.adalora", adapter.type == "adalora", "`adapter.type: adalora`"),
            ("adapter.eva", adapter.uses_svd, "`adapter.init: eva` or `adapter.eva.redistribute: true`"),
            ("adapter.eva.min_batches", eva.convergence is not None, "`adapter.eva.convergence`"),
        ]
        rules += [
            (f"adapter.eva.{key}", copies, "`adapter.init: eva`")
            for key in (*_SHAPING_KEYS, "init_components", "precondition")
        ]
        rules += [
            (f"adapter.eva.{key}", adapter.redistributes, "redistribution")
            for key in ("rho", "metric", "alpha_scaling")
        ]
        rules += [
            (f"adapter.eva.{key}", eva.file is None, "a pass of its own, not `adapter.eva.file`")
            for key in (*_PASS_KEYS, *_SHAPING_KEYS, "rho", "metric")
        ]
    return rules


def _adapter(adapter: Adapter, quantized: bool) -> Iterator[Fault]:
    init, eva = adapter.initialisation, adapter.eva
    if adapter.start_from is not None:
        yield from named_model.impossible("adapter.start_from", adapter.start_from, servers=False)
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
    if eva.precondition and init == "eva" and not adapter.can_precondition:
        others = "`file`, `whiten` or `scale_by_singular_values`"
        yield "adapter.eva.precondition", f"cannot be combined with {others}"
    if eva.file and not adapter.redistributes:
        yield "adapter.eva.file", "sets the ranks, so it needs `adapter.eva.redistribute: true`"
    if adapter.uses_svd and not eva.file and eva.tokens < adapter.max_rank:
        yield "adapter.eva.tokens", f"must be at least {adapter.max_rank}, the largest rank a layer may get"
