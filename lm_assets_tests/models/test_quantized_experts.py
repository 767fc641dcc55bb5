"""A mixture of experts in 4 bits, against plain transformers and peft on weights rounded by hand."""

import json
import shutil

import pytest
import torch
from bitsandbytes.functional import quantize_4bit
from peft import LoraConfig, PeftModel, get_peft_model
from torch._subclasses import FakeTensorMode
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets import api
from lm_assets.inference.generator import Generator
from lm_assets.inference.sampling import Request
from lm_assets.models import quantized_experts
from lm_assets.models.loading import load_model
from lm_assets.models.quantized_experts import QuantizedStack, quantize_experts
from lm_assets_tests import tiny
from lm_assets_tests.family_check import assert_close, load_plainly, plain_loss, small_recipe
from lm_assets_tests.models.test_experts import PLAIN, segment_of
from lm_assets_tests.models.test_packed_forward import segments
from lm_assets_tests.project import code_blocks
from lm_assets_tests.serving.test_server import serving

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
# With AVX-512, bitsandbytes misreads a linear layer whose input width is not a multiple of 64.
WIDE = {"hidden_size": 64, "head_dim": 16}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("experts"), "qwen3_moe", num_hidden_layers=2, **WIDE)


def rounded(weight):
    """Two 4-bit codes lie in a byte, and 64 share a scale."""
    codes, state = quantize_4bit(weight, quant_type="nf4")
    levels = state.code[torch.cat([codes >> 4, codes & 15], 1).long()].flatten()
    values = levels * state.absmax.repeat_interleave(64)[: len(levels)]
    return values.view(weight.shape).to(weight.dtype)


def rounded_by_hand(folder, experts=True, dtype=torch.float32):
    model = load_plainly(folder)
    layers = [layer for layer in model.model.modules() if type(layer) is torch.nn.Linear]
    stacks = [weight for weight in model.parameters() if weight.ndim == 3 and experts]
    for weight in [*stacks, *(layer.weight for layer in layers)]:
        weight.data = rounded(weight.data.to(dtype)).float()
    return model


def in_4_bits(folder):
    return load_model(folder, torch.float32, torch.device("cpu"), "4bit", quantize_experts=True)


def adapted(model, stacks, recompute=False):
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=["q_proj"], target_parameters=stacks, init_lora_weights=False)
    if recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    return get_peft_model(model, config).train()


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral", "gpt_oss"])
def test_loss_and_gradients_are_those_of_rounded_weights(tmp_path, kind):
    folder, examples = tiny.save(tmp_path, kind, **WIDE), segments((23, 9))
    for stacks in (None, STACKS):
        plain = adapted(rounded_by_hand(folder), stacks)
        loss = plain_loss(plain, examples)
        expected = {name: p.grad for name, p in plain.named_parameters() if p.requires_grad}
        for recompute in (False, True):
            model = adapted(in_4_bits(folder), stacks, recompute)
            assert plain_loss(model, examples) == pytest.approx(loss, abs=1e-5)
            gradients = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
            assert gradients.keys() == expected.keys()
            for name, gradient in gradients.items():
                assert_close(gradient, expected[name], name)


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_generated_answer_is_that_of_rounded_weights(tmp_path, kind):
    """One answer is sent to two of the four experts, and three answers to all of them."""
    folder, prompts = tiny.save(tmp_path, kind, **WIDE), [[5, 9, 2], [7, 3, 8, 4], [11, 6]]
    for stacks in (None, STACKS):
        plain, model = (adapted(load(folder), stacks).eval() for load in (rounded_by_hand, in_4_bits))
        generator = Generator.of(model, [], 16)
        for batch in (prompts[:1], prompts):
            for answer in generator.answer([Request(prompt, 4) for prompt in batch]):
                ids = torch.tensor([answer.request.prompt + answer.tokens])
                assert plain(ids).logits[0, -5:-1].argmax(1).tolist() == answer.tokens


def test_stack_that_is_quantized_in_parts_has_the_values_of_the_whole(monkeypatch):
    monkeypatch.setattr(quantized_experts, "_QUANTIZED_AT_ONCE", 128)
    monkeypatch.setattr(quantized_experts, "_DEQUANTIZED_AT_ONCE", 192)
    weight = torch.randn(3, 7, 26)
    assert torch.equal(QuantizedStack(weight).dequantize(), rounded(weight))


class LiveStacks(TorchDispatchMode):
    """Counts the unquantized tensors in memory that are as large as a stack of gate and up projections."""

    def __init__(self, size):
        super().__init__()
        self.size, self.seen, self.most = size, set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        held = torch.is_tensor(result) and result.is_floating_point() and not result.is_meta
        if held and result.untyped_storage().nbytes() == 4 * self.size:
            self.seen.add(StorageWeakRef(result.untyped_storage()))
            self.most = max(self.most, self.now())
        return result

    def now(self):
        return sum(not storage.expired() for storage in self.seen)


def test_only_one_layer_is_unquantized_at_a_time(tmp_path):
    folder = tiny.save(tmp_path, "qwen3_moe", num_hidden_layers=6, moe_intermediate_size=28)
    size = load_plainly(folder).model.layers[-1].mlp.experts.gate_up_proj.numel()
    ids = torch.arange(11)[None]
    for stacks, recompute in ((None, False), (None, True), (STACKS, False), (STACKS, True)):
        with LiveStacks(size) as loading:
            model = in_4_bits(folder)
        assert 0 < loading.most <= 4
        assert loading.now() == 0
        model = adapted(model, stacks, recompute)
        with LiveStacks(size) as step:
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            assert step.now() == 0
            loss.backward()
        assert step.now() == 0
        assert 0 < step.most <= (3 if stacks else 1)


@pytest.mark.parametrize("unreal", [FakeTensorMode, lambda: torch.device("meta")], ids=["fake", "meta"])
def test_experts_without_values_take_nine_sixteenths_of_a_byte_a_weight(unreal):
    config = tiny.model("qwen3_moe").config
    with unreal():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        quantize_experts(model)
        experts, hidden = model.model.layers[-1].mlp.experts, torch.ones(8, config.hidden_size).bfloat16()
        chosen = torch.zeros(8, 2, dtype=torch.long)
        experts(hidden.requires_grad_(), chosen, chosen.bfloat16()).sum().backward()
    held = sum(tensor.untyped_storage().nbytes() for tensor in [*experts.parameters(), *experts.buffers()])
    assert held == pytest.approx(sum(weight.numel() for weight in experts.parameters()) * 9 / 16, abs=4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experts", "changes"),
    [
        (True, {"train": {"steps": 3, "gradient_checkpointing": True}}),
        (True, {"adapter": PLAIN | {"targets": "self_attn"}}),
        (False, {"adapter": PLAIN}),
    ],
    ids=["default", "attention", "as released"],
)
def test_result_is_validated_loaded_and_merged_as_it_was_trained(project, base, tmp_path, experts, changes):
    folder = shutil.copytree(base, tmp_path / "base")
    model = {"name": str(folder), "quantize": "4bit"} | ({} if experts else {"quantize_experts": False})
    result = small_recipe(project, base, model=model, data={"validation": 2}, **changes).build()
    assert ("4-bit experts" in result.metrics["fallbacks"]) != experts
    assert ("model.quantize_experts" in result.manifest["settings"]) == experts
    examples = [segment_of(row) for row in project.examples() if row["split"] == "validation"]
    plain = PeftModel.from_pretrained(rounded_by_hand(base, experts), result.path, is_trainable=True).eval()
    assert plain_loss(plain, examples) == pytest.approx(result.metrics["val_loss"], abs=1e-5)

    ids = torch.tensor(examples[0].ids[None]).long()
    loaded = api.load_model(project=project.path)[0]
    (project.path / "recipes/default.yaml").unlink()
    shutil.rmtree(folder)
    built = project.command("build", f"{result.fingerprint}/merged_model", "--json").splitlines()[-1]
    models = [loaded, load_plainly(json.loads(built)["path"])]
    if experts:
        names = {"base": base, "adapter": result.path, "dtype": torch.float32}
        exec(next(code for code in code_blocks("models.md", "python") if "quantize_4bit" in code), names)
        models.append(names["model"].train())  # In `eval`, bitsandbytes may compute in bf16.
    for model in models:
        torch.testing.assert_close(model(ids).logits, plain(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_evaluation_chat_and_server_run_the_rounded_experts(project, base):
    model = {"name": str(base), "quantize": "4bit"}
    result = small_recipe(project, base, model=model, adapter=PLAIN, data={"validation": 2}).build()
    scores = project.build(asset="evaluation").metrics["results"]["validation"]["scores"]["loss"]
    examples = [segment_of(row) for row in project.examples() if row["split"] == "validation"]
    plain = rounded_by_hand(base)
    assert scores["base"]["value"] == pytest.approx(plain_loss(plain, examples), abs=1e-4)
    plain = PeftModel.from_pretrained(plain, result.path, is_trainable=True).eval()
    assert scores["trained"]["value"] == pytest.approx(plain_loss(plain, examples), abs=1e-4)

    tokenizer = AutoTokenizer.from_pretrained(result.path)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Tea?"}], add_generation_prompt=True, return_tensors="pt"
    )
    answer = plain.generate(**prompt, max_new_tokens=3, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    expected = tokenizer.decode(answer, skip_special_tokens=True).strip()
    assert expected
    assert project.command("chat", "--prompt", "Tea?", "--max-tokens", "3").strip() == expected
    with serving(project, "default") as running:
        assert running.text("Tea?", max_tokens=3, temperature=0).strip() == expected


def test_merged_model_has_the_values_that_a_run_in_bf16_had(project, base):
    model, train = {"name": str(base), "quantize": "4bit"}, {"steps": 1, "precision": "bf16"}
    small_recipe(project, base, model=model, train=train, adapter=PLAIN | {"targets": "self_attn"}).build()
    merged, expected = project.build(asset="merged_model"), rounded_by_hand(base, dtype=torch.bfloat16)
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert torch.equal(load_plainly(merged.path).get_parameter(name), expected.get_parameter(name))


def test_key_changes_no_fingerprint_of_a_dense_model(project, llama):
    results = [
        small_recipe(project, llama, model={"quantize": "4bit"} | key, adapter=PLAIN).build()
        for key in ({}, {"quantize_experts": False})
    ]
    assert results[0].fingerprint == results[1].fingerprint
