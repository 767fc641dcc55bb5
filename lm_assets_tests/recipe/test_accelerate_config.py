"""`accelerate: FILE` in lm_assets.yaml, with files that accelerate itself writes."""

import subprocess
import sys

import pytest
from accelerate.commands.config import cluster
from accelerate.commands.config.config_args import ClusterConfig
from accelerate.commands.config.default import write_basic_config

from lm_assets.errors import UserError
from lm_assets_tests.project import Project

GPUS = {"Which type of machine": 4, "How many GPU": "2", "Do you wish to use mixed": 2}
FSDP = GPUS | {"FullyShardedDataParallel": "yes", "layer class names": "LlamaDecoderLayer"}


@pytest.fixture
def project(project):
    project.write("lm_assets.yaml", "accelerate: accelerate.yaml")
    return with_train(project)


def with_train(project, **train):
    """As `Project.recipe`, but with no precision of its own."""
    path = project.recipe(train=train, adapter=None).path / "recipes/default.yaml"
    if "precision" not in train:
        path.write_text(path.read_text().replace(', "precision": "fp32"', ""))
    return project


def answer(project, monkeypatch, answers):
    """Goes through the questions of `accelerate config`, and takes the default where there is no answer."""

    def given(question, default):
        return next((value for part, value in answers.items() if part in question), default)

    class Menu:
        def __init__(self, question, _):
            self.run = lambda default_choice: given(question, default_choice)

    monkeypatch.setattr("builtins.input", lambda question: given(question, ""))
    monkeypatch.setattr("accelerate.commands.config.config_utils.BulletMenu", Menu)
    cluster.get_cluster_input().to_yaml_file(project.path / "accelerate.yaml")


def write(project, **settings):
    usual = {"distributed_type": "FSDP", "mixed_precision": "bf16", "num_processes": 2}
    config = ClusterConfig("LOCAL_MACHINE", use_cpu=False, **usual | {"debug": False} | settings)
    config.to_yaml_file(project.path / "accelerate.yaml")


def in_effect(project):
    resolved = project.graph().resolved
    train = resolved.recipe.train
    return train.processes, resolved.precision, train.sharding, train.gradient_checkpointing


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ({}, (1, "fp32", "none", False)),
        ({"Which type of machine": 1, "How many processes": "3"}, (3, "fp32", "none", False)),
        (GPUS | {"Do you wish to use mixed": 1}, (2, "fp16", "none", False)),
        (FSDP, (2, "bf16", "fsdp", False)),
        (FSDP | {"FSDP version": 0, "activation checkpointing": "yes"}, (2, "bf16", "fsdp", True)),
        (FSDP | {"FSDP version": 0, "sharding strategy": 2}, (2, "bf16", "none", False)),
        (FSDP | {"use the parallelism": "yes", "FSDP shard size": "2"}, (2, "bf16", "fsdp", False)),
    ],
    ids=["defaults", "cpus", "gpus", "fsdp2", "fsdp1", "no_shard", "parallelism"],
)
def test_the_answers_to_accelerate_config_take_effect(project, monkeypatch, answers, expected):
    answer(project, monkeypatch, answers)
    assert in_effect(project) == expected


def test_the_default_file_gives_the_fingerprint_of_its_precision_without_importing_torch(project, tmp_path):
    write_basic_config("bf16", str(project.path / "accelerate.yaml"))
    plain = Project(tmp_path / "plain", project.model)
    ours, bf16, fp32 = (
        each().graph().node("trained_model").settings
        for each in (lambda: project, *(lambda p=p: with_train(plain, precision=p) for p in ("bf16", "fp32")))
    )
    assert ours == bf16 != fp32
    code = (
        "import sys, pathlib; from lm_assets.recipe.loader import load_recipe;"
        "assert load_recipe(pathlib.Path(), 'default').train.precision == 'bf16';"
        "assert not {'torch', 'accelerate'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=project.path, check=True)


def test_a_recipe_wins_key_by_key(project):
    write(project)
    assert in_effect(with_train(project, precision="fp32", processes=4)) == (4, "fp32", "fsdp", False)
    assert in_effect(with_train(project, sharding="none")) == (2, "bf16", "none", False)
    assert in_effect(with_train(project, processes=1)) == (1, "bf16", "none", False)
    with pytest.raises(UserError, match=r"train.processes \(from accelerate.yaml\): is above"):
        with_train(project, batch_size=1).graph()


@pytest.mark.parametrize(
    "settings",
    [
        {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 2}},
        {"mixed_precision": "fp8", "num_machines": 2, "debug": True, "enable_cpu_affinity": True},
        {"gpu_ids": "2,3", "dynamo_config": {"dynamo_backend": "INDUCTOR"}},
        {"fsdp_config": {"fsdp_offload_params": True, "fsdp_reshard_after_forward": False, "fsdp_new": 1}},
        {"fsdp_config": {"fsdp_auto_wrap_policy": "NO_WRAP", "fsdp_sharding_strategy": "HYBRID_SHARD"}},
        {"fsdp_config": {"fsdp_transformer_layer_cls_to_wrap": "LlamaMLP"}},
        {"parallelism_config": {"parallelism_config_tp_size": 2}},
        {"num_processes": "two"},
        {"fsdp_config": ["fsdp_version"]},
    ],
    ids=lambda settings: "+".join(settings),
)
def test_every_other_setting_that_would_have_an_effect_is_refused_by_name(project, settings):
    write(project, **settings)
    nested = ("fsdp_config", "parallelism_config")
    expected = {
        name
        for key, value in settings.items()
        for name in ([f"{key}.{k}" for k in value] if key in nested and isinstance(value, dict) else [key])
    }
    with pytest.raises(UserError) as refusal:
        project.graph()
    assert {line.split(": ")[1] for line in str(refusal.value).splitlines()} == expected


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        (None, "cannot be read"),
        ("[1, 2]", "has no `distributed_type`"),
        ("a: [", "not valid YAML"),
        ("{distributed_type: NO, num_proceses: 1}", "did you mean `num_processes`"),
        ("{distributed_type: NO, num_processes: 2}", "num_processes: is above 1"),
    ],
)
def test_a_missing_or_wrong_file_is_named(project, text, fault):
    if text:
        project.write("accelerate.yaml", text)
    assert fault in (said := project.command("plan", status=1)) and "accelerate.yaml" in said


def test_a_file_for_the_cpu_is_refused_where_jobs_would_take_a_gpu(project, monkeypatch):
    write_basic_config("no", str(project.path / "accelerate.yaml"))
    monkeypatch.setattr("lm_assets.backends.choice.may_have_gpu", lambda: True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    with pytest.raises(UserError, match=r"accelerate.yaml: use_cpu: .*CUDA_VISIBLE_DEVICES"):
        in_effect(project)


@pytest.mark.slow
def test_a_run_takes_its_processes_precision_and_sharding_from_the_file(project):
    write(project, fsdp_config={"fsdp_version": 2, "fsdp_activation_checkpointing": True})
    metrics = with_train(project, steps=4, learning_rate=1e-3).build().metrics
    assert (metrics["processes"], metrics["precision"]) == (2, "bf16")
    assert max(metrics["parameters_per_process"]) < 0.51 * metrics["trainable_parameters"]
    assert metrics["val_loss"] < metrics["base_val_loss"] and metrics["held_out"]
    assert project.to_build() == {}
