"""Muon, against torch's own Muon and AdamW."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from lm_assets.errors import UserError
from lm_assets.recipe.schema import Train
from lm_assets.training.optim.muon import Muon
from lm_assets.training.optim.optimizers import create_optimizer, step_optimizer
from lm_assets_tests import tiny
from lm_assets_tests.training.test_mixed_precision import Formats

TRAIN = Train(optimizer="muon", learning_rate=0.01, weight_decay=0.1)


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize("adapter", [False, True])
def test_hidden_matrices_move_as_in_torchs_muon_and_the_rest_as_in_adamw(adapter):
    model = tiny.model("qwen2", tie_word_embeddings=False)
    if adapter:
        config = LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])
        model = get_peft_model(model, config).get_base_model()
    ours, theirs, start = trained(model), trained(copy.deepcopy(model)), trained(copy.deepcopy(model))
    hidden = {name for name, own in ours.items() if own.ndim == 2 and ".layers." in name}
    optimizer, rest = create_optimizer(model, list(ours.values()), TRAIN), ours.keys() - hidden
    oracles = [
        torch.optim.Muon([theirs[name] for name in hidden], 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw"),
        *(torch.optim.AdamW([theirs[name]], 0.01, weight_decay=0.1 * (ours[name].ndim > 1)) for name in rest),
    ]
    torch.manual_seed(0)
    for _ in range(3):
        for name, own in ours.items():
            own.grad = torch.randn_like(own)
            theirs[name].grad = own.grad.clone()
        step_optimizer(optimizer, 0.01, broken=torch.tensor(False))
        for oracle in oracles:
            oracle.step()
    assert hidden and rest
    for name, own in ours.items():  # torch orthogonalizes in bf16.
        error = (own - theirs[name]).norm() / (theirs[name] - start[name]).norm()
        assert error < (0.05 if name in hidden else 1e-5), name


@pytest.mark.parametrize(("gpu", "native"), [(False, True), (True, False), (True, True)])
def test_only_a_gpu_with_bf16_orthogonalizes_in_it(monkeypatch, gpu, native):
    monkeypatch.setattr(torch.Tensor, "is_cuda", gpu, raising=False)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: native)
    torch.manual_seed(0)
    ours, theirs = torch.zeros(48, 32), torch.zeros(48, 32)
    ours.grad = theirs.grad = torch.randn(48, 32)
    with Formats() as formats:
        Muon([{"params": [ours], "muon": True}], lr=0.01, betas=(0.9, 0.999), weight_decay=0).step()
    torch.optim.Muon([theirs], 0.01, 0, 0.9, adjust_lr_fn="match_rms_adamw").step()
    assert formats.of("mm") == {torch.bfloat16 if gpu and native else torch.float32}
    assert (ours - theirs).norm() / theirs.norm() < 0.05


@pytest.mark.parametrize(
    ("changes", "fault"),
    [
        ({"adapter": {"type": "adalora"}}, "AdaLoRA"),
        ({"adapter": None, "train": {"processes": 2, "sharding": "fsdp"}}, "needs whole weights"),
    ],
)
def test_muon_is_refused_where_it_could_not_apply(project, changes, fault):
    project.recipe(**changes | {"train": changes.get("train", {}) | {"optimizer": "muon"}})
    with pytest.raises(UserError, match=fault):
        project.graph()
