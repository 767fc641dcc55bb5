"""gguf_model: the model for llama.cpp and Ollama, made by llama.cpp's converter and quantiser."""

import json
import tempfile
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

from lm_assets.assets.base.plain_model import plain_model
from lm_assets.assets.export.export import Export
from lm_assets.assets.export.gguf_probe import compare_with_source
from lm_assets.assets.export.output_files import export_output
from lm_assets.assets.model.card import title, write_card
from lm_assets.data.tokenizing.chat_template import ChatTemplate
from lm_assets.data.tokenizing.tokenizer import starts_with_bos
from lm_assets.engine.node import Kind, Node, Nodes, Work
from lm_assets.engine.resolve.recipe import ResolvedRecipe
from lm_assets.errors import UserError
from lm_assets.models.export import gguf_projector, gguf_vocabulary, llama_cpp
from lm_assets.models.export.llama_cpp import CONVERTER, QUANTISER, RUNNER
from lm_assets.models.export.modelfile import modelfile
from lm_assets.recipe.fingerprinting import settings_of
from lm_assets.recipe.schema import Recipe
from lm_assets.store.hashing import hash_value
from lm_assets.store.result import CARD, MANIFEST

_WEIGHTS, _PROJECTOR, _SENTENCEPIECE = "model.gguf", "mmproj.gguf", "tokenizer.model"
_PROBE = "Is it 42.5 km from Zürich, or isn't it?"


class GgufMetrics(TypedDict):
    quantize: str
    size_gb: float
    differences: list[str]
    """Where llama.cpp or Ollama will not give the model what training gave it."""
    logit_error: NotRequired[float]
    """How far llama.cpp's logits are from the source's on a probe, as a share of their spread."""


class _Staged(NamedTuple):
    template: ChatTemplate | None
    prompt: str
    """A sample, without the BOS that llama.cpp adds."""
    bos: str
    stops: list[str]
    flags: dict[str, bool]


class GgufModel(Export[GgufMetrics]):
    name = "gguf_model"
    description = "The model as GGUF, for llama.cpp, with a Modelfile for Ollama."
    version = 3

    def source(self, lineage: list[Recipe]) -> str:
        return plain_model(lineage)

    def settings(self, recipe: Recipe) -> dict[str, Any]:
        return settings_of("gguf", recipe.gguf, ("quantize",))

    def obstacle(self, graph: Nodes) -> str | None:
        quantised = graph.resolved.recipe.gguf.quantize not in llama_cpp.UNQUANTISED
        programs = [CONVERTER, QUANTISER, RUNNER] if quantised else [CONVERTER, RUNNER]
        missing = [name for name in programs if not llama_cpp.find(name)]
        missing += [name for name in ("gguf", "sentencepiece") if not find_spec(name)]
        return (
            f"gguf_model needs {' and '.join(missing)}. Run `pip install gguf 'sentencepiece!=0.2.3'` and "
            "`conda install -c conda-forge llama.cpp=8646`, or build llama.cpp from its source; "
            f"then put the folders of {CONVERTER} and of its programs on PATH."
            if missing
            else None
        )

    def node(self, graph: Nodes) -> Node:
        resolved = graph.resolved
        projector = {"projector": resolved.image_key} if _sees(resolved) else {}
        node = self.export_node(graph, partial(_convert, graph, self.source_node(graph)), projector)
        if node.stored():
            return node
        if advice := self.obstacle(graph):
            raise UserError(advice)  # Now, and not after the training.
        if graph.node(resolved.recipe.result_asset).stored():
            return node
        return replace(node, waits_for=[_check(graph), *node.waits_for])


def _sees(resolved: ResolvedRecipe) -> bool:
    """Whether the model, or one that it started from, was trained on images."""
    return resolved.tokenizer.setup.for_images


class _ConversionCheck(Kind[dict[str, Any]]):
    name = "gguf_check"


def _check(graph: Nodes) -> Node:
    """Tries the converter on the config and the tokenizer, before any weights are fetched or trained."""
    resolved = graph.resolved

    def build(work: Work) -> dict[str, Any]:
        tokenizer = resolved.tokenizer.load()
        if config := _expected_config(resolved.config, len(tokenizer)):
            with tempfile.TemporaryDirectory(dir=work.folder) as scratch:
                tokenizer.save_pretrained(model := Path(scratch, "model"))
                (model / "config.json").write_text(json.dumps(config))
                _stage(resolved, model, Path(scratch), tokenizer, conversations=False)
                if _sees(resolved):
                    llama_cpp.check_projector(Path(scratch))
                llama_cpp.check(Path(scratch))
        return {}

    converter = resolved.store.file_hashes.of(Path(llama_cpp.find(CONVERTER) or ""))
    inputs = resolved.tokenizer.inputs | {"config": hash_value(resolved.config), "converter": converter}
    return _ConversionCheck().hidden_node(graph, build, inputs, resolved.tokenizer.settings)


def _expected_config(config: dict[str, Any], tokens: int) -> dict[str, Any] | None:
    """The trained model's config, as far as the converter reads it. None where that cannot be told."""
    if not config.get("architectures"):
        from transformers import AutoConfig
        from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CLASSES

        kind = "llama" if config.get("model_type") == "shared_llama" else config.get("model_type")
        if kind not in CLASSES:
            return None
        defaults = AutoConfig.for_model(kind).to_dict()
        config = defaults | config | {"model_type": kind, "architectures": [CLASSES[kind]]}
    config = json.loads(json.dumps(config))
    config.pop("quantization_config", None)
    text = config.get("text_config") or config
    if "vocab_size" in text:
        text["vocab_size"] = max(text["vocab_size"], tokens)
    return config


def _convert(graph: Nodes, source: Node, work: Work) -> GgufMetrics:
    resolved, final, model = graph.resolved, work.folder / _WEIGHTS, work.result(source).path
    quantize, tokenizer = resolved.recipe.gguf.quantize, resolved.tokenizer.load()
    conversations = work.result(graph.node("training_set")).metrics["has_conversations"]
    with tempfile.TemporaryDirectory(dir=work.folder) as scratch:
        staged = _stage(resolved, model, Path(scratch), tokenizer, conversations)
        name = title(source) + gguf_vocabulary.name_suffix(tokenizer)
        if projector := _PROJECTOR if _sees(resolved) else None:
            llama_cpp.convert_projector(Path(scratch), work.folder / projector, name, quantize)
        files = llama_cpp.convert(Path(scratch), final, name, quantize, staged.flags)
        error = compare_with_source(resolved, model, files, Path(scratch), work.log)
    text, differences = modelfile(_WEIGHTS, staged.template, staged.bos, staged.stops, projector)
    (work.folder / "Modelfile").write_text(text, encoding="utf-8")
    differences = [f"Modelfile: {line}" for line in differences]
    differences += _token_differences(final, tokenizer, staged)
    differences += gguf_projector.image_differences(resolved.image_setup) if projector else []
    for line in differences:
        work.log(line)
    export_output(resolved, model, work.folder)
    write_card(graph, work)
    size = sum(file.stat().st_size for file in work.folder.glob("*.gguf")) / 1e9
    return {"quantize": quantize, "size_gb": size, "differences": differences, "logit_error": error}


def _token_differences(model: Path, tokenizer: Any, staged: _Staged) -> list[str]:
    # A chat template writes the BOS into the text, where a document has it put before its tokens.
    text = staged.bos + staged.prompt if staged.template else staged.prompt
    before = [tokenizer.bos_token_id] if staged.bos and not staged.template else []
    expected = before + tokenizer.encode(text, add_special_tokens=False)
    actual = llama_cpp.tokenize(model, staged.prompt)
    if actual in (None, expected):
        return []
    theirs, ours = (tokenizer.convert_ids_to_tokens(ids) for ids in (actual, expected))
    at = next((at for at, (a, b) in enumerate(zip(theirs, ours, strict=False)) if a != b), 0)
    return [f"llama.cpp splits a sample into {theirs[at : at + 4]}, where training had {ours[at : at + 4]}."]


def _stage(
    resolved: ResolvedRecipe, model: Path, folder: Path, tokenizer: Any, conversations: bool
) -> _Staged:
    """Links the model, with the vocabulary, start and stop that llama.cpp must use."""
    template, prompt, stops = None, _PROBE, [tokenizer.eos_token_id]
    adds_bos = starts_with_bos(tokenizer, resolved.recipe.data.bos)
    if conversations:
        from lm_assets.inference.generating import end_of_turn

        template, stops = ChatTemplate.of(tokenizer), [*end_of_turn(tokenizer), *stops]
        prompt = template.render([{"role": "user", "content": _PROBE}], prompt=True)
        # Where the tokenizer adds none, the first marker is the template's to write, even if it is the BOS.
        adds_bos = adds_bos and prompt.startswith(tokenizer.bos_token)
    flags = {"add_bos_token": adds_bos}
    settings = json.loads((model / "tokenizer_config.json").read_bytes()) | flags
    config = json.loads((model / "config.json").read_bytes())
    # GGUF has room for one EOS, so it is the token that ends a turn.
    settings["eos_token"], config["eos_token_id"] = tokenizer.convert_ids_to_tokens(stops[0]), stops[0]
    original = resolved.tokenizer.files.folder() / _SENTENCEPIECE
    if gguf_vocabulary.write_sentencepiece(tokenizer, original, folder / _SENTENCEPIECE):
        settings["added_tokens_decoder"] = gguf_vocabulary.added_tokens(tokenizer)
        spaced = gguf_vocabulary.adds_space(tokenizer, prompt)
        settings["add_prefix_space"] = flags["add_space_prefix"] = spaced
    rewritten = {"tokenizer_config.json": settings, "config.json": config}
    for path in model.iterdir():
        if path.name in rewritten:
            (folder / path.name).write_text(json.dumps(rewritten[path.name]))
        elif path.name not in (CARD, MANIFEST, _SENTENCEPIECE):
            (folder / path.name).symlink_to(path)
    if _sees(resolved):
        gguf_projector.stage_processor(resolved.image_setup, folder)
    bos = tokenizer.bos_token if adds_bos else ""
    names = tokenizer.convert_ids_to_tokens(list(dict.fromkeys(stops)))
    return _Staged(template, prompt.removeprefix(bos), bos, names, flags)
