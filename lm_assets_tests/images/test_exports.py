"""Exports that still see, in plain transformers, real llama.cpp and real Ollama."""

import base64
import json

import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoTokenizer

from lm_assets.data.images.processor import ImageSetup
from lm_assets.errors import UserError
from lm_assets.models.export.gguf_projector import image_differences
from lm_assets_tests.exports.conftest import converter_here, ollama  # noqa: F401
from lm_assets_tests.exports.servers import llama_server
from lm_assets_tests.exports.vocabularies import SMOLLM2
from lm_assets_tests.images import vlms
from lm_assets_tests.images.test_families import CONVERSATIONS, messages, plain_scores, project_of
from lm_assets_tests.project import Project

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]
QUICK = {"adapter": {"rank": 4, "init": "default"}, "train": {"steps": 2, "warmup": 0, "learning_rate": 0.02}}


def cases():
    every = [(kind, "tower") for kind in vlms.FAMILIES] + [("llava", "projector"), ("qwen3_5", "none")]
    return [("idefics3", "none"), *(pytest.param(*case, marks=pytest.mark.slow) for case in every)]


@pytest.mark.parametrize(("kind", "trained"), cases())
def test_the_merged_model_sees_as_the_adapter_does(tmp_path, kind, trained):
    size = {} if kind in ("gemma3", "llava") else {"resolution": 48}
    rows = [{"messages": messages(*CONVERSATIONS[0])}]
    project = project_of(tmp_path, kind, rows).recipe(images=size | {"train": trained}, **QUICK)
    adapter, merged = project.build().path, project.build(asset="merged_model").path
    load, processor = AutoModelForImageTextToText.from_pretrained, vlms.plain_processor(merged)
    ids, scores = plain_scores(load(merged), processor, *CONVERSATIONS[0])
    assert ids[:-1] == project.examples()[0]["input_ids"][: len(ids) - 1]
    adapted = PeftModel.from_pretrained(load(project.model), adapter)
    torch.testing.assert_close(
        scores, plain_scores(adapted, processor, *CONVERSATIONS[0])[1], atol=1e-4, rtol=0
    )
    assert not torch.allclose(scores, plain_scores(load(project.model), processor, *CONVERSATIONS[0])[1])


def test_a_serving_adapter_has_its_processor_and_no_part_of_the_tower(project):
    served = vlms.labelled(project).recipe(images={"resolution": 48}, **QUICK).build(asset="serving_adapter")
    assert json.loads((served.path / "preprocessor_config.json").read_text())["size"] == {"longest_edge": 48}
    assert all(
        "text_model" in name
        for name in json.loads((served.path / "adapter_config.json").read_text())["target_modules"]
    )
    assert any("--mm-processor-kwargs" in line for line in project.log)
    with pytest.raises(UserError, match="serving_adapter"):
        project.recipe(images={"train": "projector"}, **QUICK).build(asset="serving_adapter")


@pytest.mark.parametrize(
    ("kind", "tower", "tokens"),
    [
        ("qwen3_vl", {"patch_size": 16, "spatial_merge_size": 2}, (3, 448**2 // 32**2)),
        ("mistral3", {"patch_size": 14}, (1, 16 * 16)),
        ("gemma4", {"patch_size": 16}, (63, 70)),
    ],
)
def test_llama_cpp_is_told_the_tokens_of_the_trained_resolution(kind, tower, tokens):
    files = {"config.json": {"model_type": kind, "vision_config": tower}, "preprocessor_config.json": {}}
    (advice,) = image_differences(ImageSetup("", files).resized(448))
    assert "--image-min-tokens {} --image-max-tokens {}".format(*tokens) in advice


def convertible(tmp_path):
    """Its model has one tile, a vocabulary that llama.cpp knows, and the settings of published ones."""
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM2)
    tokenizer.add_tokens(["<global-img>"], special_tokens=True)
    model = vlms.save(tmp_path / "model", "idefics3", tokenizer)
    config, pixels = (
        json.loads((model / f"{name}.json").read_text()) for name in ("config", "preprocessor_config")
    )
    config["text_config"]["architectures"] = ["VLlama3ForCausalLM"]
    (model / "config.json").write_text(json.dumps(config))
    normal = dict.fromkeys(("image_mean", "image_std"), [0.5] * 3)
    (model / "preprocessor_config.json").write_text(
        json.dumps(pixels | normal | {"size": {"longest_edge": 16}})
    )
    return Project(tmp_path / "project", model)


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_llama_cpp_and_ollama_answer_by_the_picture(tmp_path, ollama):  # noqa: F811
    project, pictures = convertible(tmp_path), {}
    for colour in ("red", "blue"):
        pictures[colour] = vlms.encoded(Image.new("RGB", (16, 16), colour))
        project.write(f"data/{colour}.png", pictures[colour])
    # The servers write an empty line before the image, which a tiny model must have seen.
    rows = [
        {"image": f"{colour}.png", "prompt": f"{lead}<image>Hue?", "completion": colour}
        for colour in pictures
        for lead in ("", "\n\n")
    ]
    project.write("data/rows.jsonl", rows)
    train, images = {"steps": 40, "learning_rate": 0.01}, {"train": "projector"}
    project.recipe(adapter={"init": "default"}, train=train, images=images, gguf={"quantize": "f32"})
    folder, (ask_ollama, create) = project.build(asset="gguf_model").path, ollama
    create("sees", folder / "Modelfile")
    with llama_server(folder / "model.gguf", tmp_path, "--mmproj", folder / "mmproj.gguf") as ask:
        for colour, content in pictures.items():
            encoded = base64.b64encode(content).decode()
            image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}
            turns = [{"role": "user", "content": [image, {"type": "text", "text": "Hue?"}]}]
            said = ask("/v1/chat/completions", messages=turns, temperature=0, max_tokens=1)
            assert said["choices"][0]["message"]["content"] == colour
            turns = [{"role": "user", "content": "Hue?", "images": [encoded]}]
            options = {"temperature": 0, "num_predict": 1, "num_thread": 1}
            said = ask_ollama("/api/chat", model="sees", messages=turns, stream=False, options=options)
            assert said["message"]["content"] == colour


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_a_tower_that_llama_cpp_lacks_is_refused_before_training(tmp_path):
    project = vlms.labelled(Project(tmp_path / "project", vlms.save(tmp_path / "model", "llava"))).recipe()
    with pytest.raises(UserError, match=r"cannot convert this vision tower \(clip_vision_model\)"):
        project.build(asset="gguf_model")
    assert not (project.path / ".lm_assets/results/lora_adapter").exists()
