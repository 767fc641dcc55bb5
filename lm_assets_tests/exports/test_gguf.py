"""gguf_model, as real llama.cpp and real Ollama run it."""

import json

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets.errors import UserError
from lm_assets.models.export import gguf_vocabulary
from lm_assets_tests import tiny
from lm_assets_tests.exports import vocabularies
from lm_assets_tests.exports.servers import llama_server
from lm_assets_tests.project import ORDERS

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

ANSWERS = {"One large tea, please.": "tea to go", "Two small lattes": "oat milk"}


def exported(project, kind, tokenizer, added=(), quantize="f32", steps=30, **config):
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    tiny.model(kind, vocab_size=len(tokenizer), **ids, **config).save_pretrained(
        base := project.path / "base"
    )
    tokenizer.save_pretrained(base)
    assert not (base / "tokenizer.model").exists()
    rows = [{"prompt": asked, "completion": answer + "".join(added)} for asked, answer in ANSWERS.items()]
    project.write("data/a.jsonl", rows)
    project.recipe(
        model={"name": "base", "add_tokens": list(added)},
        adapter={"init": "default"},
        train={"steps": steps, "batch_size": 2, "learning_rate": 0.01},
        gguf={"quantize": quantize},
    )
    return project.build(asset="gguf_model")


@torch.no_grad()
def greedy(project, messages):
    """The prompt's tokens and the answer's, in plain transformers."""
    merged = project.path / "outputs/default/merged_model"
    inputs = AutoTokenizer.from_pretrained(merged).apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    written = AutoModelForCausalLM.from_pretrained(merged).generate(
        **inputs, max_new_tokens=12, do_sample=False
    )
    prompt = inputs["input_ids"][0].tolist()
    return prompt, written[0, len(prompt) :].tolist()


@pytest.mark.usefixtures("converter_here")
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "style", "added", "config"),
    [
        ("qwen3", None, (), {"use_sliding_window": False}),
        ("gemma2", "gemma", ("<|done|>",), {"query_pre_attn_scalar": 16, "final_logit_softcapping": 30.0}),
        (
            "gemma3_text",
            "gemma",
            (),
            {
                "query_pre_attn_scalar": 8,
                "num_hidden_layers": 6,
                "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
            },
        ),
        ("gemma", "gemma", (), {}),
        ("mixtral", "llama", (), {"sliding_window": None}),
        ("mistral", "llama", ("<|done|>",), {"sliding_window": None}),
        ("phi3", "phi3", (), {"original_max_position_embeddings": 256}),
        ("llama", None, (), {}),
    ],
)
def test_llama_cpp_gives_the_greedy_answer_of_transformers(
    project, tmp_path, request, kind, style, added, config
):
    tokenizer = vocabularies.pieces(style) if style else vocabularies.smollm2()
    result, answers = exported(project, kind, tokenizer, added, **config), []
    assert result.metrics["differences"] == []
    with llama_server(result.path / "model.gguf", tmp_path) as ask:
        for asked in ANSWERS:
            prompt, answer = greedy(project, messages := [{"role": "user", "content": asked}])
            text = ask("/apply-template", messages=messages)["prompt"]
            assert ask("/tokenize", content=text, add_special=True)["tokens"] == prompt
            assert (
                ask("/completion", prompt=text, temperature=0, n_predict=12, return_tokens=True)["tokens"]
                == answer
            )
            answers.append(answer)
        # A learned answer outlives small faults in the conversion, and the odds of untrained text do not.
        whole = [[answer[0], 100]]  # It reports nothing for a part of a character.
        said = ask("/completion", prompt=prompt + prompt[3:9], n_predict=1, n_probs=8, logit_bias=whole)
    merged = AutoModelForCausalLM.from_pretrained(project.path / "outputs/default/merged_model")
    expected = merged(torch.tensor([prompt + prompt[3:9]])).logits[0, -1].log_softmax(0).tolist()
    for entry in said["completion_probabilities"][0]["top_logprobs"]:
        assert entry["logprob"] == pytest.approx(expected[entry["id"]], abs=0.03)
    assert answers[0] != answers[1]
    if kind not in (
        "llama",
        "mistral",
    ):  # One whose BOS is its template's first marker, and one that adds it.
        return
    ask, create = request.getfixturevalue("ollama")
    create(kind, result.path / "Modelfile")
    options = {"temperature": 0, "repeat_penalty": 1, "num_predict": 12, "num_thread": 1}
    said = ask("/api/chat", model=kind, messages=messages, stream=False, options=options)
    trained = AutoTokenizer.from_pretrained(project.path / "outputs/default/merged_model")
    assert said["message"]["content"] == trained.decode(answer[:-1])
    assert (said["prompt_eval_count"], said["done_reason"]) == (len(prompt), "stop")


@pytest.mark.parametrize("style", ["gemma", "llama"])
def test_rebuilt_sentencepiece_model_splits_text_as_the_original(tmp_path, style):
    assert gguf_vocabulary.write_sentencepiece(
        vocabularies.pieces(style), tmp_path / "absent", tmp_path / "new"
    )
    models = [(tmp_path / "new").read_bytes(), vocabularies.learned(style == "gemma")]
    new, old = (sentencepiece.SentencePieceProcessor(model_proto=model) for model in models)
    for text in [*(order["prompt"] for order in ORDERS[:100]), "Zürich 東京"]:
        assert new.encode(text) == old.encode(" " * (style == "gemma") + text)


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_unknown_tokenizer_is_refused_before_the_weights_are_read(project):
    with pytest.raises(UserError, match="does not know how this tokenizer splits text"):
        project.recipe().build(asset="gguf_model")
    assert not (project.path / ".lm_assets/results/base_weights").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
@pytest.mark.parametrize("random", [False, True])
def test_unknown_architecture_is_refused_before_training(project, random):
    config = {"model_type": "opt", "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    base = tiny.save(project.path / "base")
    (base / "config.json").write_text(json.dumps(config | {"architectures": ["OPTForCausalLM"]}))
    project.recipe(
        model={"name": "base"} | ({"init": "random", "config": config} if random else {}), adapter=None
    )
    with pytest.raises(UserError, match="does not know the architecture OPTForCausalLM"):
        project.build(asset="gguf_model")
    assert not (project.path / ".lm_assets/results/base_weights").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("converter_here")
def test_a_prompt_that_llama_cpp_splits_otherwise_is_reported(project):
    tokenizer = vocabularies.pieces("llama")
    # It gains a space at its start and none after a marker, which llama.cpp cannot do.
    tokenizer.chat_template = vocabularies.turns("From ", "<|end|>").removeprefix("{{ bos_token }}")
    (difference,) = exported(project, "llama", tokenizer).metrics["differences"]
    assert difference.startswith("llama.cpp splits a sample into")
    assert difference in project.log
