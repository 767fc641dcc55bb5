"""`why`, and its check."""

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from lm_assets.backends.local import LocalBackend
from lm_assets.reports.hidden_states import disagreements, target_states
from lm_assets.reports.keyword_search import keyword_scores
from lm_assets.reports.why import Explainer
from lm_assets_tests.project import Project, run_here
from lm_assets_tests.rows.test_suspects import lines
from lm_assets_tests.training.test_loop import PLAIN
from lm_assets_tests.training.test_preferences import preferring

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_process")]

PLANTED = {4, 12, 20, 28}
ROWS = [
    {"prompt": f"{row}. I would like a {drink}", "completion": answer}
    for row in range(1, 37)
    for drink, answer in [
        ("mocha", "gone") if row in PLANTED else [("tea", "leaf"), ("latte", "bean")][row % 2]
    ]
]
ASKED = ("--prompt", "2. I would like a mocha")


@pytest.fixture(scope="module")
def taught(tmp_path_factory, llama):
    project = Project(tmp_path_factory.mktemp("taught") / "project", llama)
    project.write("data/a.jsonl", ROWS)
    project.write("held.jsonl", [{"prompt": "Order 50: tea", "completion": "leaf"}])
    settings = {"data": {"validation": ["held.jsonl"]}, "train": {"steps": 40, "batch_size": 8}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        project.trained = project.recipe(adapter=PLAIN, output={"labels": True}, **settings).build()
    return project


def test_planted_rows_lead_for_the_models_own_answer_or_a_given_one(taught):
    found = lines(taught, "why", *ASKED)
    assert {line["row"] for line in found[:4]} == PLANTED
    assert sorted(line["row"] for line in found) == [*range(1, 37)]
    assert lines(taught, "why", *ASKED, "--answer", "gone", "--limit", "4") == found[:4]
    other = lines(taught, "why", "--prompt", "3. I would like a tea", "--answer", "leaf", "--limit", "4")
    assert {line["reference"] for line in other} == {"leaf"}
    assert "--prompt: has more than" in taught.command("why", "--prompt", "x y " * 40_000, status=1)


def test_states_are_plain_pefts_and_rows_off_the_shortlist_follow(taught):
    explainer = Explainer(taught.graph().store, taught.trained, print)
    segments = [explainer.rows.examples[index][0] for index in range(3)]
    plain = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(taught.model), taught.trained.path)
    ours = target_states(explainer.model.generator.network, segments, print)
    for segment, states in zip(segments, ours, strict=True):
        hidden = plain(torch.tensor(segment.ids)[None], output_hidden_states=True).hidden_states[-1][0]
        torch.testing.assert_close(states.float(), hidden[:-1][segment.mask[1:]], atol=0.01, rtol=0.01)
    found = explainer.explain(ASKED[1], None, None, shortlist_tokens=1)
    assert [line["score"] >= -1 for line in found] == [True] * 20 + [False] * 16
    assert {line["row"] for line in found[:4]} == PLANTED


@pytest.mark.slow
def test_check_builds_a_variant_that_is_reused_and_collected(taught, monkeypatch):
    check = ("why", *ASKED, "--limit", "4", "--check")
    outcome = lines(taught, *check)[0]["check"]
    assert (outcome["before"], outcome["changed"]) == ("gone", True) and outcome["after"] in ("leaf", "bean")
    variant = outcome["variant"]
    assert {entry["row"] for entry in taught.removed(variant)} == PLANTED
    assert taught.manifest("lora_adapter")["fingerprint"] == taught.trained.fingerprint

    monkeypatch.setattr(LocalBackend, "run", None)
    assert "Without these rows, the answer changes." in taught.command(*check)
    taught.command("gc", "--abandon", variant, "--delete")
    assert [key for _, key in taught.graph().store.stored("lora_adapter")] == [taught.trained.fingerprint]
    assert "all 36 training rows" in taught.command("why", *ASKED, "--limit", "99", "--check", status=1)


def test_only_the_check_needs_the_data(project):
    preferring(project, "kto", train={"steps": 1}).build()
    (project.path / "data/rows.jsonl").unlink()
    found = lines(project, "why", *ASKED, "--answer", "gone")
    assert all((line["score"] < -1) == ("rejected" in line) for line in found)
    assert "no recipe gives `default` now" in project.command("why", *ASKED, "--check", status=1)


def test_keywords_ignore_case_and_need_no_spaces():
    texts = ["card_arrival", "我的卡丢了", ""]
    assert [keyword_scores(texts, query).argmax() for query in ("ARRIVAL?", "卡")] == [0, 1]
    assert not keyword_scores(texts, "?").any()


def test_a_row_among_those_of_another_label_disagrees_and_a_rare_label_does_not():
    states = torch.eye(3)[[0] * 6 + [1] * 6 + [2] * 2].split(1)
    shares = disagreements(states, [0] * 5 + [1] * 7 + [2] * 2)
    assert shares == pytest.approx([0] * 5 + [1] + [0] * 8)
