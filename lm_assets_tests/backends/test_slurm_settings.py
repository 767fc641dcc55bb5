"""The `slurm` settings, which need no cluster."""

import pytest

from lm_assets.backends.slurm import queue, slurm_backend
from lm_assets.backends.slurm.options import job_options
from lm_assets.defs.assets import recipe_assets
from lm_assets.defs.catalogue import Catalogue
from lm_assets.errors import UserError
from lm_assets.recipe.settings import Slurm
from lm_assets_tests.project import path_without


@pytest.mark.slow
@pytest.mark.parametrize(
    "cluster, processes, nodes, each",
    [
        (Slurm(), 8, 1, 8),
        (Slurm(gpus_per_node=4), 8, 2, 4),
        (Slurm(gpus_per_node=4), 6, 2, 3),
        (Slurm(gpus_per_node=4), 9, 3, 3),
        (Slurm(nodes=4), 8, 4, 2),
        (Slurm(nodes=4), 1, 1, 1),
    ],
)
def test_processes_are_spread_evenly(cluster, processes, nodes, each):
    assert job_options(cluster, processes) == [
        f"--gres=gpu:{each}",
        f"--nodes={nodes}",
        f"--ntasks={processes}",
        f"--ntasks-per-node={each}",
    ]


def test_further_options_are_taken_as_people_write_them():
    cluster = Slurm(
        device="cpu", options={"--qos": "high", "mail_type": "END", "exclusive": True, "hold": False}
    )
    assert job_options(cluster, 1)[:-3] == ["--qos=high", "--mail-type=END", "--exclusive"]


@pytest.mark.parametrize(
    "settings, message",
    [
        ("slurm: {partion: gpu}", "did you mean `slurm.partition`"),
        ("slurm: {time: 4h}", "slurm.time: write minutes"),
        ("slurm: {time: 4}", "slurm.time: leaves no time to work"),
        ("slurm: {time: 04:00}", "slurm.time: leaves no time to work"),
        ('slurm: {account: "a\\n#SBATCH --hold"}', "slurm.account: write it on one line"),
        ("slurm: {options: {ntasks: 2}}", "slurm.options.ntasks: lm_assets decides"),
        ("slurm: {data: {options: {mem: 2G}}}", "write it as `slurm.data.memory`"),
        ("slurm: {options: {-p: gpu}}", "no long option of sbatch"),
        ("slurm: {setup: '#SBATCH --qos=high'}", "move it to `slurm.options`"),
        ("slurm: {device: cpu, gpu_type: a100}", "there are no GPUs"),
        ("slurm: {nodes: 3}", "4 processes do not spread evenly over 3 nodes"),
        ("slurm: {nodes: 1, gpus_per_node: 2}", "over 1 nodes of 2 GPUs"),
        ("{slurm: {}, ray: {address: auto}, store: 'memory://store'}", "keep one"),
        ("slurm: {}", "there is no `sbatch` here"),
    ],
)
def test_what_could_not_take_effect_is_refused(project, monkeypatch, settings, message):
    monkeypatch.setenv("PATH", path_without("sbatch"))
    project.recipe(train={"processes": 4}).write("lm_assets.yaml", settings)
    with pytest.raises(UserError, match=message):
        project.build()


@pytest.mark.parametrize("device, precision", [("gpu", "bf16"), ("cpu", "fp32")])
def test_auto_precision_is_that_of_the_nodes(project, monkeypatch, device, precision):
    monkeypatch.setattr("lm_assets.backends.backend.resolve_precision", lambda *_: "fp16")
    project.recipe(train={"precision": "auto"}).write("lm_assets.yaml", f"slurm: {{device: {device}}}")
    assert project.graph().resolved.precision == precision


def test_job_that_loses_its_node_is_submitted_three_more_times(project, monkeypatch):
    submitted = []
    monkeypatch.setattr(slurm_backend, "submitter", lambda *_: lambda *job: submitted.append(job) or "7")
    monkeypatch.setattr(queue, "slurm", lambda *_: "7|NODE_FAIL|n1|0|None|")
    project.recipe(adapter={"init": "default"}).write("lm_assets.yaml", "slurm: {}")
    with pytest.raises(UserError, match="Slurm job 7 lost a node"):
        project.build()
    assert len(submitted) == 4
    assert project.log.count("Slurm job 7 lost a node. Submitting it again.") == 3


def test_jobs_do_not_wait_for_the_gpu_pool(project):
    def pools():
        assets = recipe_assets(Catalogue.load(project.path, "default"))
        ops = [op for asset in assets for op in asset.node_def.iterate_op_defs()]
        return {op.pool for op in ops if "lm_assets/gpu" in op.tags}

    project.recipe()
    assert pools() == {"gpu"}
    project.write("lm_assets.yaml", "slurm: {}")
    assert pools() == {None}
