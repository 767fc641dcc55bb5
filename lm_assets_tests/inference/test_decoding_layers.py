"""Generating with an adapter: its tokens against peft's, and its operations against the base's."""

from collections import Counter
from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode

from lm_assets.inference import decoding_layers
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request
from lm_assets.models import fallbacks
from lm_assets.models.hardware.precision import torch_dtype
from lm_assets.models.loading import load_model
from lm_assets_tests import tiny
from lm_assets_tests.inference.test_generator import PROMPTS, generator, plainly, whole

pytestmark = pytest.mark.filterwarnings("ignore")

EXPERTS = {
    "target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
}
WIDE = {"hidden_size": 64, "head_dim": 16}
ROUTER_TOO = EXPERTS | {"target_parameters": [*EXPERTS["target_parameters"], "mlp.gate.weight"]}
# Each case's model, whether that is in 4 bits, and its adapter.
CASES = {
    "lora": ("qwen2", False, {}),
    "dora": ("qwen2", False, {"use_dora": True}),
    "conv1d": ("gpt2", False, {"use_dora": True}),
    "qlora": ("qwen2", True, {}),
    "qdora": ("qwen2", True, {"use_dora": True}),
    "experts": ("qwen3_moe", False, ROUTER_TOO),
    "experts with biases": ("gpt_oss", False, EXPERTS),
    "4-bit experts": ("qwen3_moe", True, EXPERTS),
}


def base(case, folder, dtype=torch.float32, **overrides):
    kind, in_4_bits, _ = CASES[case]
    model = tiny.model(kind, **overrides | ({} if kind in tiny.CONFIGS else WIDE))
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.3)
    if not in_4_bits:
        return model.to(dtype).eval()
    model.save_pretrained(folder)
    return load_model(folder, dtype, torch.device("cpu"), "4bit", quantize_experts=True)


def adapt(case, model):
    config = LoraConfig(
        **{"r": 5, "target_modules": "all-linear", "init_lora_weights": False} | CASES[case][2]
    )
    get_peft_model(model, config).eval()
    for name, parameter in model.named_parameters():
        if "magnitude" in name:
            parameter.data *= torch.rand_like(parameter) + 0.5


class Ops(TorchDispatchMode):
    """Counts the operations that compute, and notes the largest tensor that one makes."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = Counter(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if not op.is_view and op is not torch.ops.aten._unsafe_view.default:
            self.names[op.overloadpacket.__name__] += 1
            self.largest = max(self.largest, result.numel() if torch.is_tensor(result) else 0)
        return result


def ops_of_a_token(model, answers):
    (own := Generator.of(deepcopy(model), (), 128)).answer([])

    def restart(answer):
        if len(answer.tokens) == 2:
            ops.names, ops.largest = Counter(), 0

    with Ops() as ops:
        own.answer([Request(PROMPTS[1], 3, 1.0, (seed,)) for seed in range(answers)], restart)
    return ops


@pytest.mark.parametrize("case", CASES)
def test_answers_are_pefts_and_no_weight_changes(case, tmp_path):
    model = base(case, tmp_path)
    untouched = [plainly(model, prompt, 5, None) for prompt in PROMPTS[:2]]
    adapt(case, model)
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    expected = [plainly(model, prompt, 5, None) for prompt in PROMPTS[:2]]
    own = generator(model, ())
    for own.batch_size in (1, 2):
        answers = own.answer([Request(prompt, 5) for prompt in PROMPTS[:2]])
        assert [*map(whole, answers)] == expected != untouched
        assert not fallbacks.taken("decoding layers")
    torch.testing.assert_close(dict(model.named_parameters()), before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("case", "precision"),
    [("lora", "fp32"), ("lora", "bf16"), ("qlora", "bf16"), ("dora", "bf16"), ("experts", "fp32")],
)
def test_a_token_takes_few_more_ops_with_an_adapter(case, precision, tmp_path):
    model = base(case, tmp_path, torch_dtype(precision), num_hidden_layers=8)
    without = [ops_of_a_token(model, answers).names.total() for answers in (1, 2)]
    adapt(case, model)
    ratios = [ops_of_a_token(model, answers).names.total() / without[answers - 1] for answers in (1, 2)]
    assert max(ratios) <= (1.25 if case == "dora" else 1.2)


def test_no_stack_of_experts_is_rebuilt_for_a_token(tmp_path):
    adapt("experts", model := base("experts", tmp_path, moe_intermediate_size=128))
    assert ops_of_a_token(model, 2).largest < min(p.numel() for p in model.parameters() if p.ndim == 3)


def test_layers_that_disagree_with_pefts_are_not_used(tmp_path, monkeypatch):
    adapt("dora", model := base("dora", tmp_path))
    monkeypatch.setattr(decoding_layers, "_dora_scale", lambda layer, down, up: torch.ones(len(up)))
    expected = plainly(model, PROMPTS[0], 5, None)
    (answer,) = generator(model, ()).answer([Request(PROMPTS[0], 5)])
    assert whole(answer) == expected
    assert fallbacks.taken("decoding layers")
