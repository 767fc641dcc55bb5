"""gguf_model: the model for llama.cpp and Ollama, made by llama.cpp's own converter and quantiser."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lm_assets.data.chat import ChatTemplate
from lm_assets.errors import UserError
from lm_assets.models.modelfile import modelfile
from lm_assets.stages.card import CARD, write_card
from lm_assets.stages.evaluation import guarded
from lm_assets.stages.node import Node, Work, settings_of
from lm_assets.store.result import MANIFEST

if TYPE_CHECKING:
    from lm_assets.stages.graph import Graph

_CONVERTER, _QUANTISER, _WEIGHTS = "convert_hf_to_gguf.py", "llama-quantize", "model.gguf"
_UNQUANTISED = ("f32", "f16", "bf16")


def missing_tools(quantize: str) -> str | None:
    """How to install what is missing."""
    programs = [_CONVERTER] if quantize in _UNQUANTISED else [_CONVERTER, _QUANTISER]
    missing = [name for name in programs if not shutil.which(name, os.R_OK)]
    missing += [name for name in ("gguf", "sentencepiece") if not find_spec(name)]
    return (
        f"gguf_model needs {' and '.join(missing)}. Run `pip install gguf sentencepiece` and "
        "`conda install -c conda-forge llama.cpp=8646`, or build llama.cpp from its source; "
        f"then put the folders of {_CONVERTER} and {_QUANTISER} on PATH."
        if missing
        else None
    )


def node(graph: "Graph") -> Node:
    source, quantize = graph.node(graph.layout["gguf_model"][0]), graph.recipe.gguf.quantize

    def build(work: Work) -> dict[str, Any]:
        conversations = work.result(graph.node("training_set")).metrics["has_conversations"]
        with tempfile.TemporaryDirectory(dir=work.folder) as scratch:
            text = _stage(work.result(source).path, Path(scratch), graph.tokenizing.load(), conversations)
            final, direct = work.folder / _WEIGHTS, quantize in _UNQUANTISED
            converted = final if direct else Path(scratch, _WEIGHTS)
            options = ["--outfile", converted, "--outtype", quantize if direct else "f16"]
            converter = shutil.which(_CONVERTER, os.R_OK)
            _run(_CONVERTER, sys.executable, converter, scratch, f"--model-name={graph.name}", *options)
            if not direct:
                _run(_QUANTISER, _QUANTISER, converted, final, quantize.upper())
        (work.folder / "Modelfile").write_text(text, encoding="utf-8")
        write_card(graph, work)
        return {"quantize": quantize, "size_gb": final.stat().st_size / 1e9}

    settings = settings_of("gguf", graph.recipe.gguf, ("quantize",))
    made = Node(graph.name, "gguf_model", 1, settings, {source.asset: source.fingerprint}, build, [source])
    if (advice := missing_tools(quantize)) and not graph.store.find(made.asset, made.fingerprint):
        raise UserError(advice)  # Now, and not after the training.
    return guarded(graph, made)


def _stage(model: Path, folder: Path, tokenizer: Any, conversations: bool) -> str:
    """Links the model, with the start and stop that llama.cpp must use. Returns the Modelfile."""
    from lm_assets.models.generating import end_of_turn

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
