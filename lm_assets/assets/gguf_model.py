"""gguf_model: the model for llama.cpp and Ollama, made by llama.cpp's own converter and quantiser."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, TypedDict

from lm_assets.assets.card import title, write_card
from lm_assets.assets.export import Export
from lm_assets.assets.merged_model import plain_model
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.engine.kind import Nodes
from lm_assets.engine.node import Node, Work
from lm_assets.errors import UserError
from lm_assets.models.export.modelfile import modelfile
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.result import CARD, MANIFEST

_CONVERTER, _QUANTISER, _WEIGHTS = "convert_hf_to_gguf.py", "llama-quantize", "model.gguf"
_UNQUANTISED = ("f32", "f16", "bf16")


class GgufMetrics(TypedDict):
    quantize: str
    size_gb: float


class GgufModel(Export[GgufMetrics]):
    name = "gguf_model"
    description = "The model as GGUF, for llama.cpp, with a Modelfile for Ollama."

    def source(self, lineage: list[Recipe]) -> str:
        return plain_model(lineage)

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return settings_of("gguf", recipe.gguf, ("quantize",))

    def unavailable(self, recipe: Recipe) -> str | None:
        programs = [_CONVERTER] if recipe.gguf.quantize in _UNQUANTISED else [_CONVERTER, _QUANTISER]
        missing = [name for name in programs if not shutil.which(name, os.R_OK)]
        missing += [name for name in ("gguf", "sentencepiece") if not find_spec(name)]
        return (
            f"gguf_model needs {' and '.join(missing)}. Run `pip install gguf sentencepiece` and "
            "`conda install -c conda-forge llama.cpp=8646`, or build llama.cpp from its source; "
            f"then put the folders of {_CONVERTER} and {_QUANTISER} on PATH."
            if missing
            else None
        )

    def node(self, graph: Nodes) -> Node:
        node = self.export_node(graph, partial(_convert, graph, self.source_node(graph)))
        if (advice := self.unavailable(graph.resolved.recipe)) and not node.stored():
            raise UserError(advice)  # Now, and not after the training.
        return node


def _convert(graph: Nodes, source: Node, work: Work) -> GgufMetrics:
    quantize = graph.resolved.recipe.gguf.quantize
    conversations = work.result(graph.node("training_set")).metrics["has_conversations"]
    with tempfile.TemporaryDirectory(dir=work.folder) as scratch:
        text = _stage(work.result(source).path, Path(scratch), graph.resolved.tokenizer.load(), conversations)
        final, direct = work.folder / _WEIGHTS, quantize in _UNQUANTISED
        converted = final if direct else Path(scratch, _WEIGHTS)
        options = ["--outfile", converted, "--outtype", quantize if direct else "f16"]
        converter = shutil.which(_CONVERTER, os.R_OK)
        _run(_CONVERTER, sys.executable, converter, scratch, f"--model-name={title(source)}", *options)
        if not direct:
            _run(_QUANTISER, _QUANTISER, converted, final, quantize.upper())
    (work.folder / "Modelfile").write_text(text, encoding="utf-8")
    write_card(graph, work)
    return {"quantize": quantize, "size_gb": final.stat().st_size / 1e9}


def _stage(model: Path, folder: Path, tokenizer: Any, conversations: bool) -> str:
    """Links the model, with the start and stop that llama.cpp must use. Returns the Modelfile."""
    from lm_assets.inference.generating import end_of_turn

    template = ChatTemplate.of(tokenizer) if conversations else None
    settings = json.loads((model / "tokenizer_config.json").read_bytes())
    config = json.loads((model / "config.json").read_bytes())
    stops = [*(end_of_turn(tokenizer) if template else ()), tokenizer.eos_token_id]
    # GGUF has room for one EOS, so it is the token that ends a turn.
    settings["eos_token"], config["eos_token_id"] = tokenizer.convert_ids_to_tokens(stops[0]), stops[0]
    bos = ""
    if template:
        prompt = template.render([{"role": "user", "content": "Hi"}], prompt=True)
        bos = tokenizer.bos_token if tokenizer.bos_token and prompt.startswith(tokenizer.bos_token) else ""
        settings["add_bos_token"] = bool(bos)
    rewritten = {"tokenizer_config.json": settings, "config.json": config}
    for path in model.iterdir():
        if path.name in rewritten:
            (folder / path.name).write_text(json.dumps(rewritten[path.name]))
        elif path.name not in (CARD, MANIFEST):
            (folder / path.name).symlink_to(path)
    return modelfile(_WEIGHTS, template, bos, tokenizer.convert_ids_to_tokens(list(dict.fromkeys(stops))))


def _run(name: str, *command: Any) -> None:
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=offline)
    if done.returncode:
        cause = (done.stderr.strip() or f"status {done.returncode}").splitlines()[-1]
        raise UserError(
            f"gguf_model: {name} failed ({cause}). llama.cpp takes only the architectures and tokenizers "
            "that it knows; a newer release may know this one."
        )
