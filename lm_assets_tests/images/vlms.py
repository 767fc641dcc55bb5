"""Tiny random vision-language models with their processors, and pictures to show them."""

import io
import json

import numpy as np
import torch
from PIL import Image
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from lm_assets.data.images.processor import ImageProcessor, ImageSetup
from lm_assets_tests import tiny
from lm_assets_tests.tiny_configs import tiny_settings

_IDEFICS = {
    "tokens": {"image_token": "<image>", "fake": "<fake_token_around_image>", "end": "<end_of_utterance>"},
    "written": "<image>",
    "config": {"scale_factor": 2},
    "tower": {"image_size": 16, "patch_size": 4},
    "pixels": {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
    "processor": {"image_seq_len": 4},
}
_QWEN = {
    "tokens": {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>", "start": "<|vision_start|>"},
    "written": "<|vision_start|><|image_pad|>",
    "tower": {"patch_size": 4, "depth": 2, "num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
    "pixels": {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 900}},
}
_GEMMA = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]}
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
FAMILIES = {
    "idefics3": _IDEFICS | {"classes": ("Idefics3", "Idefics3")},
    "smolvlm": _IDEFICS | {"classes": ("SmolVLM", "SmolVLM")},
    "qwen2_5_vl": _QWEN
    | {"classes": ("Qwen2VL", "Qwen2_5_VL"), "tower": {"patch_size": 4, "depth": 2, "window_size": 16}},
    "qwen3_vl": _QWEN | {"classes": ("Qwen2VL", "Qwen3VL")},
    "qwen3_vl_moe": _QWEN | {"classes": ("Qwen2VL", "Qwen3VL")},
    **{
        kind: _QWEN
        | {"classes": ("Qwen2VL", "Qwen3VL"), "text": {"rope_parameters": _ROPE}}
        | {"tower": {"patch_size": 4, "num_position_embeddings": 16}}
        for kind in ("qwen3_5", "qwen3_5_moe")
    },
    "gemma3": {
        "classes": ("Gemma3", "Gemma3"),
        "tokens": _GEMMA,
        "written": "<start_of_image>",
        "config": {"mm_tokens_per_image": 9},
        "text": _LAYERS,
        "tower": {"image_size": 24, "patch_size": 4},
        "pixels": {"size": {"height": 24, "width": 24}},
        "processor": {"image_seq_length": 9},
    },
    "gemma4": {
        "classes": ("Gemma4", "Gemma4"),
        "tokens": _GEMMA | {f"{name}_token": f"<{name}>" for name in ("audio", "boa", "eoa")},
        "written": "<image_soft_token>",
        "text": {"use_bidirectional_attention": "vision", "max_position_embeddings": 1024},
        "tower": {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 128},
        "pixels": {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    },
    "mistral3": {
        "classes": ("Pixtral", "Pixtral"),
        "tokens": {"image_token": "[IMG]", "row": "[IMG_BREAK]", "end": "[IMG_END]"},
        "written": "[IMG]",
        "tower": {"image_size": 128, "patch_size": 4},
        "pixels": {"size": {"longest_edge": 32}, "patch_size": 4},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
    },
    "llava": {
        "classes": ("CLIP", "Llava"),
        "tokens": {"image_token": "<image>"},
        "written": "<image>\n",
        "tower": {"image_size": 12, "patch_size": 4},
        "pixels": {"size": {"shortest_edge": 12}, "crop_size": {"height": 12, "width": 12}},
        "processor": {
            "patch_size": 4,
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
    },
}
_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string and STRINGS %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{% if part.type == 'image' %}{{ 'WRITTEN' }}"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def save(folder, kind, tokenizer=None):
    """As published, LLaVA's template takes only typed parts, writes no BOS, and is its processor's alone."""
    family, is_llava = FAMILIES[kind], kind == "llava"
    template = _TEMPLATE.replace("WRITTEN", family["written"]).replace("STRINGS", str(not is_llava))
    size = len(tokenizer) if tokenizer else tiny.VOCABULARY
    tokenizer = tokenizer or tiny.tokenizer(adds_bos=is_llava)
    tokenizer.chat_template = None if is_llava else template
    tokenizer.add_tokens(list(family["tokens"].values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = {name: tokenizer.convert_tokens_to_ids(token) for name, token in family["tokens"].items()}
    settings = tiny_settings(CONFIG_MAPPING[kind], size + 8) | family.get("config", {})
    settings["text_config"] |= family.get("text", {})
    settings["vision_config"] = settings["vision_config"] | family["tower"]
    config = CONFIG_MAPPING[kind](**settings)
    config.image_token_id = ids["image_token"]
    torch.manual_seed(0)
    tiny._without_zeros(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    named = {name: token for name, token in family["tokens"].items() if name.endswith("_token")}
    pixels, processor = family["classes"]
    files = {
        "tokenizer_config.json": json.loads((folder / "tokenizer_config.json").read_text()) | named,
        "preprocessor_config.json": {"image_processor_type": f"{pixels}ImageProcessor"} | family["pixels"],
        "processor_config.json": {"processor_class": f"{processor}Processor"} | family.get("processor", {}),
    } | ({"chat_template.json": {"chat_template": template}} if is_llava else {})
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def plain_processor(folder):
    """AutoProcessor needs torchvision for the others. Their classes are still transformers' own."""
    if json.loads((folder / "config.json").read_text())["model_type"] in ("idefics3", "gemma3", "llava"):
        return AutoProcessor.from_pretrained(folder, backend="pil")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    processor = ImageProcessor(ImageSetup.read("", folder), tokenizer).transformers
    processor.chat_template = tokenizer.chat_template
    return processor


def picture(seed, size=(40, 24)):
    return Image.fromarray(np.random.RandomState(seed).randint(0, 256, (*size[::-1], 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(stream := io.BytesIO(), kind, **options)
    return stream.getvalue()


def labelled(project, count=6):
    """A folder of pictures with a metadata.csv."""
    for number in range(count):
        project.write(f"data/{number}.png", encoded(picture(number)))
    rows = "".join(f"{number}.png,{'cat' if number % 2 else 'dog'}\n" for number in range(count))
    project.write("data/metadata.csv", "file_name,label\n" + rows)
    return project
