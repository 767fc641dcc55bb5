"""vLLM as the sampler, against a stand-in that samples with plain transformers and peft."""

import random
import subprocess
import sys
import threading

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from lm_assets.errors import UserError
from lm_assets.inference.sampling import Answer, Constraint, Request
from lm_assets.inference.vllm import client
from lm_assets.inference.vllm.adapters import ServedAdapters
from lm_assets.inference.vllm.sampler import VllmSampler
from lm_assets.inference.vllm.weights import StoredWeights
from lm_assets.worker.job import SamplingServer
from lm_assets.worker.tasks import samplers
from lm_assets_tests.agents import vault
from lm_assets_tests.inference.vllm_server import VllmServer, error
from lm_assets_tests.project import Project, json_lines, losses
from lm_assets_tests.teacher.taught import answers, questions, teach
from lm_assets_tests.training.sampled import GRPO, assert_gradients, prompted, stopping_often, watch_steps

pytestmark = pytest.mark.filterwarnings("ignore")

COMPLETIONS = "/v1/completions"
QUICK = {"steps": 2, "batch_size": 2}


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(client, "FIRST_PAUSE", 0.002)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """Its probabilities are as uneven as a trained model's, so that another model's are far from them."""
    return stopping_often(tmp_path_factory.mktemp("base"), initializer_range=0.2, tie_word_embeddings=False)


@pytest.fixture
def project(tmp_path, base):
    return Project(tmp_path / "project", base)


@pytest.fixture
def server(base):
    with VllmServer(base) as running:
        yield running


def sampled_by(project, server, objective=(), sampler=(), **changes):
    objective = GRPO | {"sampler": server.sampler | dict(sampler)} | dict(objective)
    return prompted(project, objective, **{"train": QUICK} | changes)


def base_sampler(server, folder, stops=(), **keys):
    named = SamplingServer.of(server.sampler | keys, "evaluation.sampler")
    connection = client.VllmClient(named.server, named.key, lambda _: None)
    return VllmSampler(
        connection, stops, StoredWeights(ServedAdapters(connection, folder, folder), None, None)
    )


def logprobs(model, prompt, tokens, temperature):
    logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(1)[range(len(tokens)), tokens]


def assert_nothing_is_left(project, server):
    assert not server.adapters and not list(project.path.glob(".lm_assets/runs/*/sampler*/*"))


@pytest.mark.parametrize("server_limit", [100, 3])
def test_answers_come_from_the_whole_distribution_whatever_the_servers_defaults(
    server, tmp_path, server_limit
):
    server.generation_config["max_new_tokens"], stops = server_limit, list(range(100, 150))
    written, again = ([Answer(Request([5, 6, 7], 8, 1.5, (3, at))) for at in range(12)] for _ in range(2))
    base_sampler(server, tmp_path, stops).write(written + again)
    assert [answer.sampled for answer in written] == [answer.sampled for answer in again]
    assert len({answer.sampled[0] for answer in written}) > 6
    assert {answer.stop is None for answer in written} == {True, False}
    for answer in written:
        assert (answer.stop in stops or len(answer.tokens) == 8) and not set(answer.tokens) & set(stops)
        expected = logprobs(server.base, [5, 6, 7], answer.sampled, 1.5).tolist()
        assert answer.sampler_logprobs == pytest.approx(expected, abs=1e-4)


def test_an_arrival_overtakes_a_slow_answer_and_callbacks_stay_on_the_calling_thread(server, tmp_path):
    slow, quick, late = (Answer(Request([token], 2)) for token in (5, 6, 7))
    released, ended, threads, arriving = threading.Event(), [], set(), []
    server.check = lambda path, body: body.get("prompt") == [5] and not released.wait(20)

    def on_done(answer):
        threads.add(threading.current_thread())
        ended.append(answer)
        if answer is quick:
            arriving.append(late)
        if answer is late:
            released.set()

    def arrivals():
        threads.add(threading.current_thread())
        return [arriving.pop()] if arriving else []

    base_sampler(server, tmp_path).write([slow, quick], on_done, arrivals)
    assert ended == [quick, late, slow] and threads == {threading.current_thread()}


@pytest.mark.parametrize(("keys", "at_once"), [({}, 20), ({"concurrency": 2}, 2)])
def test_as_many_requests_are_sent_at_once_as_concurrency_allows(server, tmp_path, keys, at_once):
    together, places = threading.Barrier(at_once, timeout=20), threading.Semaphore(at_once)

    def check(path, body):
        if path == COMPLETIONS:
            if not places.acquire(blocking=False):
                return error(400, "Too many at once.")
            together.wait()
            places.release()

    server.check = check
    base_sampler(server, tmp_path, **keys).write([Answer(Request([5], 1)) for _ in range(20)])
    assert len(server.completions) == 20


@pytest.mark.parametrize(
    ("more", "said"),
    [({"media": (object(),)}, "only text"), ({"constraint": Constraint(None)}, "strict tool")],
)
def test_images_and_constraints_are_refused(server, tmp_path, more, said):
    with pytest.raises(UserError, match=f"^evaluation.sampler: .*{said}.*; remove the key"):
        base_sampler(server, tmp_path).write([Answer(Request([5], 1, **more))])


def test_passing_failures_are_retried_and_lasting_ones_are_quoted(server, tmp_path):
    failures = [error(503, "Busy."), (200, "{"), error(429, "Slow down.")]
    server.check = lambda path, body: path == COMPLETIONS and failures and failures.pop()
    base_sampler(server, tmp_path).write([answer := Answer(Request([5], 2))])
    assert len(answer.tokens) == 2
    failures += [error(500, "The engine died.")] * 3
    with pytest.raises(UserError, match="500: The engine died; see the server's log"):
        base_sampler(server, tmp_path, retries=2).write([Answer(Request([5], 2))])


def test_the_key_is_sent_and_never_shown(server, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_KEY", "secret-0123456789")
    server.key = "secret-0123456789"
    base_sampler(server, tmp_path, key_variable="VLLM_KEY").write([Answer(Request([5], 1))])
    server.key = "another"
    with pytest.raises(UserError, match=r"Bearer \[key\]; check VLLM_KEY"):
        base_sampler(server, tmp_path, key_variable="VLLM_KEY").write([Answer(Request([5], 1))])


@pytest.mark.parametrize(
    "adapter",
    [
        {"init": "default"},
        pytest.param({"init": "pissa", "type": "rslora"}, marks=pytest.mark.slow),
        pytest.param({}, marks=pytest.mark.slow),
    ],
)
def test_each_step_samples_from_that_steps_adapter(project, server, in_process, adapter):
    train = QUICK | {"steps": 3, "learning_rate": 0.02}
    sampled_by(project, server, {"temperature": 0.7}, adapter=adapter, train=train, data={"validation": 2})
    result = project.build()
    gaps = [gap for gap in losses(result)["sampler_gap"] if gap is not None]
    assert len(gaps) >= 2 and max(gaps) < 1e-4
    rollouts = [body for body in server.completions if body["temperature"] == 0.7]
    models = [body["model"] for body in rollouts]
    assert models[:6] == ["tiny"] * 6 and len(set(models)) >= 1 + 3 + 1
    written = [body["tokens"] for body in rollouts]
    assert all(sample["answer_ids"] in written for sample in json_lines(result.path / "samples.jsonl"))
    assert_nothing_is_left(project, server)


def test_the_gradient_weights_each_token_by_its_truncated_ratio(project, server, in_process, monkeypatch):
    def shift(token):
        return -2.0 if token % 8 == 0 else 0.1 * (token % 5 - 2)

    server.reported, steps = lambda token, logprob: logprob + shift(token), watch_steps(monkeypatch)
    train = {"steps": 2, "batch_size": 6, "micro_batch_tokens": 64}
    result = sampled_by(project, server, {"temperature": 0.7}, train=train).build()
    model = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(project.model), result.path, is_trainable=True
    )
    assert not model.get_base_model().load_state_dict(steps[1].weights, strict=False).unexpected_keys
    prompts = {example["row"]: example["input_ids"] for example in project.examples()}
    last = [sample for sample in json_lines(result.path / "samples.jsonl") if sample["step"] == 2]
    for sample in last:
        tokens = sample["answer_ids"]
        ratios = torch.tensor([-shift(token) for token in tokens]).exp().clamp(max=3)
        scores = logprobs(model.eval(), prompts[sample["row"]], tokens, 0.7)
        (-sample["advantage"] * (ratios * scores).sum() / sum(len(s["answer_ids"]) for s in last)).backward()
    by_hand = {name: p.grad for name, p in model.get_base_model().named_parameters() if p.requires_grad}
    assert_gradients(steps[1].gradients, by_hand)
    shifts = [abs(shift(token)) for sample in last if sample["advantage"] for token in sample["answer_ids"]]
    assert 2 in shifts and losses(result)["sampler_gap"][1] == pytest.approx(
        sum(shifts) / len(shifts), abs=0.05
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"name": "other"}, "it serves other; set `name`"),
        ({"enable_lora": False}, "start it with `--enable-lora`"),
        ({"runtime_updating": False}, "start it with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"),
        ({"max_lora_rank": 8}, "start it with `--max-lora-rank 16`"),
        ({"shares_files": False}, "cannot read /.*; run it where it can read that folder"),
        ({"max_model_len": 16}, r"start it with a `--max-model-len` of at least \d+"),
        ({"processed_logprobs": False}, "start it with `--logprobs-mode processed_logprobs`"),
        ({"ignored_layers": ("k_proj", "up_proj")}, "ignores its layers k_proj, up_proj; "),
    ],
)
def test_a_server_that_was_started_wrongly_is_refused_with_the_fix(
    project, server, in_process, options, said
):
    vars(server).update(options)
    with pytest.raises(UserError, match=f"^objective.sampler: tiny at http.*{said}"):
        sampled_by(project, server, {"temperature": 0.95}, adapter={"init": "default", "rank": 12}).build()
    assert not any(body["temperature"] == 0.95 for body in server.completions)
    assert_nothing_is_left(project, server)


def test_another_base_is_refused_and_a_rounded_one_is_not(project, server, in_process):
    matrices = [weight.data for weight in server.base.model.layers.parameters() if weight.ndim == 2]
    for matrix in matrices:
        matrix.copy_(matrix.flip(0))
    with pytest.raises(UserError, match=r"it runs another model.*; serve the base that `model.name`"):
        sampled_by(project, server).build()
    for matrix in matrices:  # Five bits move a random model about as far as four move a trained one.
        blocks = matrix.flip(0).view(-1, 32)
        step = blocks.abs().amax(1, keepdim=True) / 15
        matrix.copy_(((blocks / step).round() * step).view_as(matrix))
    server.base.bfloat16()
    server.processed_logprobs = False  # That is no fault at a temperature of 1.
    assert 0.05 < project.build().metrics["train_sampler_gap"] < 1


def test_an_adapter_that_servers_cannot_load_is_refused_before_any_rollout(project, server, in_process):
    with pytest.raises(UserError, match=r"^objective.sampler: .*token rows.* Remove the key, or train with"):
        sampled_by(project, server, adapter={"init": "default", "train_end_of_turn": True}).build()
    assert not server.completions


@pytest.mark.slow
def test_a_run_outlasts_a_restart_and_resumes_after_an_outage(
    project, server, tmp_path, in_process, monkeypatch
):
    train, load_weights, calls = QUICK | {"steps": 4, "checkpoint_every": 1}, VllmSampler.load_weights, []
    unbroken = sampled_by(Project(tmp_path / "unbroken", project.model), server, train=train).build()

    def with_faults(sampler):
        load_weights(sampler)
        calls.append(None)
        if len(calls) in (2, 3):
            server.__exit__()
        if len(calls) == 2:
            server.__enter__()

    monkeypatch.setattr(VllmSampler, "load_weights", with_faults)
    with pytest.raises(UserError, match=r"cannot be reached .*; start it with `vllm serve`.* run again"):
        sampled_by(project, server, sampler={"retries": 2}, train=train).build()
    assert any("it had lost the adapter" in line for line in project.log)
    server.__enter__()
    (run,) = project.path.glob(".lm_assets/runs/*/checkpoints")
    (left := run.parent / "sampler-training/lm-assets-of-a-killed-run").mkdir(parents=True)
    server.adapters[left.name] = server.base
    resumed = project.build()
    assert resumed.metrics["resumed_from_step"] == 2
    for name in ("adapter_model.safetensors", "samples.jsonl"):
        assert (resumed.path / name).read_bytes() == (unbroken.path / name).read_bytes()
    assert_nothing_is_left(project, server)


@pytest.mark.slow
def test_a_continued_adapter_is_served_from_the_first_validation(project, server, in_process):
    project.write("chats.jsonl", [{"prompt": f"Say {n}.", "completion": f"{n}"} for n in range(8)])
    project.recipe("first", data={"sources": ["chats.jsonl"], "validation": 0}, adapter={"init": "default"})
    sampled_by(project, server, adapter={"start_from": {"recipe": "first"}}, data={"validation": 2})
    assert project.build().metrics["train_sampler_gap"] < 1e-4
    assert "tiny" not in {body["model"] for body in server.completions if body["max_tokens"] > 1}


@pytest.mark.slow
def test_adalora_prunes_as_it_does_without_a_server(project, server, in_process):
    schedule = {"warmup_steps": 1, "final_steps": 3, "interval": 1}
    adapter = {"init": "default", "type": "adalora", "rank": 4, "adalora": schedule}
    result = sampled_by(project, server, adapter=adapter, train={"steps": 7}).build()
    assert sum(result.metrics["ranks"].values()) == 4 * len(result.metrics["ranks"])
    assert result.metrics["train_sampler_gap"] < 1e-4


@pytest.mark.slow
def test_of_two_processes_only_one_loads_the_adapter(project, server):
    result = sampled_by(project, server, train=QUICK | {"processes": 2, "batch_size": 4}).build()
    assert result.metrics["processes"] == 2 and result.metrics["train_sampler_gap"] < 1e-4
    assert len(server.loaded) == 2 + 7  # One for each step, and a probe for each kind of layer.
    assert_nothing_is_left(project, server)


def test_an_evaluation_gives_the_workers_answers_without_loading_a_model(
    project, server, in_process, monkeypatch
):
    def predictions(**entry):
        project.write("test.jsonl", [{"prompt": f"What is {n}?", "completion": "That."} for n in range(4)])
        entry |= {"source": "test.jsonl", "metric": "f1", "max_new_tokens": 6}
        project.recipe(adapter={"init": "default"}, data={"validation": 0}, train=QUICK, evaluation=[entry])
        return json_lines(project.build(asset="evaluation").path / "test.jsonl")

    local = predictions()
    monkeypatch.setattr(samplers, "model_to_score", None)
    assert predictions(sampler=server.sampler) == local
    assert any(row["base"] != row["trained"] for row in local)
    assert len([body for body in server.completions if body["max_tokens"] == 6]) == 2 * 4
    assert_nothing_is_left(project, server)


def test_a_fully_trained_model_is_refused(project, server, in_process):
    entry = {"metric": "f1", "max_new_tokens": 2, "sampler": server.sampler}
    project.recipe(adapter=None, data={"validation": 2}, train=QUICK, evaluation=[entry])
    with pytest.raises(UserError, match=r"evaluation.sampler: this model is fully trained"):
        project.build(asset="evaluation")


def test_a_teacher_answers_as_it_does_in_the_worker(project, tmp_path, in_process):
    teacher, asked = vault.save_model(tmp_path / "teacher"), questions(3)
    (teacher / "generation_config.json").unlink()
    tokenizer = AutoTokenizer.from_pretrained(teacher)
    with VllmServer(teacher) as server:
        server.script = lambda prompt, seed: tokenizer.encode(
            f"Number {tokenizer.decode(prompt).split('question ')[1][:2]}.<|im_end|>"
        )
        teach(project, str(teacher), asked, {"sampler": server.sampler})
        assert answers(project) == ["Number 00.", "Number 01.", "Number 02."]


@pytest.mark.slow
def test_an_agent_is_trained_and_evaluated_over_several_turns(tmp_path, in_process):
    project = Project(tmp_path / "project", vault.save_model(tmp_path / "base"))
    tokenizer = AutoTokenizer.from_pretrained(project.model)

    def script(prompt, seed):
        if "vault" not in (text := tokenizer.decode(prompt)):
            return []
        return tokenizer.encode(vault.erratic(text, random.Random(seed)) + "<|im_end|>")

    with VllmServer(project.model) as server:
        server.script = script
        objective = {"sampler": server.sampler, "max_new_tokens": 100}
        scored = [{"metric": "environment", "sampler": server.sampler}]
        vault.with_vault(
            project,
            objective=objective,
            data={"validation": 1},
            train=QUICK | {"batch_size": 1},
            evaluation=scored,
        )
        result = project.build()
        scores = project.build(asset="evaluation").metrics["results"]["validation"]["scores"]
    assert result.metrics["train_turns"] > 2 and result.metrics["train_sampler_gap"] < 1e-4
    assert scores["turns"]["trained"]["value"] >= 1
    assert_nothing_is_left(project, server)


@pytest.mark.slow
def test_the_worker_imports_openai_only_for_a_server():
    code = "import sys, lm_assets.worker.tasks.dispatch; sys.exit('openai' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
