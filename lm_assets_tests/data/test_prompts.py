"""Rows that hold a prompt, as the objectives that sample read them."""

import pytest
from transformers import AutoTokenizer

from lm_assets.assets.data.training_set import for_worker
from lm_assets.engine.node import Work
from lm_assets.errors import UserError
from lm_assets.evaluation.rewards import Reward
from lm_assets_tests import tiny

TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
ASKED = [{"role": "user", "content": "2 + 2?"}]
EARLIER = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def read(project, rows, source=None, reward="own.py:one", **data):
    project.model = tiny.save(project.path / "base", template=TEMPLATE)
    project.write("data/rows.jsonl", rows)
    project.write("own.py", "def one(messages, answer, row):\n    return 1\n")
    objective = {"type": "grpo", "rewards": [reward]}
    project.recipe(
        objective=objective, data={"sources": [{"path": "data/rows.jsonl", **(source or {})}], **data}
    )
    graph = project.graph()
    project.build_node(graph.node("training_set"))
    examples = for_worker(graph, Work(project.path, "", lambda node: node.stored(), print)).examples("train")
    return [examples.prompt(index) for index in range(len(examples))]


def test_each_shape_gives_its_generation_prompt_its_reference_and_its_fields(project):
    cases = [
        ({"prompt": "2 + 2?"}, ASKED, None),
        ({"text": "2 + 2?", "id": 7}, ASKED, None),
        ({"question": "2 + 2?", "answer": "Add. #### 4"}, ASKED, "Add. #### 4"),
        ({"problem": "2 + 2?", "solution": "Add.", "answer": 0}, ASKED, "0"),
        ({"prompt": ASKED, "ground_truth": "4", "label": 0}, ASKED, "4"),
        ({"prompt": "2 + 2?", "answer": ["assert x"], "extra": {"a": None}}, ASKED, None),
        ({"messages": EARLIER + ASKED}, EARLIER + ASKED, None),
        ({"messages": ASKED, "solution": "4"}, ASKED, "4"),
        ({"messages": [*ASKED, {"role": "assistant", "content": "4"}]}, ASKED, "4"),
        ({"conversations": [{"from": "human", "value": "2 + 2?"}]}, ASKED, None),
        (
            {"system": "Be brief.", "prompt": "2 + 2?"},
            [{"role": "system", "content": "Be brief."}, *ASKED],
            None,
        ),
    ]
    prompts = read(project, [row for row, *_ in cases])
    tokenizer = AutoTokenizer.from_pretrained(project.model)
    assert [(own.fields, own.messages, own.reference) for own in prompts] == cases
    for prompt in prompts:
        assert (
            prompt.ids
            == tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True)["input_ids"]
        )
    assert prompts[2].where == "data/rows.jsonl, row 3"
    assert [Reward("gsm8k")(prompts[2], f"The answer is: {n}") for n in (4, 5)] == [1, 0]
    assert [Reward("math")(prompts[4], rf"\boxed{{\frac{{8}}{{{n}}}}}") for n in (2, 3)] == [1, 0]


def test_an_unknown_field_is_refused_until_it_is_named(project):
    with pytest.raises(UserError, match=r"row 1.*columns: \{prompt: riddle\}"):
        read(project, [{"riddle": "2 + 2?"}])
    (prompt,) = read(project, [{"riddle": "2 + 2?"}], {"columns": {"prompt": "riddle"}})
    assert prompt.messages == ASKED
    with pytest.raises(UserError, match="columns"):
        project.recipe(data={"sources": [{"path": "data", "columns": {"prompt": "riddle"}}]}).graph()


def test_a_prompt_that_leaves_no_room_is_removed(project):
    rows = [{"prompt": "2 + 2?"}, {"prompt": "2 + 2 + 2?"}]
    length = len(read(project, rows)[1].ids)
    assert [prompt.row for prompt in read(project, rows, max_length=length + 1)] == [1, 2]
    assert [prompt.row for prompt in read(project, rows, max_length=length)] == [1]
    assert [removed["row"] for removed in project.removed()] == [2]


@pytest.mark.parametrize(("reward", "answer"), [("math", ""), ("gsm8k", "It is even.")])
def test_a_row_that_a_reward_cannot_score_is_a_bad_row(project, reward, answer):
    rows = [{"question": f"Row {n}?", "answer": answer if n == 2 else "8"} for n in range(1, 5)]
    with pytest.raises(UserError, match=rf"row 2: .*the reward `{reward}`(.|\n)*allow_bad_rows: 0.3"):
        read(project, rows, reward=reward)
    assert [prompt.row for prompt in read(project, rows, reward=reward, allow_bad_rows=0.3)] == [1, 3, 4]
    assert [removed["row"] for removed in project.removed()] == [2]


def test_verls_ground_truth_is_the_reference(project):
    truths = [{"style": "rule", "ground_truth": "4"}, '{"ground_truth": 4}']
    rows = [{"data_source": "sums", "prompt": ASKED, "reward_model": truth} for truth in truths]
    assert [prompt.reference for prompt in read(project, rows, reward="math")] == ["4", "4"]
