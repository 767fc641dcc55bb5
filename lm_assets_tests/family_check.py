"""Trains a model with the default recipe, and holds the results to plain transformers and peft."""

from dataclasses import dataclass
from unittest.mock import patch

import torch
from peft import PeftModel
from safetensors import safe_open
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM
from transformers import AutoModelForImageTextToText as Wrapped

from lm_assets.training.loop import Loop
from lm_assets.training.step import Step, add_gradients
from lm_assets_tests.project import ORDERS

ROWS = [
    {"prompt": next(iter(row.values()))[: 20 + 7 * n], "completion": f"{n} cups"}
    for n, row in enumerate(ORDERS[:8])
]


@dataclass
class Trained:
    adapter: object
    merged: object
    packed: bool
    fallbacks: dict


def load_plainly(folder, **options):
    causal = type(AutoConfig.from_pretrained(folder)) in MODEL_FOR_CAUSAL_LM_MAPPING
    loader = AutoModelForCausalLM if causal else Wrapped
    model, report = loader.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not report["missing_keys"], "transformers does not load all that it saved"
    return model


def stored_tensors(folder):
    tensors = {}
    for path in folder.glob("*model*.safetensors"):
        with safe_open(path, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def small_recipe(project, base, **changes):
    project.write("data/rows.jsonl", ROWS)
    return project.recipe(**{"model": {"name": str(base)}, "train": {"steps": 3}} | changes)


def plain_loss(model, segments, router_weight=0.0):
    """Each example runs alone. Gives the token loss, after adding the gradient of the whole loss."""
    rows, total = [torch.tensor(segment.ids).long() for segment in segments], 0
    for ids, segment in zip(rows, segments, strict=True):
        trained = torch.tensor(segment.mask[1:]).bool()
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        total = total + cross_entropy(logits[trained], ids[1:][trained], reduction="sum")
    loss = whole = total / sum(int(segment.mask[1:].sum()) for segment in segments)
    if router_weight:
        mask = pad_sequence([torch.ones_like(ids) for ids in rows], True)
        options = {"attention_mask": mask, "output_router_logits": True, "use_cache": False}
        whole = loss + router_weight * model(input_ids=pad_sequence(rows, True), **options).aux_loss
    whole.backward()
    return loss.item()


def assert_close(ours, plain, what):
    assert (ours - plain).norm() <= 1e-3 * plain.norm() + 1e-7, what


def train_and_check(project, base, **changes):
    """Needs jobs to run in this process."""
    loops, before, run = [], {}, Loop.run

    def watched(loop):
        loops.append(loop)
        before.update({name: held.detach().clone() for name, held in loop.parameters.local.items()})
        run(loop)

    with patch.object(Loop, "run", watched):
        adapter = small_recipe(project, base, **changes).build()
    (loop,) = loops
    network, trained = loop.network, loop.parameters.parameters
    unchanged = [name for name, start in before.items() if torch.equal(start, trained[name])]
    assert not unchanged, f"{unchanged[0]} did not change"

    plain = PeftModel.from_pretrained(
        load_plainly(base, attn_implementation="eager"), adapter.path, is_trainable=True
    )
    segments = loop.prepare(1).segments
    network.model.train()
    network.micro_batch_tokens = 2 * max(len(segment.ids) for segment in segments)
    loss = add_gradients(network, Step.of(network, segments), 0).item()
    expected = plain_loss(plain.train(), segments, network.router_loss.weight if network.router_loss else 0)
    assert abs(loss - expected) < 1e-5 * max(1, expected), f"the loss is {loss}, not {expected}"
    theirs = {name: p for name, p in plain.get_base_model().named_parameters() if p.requires_grad}
    assert theirs.keys() == trained.keys(), "peft adapts other layers"
    for name, parameter in trained.items():
        assert torch.equal(parameter, theirs[name]), f"{name} was not reloaded"
        assert_close(parameter.grad, theirs[name].grad, f"the gradient of {name} differs")

    merged = project.build(asset="merged_model")
    ids = torch.tensor(segments[0].ids[None]).long()
    with torch.no_grad(), network.unpacked() as model:
        logits = model.eval()(input_ids=ids, use_cache=False).logits
        for what, other in (
            ("adapter", plain),
            ("merged model", load_plainly(merged.path, attn_implementation="eager")),
        ):
            assert_close(
                other.eval()(input_ids=ids, use_cache=False).logits, logits, f"the {what}'s logits differ"
            )
    return Trained(adapter, merged, network.packed, adapter.metrics["fallbacks"])
