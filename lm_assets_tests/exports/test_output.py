"""A model's `output` in its exports, and real llama.cpp held to it."""

import json

import jsonschema
import pytest

from lm_assets.data.output.spec import OutputSpec
from lm_assets_tests import tiny
from lm_assets_tests.assets.test_hub_upload import hub  # noqa: F401
from lm_assets_tests.exports import vocabularies
from lm_assets_tests.exports.servers import llama_server
from lm_assets_tests.inference.test_reply_form import SOURCES

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

FILES = {"output_format.json", "output_request.json"}
LABELS = ["no", "not sure", "Grüße", 'a "b"\\c']
SCHEMA = {
    "type": "object",
    "properties": {"size": {"enum": ["S", "L"]}, "count": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["size", "count"],
    "additionalProperties": False,
}
BRIEF = {"adapter": {"init": "default", "train_end_of_turn": False}, "train": {"steps": 1}}


def test_exports_carry_the_output_and_nothing_that_follows_them_keeps_it(project, hub):  # noqa: F811
    project.write("data/a.jsonl", [{"prompt": "Well?", "completion": "no"}])
    project.recipe(output={"labels": LABELS}, hub={"repo": "us/model", "asset": "lora_adapter"}, **BRIEF)
    for asset in ("merged_model", "serving_adapter"):
        folder = project.build(asset=asset).path
        assert OutputSpec.read(folder) == OutputSpec.read(project.build().path)
        fields = json.loads((folder / "output_request.json").read_text())
        assert fields["structured_outputs"] == {"choice": LABELS}
    project.build(asset="hub_upload")
    assert hub.files.keys() >= FILES
    project.recipe("child", model={"name": None, "recipe": "default"}, hub={"repo": "us/model"}, **BRIEF)
    for asset in ("base_weights", "lora_adapter", "merged_model", "hub_upload"):
        assert not FILES & project.build("child", asset).manifest["files"].keys()
    assert not FILES & hub.files.keys()


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
@pytest.mark.parametrize("case", ["labels", "labels after a thought", "schema"])
def test_llama_server_obeys_the_exported_request(project, tmp_path, case):
    tokenizer, thinks = vocabularies.smollm2(), "thought" in case
    if thinks:
        tokenizer.add_tokens(["<think>", "</think>"])
        tokenizer.chat_template = SOURCES["qwen3"].read_text()
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tiny.model("llama", vocab_size=len(tokenizer), **ids).save_pretrained(project.path / "base")
    tokenizer.save_pretrained(project.path / "base")
    answer = {"size": "S", "count": 1} if case == "schema" else "<think>\nHm.\n</think>\n\n" * thinks + "no"
    project.write("data/a.jsonl", [{"prompt": "Well?", "completion": answer}])
    project.write("schema.json", json.dumps(SCHEMA))
    output = {"schema": "schema.json"} if case == "schema" else {"labels": LABELS}
    project.recipe(model={"name": "base"}, output=output, gguf={"quantize": "f32"}, **BRIEF)
    folder = project.build(asset="gguf_model").path
    assert OutputSpec.read(folder)
    fields = json.loads((folder / "output_request.json").read_text())
    asked = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 100, "top_k": 0, "min_p": 0}
    asked["logit_bias"] = [[tokenizer.convert_tokens_to_ids("</think>"), 9]] if thinks else []
    with llama_server(folder / "model.gguf", tmp_path) as ask:
        choices = [ask("/v1/chat/completions", **asked, **fields, seed=n)["choices"][0] for n in range(8)]
    answers = {choice["message"]["content"] for choice in choices if choice["finish_reason"] == "stop"}
    assert len(answers) > 1
    for text in answers:
        assert jsonschema.validate(json.loads(text), SCHEMA) is None if case == "schema" else text in LABELS
