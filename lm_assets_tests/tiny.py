"""Tiny random models, and a tokenizer learned from the bundled samples."""

import json
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedTokenizerFast,
)

from lm_assets.data.readers.finding import SAMPLES
from lm_assets_tests.tiny_configs import tiny_config

VOCABULARY = 512
_LLAMA = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
}
CONFIGS = {
    "llama": _LLAMA | {"tie_word_embeddings": True},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA
    | {"head_dim": 16, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "mistral": _LLAMA | {"sliding_window": 6},
    "granite": _LLAMA | {"logits_scaling": 4.0},
    "gemma2": _LLAMA
    | {"head_dim": 16, "sliding_window": 6, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 0.7},
    "gpt2": {
        "n_embd": 64,
        "n_layer": 2,
        "n_head": 4,
        "n_positions": 256,
        "attn_pdrop": 0.0,
        "embd_pdrop": 0.0,
        "resid_pdrop": 0.0,
    },
    "gpt_neox": {key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"},
    "bloom": {"hidden_size": 64, "n_layer": 2, "n_head": 4},
}


@cache
def _learned():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["</s>", "<s>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    texts = [(SAMPLES / name).read_text() for name in ("orders.jsonl", "forecasts.jsonl")]
    backend.train_from_iterator([*texts, "Cost: $5 " * 2000], trainer)
    return backend.to_str()


def tokenizer(adds_bos=False, template=None):
    """EOS has the id 0, and is also the pad token."""
    backend = Tokenizer.from_str(_learned())
    if adds_bos:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="</s>", bos_token="<s>", pad_token="</s>", chat_template=template
    )


def model(kind, attention=None, **overrides):
    """Of any `model_type`. A wrapped model has its towers, as it is published."""
    torch.manual_seed(0)
    if kind not in CONFIGS:
        config = tiny_config(kind, VOCABULARY, **overrides)
        wrapped = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        loader = AutoModelForImageTextToText if wrapped else AutoModelForCausalLM
        return _without_zeros(loader.from_config(config, attn_implementation=attention))
    common = {
        "vocab_size": VOCABULARY,
        "bos_token_id": 1,
        "eos_token_id": 0,
        "pad_token_id": None,
        "initializer_range": 0.1,
    }
    config = AutoConfig.for_model(kind, **common | CONFIGS[kind] | overrides)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention)


@torch.no_grad()
def _without_zeros(made):
    """Some routers and gates start at zero, and would hide what lies behind them."""
    for parameter in made.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.normal_(std=0.1)
    return made


def save(folder, kind="llama", adds_bos=False, template=None, **overrides):
    (made := model(kind, **overrides)).save_pretrained(folder)
    if "vision_config" in made.config.sub_configs:
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    tokenizer(adds_bos, template).save_pretrained(folder)
    return folder
