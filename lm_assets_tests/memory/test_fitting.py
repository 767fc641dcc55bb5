"""A run keeps within its memory by itself, and `plan` says beforehand how."""

import json

import pytest
from safetensors.torch import load_file

from lm_assets.errors import UserError
from lm_assets.models.hardware import host_memory
from lm_assets.models.hardware.costs import RUNTIME_BYTES
from lm_assets.models.memory.footprint import TILE_TOKENS
from lm_assets_tests import tiny
from lm_assets_tests.memory.fake_step import LLAMA_8B, ON_ATTENTION, QWEN3_30B, measure
from lm_assets_tests.project import Project, losses
from lm_assets_tests.simulated_gpu import H100, T4, simulated
from lm_assets_tests.training import sharded_memory

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

LLAMA_3B = LLAMA_8B | {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
LLAMA_3B |= {"num_attention_heads": 24, "tie_word_embeddings": True}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64}
IN_4_BITS = {"model": {"quantize": "4bit"}}


@pytest.fixture(autouse=True)
def allocator_untouched(monkeypatch):
    monkeypatch.setattr("lm_assets.worker.tasks.setup.spare_host_memory", lambda: None)


def planned(tmp_path, config, gpu, tokens, **keys):
    """The model's folder holds only its config."""
    project = Project(tmp_path / str(len(list(tmp_path.iterdir()))), "model")
    project.write("model/config.json", json.dumps(config))
    project.recipe(
        **keys | {"data": {"max_length": tokens}, "train": {"precision": "auto"} | keys.get("train", {})}
    )
    return json.loads(project.command("plan", "--gpu", gpu, "--estimate", "--json"))


def test_an_8b_in_4_bits_takes_each_means_in_turn_as_its_rows_grow(tmp_path):
    short, medium, long, longest = (
        planned(tmp_path, LLAMA_8B, "rtx4090", tokens, **IN_4_BITS) for tokens in (1024, 8192, 45_000, 80_000)
    )
    assert [plan["fits"] for plan in (short, medium, long, longest)] == [True] * 4
    assert short["means"] == [] and " of 32 blocks" in medium["means"][0]
    assert long["means"][0] == "recomputing all 32 blocks"
    assert longest["means"][1:] == ["the MLP and norms in tiles", "checkpoints moved to the host"]
    assert longest["host_memory_gb"] == pytest.approx(32 * 80_000 * 4096 * 2 / 1e9)
    assert short["longest_row"] > 80_000 and longest["memory_gb"] <= longest["device_memory_gb"] == 24
    on_h100 = planned(tmp_path, LLAMA_8B, "NVIDIA H100 80GB", 1024, **IN_4_BITS)
    assert on_h100["longest_row"] > 350_000 and on_h100["parts"]["steps"] < short["parts"]["steps"]


def test_fixed_memory_is_not_taken_for_memory_per_token(tmp_path):
    assert planned(tmp_path, LLAMA_3B, "h100", 1024)["micro_batch_tokens"] == 16384


def test_what_does_not_fit_comes_with_changes_that_do(tmp_path):
    refusal = planned(tmp_path, LLAMA_8B, "t4", 2048)["refusal"]
    assert "the device has 16.0 GB" in refusal and "`model.quantize: 4bit`" in refusal
    assert planned(tmp_path, LLAMA_8B, "t4", 2048, **IN_4_BITS)["fits"]
    refusal = planned(tmp_path, LLAMA_8B, "l4", 200_000, **IN_4_BITS)["refusal"]
    cut = int(refusal.partition("`data.max_length: ")[2].partition("`")[0])
    assert [planned(tmp_path, LLAMA_8B, "l4", n, **IN_4_BITS)["fits"] for n in (cut, cut + 64)] == [
        True,
        False,
    ]
    assert (
        "`train.sharding: fsdp` on 64 GPUs"
        in planned(tmp_path, LLAMA_70B, "h100:64", 4096, adapter=None)["refusal"]
    )


@pytest.mark.parametrize(
    ("gpu", "message"), [("h1000", "name one of t4,"), ("h100:0", "the count"), ("", "there is no")]
)
def test_an_unknown_gpu_is_refused(project, gpu, message):
    assert message in project.recipe().command("plan", "--gpu", gpu, status=1)


def test_the_count_of_gpus_serves_a_setting_that_needs_several(project):
    assert "It fits in 80.0 GB" in project.recipe().command(
        "plan", "--gpu", "a100:2", "--set", "train.sharding=fsdp"
    )


@pytest.mark.parametrize(
    ("config", "tokens", "memory_gb", "options", "means"),
    [
        (LLAMA_8B, 16384, 9, {}, 1),
        (LLAMA_8B, 40_000, 10.9, {}, 3),
        (LLAMA_8B, 4096, 80, {"adapter": None, "quantized": False}, 0),
        (QWEN3_30B, 16384, 80, {"adapter": ON_ATTENTION}, 0),
    ],
)
def test_the_rule_bounds_a_step_on_fake_tensors_closely(config, tokens, memory_gb, options, means):
    step = measure(config | {"num_hidden_layers": 3}, tokens, memory_gb, **options)
    assert len(step.means) == means
    assert step.gpu_gb <= step.planned_gb <= min(memory_gb, 1.25 * step.gpu_gb)


@pytest.mark.slow
def test_plan_is_near_a_sharded_70b_on_fake_tensors(tmp_path):
    train = {
        "sharding": "fsdp",
        "processes": 2,
        "batch_size": 64,
        "gradient_checkpointing": True,
        "micro_batch_tokens": 4096,
    }
    plan = planned(tmp_path, LLAMA_70B, "h100:64", 4096, adapter=None, train=train)
    peak = sharded_memory.step_memory(sharded_memory.LLAMA_70B, 64, 4096).peak + RUNTIME_BYTES
    assert plan["memory_gb"] == pytest.approx(peak / 1e9, rel=0.15)


def test_a_run_that_cannot_fit_is_refused_before_its_weights_are_fetched(project):
    with pytest.raises(UserError, match=r"`train\.memory_gb` allows 0\.2 GB"):
        project.recipe(train={"memory_gb": 0.2}).build()
    assert not (project.path / ".lm_assets/results/base_weights").exists()
    built = project.recipe().build()
    assert project.recipe(train={"memory_gb": 0.2}).build().fingerprint == built.fingerprint


def test_a_worker_takes_the_means_that_plan_names_and_reaches_the_same_weights(tmp_path):
    model = tiny.save(tmp_path / "model", num_hidden_layers=4, max_position_embeddings=4096)
    rows = [
        {"prompt": f"Row {n}: " + "two teas, please. " * 300, "completion": "Two teas."} for n in range(2)
    ]
    roomy, tight = (Project(tmp_path / name, model) for name in ("roomy", "tight"))
    keys = {"data": {"validation": 0}, "adapter": {"eva": {"precondition": False}}}
    for project in (roomy, tight):
        project.write("data/a.jsonl", rows)
        project.recipe(**keys, train={"steps": 1, "batch_size": 1, "learning_rate": 1e-3}).build(
            asset="training_set"
        )
    least = json.loads(tight.command("plan", "--estimate", "--json", "--set", "train.memory_gb=0.1"))[
        "memory_gb"
    ]
    tight.recipe(
        **keys, train={"steps": 1, "batch_size": 1, "learning_rate": 1e-3, "memory_gb": least + 3e-4}
    )
    plan, ours, theirs = (
        json.loads(tight.command("plan", "--estimate", "--json")),
        tight.build(),
        roomy.build(),
    )
    assert (
        ours.metrics["memory_savings"]
        == plan["means"]
        == ["recomputing all 4 blocks", "the MLP and norms in tiles"]
    )
    assert any("the MLP and norms in tiles" in line for line in tight.log)
    assert (theirs.metrics["memory_savings"], theirs.fingerprint) == ([], ours.fingerprint)
    weights, expected = (load_file(result.path / "adapter_model.safetensors") for result in (ours, theirs))
    assert all((weights[name] - tensor).norm() <= 0.02 * tensor.norm() for name, tensor in expected.items())


@pytest.mark.parametrize(("card", "name"), [(H100, "h100"), (T4, "t4")])
@pytest.mark.slow
def test_a_simulated_gpu_keeps_its_limit_by_offloading(tmp_path, monkeypatch, card, name):
    monkeypatch.setitem(TILE_TOKENS, "cuda", 128)
    model = tiny.save(tmp_path / "model", num_hidden_layers=6, max_position_embeddings=4096)
    keys = {"data": {"validation": 0}, "adapter": {"init": "default"}}
    train = {"steps": 2, "batch_size": 1, "learning_rate": 1e-3, "precision": "auto"}

    def build(folder, memory_gb):
        project = Project(tmp_path / folder, model)
        project.write("data/a.jsonl", [{"prompt": "two teas, please. " * 150, "completion": "Two teas."}])
        project.recipe(**keys, train=train | {"memory_gb": memory_gb})
        with simulated(card) as gpu:
            return project, project.build(), gpu

    project, roomy, unlimited = build("roomy", None)
    least = json.loads(project.command("plan", "--gpu", name, "--json", "--set", "train.memory_gb=0.1"))[
        "memory_gb"
    ]
    _, tight, gpu = build("tight", least + 2e-4)
    assert tight.metrics["memory_savings"][-1] == "checkpoints moved to the host"
    assert gpu.bytes_to_host - unlimited.bytes_to_host >= 2 * 6 * 64 * 2 * tight.metrics["tokens"] / 2
    assert gpu.memory.peak < 0.6 * unlimited.memory.peak
    assert losses(tight)["train"] == pytest.approx(losses(roomy)["train"], rel=1e-3)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "statistic"),
    [
        ("0::/job/step", "job", "memory.max", "anon"),
        ("4:memory:/job", "memory/job", "memory.limit_in_bytes", "total_rss"),
    ],
)
def test_the_limit_of_a_cgroup_above_the_process_counts(
    tmp_path, monkeypatch, membership, folder, limit, statistic
):
    (tmp_path / "cgroup").write_text(f"1:cpu:/\n{membership}\n")
    for name, value in ((folder, "3000"), (f"{folder}/step", "max")):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / limit).write_text(value + "\n")
        (tmp_path / name / "memory.stat").write_text(f"{statistic} 1000\nfile 1900\n")
    monkeypatch.setattr(host_memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "_CGROUPS", tmp_path)
    assert (host_memory.total_bytes(), host_memory.free_bytes()) == (3000, 2000)
