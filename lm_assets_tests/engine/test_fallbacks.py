"""Where a fast path gives way, the log and the metrics say so, once."""

import pytest
import torch

from lm_assets.data.tokenizing import encoder
from lm_assets.models import fallbacks
from lm_assets.models.kernels import elementwise
from lm_assets_tests import tiny
from lm_assets_tests.project import ORDERS

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]


def said(project):
    return [line.partition(":")[0] for line in project.log if line.startswith("No ")]


@pytest.mark.parametrize(
    ("kind", "dropout", "paths"),
    [("llama", 0, []), ("llama", 0.1, ["fusing"]), ("bloom", 0, ["packing", "fusing"])],
)
def test_packing_and_fusing(project, tmp_path, kind, dropout, paths):
    model = {"name": str(tiny.save(tmp_path / kind, kind))}
    result = project.recipe(
        model=model, adapter={"init": "default", "dropout": dropout}, train={"steps": 2}
    ).build()
    assert list(result.metrics["fallbacks"]) == paths
    assert said(project) == [f"No {path}" for path in paths]


@pytest.mark.slow
def test_the_svd_pass_and_training_say_it_once_between_them(project, tmp_path, monkeypatch):
    monkeypatch.undo()  # Real workers, since a notice must survive its way from one.
    model = {"name": str(tiny.save(tmp_path / "bloom", "bloom"))}
    project.recipe(model=model, adapter={"init": "eva"}, train={"steps": 2}).build()
    assert said(project) == ["No packing", "No fusing"]


def test_the_fast_tokenizer(project, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder.Encoder, "_agrees", lambda *_: False)
    for name in "ab":
        project.write(f"data/{name}.jsonl", [{"text": name + order["prompt"]} for order in ORDERS[:5]])
    # A tokenizer of its own, since each process keeps the last ones that it has tried.
    metrics = project.recipe(model={"add_tokens": ["<slow>"]}).build(asset="training_set").metrics
    assert "took 10 documents" in metrics["fallbacks"]["fast tokenizer"]
    assert said(project) == ["No fast tokenizer"]


def test_compiling(monkeypatch):
    def no_compiler(graph, inputs, **options):
        raise RuntimeError("no C compiler")

    real, lines = torch.compile, []
    monkeypatch.setattr(torch, "compile", lambda function, **_: real(function, backend=no_compiler))
    monkeypatch.setattr(elementwise, "compiles", lambda tensor: not fallbacks.taken("compiling"))
    fallbacks.report_to(lines.append)
    doubled = elementwise._compiled_on_gpu(lambda x: 2 * x)
    assert [doubled(torch.ones(1)).item() for _ in range(2)] == [2, 2]
    assert (len(lines), list(fallbacks.reasons())) == (1, ["compiling"])
