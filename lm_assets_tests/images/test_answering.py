"""Evaluations, teachers, rollouts and the commands that answer, with pictures."""

import base64
import hashlib
import json

import openai
import pytest

from lm_assets.backends.local import LocalBackend
from lm_assets.errors import UserError
from lm_assets.inference.asking.exchange import ChatReply
from lm_assets.models.vision.tower import Tower
from lm_assets_tests.chat_server import ChatServer
from lm_assets_tests.images import plain, vlms
from lm_assets_tests.project import Project, json_lines, losses, run_here
from lm_assets_tests.serving.running import serving

pytestmark = [pytest.mark.usefixtures("in_process"), pytest.mark.filterwarnings("ignore")]
PLAIN = {"adapter": {"init": "default"}, "train": {"steps": 2}}
NEW = (20, 21)
"""The seeds of pictures that are not trained on."""


def file_of(seed):
    return vlms.encoded(vlms.picture(seed))


def hash_of(seed):
    return hashlib.sha256(file_of(seed)).hexdigest()


def part(url):
    url = url if isinstance(url, str) else f"data:image/png;base64,{base64.b64encode(url).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def with_new_pictures(project):
    for seed in NEW:
        project.write(f"new/{seed}.png", file_of(seed))
    project.write("new/rows.csv", "file_name,label\n" + "".join(f"{seed}.png,cat\n" for seed in NEW))
    return project


def plain_answer(project, adapter, *parts, count=3):
    """The text, and the log-probability of each token."""
    processor = vlms.plain_processor(project.model)
    tokens, logprobs = plain.greedy(
        plain.load(project.model, adapter), plain.inputs(processor, *parts), count
    )
    return processor.tokenizer.decode(tokens), pytest.approx(logprobs, abs=2e-5)


@pytest.fixture(scope="module")
def trained(tmp_path_factory, idefics):
    """`text` has seen no picture."""
    project = with_new_pictures(vlms.labelled(Project(tmp_path_factory.mktemp("seeing") / "p", idefics), 8))
    project.recipe(**PLAIN, data={"validation": 2})
    project.recipe("text", **PLAIN, data={"sources": ["bundled:orders.jsonl"], "limit": 8})
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalBackend, "run", run_here)
        project.results = {name: project.build(name) for name in ("default", "text")}
    return project


@pytest.mark.slow
def test_each_metric_sees_its_pictures_and_each_is_encoded_once(trained, monkeypatch):
    choices = [
        {"image": f"{seed}.png", "question": "Which?", "choices": ["cat", "dog"], "answer": "A"}
        for seed in NEW
    ]
    trained.write("new/choices.jsonl", choices)
    trained.write(
        "new/pairs.jsonl", [{"image": "20.png", "prompt": "Which?", "chosen": "cat", "rejected": "dog"}]
    )
    trained.write(
        "marks.py", "def count(messages, answer, row):\n    return messages[0]['content'].count('<image>')\n"
    )
    entries = {
        "match": {
            "source": "new/rows.csv",
            "metric": "exact_match",
            "max_new_tokens": 3,
            "prompt": "{question}Pet?",
        },
        "held": {"metric": "loss"},
        "loss": {"source": "new/rows.csv", "metric": "loss"},
        "choices": {"source": "new/choices.jsonl", "metric": "multiple_choice"},
        "pairs": {"source": "new/pairs.jsonl", "metric": "preference"},
        "own": {"source": "new/rows.csv", "metric": "marks.py:count", "max_new_tokens": 1},
    }
    listed = [entry | {"name": name} for name, entry in entries.items()]
    encoded, encode = [], Tower.encode
    monkeypatch.setattr(Tower, "encode", lambda self, image: encoded.append(1) or encode(self, image))
    result = trained.recipe("scored", **PLAIN, data={"validation": 2}, evaluation=listed).build(
        "scored", "evaluation"
    )
    rows = {name: json_lines(result.path / f"{name}.jsonl") for name in entries}
    assert len(encoded) == len(NEW) and all(len(row["images"]) == 1 for row in rows["held"] + rows["pairs"])
    assert [row["trained"]["score"] for row in rows["own"]] == [1, 1]
    adapter, processor = trained.results["default"], vlms.plain_processor(trained.model)
    assert result.metrics["results"]["held"]["scores"]["loss"]["trained"]["value"] == pytest.approx(
        adapter.metrics["val_loss"], rel=1e-5
    )
    cat, stop = processor.tokenizer.encode("cat"), processor.tokenizer.encode("<|im_end|>")
    for side, folder in (("base", None), ("trained", adapter.path)):
        model = plain.load(trained.model, folder)
        for at, seed in enumerate(NEW):
            picture, (match, loss, choice) = (
                vlms.picture(seed),
                (rows[n][at] for n in ("match", "loss", "choices")),
            )
            assert match["images"] == loss["images"] == choice["images"] == [hash_of(seed)]
            assert match[side]["text"] == plain_answer(trained, folder, picture, "Pet?")[0]
            expected = plain.log_likelihood(model, plain.inputs(processor, picture), cat + stop)
            assert loss[side]["summed_loss"] == pytest.approx(-expected, abs=1e-4)
            expected = plain.log_likelihood(model, plain.inputs(processor, picture, "Which?"), cat)
            assert choice[side]["log_likelihoods"][0] == pytest.approx(expected, abs=1e-4)
    assert adapter.metrics["held_out"]["after"] is not None


def test_predict_and_chat_answer_about_a_file_s_pictures_and_an_edited_one_again(trained):
    arguments = "predict", "default", "new/asked.csv", "--output", "out.jsonl", "--max-tokens", "3"
    trained.write("new/asked.csv", "file_name\n20.png\nedited.png\n")
    for seed, computed in ((21, 2), (22, 1)):
        trained.write("new/edited.png", file_of(seed))
        assert f"computed now: {computed}." in trained.command(*arguments)
        expected = plain_answer(trained, trained.results["default"].path, vlms.picture(seed))[0]
        assert json_lines(trained.path / "out.jsonl")[1] == {
            "file_name": "edited.png",
            "prediction": expected.strip(),
        }
    trained.write("new/asked.csv", "file_name,text,label\n20.png,Pet?,cat\ngone.png,Pet?,dog\n")
    assert "row 2 (line 3): its image `gone.png` is missing" in trained.command(
        *arguments, "--overwrite", status=1
    )
    images = "--image", "new/20.png", "--image", "new/21.png"
    said = trained.command("chat", "text", *images, "--prompt", "Same?", "--max-tokens", "3", "--base")
    expected = plain_answer(trained, trained.results["text"].path, *map(vlms.picture, NEW), "Same?")[0]
    assert said.partition("Trained: ")[2].strip() == expected.strip()


def test_the_server_answers_about_data_urls_and_reads_nothing_else(trained):
    def asking(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "Pet?"}]}]

    with serving(trained, "default text") as server:
        for name, seed in (("default", 20), ("default", 21), ("text", 20)):
            text, logprobs = plain_answer(trained, trained.results[name].path, vlms.picture(seed), "Pet?")
            options = {"messages": asking(part(file_of(seed))), "model": name, "max_tokens": 3}
            choice = server.ask(**options, logprobs=True).choices[0]
            assert [entry.logprob for entry in choice.logprobs.content] == logprobs
            chunks = server.ask(**options, stream=True)
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == choice.message.content
            assert choice.message.content.strip() == text.strip()
        assert any("shares the base" in line for line in server.log)
        server.ask(asking({"type": "text", "text": "<image>"}, part(file_of(20))), max_tokens=1)
        huge, own = vlms.encoded(vlms.Image.new("1", (8001, 8000))), trained.path / "new/20.png"
        for parts, fault in (
            *(
                ([part(url)], "fetches no URL and reads no file")
                for url in (str(own), own.as_uri(), server.url)
            ),
            ([part(file_of(20)[:-200])], "is broken"),
            ([part(huge)], "limit of 64,000,000 pixels"),
            ([part("data:,")] * 65, "limit of 64 images"),
        ):
            with pytest.raises(openai.BadRequestError, match=fault):
                server.ask(asking(*parts))


def test_suspects_and_why_have_the_model_s_answers(trained, monkeypatch):
    monkeypatch.setattr("lm_assets.reports.row_answers._MAX_TOKENS", 3)
    line = json.loads(trained.command("suspects", "default", "--json", "--limit", "1"))
    expected = plain_answer(trained, trained.results["default"].path, vlms.picture(line["row"] - 1))[0]
    assert (line["question"], line["answer"]) == ("<image>", f"{expected.strip()} [...]")
    lines = trained.command("why", "default", "--prompt", "Pet?", "--image", "new/20.png", "--json")
    assert len(lines.splitlines()) == 6


def test_labels_are_calibrated_on_held_out_pictures(trained):
    trained.recipe("labels", **PLAIN, data={"validation": 2}, output={"labels": True}).build("labels")
    assert "Calibrating the confidence on 2 validation rows." in trained.log
    trained.command("predict", "labels", "new/rows.csv", "--output", "labels.jsonl")
    assert all(
        r["prediction"] in ("cat", "dog") and r["confidence"]
        for r in json_lines(trained.path / "labels.jsonl")
    )


def test_a_server_that_teaches_or_judges_is_sent_the_pictures(project, llama):
    with ChatServer(lambda parts: "Verdict: tie" if parts[1:] else "A cat.") as server:
        entry = {"source": "new/rows.csv", "metric": "judge", "judge": server.model, "max_new_tokens": 3}
        data = {"sources": [{"path": "data", "answered_by": server.model}]}
        train = {"steps": 2, "learning_rate": 0.1}
        with_new_pictures(vlms.labelled(project, 2)).recipe(
            adapter=PLAIN["adapter"], train=train, data=data, evaluation=[entry]
        )
        project.build(asset="evaluation")
    sent = [request["messages"][0]["content"][0] for request in server.requests]
    assert sorted(map(str, sent)) == sorted(str(part(file_of(seed))) for seed in (0, 1, *NEW, *NEW))
    for blind in (
        {"data": {"sources": [{"path": "data", "answered_by": str(llama)}]}},
        {"objective": {"type": "distill", "teacher": str(llama)}},
    ):
        with pytest.raises(UserError, match=r"the rows have images, and .* cannot see"):
            project.recipe(**blind).build()


@pytest.mark.slow
def test_a_local_teacher_is_shown_the_pictures(project, monkeypatch):
    texts = [plain_answer(project, None, vlms.picture(seed))[0].strip() for seed in (0, 1)]
    monkeypatch.setattr(
        "lm_assets.worker.tasks.answer.ChatReply.of",
        lambda message, *_: replies.append(message) or ChatReply({"role": "assistant", "content": "So."}),
    )
    source, replies = (
        {"path": "data", "answered_by": str(project.model), "answers": {"max_new_tokens": 3}},
        [],
    )
    vlms.labelled(project, 2).recipe(**PLAIN, data={"sources": [source]}).build()
    assert sorted(reply["content"].strip() for reply in replies) == sorted(texts)


@pytest.mark.slow
def test_grpo_samples_with_each_row_s_picture(project):
    project.write("length.py", "def reward(messages, answer, row):\n    return len(answer)\n")
    objective = {"type": "grpo", "rewards": ["length.py:reward"], "generations": 2, "max_new_tokens": 3}
    vlms.labelled(project, 4).recipe(
        **PLAIN, objective=objective | {"temperature": 1e-4}, data={"validation": 1}
    )
    model, processor = plain.load(project.model), vlms.plain_processor(project.model)
    for sample in json_lines(project.build().path / "samples.jsonl")[:8]:
        given = plain.inputs(processor, vlms.picture(sample["row"] - 1))
        assert sample["answer_ids"] == plain.greedy(model, given, 3)[0]


@pytest.mark.slow
@pytest.mark.parametrize("sampling", [{"on_policy": False}, {"on_policy": True, "max_new_tokens": 3}])
def test_a_student_starts_at_no_distance_from_its_own_base_as_the_teacher(project, sampling):
    objective = {"type": "distill", "teacher": str(project.model), **sampling}
    result = vlms.labelled(project, 4).recipe(**PLAIN, objective=objective, images={"resolution": 48}).build()
    assert losses(result)["train"][0] == pytest.approx(0, abs=1e-7)
