import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from lm_assets.errors import UserError
from lm_assets.models.eva import components, moments
from lm_assets.models.eva.allocation import allocate, read_spectra
from lm_assets.models.eva.moments import Moments
from lm_assets.models.eva.svd_pass import within_budget
from lm_assets.recipe.schema import Adapter, Eva
from lm_assets_tests.project import ORDERS

pytestmark = pytest.mark.usefixtures("in_process")

Q, K, DOWN = (f"model.layers.1.{name}" for name in ("self_attn.q_proj", "self_attn.k_proj", "mlp.down_proj"))
BARELY = {"steps": 1, "learning_rate": 1e-12}
PLAIN = {"precondition": False}
"""EVA as published, in which A starts as the components themselves."""


def activations(project, layer, only_targets=False):
    model, rows = AutoModelForCausalLM.from_pretrained(project.model), []
    model.get_submodule(layer).register_forward_pre_hook(lambda _, args: rows.append(args[0][0].detach()))
    for example in project.examples():
        model(torch.tensor([example["input_ids"]]))
        rows[-1] = rows[-1][torch.tensor(example["loss_mask"]).bool()] if only_targets else rows[-1]
    return torch.cat(rows).double()


def factor(result, layer, which="A"):
    return load_file(result.path / "adapter_model.safetensors")[
        f"base_model.model.{layer}.lora_{which}.weight"
    ]


def adapter_config(result):
    return json.loads((result.path / "adapter_config.json").read_text())


@pytest.mark.parametrize("label_mask", [False, True])
@pytest.mark.parametrize("exact_width", [2048, 0], ids=["eigh", "iteration"])
def test_components_span_the_subspace_of_an_exact_svd(project, monkeypatch, label_mask, exact_width):
    monkeypatch.setattr(moments, "_EXACT_WIDTH", exact_width)
    project.write("data/a.jsonl", ORDERS[:60])
    result = project.recipe(adapter={"eva": {"label_mask": label_mask}}).build(asset="svd_checkpoint")
    spectra = {entry["layers"][0]: entry for entry in read_spectra(result.path)}
    for layer in (Q, DOWN):
        rows = activations(project, layer, label_mask)
        _, values, exact = torch.linalg.svd(rows - rows.mean(0), full_matrices=False)
        ours = load_file(result.path / "components.safetensors")[layer][:16].double()
        assert spectra[layer]["tokens"] == len(rows)
        assert torch.linalg.svdvals(ours @ exact[:16].T).min() > 0.9999
        assert spectra[layer]["singular_values"][:16] == pytest.approx(values[:16].tolist(), rel=1e-3)
        assert spectra[layer]["total_variance"] == pytest.approx(float(rows.var(0).sum()), rel=1e-4)
    assert spectra[Q]["layers"] == [Q, K, Q.replace("q_", "v_")]


def test_iteration_finds_the_leading_components_of_a_wide_layer_with_a_large_mean():
    torch.manual_seed(0)
    rows = torch.randn(1500, 2100) * torch.arange(1, 2101) ** -0.7 + 100
    statistics = moments.Moments(2100, torch.device("cpu"))
    for part in rows.split(500):
        statistics.add(part)
    exact = torch.linalg.svd((rows - rows.mean(0)).double(), full_matrices=False).Vh[:32]
    assert torch.linalg.svdvals(statistics.principal(32)[1].double() @ exact.T).min() > 0.999


def test_bf16_rows_give_the_exact_components_beside_a_few_huge_tokens():
    torch.manual_seed(0)
    rows = torch.randn(3000, 400) * torch.arange(1, 401) ** -0.7 + 3
    rows[::200, 100:104] = torch.tensor([900.0, -600, 300, 150])
    rows, statistics = rows.bfloat16(), moments.Moments(400, torch.device("cpu"))
    for part in rows.split(700):
        statistics.add(part)
    exact = torch.linalg.svd(rows.double() - rows.double().mean(0), full_matrices=False).Vh[:8]
    assert torch.linalg.svdvals(statistics.principal(8)[1].double() @ exact.T).min() > 0.999


def test_batches_smaller_than_the_rank_still_count_and_too_little_data_is_named(project):
    project.write("data/a.jsonl", [{"text": "latte mocha"}] * 2)
    project.recipe(data={"packing": "windows"}, adapter={"rank": 16, "eva": {"rho": 2, "batch_size": 1}})
    with pytest.raises(UserError, match="at least 32 tokens"):
        project.build()
    project.write("data/a.jsonl", [{"text": f"latte {number}"} for number in range(20)])
    assert project.build(asset="svd_checkpoint").metrics["batches"] == 20
    assert project.build().metrics["steps"] == 8


def test_pass_stops_at_its_token_budget_or_on_convergence(project):
    budgeted = project.recipe(adapter={"eva": {"tokens": 1000}}).build(asset="svd_checkpoint").metrics
    whole = project.recipe(adapter={"eva": {"tokens": 10**6}}).build(asset="svd_checkpoint").metrics
    eva = {"tokens": 10**6, "convergence": 0.9, "min_batches": 3}
    converged = project.recipe(adapter={"eva": eva}).build(asset="svd_checkpoint")
    assert budgeted["batches"] == 2
    assert whole["batches"] == 24
    assert converged.metrics["batches"] < 24
    assert converged.metrics["converged"] == 8
    assert all(entry["batches"] > 3 and entry["cosine"] >= 0.9 for entry in read_spectra(converged.path))


@pytest.mark.parametrize(
    ("metric", "expected"), [("raw", (3, 1)), ("ratio", (1, 3)), ("sum", (2, 2)), ("max", (1, 3))]
)
def test_ranks_follow_the_metric(metric, expected):
    variances = {"a": ([100, 40, 30, 1], 1000), "b": ([35, 16, 15, 0.1], 70)}
    spectra = [
        {
            "layers": [name],
            "tokens": 101,
            "total_variance": total,
            "singular_values": [(100 * v) ** 0.5 for v in own],
        }
        for name, (own, total) in variances.items()
    ]
    assert tuple(allocate(spectra, Adapter(rank=2, eva=Eva(metric=metric))).values()) == expected


def test_rank_rho_and_metric_reuse_the_pass_while_it_holds_enough(project):
    ranks = project.recipe(adapter={"rank": 4}).build().metrics["ranks"]
    assert sum(ranks.values()) == 14 * 4
    assert len(set(ranks.values())) > 1
    assert max(ranks.values()) <= 8
    uniform = (
        project.recipe(adapter={"rank": 32, "eva": {"rho": 1, "metric": "max"}}).build().metrics["ranks"]
    )
    assert project.built == ["lora_adapter"]
    assert set(uniform.values()) == {32}
    assert "svd_checkpoint" in project.recipe(adapter={"rank": 128}).to_build()


def test_memory_budget_changes_nothing_but_the_number_of_passes(project):
    whole = project.recipe().build(asset="svd_checkpoint")
    expected = load_file(whole.path / "components.safetensors")
    (whole.path / "manifest.json").unlink()
    grouped = project.recipe(adapter={"eva": {"memory_gb": 7e-5}}).build(asset="svd_checkpoint")
    assert grouped.metrics["passes"] == 4
    assert grouped.metrics["statistics_gb"] <= 7e-5
    torch.testing.assert_close(load_file(grouped.path / "components.safetensors"), expected)


def test_statistics_fit_the_default_budget_at_7b_widths():
    sizes = {
        f"{layer}.{i}": 4 * width**2 for layer in range(32) for i, width in enumerate([4096] * 3 + [11008])
    }
    rounds = within_budget(sizes, Eva().memory_gb)
    assert [name for names in rounds for name in names] == list(sizes)
    assert max(sum(sizes[name] for name in names) for names in rounds) <= 4e9
    assert len(rounds) == 6


@pytest.mark.parametrize("option", ["whiten", "scale_by_singular_values"])
def test_shaping_does_not_compound_over_layers_that_share_an_input(project, option):
    result = project.recipe().build(asset="svd_checkpoint")
    values = torch.tensor(
        next(e for e in read_spectra(result.path) if Q in e["layers"])["singular_values"][:4]
    )
    rows = components.from_pass(result.path, Adapter(rank=4, eva=Eva(rho=1, **{option: True})))
    for layer in (Q, K):
        torch.testing.assert_close(
            rows[layer].norm(dim=1), values**-0.5 if option == "whiten" else values / values[0]
        )


def test_eva_copies_components_and_leaves_the_output_unchanged(project):
    result = project.recipe(adapter={"rank": 4, "eva": PLAIN | {"redistribute": False}}, train=BARELY).build()
    stored = load_file(project.path / "outputs/default/svd_checkpoint/components.safetensors")
    torch.testing.assert_close(factor(result, K), stored[Q][:4])
    assert set(result.metrics["ranks"].values()) == {4}
    assert result.metrics["val_loss"] == pytest.approx(result.metrics["base_val_loss"], abs=1e-6)

    partial = project.recipe(
        adapter={"rank": 4, "eva": PLAIN | {"rho": 1, "init_components": 2}}, train=BARELY
    ).build()
    torch.testing.assert_close(factor(partial, K)[:2], stored[Q][:2])
    assert not torch.allclose(factor(partial, K)[2:], stored[Q][2:4], atol=0.01)


def test_redistribution_alone_keeps_the_chosen_initialisation(project):
    eva = project.recipe(adapter={"rank": 4}, train=BARELY).build()
    alone = project.recipe(
        adapter={"rank": 4, "init": "gaussian", "eva": {"redistribute": True}}, train=BARELY
    ).build()
    assert alone.metrics["ranks"] == eva.metrics["ranks"]
    assert not torch.allclose(factor(alone, Q), factor(eva, Q), atol=0.01)


@pytest.mark.parametrize("scaling", ["proportional", "constant"])
def test_alpha_scalings(project, scaling):
    result = project.recipe(
        adapter={"rank": 4, "alpha": 8, "eva": {"alpha_scaling": scaling}}, train=BARELY
    ).build()
    config = adapter_config(result)
    for layer, rank in result.metrics["ranks"].items():
        if rank:
            assert config["alpha_pattern"].get(layer, config["lora_alpha"]) == (
                8 if scaling == "constant" else 2 * rank
            )


def test_svd_file_is_exported_and_imported_and_may_lack_layers(project):
    first = project.recipe(adapter={"rank": 4, "eva": PLAIN}).build()
    exported = torch.load(first.path / "eva_svd.bin", weights_only=True)
    assert {name: len(rows) for name, rows in exported.items()} == {
        n: r for n, r in first.metrics["ranks"].items() if r
    }
    assert exported[DOWN].shape[1] == 128
    assert exported[DOWN].dtype == torch.float32

    torch.save(exported, project.path / "a_svd.bin")
    again = project.recipe(adapter={"rank": 4, "eva": {"file": "a_svd.bin"}}).build()
    torch.testing.assert_close(factor(again, DOWN, "B"), factor(first, DOWN, "B"))

    torch.save({Q: exported[Q], DOWN: exported[DOWN]}, project.path / "a_svd.bin")
    assert set(adapter_config(project.build())["target_modules"]) == {Q, DOWN}
    torch.save({Q: torch.zeros(2, 7)}, project.path / "a_svd.bin")
    with pytest.raises(UserError, match="does not fit this model"):
        project.build()


def test_targets_leave_out_the_head_and_what_is_ignored(project):
    targets = adapter_config(
        project.recipe(adapter={"ignore": ["mlp.down_proj"], "eva": {"rho": 1}}).build()
    )["target_modules"]
    assert {name.rpartition(".")[2] for name in targets} == {
        "q_proj",
        "k_proj",
        "v_proj",
        "o_proj",
        "gate_proj",
        "up_proj",
    }
    assert "svd_checkpoint" in project.recipe(adapter={"targets": ["q_proj"]}).to_build()


@pytest.mark.parametrize("width", [192, 500])
def test_gram_matrix_made_in_bands_is_the_whole_one(width):
    rows, moments = torch.randn(40, width, generator=torch.Generator().manual_seed(0)), Moments(width, "cpu")
    moments.add(rows)
    values, components, _ = moments.principal(39)
    scatter, centred = components.T * values.square() @ components, rows - rows.mean(0)
    torch.testing.assert_close(scatter, centred.T @ centred, atol=1e-3, rtol=0)
