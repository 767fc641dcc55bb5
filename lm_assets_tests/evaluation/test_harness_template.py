import json
from contextlib import chdir

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets.errors import UserError
from lm_assets_tests import tiny
from lm_assets_tests.evaluation.test_evaluation import TASK
from lm_assets_tests.project import json_lines

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def test_a_key_chooses_the_chat_template_and_the_card_says_which(project, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    base = tiny.save(project.path / "base", adds_bos=True, template=TEMPLATE)
    project.write("choices.jsonl", [{"question": "Tea?", "choices": ["Yes", "No"], "answer": 0}] * 2)
    project.write("tickets.yaml", TASK)
    entries = [{"task": "tickets.yaml"}, {"task": "tickets.yaml", "name": "chat", "chat_template": True}]
    project.recipe(
        model={"name": "base"}, adapter={"init": "default"}, train={"steps": 1}, evaluation=entries
    )
    with chdir(project.path):
        result = project.build(asset="evaluation")
    card = (result.path / "README.md").read_text()
    assert "tickets ran without the chat template. chat ran with the chat template." in card

    plain, chat = (json_lines(result.path / f"{name}.base.jsonl")[0] for name in ("tickets", "chat"))
    tokenizer, asked = (
        AutoTokenizer.from_pretrained(base),
        [{"role": "user", "content": plain["arguments"][0][0]}],
    )
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert chat["arguments"][0][0] == prompt
    ids = torch.tensor(
        [tokenizer.encode(prompt + "Yes", add_special_tokens=False)]
    )  # No BOS, as in training.
    odds = AutoModelForCausalLM.from_pretrained(base)(ids).logits[0, :-1].log_softmax(1).gather(1, ids.T[1:])
    start = len(tokenizer.encode(prompt.rstrip(), add_special_tokens=False))
    assert chat["filtered_resps"][0][0] == pytest.approx(odds[start - 1 :].sum().item(), abs=1e-3)

    unchanged = project.graph().node("evaluation").inputs["predictions"]["tickets"][0].inputs["task"][0]
    assert json.dumps(unchanged) == '{"task": "tickets.yaml", "shots": null, "limit": null}'


def test_the_key_needs_a_task(project):
    with pytest.raises(UserError, match=r"chat_template.*needs a `task`"):
        project.recipe(evaluation=[{"chat_template": True}]).graph()
