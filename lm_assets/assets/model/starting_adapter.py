"""`adapter.start_from`: an existing peft adapter that a recipe trains further."""

import json
import re
from pathlib import Path
from typing import Any

from lm_assets.assets.base.base_weights import BaseWeights, place
from lm_assets.engine.node import Node, Nodes, Work
from lm_assets.engine.pinned import stored_node
from lm_assets.engine.resolve.model_files import ModelFiles
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.recipe.lineage import named_recipe
from lm_assets.recipe.schema.named_model import recipe_of
from lm_assets.store.hashing import hash_file, hash_value

_INPUT = "starting_adapter"
_KEY, _CONFIG = "adapter.start_from", "adapter_config.json"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# The others subtract from the base's weights as they are loaded.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


class _AdapterFiles(ModelFiles):
    @property
    def _small(self) -> tuple[str, ...]:
        return (_CONFIG, *_WEIGHTS)

    def _pin_name(self, revision: str | None) -> str:
        return f"{self.name}{f'@{revision}' if revision else ''}'s adapter"


def lent_adapter(resolved: ResolvedRecipe) -> list[str]:
    """For a kind's `borrows`: the adapter to start from, where another recipe trains it."""
    adapter = resolved.recipe.adapter
    if not (name := adapter and recipe_of(adapter.start_from)):
        return []
    if not named_recipe(resolved.store.project, name).adapter:
        raise UserError(f"{_KEY}: the recipe `{name}` trains no adapter; use `model.recipe: {name}`.")
    return [f"{name}/lora_adapter"]


def starting_inputs(graph: Nodes) -> dict[str, Node]:
    """The starting adapter's node. One in a folder is checked here, before its base is fetched."""
    resolved = graph.resolved
    name = resolved.recipe.adapter and resolved.recipe.adapter.start_from
    if not isinstance(name, str):
        return {_INPUT: graph.node(lent[0])} if (lent := lent_adapter(resolved)) else {}
    files = _AdapterFiles(resolved.store, _KEY, name)
    if tagged := files.tagged:
        if tagged.manifest["asset"] != "lora_adapter":
            raise UserError(f"{_KEY}: the tag `{name}` is no adapter; use `model.name: {name}`.")
        return {_INPUT: stored_node(graph, "lora_adapter", tagged.fingerprint)}
    hashes = files.description["files"]
    weights = next((file for file in _WEIGHTS if file in hashes), None)
    if not (weights and _CONFIG in hashes):
        raise UserError(
            f"{_KEY}: {name} has no {_WEIGHTS[0] if _CONFIG in hashes else _CONFIG}; name a peft adapter. "
            "A whole model goes in `model.name`."
        )
    hashes = {file: hashes[file] for file in (_CONFIG, weights)}
    if files.local:
        _check(graph, files.local)

    def build(work: Work) -> dict[str, Any]:
        for file, digest in hashes.items():
            place((files.local or files.folder()) / file, work.folder / file, link=False)
            if hash_file(work.folder / file) != digest:
                raise UserError(f"{_KEY}: {name} changed while it was being read; run again.")
        config = _check(graph, work.folder)
        (work.folder / _CONFIG).write_text(json.dumps(config, indent=2))  # peft reads no byte order mark.
        return {"commit": files.commit, "size_gb": (work.folder / weights).stat().st_size / 1e9}

    return {_INPUT: BaseWeights().hidden_node(graph, build, {"adapter": hash_value(hashes)}, {})}


def starting_folder(graph: Nodes, work: Work, inputs: dict[str, Any]) -> Path | None:
    """`inputs` are those of the node that is being built."""
    if _INPUT not in inputs:
        return None
    result, base = work.result(inputs[_INPUT]), graph.node("base_weights").fingerprint
    if result.manifest["inputs"].get("base_weights", base) != base:
        raise UserError(f"{_KEY}: that recipe has another base; give both recipes the same `model`.")
    _check(graph, result.path)
    return result.path


def base_name(graph: Nodes) -> tuple[str, str | None]:
    """What an adapter's config calls the recipe's base, and its commit if that is a Hub id."""
    resolved = graph.resolved
    if (files := resolved.pretrained) and files.commit:
        return files.name, files.commit
    store, base = resolved.store, graph.node("base_weights")
    return store.shown(store.result_path(base.asset, base.fingerprint)), None


def _check(graph: Nodes, folder: Path) -> dict[str, Any]:
    """Refuses an adapter that cannot be trained further here. Returns its config."""
    try:
        config = json.loads((folder / _CONFIG).read_bytes())
        kind, init = config["peft_type"], config.get("init_lora_weights", True)
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{_KEY}: its {_CONFIG} is not JSON with a `peft_type`; mend it.") from None
    if kind != "LORA":
        raise UserError(f"{_KEY}: its `peft_type` is {kind!r}, and only 'LORA' can be trained further.")
    if init not in _PLAIN_INITS:
        raise UserError(
            f"{_KEY}: was trained on a base that `{init}` had changed. Save it as plain LoRA, with peft's "
            "`path_initial_model_for_weight_conversion`, or merge it and use `model.name`."
        )
    if _other_base(graph, named := str(config.get("base_model_name_or_path") or "")):
        raise UserError(
            f"{_KEY}: was trained on {named}, which is not this recipe's model; set `model.name` to that. "
            f"If the two are the same weights, remove `base_model_name_or_path` from its {_CONFIG}."
        )
    return config


def _other_base(graph: Nodes, named: str) -> bool:
    """Whether `named` is certainly another model. A missing path says nothing, and a folder may be a copy."""
    resolved, base, files = graph.resolved, graph.node("base_weights"), graph.resolved.pretrained
    if files and files.commit:
        on_hub = re.fullmatch(r"\w[\w.-]*/[\w.-]+", named) and not (resolved.store.project / named).exists()
        return bool(on_hub) and named.lower() != files.name.lower()
    if stored := re.search(r"results/base_weights/([0-9a-f]{32})$", named):
        return not base.pending and stored[1] != base.fingerprint
    if not (files and named and (resolved.store.project / named / "config.json").is_file()):
        return False
    theirs, hashes = ModelFiles(resolved.store, _KEY, named), resolved.store.file_hashes
    first, second = ([*map(hashes.of, model.weights().values())] for model in (files, theirs))
    return first != second
