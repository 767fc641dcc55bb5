"""Several models in one server, and the prompts that it keeps."""

import gc
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets.backends.local import LocalBackend
from lm_assets.serving.chat_model import ChatModel
from lm_assets_tests.project import run_here
from lm_assets_tests.serving.lessons import GREETING, user
from lm_assets_tests.serving.running import point_tag, serving

pytestmark = pytest.mark.filterwarnings("ignore")

PLAIN = {"init": "default", "train_end_of_turn": False}
RECIPES = {
    "plain": {"adapter": PLAIN},
    "eva": {"adapter": {"rank": 4, "train_end_of_turn": False}},
    "rs": {"adapter": PLAIN | {"type": "rslora", "rank": 2}, "data": {"template": "chatml"}},
    "dora": {"adapter": PLAIN | {"type": "dora"}},
}


@pytest.fixture(scope="module")
def adapters(trained):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        for name, sections in RECIPES.items():
            trained.recipe(name, **sections, train={"steps": 3, "batch_size": 2, "learning_rate": 0.02})
            trained.results[name] = trained.build(name)
    return trained


def alone(project, name):
    folder = project.results[name].path
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(project.model), folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(
        [tokenizer.apply_chat_template(user("Greet"), add_generation_prompt=True)["input_ids"]]
    )
    written = model.generate(input_ids=ids, do_sample=False, max_new_tokens=10, pad_token_id=0)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


def test_adapters_share_a_base_and_a_batch_and_each_answers_as_peft_does(adapters):
    expected = {name: alone(adapters, name) for name in RECIPES}
    with serving(adapters, "plain eva rs dora default") as own:
        assert [model.id for model in own.client.models.list()] == [*RECIPES, "default"]
        with own.paused() as passes:
            streams = {name: own.ask(model=name, max_tokens=10, stream=True) for name in RECIPES}
        texts = {name: "".join(c.choices[0].delta.content or "" for c in s) for name, s in streams.items()}
        assert texts == expected and len(set(texts.values())) >= 3 and len(passes) <= 12
        assert {name: own.text(model=name, max_tokens=10) for name in RECIPES} == expected
        assert own.text(model=adapters.results["default"].fingerprint) == GREETING
        plain, eva, rs, dora, _ = (following.model for following in own.server.served.values())
        assert plain.weights is eva.weights is rs.weights is not dora.weights
        assert plain.format is eva.format is not rs.format
    assert ["own copy" in line for line in own.log[:5]] == [False] * 3 + [True] * 2 and "DoRA" in own.log[3]


def test_each_name_follows_its_tag_and_the_old_adapter_is_freed(adapters):
    point_tag(adapters, "plain", "moving")
    with serving(adapters, "moving rs") as own:
        assert own.text(max_tokens=10) == alone(adapters, "plain")
        weights, old = own.model.weights, weakref.ref(own.model.adapter)
        point_tag(adapters, "eva", "moving")
        assert own.text(max_tokens=10) == alone(adapters, "eva") and own.model.weights is weights
        assert own.text(model="rs", max_tokens=10) == alone(adapters, "rs")
        gc.collect()
        assert old() is None


def test_two_tags_that_move_together_load_their_models_one_after_the_other(adapters, monkeypatch):
    def watched(*arguments, **options):
        events.append("begins")
        time.sleep(0.2)
        model = ChatModel(*arguments, **options)
        events.append("ends")
        return model

    events = []
    point_tag(adapters, "plain", "left"), point_tag(adapters, "plain", "right")
    with serving(adapters, "left right") as own, ThreadPoolExecutor(2) as threads:
        monkeypatch.setattr("lm_assets.serving.following.ChatModel", watched)
        point_tag(adapters, "dora", "left"), point_tag(adapters, "dora", "right")
        texts = [*threads.map(lambda tag: own.text(model=tag, max_tokens=10), ("left", "right"))]
    assert texts == [alone(adapters, "dora")] * 2 and events == ["begins", "ends"] * 2


def test_a_later_turn_reports_the_tokens_that_were_kept(trained):
    with serving(trained, "default") as own:
        first = own.ask()
        with own.paused() as passes:
            pass
        second = own.ask([*user("Greet"), first.choices[0].message, *user("2+2?")], max_tokens=1)
        cached = [reply.usage.prompt_tokens_details.cached_tokens for reply in (first, second)]
        assert cached == [0, first.usage.total_tokens - 1]
        assert passes == [second.usage.prompt_tokens - cached[1]]
        again = own.streamed("Greet")
        assert again.usage.prompt_tokens_details.cached_tokens == first.usage.prompt_tokens - 1
        assert again.choices[0].message.content == GREETING
