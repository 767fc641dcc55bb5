"""A base that never learned the token that ends a reply."""

import json

import pytest
import torch
from peft import PeftModel

from lm_assets.models.families.end_of_turn import unlearned
from lm_assets_tests import tiny
from lm_assets_tests.family_check import load_plainly, small_recipe, stored_tensors, train_and_check

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

END, RESERVED = 3, slice(500, 512)
CHAT = {"data": {"template": "chatml"}}


@torch.no_grad()
def never_taught(folder, kind="llama"):
    """As pretraining leaves the tokens that it never met: with one row between them."""
    model = tiny.model(kind)
    for rows in (model.get_input_embeddings().weight, model.get_output_embeddings().weight):
        rows[RESERVED] = rows[END].clone()
    model.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("part", ["model.embed_tokens", "lm_head"])
@torch.no_grad()
def test_blank_rows_are_noticed_and_random_ones_are_not(part):
    model = tiny.model("qwen2")
    assert unlearned(model, list(range(tiny.VOCABULARY))) == []
    rows = model.get_submodule(part).weight
    rows[3], rows[4] = 1e-20, rows.mean(0)
    assert unlearned(model, [2, 3, 4]) == [3, 4]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5", "gemma3"])
def test_only_its_row_is_trained(project, tmp_path, kind):
    found = train_and_check(project, base := never_taught(tmp_path / "base", kind), **CHAT)
    assert found.adapter.metrics["trained_rows"] == ["<|im_end|>"]
    before, after = load_plainly(base), load_plainly(found.merged.path)
    changed = before.get_output_embeddings().weight != after.get_output_embeddings().weight
    assert changed.any(1).nonzero().tolist() == [[END]]
    assert stored_tensors(found.merged.path).keys() == stored_tensors(base).keys()


def test_it_learns_to_stop_by_default_and_is_warned_of_otherwise(project, tmp_path):
    base, chances = never_taught(tmp_path / "base"), []
    for setting in ({"train_end_of_turn": False}, {}):
        train, adapter = {"steps": 30, "learning_rate": 0.02}, {"init": "default"} | setting
        result = small_recipe(project, base, train=train, adapter=adapter, **CHAT).build()
        assert result.metrics["unlearned_tokens"] == ["<|im_end|>"]
        config = json.loads((result.path / "adapter_config.json").read_text())
        assert bool(config["trainable_token_indices"]) == (not setting)
        example = project.examples()[0]
        last = max(at for at, on in enumerate(example["loss_mask"]) if on)
        model = PeftModel.from_pretrained(load_plainly(base), result.path)
        chances.append(
            model(input_ids=torch.tensor([example["input_ids"][:last]])).logits[0, -1].softmax(0)[END]
        )
    assert sum("train_end_of_turn: auto" in line for line in project.log) == 1
    assert chances[0] <= 1 / 13 < 0.5 < chances[1]


def test_nothing_changes_for_a_base_that_learned_it(project, llama):
    without = small_recipe(project, llama, adapter={"train_end_of_turn": False}, **CHAT).build()
    weights = stored_tensors(without.path)
    (without.path / "manifest.json").unlink()
    usual = small_recipe(project, llama, **CHAT).build()
    assert "trained_rows" not in usual.metrics
    torch.testing.assert_close(stored_tensors(usual.path), weights, rtol=0, atol=0)
    forced = small_recipe(project, llama, adapter={"train_end_of_turn": True}, **CHAT).build()
    assert forced.metrics["trained_rows"] == ["<|im_end|>"]
