import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lm_assets.models.loading import random_model
from lm_assets.recipe.loader import load_recipe
from lm_assets_tests import tiny

IDS = torch.tensor([[5, 9, 200, 31, 7]])


@pytest.fixture
def model(llama):
    return random_model(
        llama, tiny.CONFIGS["llama"] | {"model_type": "shared_llama", "shared_alpha": 64}, tiny.tokenizer(), 0
    ).eval()


@pytest.mark.parametrize(("kind", "parameters"), [("shared_llama", 329_189_376), ("llama", 1_235_814_400)])
def test_preset_has_the_published_size(project, kind, parameters):
    project.recipe(extends="shared_llama", model={"config": {"model_type": kind, "vocab_size": 128_256}})
    with torch.device("meta"):
        full = random_model(
            project.model, load_recipe(project.path, "default").model.config, tiny.tokenizer(), 0
        )
    assert sum(parameter.numel() for parameter in full.parameters()) == parameters


def test_every_matrix_is_initialised(model):
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            assert parameter.std().item() == pytest.approx(0.02, rel=0.15), name
        else:
            assert (parameter == 1).all()


def test_projection_is_the_shared_matrix_plus_its_own_low_rank_term(model):
    x, layer = torch.randn(3, 64), model.model.layers[1].mlp.up_proj
    expected = x @ model.shared["up_proj"].weight.T + 64 / 8 * x @ layer.down.weight.T @ layer.up.weight.T
    torch.testing.assert_close(layer(x), expected)


def test_saves_each_matrix_once_and_reloads(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert (
        sum(tensor.numel() for tensor in load_file(tmp_path / "model.safetensors").values())
        == model.num_parameters()
    )
    assert torch.equal(AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, model(IDS).logits)


def test_generates_the_same_with_a_cache(model):
    lengths = []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    cached = model.generate(IDS, max_new_tokens=4, min_new_tokens=4, use_cache=True)
    assert lengths == [5, 1, 1, 1]
    assert torch.equal(cached, model.generate(IDS, max_new_tokens=4, min_new_tokens=4, use_cache=False))


def test_exports_to_a_plain_llama(model):
    plain = model.to_llama().eval()
    assert type(plain).__name__ == "LlamaForCausalLM"
    torch.testing.assert_close(plain(IDS).logits, model(IDS).logits, atol=1e-5, rtol=0)
