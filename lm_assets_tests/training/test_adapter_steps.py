"""The preconditioner and LoRA+, against plain transformers and peft."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.optimizers import create_loraplus_optimizer
from safetensors.torch import load_file
from torch.nn.utils import parametrize
from transformers import AutoModelForCausalLM

from lm_assets.errors import UserError
from lm_assets.models.eva.preconditioner import read_preconditioners
from lm_assets_tests.models.test_eva import DOWN, Q, activations, factor
from lm_assets_tests.project import ORDERS

pytestmark = pytest.mark.usefixtures("in_process")

ROWS, RATE, RANK, BETAS = 24, 1e-3, 4, (0.6, 0.999)
TRAIN = {"steps": 4, "batch_size": ROWS, "learning_rate": RATE, "schedule": "constant", "max_grad_norm": 0}
ADAPTER = {"rank": RANK, "alpha": RANK, "targets": [Q, DOWN]}


class Times(torch.nn.Module):
    def __init__(self, matrix):
        super().__init__()
        self.matrix = matrix

    def forward(self, rows):
        return rows @ self.matrix


def whitening(rows):
    """The dense preconditioner, and the second moment's eigenvectors."""
    values, vectors = torch.linalg.eigh(rows.T @ rows / len(rows))
    values, vectors, leading = values.flip(0), vectors.flip(1), rows.shape[1] // 2
    values[leading:] = flat = max(values[leading:].mean(), values[15] / 100)
    return (vectors * ((values + flat) / (2 * flat)).rsqrt() @ vectors.T).float(), vectors.T.float()


def peft_model(project):
    config = LoraConfig(r=RANK, lora_alpha=RANK, target_modules=[Q, DOWN])
    return get_peft_model(AutoModelForCausalLM.from_pretrained(project.model), config)


def train(project, model, optimizer):
    examples = [
        (torch.tensor(row["input_ids"]), torch.tensor(row["loss_mask"])) for row in project.examples()
    ]
    targets = sum(mask[1:].sum() for _, mask in examples)
    for _ in range(TRAIN["steps"]):
        for ids, mask in examples:
            labels = ids.where(mask.bool(), -100)[None]
            model(ids[None], labels=labels, num_items_in_batch=targets).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def assert_same_change(result, model):
    for name in (Q, DOWN):
        layer = model.get_base_model().get_submodule(name)
        theirs = layer.lora_B["default"].weight @ layer.lora_A["default"].weight
        assert (factor(result, name, "B") @ factor(result, name) - theirs).norm() < 0.01 * theirs.norm()


@pytest.mark.parametrize("lora_plus", [1, 3])
def test_preconditioning_is_adamw_on_whitened_inputs_and_saves_a_plain_adapter(project, lora_plus):
    project.write("data/a.jsonl", ORDERS[:ROWS])
    adapter = ADAPTER | {"lora_plus": lora_plus, "eva": {"precondition": True, "redistribute": False}}
    result, model, groups = project.recipe(adapter=adapter, train=TRAIN).build(), peft_model(project), []
    for name in (Q, DOWN):
        matrix, directions = whitening(activations(project, name))
        layer = model.get_base_model().get_submodule(name)
        down, up = layer.lora_A["default"], layer.lora_B["default"]
        down.weight.data = directions[:RANK].clone()
        groups += [{"params": [down.weight]}, {"params": [up.weight], "lr": 4 * RATE * lora_plus}]
        parametrize.register_parametrization(down, "weight", Times(matrix))
    train(project, model, torch.optim.AdamW(groups, 4 * RATE, BETAS, weight_decay=0))
    assert_same_change(result, model)
    assert len(load_file(result.path / "adapter_model.safetensors")) == 4


def test_lora_plus_is_pefts(project):
    project.write("data/a.jsonl", ORDERS[:ROWS])
    adapter, model = ADAPTER | {"init": "default", "lora_plus": 8}, peft_model(project)
    start = project.recipe(adapter=adapter, train=TRAIN | {"steps": 1}).build()  # B is 0, so A stays.
    for name in (Q, DOWN):
        model.get_base_model().get_submodule(name).lora_A["default"].weight.data = factor(start, name)
    options = {"lr": RATE, "loraplus_lr_ratio": 8, "weight_decay": 0}
    train(project, model, create_loraplus_optimizer(model, torch.optim.AdamW, betas=BETAS, **options))
    assert_same_change(project.recipe(adapter=adapter, train=TRAIN).build(), model)


def test_data_that_spans_few_directions_still_gets_steps_in_them(project):
    project.write("data/a.jsonl", [{"text": "a b c " * 20}] * 4)
    project.recipe(data={"packing": "windows"}, adapter={"rank": 2, "eva": {"precondition": True}})
    first = read_preconditioners(project.build(asset="svd_checkpoint").path, torch.device("cpu"))
    own = first["model.layers.0.self_attn.q_proj"]  # Its input is one of a few embeddings.
    assert own(own.directions[:2]).norm(dim=1).min() > 0.01
    metrics = project.build().metrics
    assert metrics["train_loss"] < metrics["first_loss"] - 0.1


def test_a_pass_that_may_have_no_means_is_not_used_to_precondition(project):
    project.recipe(adapter={"eva": {"precondition": False, "tokens": 1000}}).build(asset="svd_checkpoint")
    project.recipe(adapter={"eva": {"tokens": 1000}})
    assert "adapter.eva.precondition changed" in project.to_build()["svd_checkpoint"]


@pytest.mark.parametrize(
    ("adapter", "fault"),
    [
        ({"eva": {"precondition": True, "whiten": True}}, "precondition: cannot be combined"),
        ({"init": "default", "eva": {"precondition": True, "redistribute": True}}, "has no effect here"),
    ],
)
def test_preconditioning_is_refused_where_it_could_not_apply(project, adapter, fault):
    with pytest.raises(UserError, match=fault):
        project.recipe(adapter=adapter).graph()
