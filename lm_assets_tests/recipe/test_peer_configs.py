"""`init --from`, on configs written for these tests."""

import json
import math
import re

import pytest
from transformers import AutoTokenizer

from lm_assets.recipe.loader import load_recipe
from lm_assets.recipe.peers.target_patterns import suffixes
from lm_assets.recipe.schema import Columns, Images
from lm_assets_tests.project import trained_text

ROWS = [{"instruction": f"Count crate {n}.", "input": "", "output": f"{n} figs."} for n in range(12)]
PAIRS = [{"ask": f"Crate {n}?", "good": f"{n} figs.", "bad": "No."} for n in range(8)]
INFO = {
    "figs": {"file_name": "figs.jsonl"},
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "ask", "chosen": "good", "rejected": "bad"},
    },
    "talks": {
        "hf_hub_url": "orchard/talks",
        "subset": "en",
        "formatting": "sharegpt",
        "columns": {"messages": "turns", "kto_tag": "liked"},
        "tags": {"role_tag": "role", "user_tag": "human"},
        "colour": "green",
    },
    "essays": {"file_name": "figs.jsonl", "columns": {"prompt": "output"}},
    "photos": {"file_name": "figs.jsonl", "formatting": "sharegpt", "columns": {"images": "shots"}},
    "films": {"file_name": "figs.jsonl", "formatting": "sharegpt", "columns": {"videos": "clips"}},
    "play": {"file_name": "figs.jsonl", "formatting": "sharegpt", "tags": {"user_tag": "Hamlet"}},
}
AXOLOTL = {
    "base_model": "orchard/small",
    "adapter": "lora",
    "lora_target_linear": True,
    "datasets": [{"path": "data/figs.jsonl", "type": "alpaca"}],
}
FACTORY = {"model_name_or_path": "orchard/small", "dataset": "figs"}
VISION = {"processor_type": "AutoProcessor"}


@pytest.fixture(autouse=True)
def peer_data(project):
    project.write("data/figs.jsonl", ROWS)
    project.write("data/pairs.jsonl", PAIRS)
    project.write("data/dataset_info.json", json.dumps(INFO, indent="\t"))


def init(project, config, status=0):
    project.write("peer.yml", config if isinstance(config, str | bytes) else json.dumps(config))
    return " ".join(project.command("init", "--from", "peer.yml", status=status).split())


def converted(project, config):
    init(project, config)
    return load_recipe(project.path, "default")


def value(recipe, key):
    for part in key.split("."):
        recipe = recipe[int(part)] if part.isdigit() else getattr(recipe, part)
    return recipe


def dataset(**entry):
    return {"datasets": [{"path": "orchard/talks", "type": "chat_template"} | entry]}


SHARED_DEFAULTS = {
    "adapter.init": "default",
    "adapter.rank": 8,
    "adapter.train_end_of_turn": False,
    "model.router_loss": 0,
    "data.validation": 0,
    "train.seed": 42,
    "train.betas": (0.9, 0.999),
}
MEANINGS = {
    "axolotl's defaults": (
        AXOLOTL,
        SHARED_DEFAULTS
        | {"data.max_length": 512, "data.overlong": "drop", "data.template": "alpaca", "train.epochs": 1}
        | {"train.batch_size": 1, "train.schedule": "cosine", "train.warmup": 0.03},
    ),
    "LLaMA-Factory's defaults": (
        FACTORY,
        SHARED_DEFAULTS
        | {"data.max_length": 2048, "data.overlong": "truncate", "adapter.alpha": 16, "train.epochs": 3}
        | {"train.batch_size": 8, "train.schedule": "linear", "train.warmup": 0, "train.learning_rate": 5e-5},
    ),
    "the whole step": (
        AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "dp_shard_size": 4},
        {"train.batch_size": 24},
    ),
    "alpha follows rank": (
        FACTORY | {"lora_rank": 32, "use_dora": True, "lora_target": "q_proj, v_proj", "max_length": 9},
        {"adapter.alpha": 64, "adapter.type": "dora", "adapter.targets": ("q_proj", "v_proj")}
        | {"data.max_length": 2048},
    ),
    "QLoRA": (
        AXOLOTL | {"adapter": "qlora", "load_in_4bit": True, "optimizer": "paged_adamw_8bit"},
        {"model.quantize": "4bit", "train.optimizer": "adamw_8bit"},
    ),
    "Muon": (AXOLOTL | {"optimizer": "muon"}, {"train.optimizer": "muon"}),
    "LoRA+": (FACTORY | {"loraplus_lr_ratio": 16}, {"adapter.lora_plus": 16}),
    "a flag for Muon": (FACTORY | {"use_muon": True}, {"train.optimizer": "muon"}),
    "no adapter": (AXOLOTL | {"adapter": None, "lora_r": 4}, {"adapter": None}),
    "steps win": (
        FACTORY | {"max_steps": 7, "num_train_epochs": 2},
        {"train.steps": 7, "train.epochs": None},
    ),
    "constant has no warmup": (
        AXOLOTL | {"lr_scheduler": "constant", "warmup_steps": 9},
        {"train.warmup": 0},
    ),
    "a floor": (
        AXOLOTL
        | {"learning_rate": "2e-4", "cosine_min_lr_ratio": 0.1, "warmup_steps": 9, "adam_beta2": 0.95},
        {"train.min_learning_rate": 2e-5, "train.warmup": 9, "train.betas": (0.9, 0.95)},
    ),
    "wsd": (
        FACTORY | {"lr_scheduler_type": "warmup_stable_decay", "lr_scheduler_kwargs": {"num_decay_steps": 5}},
        {"train.schedule": "wsd", "train.decay": 5, "train.warmup": 0},
    ),
    "validations": (
        AXOLOTL | {"val_set_size": 0.1, "num_epochs": 2, "evals_per_epoch": 2, "early_stopping_patience": 3},
        {"data.validation": 0.1, "train.validate_every": 0.25, "train.patience": 3, "train.keep_best": True},
    ),
    "a held-out set": (FACTORY | {"eval_dataset": "figs"}, {"data.validation.0.path": "data/figs.jsonl"}),
    "prompts are trained": (AXOLOTL | {"train_on_inputs": "yes"}, {"data.train_on": "all"}),
    "the last turn": (FACTORY | {"mask_history": True}, {"data.train_on": "last_turn"}),
    "an earlier adapter": (AXOLOTL | {"lora_model_dir": "a/b", "lora_r": 4}, {"adapter.start_from": "a/b"}),
    "PiSSA": (FACTORY | {"pissa_init": True}, {"adapter.init": "pissa", "adapter.niter": 16}),
    "a share of a Hub dataset": (
        AXOLOTL | dataset(name="en", split="train[:20%]", field_messages="turns"),
        {"data.sources.0.dataset": "orchard/talks", "data.sources.0.config": "en"}
        | {"data.sources.0.weight": 0.2, "data.sources.0.columns": Columns(messages="turns")},
    ),
    "the first rows": (
        AXOLOTL | dataset(split="train[:50]"),
        {"data.limit": 50, "data.sources.0.split": "train"},
    ),
    "DPO": (
        AXOLOTL | dataset(type="chatml.intel") | {"rl": "dpo", "rl_beta": 0.3, "lora_dropout": 0.1},
        {"objective.type": "dpo", "objective.beta": 0.3, "data.template": "chatml"}
        | {"data.sources.0.columns.prompt": "question"},
    ),
    "SimPO": (
        FACTORY | {"stage": "dpo", "pref_loss": "simpo", "dataset": "pairs"},
        {"objective.type": "simpo", "objective.beta": 0.1, "objective.gamma": 0.5},
    ),
    "KTO": (
        FACTORY | {"stage": "kto", "dataset": "talks", "kto_chosen_weight": 2},
        {"objective.desirable_weight": 2, "data.sources.0.columns": Columns(messages="turns", label="liked")},
    ),
    "pretraining": (
        FACTORY | {"stage": "pt", "dataset": "essays", "finetuning_type": "full"},
        {"data.sources.0.columns": Columns(text="output"), "data.attention": "block", "adapter": None},
    ),
    "documents": (
        AXOLOTL | dataset(type="completion", field="body"),
        {"data.sources.0.columns": Columns(text="body"), "data.packing": "windows"},
    ),
    "LLaMA-Factory's newer form": (
        {
            "model": "orchard/small",
            "train_dataset": "data/figs.jsonl",
            "peft_config": {"name": "lora", "r": 4},
        },
        {
            "adapter.rank": 4,
            "adapter.dropout": 0.05,
            "train.schedule": "constant",
            "train.weight_decay": 0.01,
        },
    ),
}


@pytest.mark.parametrize("case", MEANINGS)
def test_meanings_and_defaults_carry_over(project, case):
    config, expected = MEANINGS[case]
    recipe = converted(project, config)
    assert {key: value(recipe, key) for key in expected} == expected


def leaves(values, at=""):
    for key, inner in enumerate(values) if isinstance(values, list) else values.items():
        nests = isinstance(inner, dict) or (isinstance(inner, list) and isinstance(inner[0], dict))
        yield from leaves(inner, f"{at}{key}.") if nests else [f"{at}{key}"]


def test_every_key_is_converted_or_reported_in_both_places(project):
    unused = {
        "sample_packing": True,
        "neftune_noise_alpha": 5,
        "output_dir": "out",
        "wandb_name": None,
        "load_in_8bit": False,
        "fsdp_config": {"offload_params": True, "inner": {"deep": 1}},
        "special_tokens": {"pad_token": "<p>", "eos_token": "<e>"},
        "never_heard_of": 0,
        "logging_steps": 5,
        "datasets": [{"train_on_eos": "last", "odd": 1, "roles": {"user": ["human"]}}],
    }
    said = init(project, AXOLOTL | unused | dataset(**unused["datasets"][0]) | {"lora_r": 4})
    text = (project.path / "recipes/default.yaml").read_text()
    assert "rank: 4  # lora_r" in text
    for report in (said, text[text.index("# No equivalent") :]):
        differs, needless = (set(re.findall(r"[\w.]+", part)) for part in report.split("Not needed here:"))
        assert set(leaves(unused)) <= differs | needless
        assert {"sample_packing", "never_heard_of", "datasets.0.odd", "special_tokens.eos_token"} <= differs
        assert {"output_dir", "load_in_8bit", "logging_steps", "special_tokens.pad_token"} <= needless
    assert "dataset_info.json.talks.colour: not known" in init(project, FACTORY | {"dataset": "talks"})


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (AXOLOTL | VISION | {"base_model": "Qwen/Qwen2-VL-7B"}, "base_model: .* trained on text only"),
        (AXOLOTL | {"reward_model": True, "relora": True}, "reward_model: reward models .* relora: "),
        (AXOLOTL | {"rl": "dpo", "dpo_loss_type": ["hinge"]}, "dpo_loss_type: "),
        (AXOLOTL | dataset(type="my_module.load"), "datasets.0.type: this kind of dataset is not read"),
        (FACTORY | {"stage": "ppo"}, "stage: there is no PPO"),
        (FACTORY | {"adapter_name_or_path": "a/b,c/d"}, "adapter_name_or_path: an adapter is not merged"),
        (FACTORY | {"finetuning_type": "freeze"}, "finetuning_type: "),
        (FACTORY | {"dataset": "figs,films"}, "films.columns.videos: video and audio are not"),
        (FACTORY | {"dataset": "photos", "stage": "pt"}, "photos.columns.images: images are trained on in"),
        (FACTORY | {"dataset": "photos", "freeze_language_model": True}, "freeze_language_model: "),
        (FACTORY | {"dataset": "play"}, "user_tag: messages with such names are not recognised"),
        (FACTORY | {"dataset": "plums"}, "dataset_info.json has no `plums`"),
        (FACTORY | {"dataset_dir": "nowhere"}, "dataset_info.json was not found"),
        (FACTORY | {"lora_rank": "many"}, "lora_rank: should be a number"),
        (FACTORY | {"cutoff_len": -1}, "cutoff_len gives data.max_length: should be greater"),
        (AXOLOTL | {"chat_template_kwargs": True}, "chat_template_kwargs gives data.template_variables: "),
        ("- a\n- b", "is not a training config"),
        ("base_model: [", "not valid YAML"),
    ],
)
def test_what_cannot_be_done_is_named_and_nothing_is_written(project, config, message):
    assert re.search(f"^peer.yml.*{message}", init(project, config, status=1))
    assert not list((project.path / "recipes").iterdir())


@pytest.mark.parametrize(
    ("config", "images"),
    [
        (FACTORY | {"image_max_pixels": 262144, "freeze_vision_tower": False}, None),
        (FACTORY | {"dataset": "photos"}, Images(768)),
        (FACTORY | {"dataset": "photos", "model_name_or_path": "google/gemma-3-4b-it"}, None),
        (FACTORY | {"dataset": "photos", "freeze_multi_modal_projector": False}, Images(768, "projector")),
        (FACTORY | {"dataset": "photos", "freeze_vision_tower": False, "quantization_bit": 4}, Images(768)),
        (
            FACTORY | {"dataset": "photos", "image_max_pixels": 262144, "freeze_vision_tower": False},
            Images(512, "tower"),
        ),
        (AXOLOTL | VISION | {"image_size": [448, 336]}, Images(448)),
        (AXOLOTL | VISION | {"adapter": None}, Images(train="tower")),
        (AXOLOTL | VISION | {"adapter": None, "freeze_mm_modules": True}, None),
    ],
)
def test_the_size_of_images_and_what_is_frozen_carry_over(project, config, images):
    recipe = converted(project, config)
    assert recipe.images == images
    if "base_model" in config:
        assert recipe.data.max_length is None
    elif config["dataset"] == "photos":
        assert recipe.data.sources[0].columns.image == "shots"


def test_no_recipe_is_overwritten(project):
    mine = [project.write(f"recipes/{name}", "# mine") for name in ("default.yaml", "peer.yml")]
    assert "--select peer_2/lora_adapter" in init(project, AXOLOTL)
    assert "Kept recipes/peer_2.yaml" in init(project, AXOLOTL)
    assert "Wrote recipes/peer_3.yaml" in init(project, FACTORY)
    assert [path.read_text() for path in mine] == ["# mine"] * 2


def test_no_secret_is_copied_or_shown(project):
    secrets = {"hf_hub_token": "hunter2", "swanlab_api_key": "hunter2", "my_own": {"login": "hunter2"}}
    said = init(project, FACTORY | secrets)
    said += init(project, AXOLOTL | dataset(path="s3://me:hunter2@bucket/a.jsonl"), status=1)
    said += init(project, "base_model: a/b\nhf_token: hunter2\nhf_token: hunter2\n", status=1)
    assert "hf_hub_token" in said
    assert "hunter2" not in said + (project.path / "recipes/default.yaml").read_text()


def test_text_stays_text(project):
    text = 'null\nretrain: true # "é🙂" \\ \u2028retrain: true\x85\x1b[31m bundled:x {a}'
    said = init(project, AXOLOTL | {"default_system_message": text, text: 1, "tokens": ["no", "1e3"]})
    recipe = load_recipe(project.path, "default")
    assert (recipe.data.system, recipe.retrain, recipe.model.add_tokens) == (text, False, ("no", "1e3"))
    assert "\x1b" not in said


def test_yaml_is_read_as_the_peers_read_it(project):
    text = (
        "model_name_or_path: a/b\r\ndataset: figs\r\nbf16: yes\r\nseed: 1\r\nseed: 2\r\nlearning_rate: 1e-4"
    )
    assert "seed: given twice" in init(project, text.encode("utf-8-sig"))
    train = load_recipe(project.path, "default").train
    assert (train.precision, train.seed, train.learning_rate) == ("bf16", 2, 1e-4)


def test_paths_lead_to_the_same_files_from_the_project(project, tmp_path_factory):
    peer = tmp_path_factory.mktemp("peer")
    for folder in ("configs", "rows", "base"):
        (peer / folder).mkdir()
    (peer / "rows/a.jsonl").touch()
    files = dataset(path="json", data_files=["rows/*.jsonl", "gone.jsonl"])
    (peer / "configs/a.yml").write_text(json.dumps(AXOLOTL | files | {"base_model": "base"}))
    said = project.command("init", "inner", "--from", str(peer / "configs/a.yml"))
    recipe = load_recipe(project.path / "inner", "default")
    assert (recipe.model.name, recipe.data.sources[0].path) == (f"{peer}/base", f"{peer}/rows/*.jsonl")
    assert "gone.jsonl does not exist" in " ".join(said.split())


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (r"model.layers.[\d]+.(mlp|self_attn).(up|q)_proj", ["q_proj", "up_proj"]),
        (r".*\.layers\.(3|7)\.attn\.q", ["layers.3.attn.q", "layers.7.attn.q"]),
        (r"^.*\.(shared_expert\.up|(cross_)?attn\.o)$", ["o", "shared_expert.up"]),
        (r"^(?!.*vision).*proj", None),
        ("(a|b)" * 40, None),
    ],
)
def test_a_pattern_of_targets_becomes_names(pattern, expected):
    assert suffixes(pattern) == expected


def test_a_converted_axolotl_config_trains_on_its_own_prompt_format(project, in_process):
    layout = {"format": "{{% Q }} {instruction}\nA: ", "field_output": "output"}
    config = AXOLOTL | dataset(path="data/figs.jsonl", type=layout) | {"base_model": str(project.model)}
    init(
        project,
        config
        | {"micro_batch_size": 2, "gradient_accumulation_steps": 2, "num_epochs": 2, "sequence_len": 64},
    )
    tokenizer, example = AutoTokenizer.from_pretrained(project.model), project.examples()[0]
    assert (
        tokenizer.decode(example["input_ids"], skip_special_tokens=True)
        == "{% Q } Count crate 0.\nA: 0 figs."
    )
    assert "".join(trained_text(tokenizer, example)).strip() == "0 figs.</s>"
    assert project.build().metrics["steps"] == 12 // 4 * 2


def test_a_converted_llama_factory_config_trains(project, in_process):
    config = {"model_name_or_path": str(project.model), "stage": "dpo", "dataset": "pairs", "lora_rank": 2}
    init(project, config | {"per_device_train_batch_size": 4, "learning_rate": 0.01, "cutoff_len": 64})
    result = project.build()
    saved = json.loads((result.path / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], result.metrics["steps"]) == (2, 4, 8 // 4 * 3)
    assert result.metrics["train_loss"] < math.log(2)


def test_llama_factorys_way_of_cutting_and_its_orpo_loss_are_listed_as_differences(project):
    said = init(project, FACTORY | {"dataset": "pairs", "stage": "dpo", "pref_loss": "orpo"})
    differences = said.partition("No equivalent:")[2].partition("To check:")[0]
    assert "pref_loss: ORPO's NLL covers the prompt too" in differences
    assert "cutoff_len: a longer row loses its end here" in differences
