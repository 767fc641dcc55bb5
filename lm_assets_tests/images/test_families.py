"""Each family's tokens, loss and gradients, against its own processor, plain transformers and peft."""

from collections import Counter

import pytest
import torch
from peft import PeftModel
from torch.nn.functional import logsigmoid
from transformers import AutoModelForImageTextToText
from transformers.models.idefics3.modeling_idefics3 import Idefics3EncoderLayer

from lm_assets.data.images.families import FAMILIES
from lm_assets.errors import UserError
from lm_assets.models.vision.inputs import Vision
from lm_assets.training.optim.parameters import TrainableParameters
from lm_assets_tests.images import vlms
from lm_assets_tests.project import Project, losses
from lm_assets_tests.simulated_gpu import H100, simulated

pytestmark = pytest.mark.usefixtures("in_process")
PICTURES = {"a.png": vlms.picture(0), "b.png": vlms.picture(1), "c.png": vlms.picture(2, (17, 33))}
# The first three share a picture, and the fourth differs from the first in its picture alone.
CONVERSATIONS = [
    (["a.png", "What is it?"], "A fig."),
    (["a.png", "What colour is it?"], "Green."),
    (["a.png", "How many?"], "Two."),
    (["b.png", "What is it?"], "A fig."),
    (["Compare ", "c.png", " with ", "a.png"], "The first is taller."),
    (["Say hello."], "Hello."),
]
EVERY_ROW = {"steps": 2, "batch_size": len(CONVERSATIONS), "warmup": 0, "max_grad_norm": 0}


def messages(question, answer, image=lambda name: {"path": name}):
    parts = [
        {"type": "image", **image(p)} if p in PICTURES else {"type": "text", "text": p} for p in question
    ]
    return [
        {"role": "user", "content": parts},
        {"role": "assistant", "content": [{"type": "text", "text": answer}]},
    ]


def project_of(tmp_path, kind, rows=None):
    project = Project(tmp_path / "project", vlms.save(tmp_path / "model", kind))
    for name, image in PICTURES.items():
        project.write(f"data/{name}", vlms.encoded(image))
    project.write("data/rows.jsonl", rows or [{"messages": messages(*row)} for row in CONVERSATIONS])
    return project


def plain_scores(model, processor, question, answer):
    """The ids, and the log-probability of each token of the answer."""
    turns = messages(question, answer, lambda name: {"image": PICTURES[name]})
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(turns, **options)
    start = processor.apply_chat_template(turns[:1], add_generation_prompt=True, **options)[
        "input_ids"
    ].shape[1]
    ids, scores = inputs["input_ids"][0], model(**inputs).logits[0].log_softmax(1)
    return ids.tolist(), scores[start - 1 : -2].gather(1, ids[start:-1, None])[:, 0]  # A line end follows it.


@pytest.fixture
def last_step(monkeypatch):
    """Each trained weight as the last step found it, with its gradient."""
    seen, clip = {}, TrainableParameters.clip_grad_norm

    def watch(self, most):
        seen.update({name: (p.detach().clone(), p.grad.clone()) for name, p in self.parameters.items()})
        return clip(self, most)

    monkeypatch.setattr(TrainableParameters, "clip_grad_norm", watch)
    return seen


def plain_model(project, result, last_step):
    model = AutoModelForImageTextToText.from_pretrained(project.model)
    whole = (
        PeftModel.from_pretrained(model, result.path, is_trainable=True)
        if "ranks" in result.metrics
        else model
    )
    for name, (weight, _) in last_step.items():
        model.get_parameter(name).data.copy_(weight)
    return model, whole.eval()


def assert_same_gradients(model, last_step):
    for name, (weight, gradient) in last_step.items():
        expected = model.get_parameter(name).grad
        expected = torch.zeros_like(weight) if expected is None else expected
        torch.testing.assert_close(
            gradient, expected, rtol=1e-3, atol=1e-6 + 1e-4 * float(expected.abs().max()), msg=name
        )


def cases():
    quick = {("idefics3", "stored"), ("qwen3_vl", "tower"), ("gemma3", "encoded"), ("llava", "projector")}
    every = [(kind, mode) for kind in FAMILIES for mode in ("stored", "encoded", "tower")]
    every += [("llava", "projector"), ("gemma3", "padded"), ("qwen3_vl", "every weight")]
    return [pytest.param(*case, marks=[pytest.mark.slow] * (case not in quick)) for case in every]


@pytest.mark.parametrize(("kind", "mode"), cases())
def test_loss_and_every_gradient_are_plain_transformers(
    tmp_path, monkeypatch, last_step, full_disk, kind, mode
):
    project, processor = project_of(tmp_path, kind), vlms.plain_processor(tmp_path / "model")
    trained = {"tower": "tower", "every weight": "tower", "projector": "projector"}.get(mode, "none")
    adapter = None if mode == "every weight" else {"rank": 4, "init": "eva" if mode == "tower" else "default"}
    monkeypatch.setattr("lm_assets.models.batching.prefix_trees._SHORT_PREFIX", 8)  # Like the pictures.
    if mode == "encoded":
        full_disk()
    if mode == "padded":
        monkeypatch.setattr(
            "lm_assets.models.layout_probe.LayoutProbe._obstacle_in_config", lambda _: "a test"
        )
    images = {} if trained == "none" else {"images": {"train": trained}}
    result = project.recipe(adapter=adapter, train=EVERY_ROW, model={"router_loss": 0}, **images).build()
    assert ("image_features[data/rows.jsonl]" in project.built) == (trained == "none")
    assert any("holds no features" in line for line in project.log) == (mode == "encoded")
    assert any("vis" in name for name in last_step) == (trained == "tower")

    model, whole = plain_model(project, result, last_step)
    ids, scores = zip(*(plain_scores(whole, processor, *row) for row in CONVERSATIONS), strict=True)
    for example, own in zip(project.examples(), ids, strict=True):
        assert (
            example["input_ids"] == own[: len(example["input_ids"])]
            and len(example["input_ids"]) >= len(own) - 1
        )
    (loss := -torch.cat(scores).mean()).backward()
    assert losses(result)["train"][-1] == pytest.approx(loss.item(), rel=1e-5)
    assert_same_gradients(model, last_step)
    if not (kind.startswith("qwen3_5") or mode == "padded"):  # Linear attention is neither packed nor shared.
        assert result.metrics["computed_tokens"] < 0.85 * result.metrics["tokens"]


@pytest.mark.parametrize("objective", ["dpo", "orpo"])
def test_preferences_are_scored_with_their_pictures(tmp_path, last_step, objective):
    rows = [{"image": name, "prompt": "What?", "chosen": "A fig.", "rejected": "No."} for name in PICTURES]
    project = project_of(tmp_path, "idefics3", rows)
    train, settings = EVERY_ROW | {"batch_size": 3}, {"type": objective, "beta": 0.5}
    result = project.recipe(objective=settings, adapter={"init": "default"}, train=train).build()
    processor, (model, whole) = vlms.plain_processor(project.model), plain_model(project, result, last_step)

    def sides(reduce):
        scores = [
            [plain_scores(whole, processor, [name, "What?"], a)[1] for a in ("A fig.", "No.")]
            for name in PICTURES
        ]
        return torch.stack([torch.stack([*map(reduce, pair)]) for pair in scores])

    if objective == "orpo":
        means = sides(torch.mean).detach()
        assert losses(result)["margin"][-1] == pytest.approx(
            0.5 * float((means[:, 0] - means[:, 1]).mean()), abs=1e-4
        )
        return
    with whole.disable_adapter(), torch.no_grad():
        reference = sides(torch.sum)
    ratios = sides(torch.sum) - reference
    (loss := -logsigmoid(0.5 * (ratios[:, 0] - ratios[:, 1])).mean()).backward()
    assert losses(result)["train"][-1] == pytest.approx(loss.item(), rel=1e-3)
    assert_same_gradients(model, last_step)


def test_a_path_that_disagrees_with_the_model_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(Vision, "bidirectional", None)
    with pytest.raises(UserError, match="cannot be trained on images"):
        project_of(tmp_path, "gemma3").recipe(adapter={"init": "default"}).build()


def test_the_towers_last_block_runs_only_to_encode_each_picture(tmp_path, monkeypatch):
    project, ran, forward = project_of(tmp_path, "idefics3"), [], Idefics3EncoderLayer.forward
    monkeypatch.setattr(
        Idefics3EncoderLayer, "forward", lambda block, *a, **k: ran.append(block) or forward(block, *a, **k)
    )
    project.recipe(adapter={"init": "default"}).build()
    *encoding, training = Counter(ran).values()
    assert len(encoding) > 1 and set(encoding) == {len(PICTURES)} and training == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_vl"])
def test_on_a_simulated_gpu(tmp_path, kind):
    project = project_of(tmp_path, kind)
    on_cpu = losses(project.recipe(train=EVERY_ROW, adapter={"init": "default"}).build())["train"]
    with simulated(H100):
        on_gpu = project.recipe(train=EVERY_ROW | {"precision": "auto"}, adapter={"init": "default"}).build()
    assert losses(on_gpu)["train"] == pytest.approx(on_cpu, rel=0.02)
