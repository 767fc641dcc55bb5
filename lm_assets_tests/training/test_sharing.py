"""Whole runs on rows that begin alike, against runs that compute each row whole."""

import json

import numpy as np
import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets.data.dataset.index import Segment
from lm_assets.models.eva.allocation import COMPONENTS
from lm_assets.models.layout_probe import LayoutProbe
from lm_assets.models.network import Network
from lm_assets.store.hashing import hash_value
from lm_assets_tests import tiny
from lm_assets_tests.project import Project, losses, run_here

pytestmark = pytest.mark.filterwarnings("ignore")

RULES = "Read the order, and say how many cups it asks for. " * 3
ROWS = [{"prompt": f"{RULES}{n} teas{', please' * (n % 3)}", "completion": f"{n} cups"} for n in range(16)]
PLAIN = {"init": "default"}


@pytest.fixture
def run(tmp_path, monkeypatch, llama):
    def run(name, sharing=True, base=llama, model=None, adapter=PLAIN, **train):
        project = Project(tmp_path / name, base)
        project.write("data/rows.jsonl", ROWS)
        train = {"steps": 4, "batch_size": 5} | train
        project.recipe(model=model or {}, data={"validation": 4}, adapter=adapter, train=train)
        with monkeypatch.context() as patched:
            if "processes" not in train:
                patched.setattr(LocalBackend, "run", run_here)
            if not sharing:
                patched.setattr(LayoutProbe, "_obstacle_to_trees", lambda *_: "turned off")
            return project, project.build()

    return run


def weights(folder, name="adapter_model.safetensors"):
    return (folder / name).read_bytes()


def assert_same_losses(result, reference):
    assert losses(result)["train"] == pytest.approx(losses(reference)["train"], abs=1e-4)
    for key in ("base_val_loss", "val_loss", "tokens"):
        assert result.metrics[key] == pytest.approx(reference.metrics[key], abs=1e-4)
    assert reference.metrics["computed_tokens"] == reference.metrics["tokens"]
    assert result.metrics["computed_tokens"] < 0.7 * result.metrics["tokens"]


def test_sharing_changes_only_rounding_and_nothing_of_eva(run):
    (shared, result), (whole, reference) = (run(str(on), on, adapter={}) for on in (True, False))
    assert_same_losses(result, reference)
    ours, theirs = (project.path / "outputs/default/svd_checkpoint" for project in (shared, whole))
    assert weights(ours, COMPONENTS) == weights(theirs, COMPONENTS)


@pytest.mark.slow
def test_two_sharded_processes_share_with_experts_and_checkpointing(run, tmp_path):
    same = {"base": tiny.save(tmp_path / "base", "qwen3_moe"), "model": {"router_loss": 1.0}}
    _, reference = run("whole", False, **same)
    _, result = run("shared", **same, processes=2, sharding="fsdp", gradient_checkpointing=True)
    assert_same_losses(result, reference)
    assert result.metrics["router_loss"] == pytest.approx(reference.metrics["router_loss"], abs=1e-4)


def test_a_run_with_dropout_computes_each_row_whole(run):
    _, result = run("dropout", adapter=PLAIN | {"dropout": 0.1})
    assert result.metrics["computed_tokens"] == result.metrics["tokens"]


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("sharing", [True, False], ids=["shared", "a checkpoint that does not say"])
def test_a_resumed_run_shares_only_if_it_began_so(run, sharing):
    project, unbroken = run("run", sharing, checkpoint_every=2, keep_checkpoints="all")
    expected = weights(unbroken.path)
    first, last = sorted(project.path.glob(".lm_assets/runs/*/checkpoints/*/state.json"))
    last.unlink()
    (unbroken.path / "manifest.json").unlink()
    if not sharing:
        saved = json.loads(first.read_text())
        del saved["state"]["sharing"], saved["state"]["computed_tokens"]
        first.unlink()
        first.write_text(json.dumps(saved | {"hash": hash_value(saved["state"])}))
    resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 2
    assert resumed.metrics["computed_tokens"] == unbroken.metrics["computed_tokens"]
    assert weights(resumed.path) == expected


def test_a_step_computes_the_tools_that_all_its_rows_list_once(project):
    names = ("take_off", "land", "hover", "turn", "film", "return_home")
    tools = [
        {"type": "function", "function": {"name": name, "description": f"Makes it {name}."}} for name in names
    ]
    turns = [
        [{"role": "user", "content": f"Up {n}"}, {"role": "assistant", "content": "Yes"}] for n in range(16)
    ]
    project.write("data/rows.jsonl", [{"messages": messages, "tools": tools} for messages in turns])
    base = tiny.save(project.path / "base", max_position_embeddings=2048)
    examples = project.recipe(model={"name": str(base)}).examples()
    rows = [Segment(np.array(row["input_ids"]), np.array(row["loss_mask"], bool)) for row in examples]
    batches = Network(tiny.model("llama"), "fp32", 256, None).micro_batches(rows)
    prefixes = {tuple(row.ids[: end + 1]) for row in rows for end in range(len(row.ids))}
    assert len(rows) == 16
    assert batches.computed_tokens == len(prefixes) < sum(len(row.ids) for row in rows) / 8
