"""What a CPU can show of other devices: the choices made for them, with torch's answers made up."""

import os
import re
import sys

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lm_assets.errors import UserError
from lm_assets.models import fallbacks
from lm_assets.models.hardware import devices, precision
from lm_assets.models.kernels import attention
from lm_assets.models.losses import cross_entropy as loss

CPU, CUDA = torch.device("cpu"), torch.device("cuda")
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def card(monkeypatch, tmp_path):
    def install(name, capability, driver="580.65.06", usable=True):
        said = f"{name}, {capability[0]}.{capability[1]}, {driver}"
        (program := tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{said}'\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
        monkeypatch.setattr(precision, "_GPU_DRIVERS", (program,))
        answers = {
            "is_available": usable,
            "is_bf16_supported": capability >= (8, 0),
            "get_arch_list": CUDA_13,
        }
        for question, answer in (
            answers | {"get_device_capability": capability, "get_device_name": name}
        ).items():
            monkeypatch.setattr(torch.cuda, question, lambda *_, answer=answer, **__: answer)
        precision.resolve_precision.cache_clear()

    yield install
    precision.resolve_precision.cache_clear()


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), "fp32"), ((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 6), "bf16")]
)
def test_auto_is_fp16_on_a_t4_or_v100(project, card, capability, expected):
    card("A card", capability)
    assert project.recipe(train={"precision": "auto"}).graph().resolved.precision == expected


@pytest.mark.parametrize(
    ("capability", "driver", "advice"),
    [
        ((8, 9), "580.65.06", "Run `pip install .*/cu130`"),
        ((7, 5), "535.104.05", "Run `pip install .*/cu126`"),
        ((12, 0), "570.1", "Update the driver to 580 or later, then run `pip install .*/cu130`"),
        ((3, 7), "470.1", "No current build"),
    ],
)
def test_a_gpu_that_torch_cannot_see_is_named_with_the_torch_to_install(
    card, monkeypatch, capability, driver, advice
):
    card("NVIDIA Card", capability, driver, usable=False)
    notice = devices.device_notice(devices.default_device(), "fp32")
    assert re.search(f"has a NVIDIA Card .* runs on the CPU.*{advice}", notice)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert devices.device_notice(CPU, "fp32") is None


def test_a_v100_that_torch_has_no_kernels_for_is_refused(card):
    card("Tesla V100", (7, 0))
    with pytest.raises(UserError, match=r"no kernels for this machine's Tesla V100.*torch==[\d.]+ .*/cu126`"):
        devices.device_notice(CUDA, "fp16")


@pytest.mark.parametrize(("capability", "emulated"), [((7, 5), True), ((8, 9), False), ((13, 0), False)])
def test_bf16_on_a_card_that_emulates_it_is_noticed(card, capability, emulated):
    card("A card", capability)
    assert devices.device_notice(CUDA, "fp16") is None
    assert ("`train.precision: fp16`" in (devices.device_notice(CUDA, "bf16") or "")) == emulated
    assert attention._runs_flash.__wrapped__(CUDA) != emulated


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_efficient_kernel_gets_ungrouped_heads_and_the_same_attention(dtype):
    torch.manual_seed(0)
    parts = [torch.randn(1, heads, 9, 8).to(dtype).requires_grad_() for heads in (6, 2, 2)]
    given = attention._for_efficient_kernel(parts)
    assert {(part.shape[1], part.dtype) for part in given} == {
        (6, torch.float32 if dtype == torch.bfloat16 else dtype)
    }
    attend = torch.nn.functional.scaled_dot_product_attention
    ours = attend(*(part.float() for part in given), is_causal=True)
    theirs = attend(*(part.float() for part in parts), is_causal=True, enable_gqa=True)
    gradients = [torch.autograd.grad(output.square().sum(), parts) for output in (ours, theirs)]
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*gradients, **({"atol": 5e-3, "rtol": 5e-3} if dtype == torch.float16 else {}))


def test_flash_attn_4_gives_way_to_torchs_kernel(tmp_path, monkeypatch):
    (tmp_path / "flash_attn/cute").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    fallbacks.report_to((said := []).append)
    try:
        assert not attention._has_flash.__wrapped__()
    finally:
        sys.modules.pop("flash_attn", None)
    assert "PyTorch's own kernel is used" in said[0]


def test_apples_gpu_is_chosen_unless_gpus_are_hidden(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert devices.default_device() == CPU
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert precision.sum_dtype(devices.default_device()) == torch.float32


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in tree_leaves(result)], operation
        return result


@pytest.mark.filterwarnings("ignore")
def test_the_path_of_apples_gpu_makes_no_float64(project, in_process, monkeypatch):
    monkeypatch.setattr(
        "lm_assets.models.network.sum_dtype", lambda _: precision.sum_dtype(torch.device("mps"))
    )
    monkeypatch.setattr(loss, "sum_dtype", lambda _: precision.sum_dtype(torch.device("mps")))
    # The preconditioner is made in float64, but on the CPU.
    project.recipe(
        train={"steps": 2}, data={"validation": 2}, adapter={"eva": {"tokens": 512, "precondition": False}}
    )
    with NoFloat64():
        metrics = project.build().metrics
    assert metrics["val_loss"] < metrics["base_val_loss"]
