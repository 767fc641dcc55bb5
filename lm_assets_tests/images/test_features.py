"""Each image is encoded once, and a run on images is followed, kept and resumed as any other."""

import json
import shutil

import pytest

from lm_assets.assets.kinds import open_graph
from lm_assets.models.vision.tower import Tower
from lm_assets.store.store import Store
from lm_assets_tests import services
from lm_assets_tests.images import vlms
from lm_assets_tests.project import ORDERS, Project, code_blocks, losses
from lm_assets_tests.storage import bucket
from lm_assets_tests.training.test_loop import stop_at

FEATURES = "image_features[data/metadata.csv]"
PLAIN = {"adapter": {"init": "default"}, "train": {"steps": 2}}


@pytest.fixture
def encoded(monkeypatch):
    """Counts the images that the tower has encoded since it was last called."""
    calls, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda self, image: calls.append(1) or encode(self, image))
    return lambda: (len(calls), calls.clear())[0]


def weights(result):
    return (result.path / "adapter_model.safetensors").read_bytes()


def test_a_second_recipe_encodes_no_image_and_an_edited_picture_is_encoded_alone(
    project, in_process, encoded, monkeypatch
):
    monkeypatch.setattr("lm_assets.data.images.packs._PACK_ENTRIES", 2)
    vlms.labelled(project).recipe(**PLAIN, output={"labels": True}).examples()
    assert "6 images have 120 tokens" in project.to_build()[FEATURES]
    estimate = json.loads(project.command("plan", "--estimate", "--json"))
    assert (estimate["image_tokens"], estimate["image_features_gb"]) == (8 * 20, 120 * 32 * 4 / 1e9)
    first = project.build()
    assert encoded() == 6 and "image_features" in project.graph().layout
    project.recipe("other", **PLAIN, data={"limit": 4}).build("other")
    assert encoded() == 0

    project.write("data/3.png", vlms.encoded(vlms.picture(33)))
    assert project.to_build()["raw_corpus[data/metadata.csv]"] == "an image that it names changed"
    (traced,) = json.loads(project.command("trace", "default", "--json"))
    assert [(f["now"], f["changed_images"]) for f in traced["files"]] == [("edited", ["data/3.png"])]
    assert len(json.loads(project.command("trace", "data/3.png", "--json"))) == 2
    assert weights(project.build()) != weights(first)
    assert encoded() == 1

    project.build("other", "training_set")
    project.command("gc", "--delete")
    kept = sorted(
        project.path.glob(".lm_assets/results/image_features/*"), key=lambda path: path.stat().st_mtime
    )
    assert len(kept) == 1
    next(kept[-1].glob("*.zip")).write_bytes(b"damaged")
    assert "image_features" in project.command("verify", status=1)


def test_another_resolution_gives_other_tokens_and_goes_with_the_model(project, in_process):
    result = vlms.labelled(project).recipe(**PLAIN, images={"resolution": 48}).build()
    processor = vlms.AutoProcessor.from_pretrained(project.build(asset="merged_model").path, backend="pil")
    question = [{"role": "user", "content": [{"type": "image", "image": vlms.picture(0)}]}]
    (ids,) = processor.apply_chat_template(question, add_generation_prompt=True, tokenize=True)
    assert ids.count(processor.image_token_id) == 28 and project.examples()[0]["input_ids"][: len(ids)] == ids
    assert json.loads((result.path / "preprocessor_config.json").read_text())["size"] == {"longest_edge": 48}


def test_text_alone_gives_a_vision_language_model_no_new_asset(project):
    project.write("data/orders.jsonl", ORDERS[:5])
    assert "image_features" not in project.recipe().graph().layout
    assert not any("image" in name for name in project.to_build())
    assert not project.graph().resolved.tokenizer.setup.for_images


@pytest.mark.parametrize("images", [{}, pytest.param({"train": "tower"}, marks=pytest.mark.slow)])
def test_a_stopped_run_ends_bit_identical_from_the_store_alone(
    tmp_path, idefics, in_process, monkeypatch, full_disk, images
):
    recipe = {"train": {"steps": 4, "checkpoint_every": 2, "learning_rate": "auto"}, "images": images}
    recipe |= {"data": {"validation": 2}, "adapter": {"dropout": 0.1, "rank": 2}}
    stopped, unbroken = (vlms.labelled(Project(tmp_path / name, idefics)).recipe(**recipe) for name in "ab")
    stop_at(monkeypatch, 2)
    with pytest.raises(KeyboardInterrupt):
        stopped.build()
    run = open_graph(Store(stopped.path), "default").node("lora_adapter").fingerprint
    for folder in ("data", "recipes"):
        shutil.rmtree(stopped.path / folder)
    stopped.command("gc", "--delete")
    assert bool(list(stopped.path.glob(".lm_assets/results/image_features/*"))) == (not images)
    stopped.command("resume", run)
    full_disk()  # So the unbroken run also shows that stored features change no bit.
    expected, resumed = unbroken.build(), Store(stopped.path).find("lora_adapter", run)
    assert resumed.metrics["resumed_from_step"] == 2
    assert weights(resumed) == weights(expected) and losses(resumed) == losses(expected)


@pytest.mark.slow
def test_dagster_builds_the_features_by_file_and_two_processes_share_a_sharded_model(project):
    vlms.labelled(project).write("data/text.jsonl", ORDERS[:2])
    held_out = {"validation": 4}  # So that the run's summary has a prompt with a picture.
    project.recipe(data=held_out, **PLAIN).recipe(
        "two",
        data=held_out,
        adapter=PLAIN["adapter"],
        train={"steps": 2, "processes": 2, "sharding": "fsdp"},
        images={"train": "projector"},
    )
    assert FEATURES in project.materialize().stdout
    project.materialize(
        "raw_corpus,packed_shards,image_features,training_set,lora_adapter",
        "--partition",
        "data/metadata.csv",
    )
    one = json.loads((project.path / "outputs/default/lora_adapter/losses.json").read_text())["train"]
    assert losses(project.build("two"))["train"][0] == pytest.approx(one[0], rel=1e-5)


@pytest.mark.slow
def test_pictures_and_store_in_a_bucket_train_and_score_on_ray_as_they_do_here(
    project, tmp_path, monkeypatch, in_process
):
    local = vlms.labelled(Project(tmp_path / "local", project.model))
    expected = local.recipe(**PLAIN, data={"validation": 2}).build()
    project.recipe(data={"sources": ["s3://models/data/metadata.csv"], "validation": 2}, **PLAIN)
    one_node = "\n".join(code_blocks("clusters.md", "sh", "Object storage and Ray")[0].splitlines()[:2])
    with bucket(tmp_path / "s3") as server:
        for file in (local.path / "data").iterdir():
            server.files.pipe(f"models/data/{file.name}", file.read_bytes())
        (port,) = services.free_ports(1)
        ray = {"address": f"{services.RAY_NODES[0]}:{port}", "device": "cpu", "cpus": 1}
        project.write("lm_assets.yaml", json.dumps({"store": "s3://models/store", "ray": ray}))
        with services.ray_nodes(tmp_path, one_node, port) as (_, sockets):
            for name, value in (services.RAY_ON_LOOPBACK | {"RAY_TMPDIR": sockets}).items():
                monkeypatch.setenv(name, value)
            done = project.run("lm-assets", "build", "evaluation")
    assert "6 encoded" in done.stdout + done.stderr
    built = json.loads((project.path / "outputs/default/lora_adapter/losses.json").read_text())
    assert built["train"] == pytest.approx(losses(expected)["train"], rel=1e-5)
    (scored,) = project.manifest("evaluation")["metrics"]["results"].values()
    assert scored["scores"]["loss"]["trained"]["value"] == pytest.approx(
        expected.metrics["val_loss"], rel=1e-5
    )
