"""A teacher behind a server that fails in every way, and its key."""

import json
import subprocess
import threading
import time
from collections import Counter

import pytest

from lm_assets.errors import UserError
from lm_assets.inference.asking import http_client
from lm_assets.recipe.schema.named_model import Server
from lm_assets_tests.chat_server import Response, completion, failure
from lm_assets_tests.project import BIN
from lm_assets_tests.teacher.taught import FILE, answers, in_capitals, questions, teach

pytestmark = pytest.mark.filterwarnings("ignore")

KEY = "sk-very-secret-0123456789"
FAULTS = [
    failure(429, Retry_After="0"),
    failure(500),
    completion("HALF AN ANS", "length"),
    completion("A BROKEN BODY")._replace(missing_bytes=20),
    Response(b'{"choices": [{"message": {"content": "BROKEN JS'),
    completion(" \n"),
    completion(None),
    completion("", tool_calls=[{"function": {"name": "half", "arguments": '{"a'}}]),
    completion(7),
    Response({"choices": []}),
]


def test_a_teacher_that_fails_and_dies_loses_no_answer_and_is_asked_nothing_twice(project, server):
    asked, tries, answered, lock = questions(40), Counter(), [], threading.Lock()

    def reply(question):
        with lock:
            tries[question] += 1
            if len(answered) == 17 and mortal:
                return server.__exit__()
            if tries[question] == 1:
                return FAULTS[asked.index(question) % len(FAULTS)]
            answered.append(question)
        return question.upper()

    server.reply, mortal = reply, True
    teach(project, server.model | {"concurrency": 4}, asked)
    with pytest.raises(UserError, match=r"left 23 of 40 requests unanswered: it cannot be reached.* is kept"):
        answers(project)
    assert "it sends 23 requests" in project.to_build()[f"teacher_answers[{FILE}]"]
    mortal = False
    with server:
        assert answers(project) == in_capitals(asked)
    assert sorted(answered) == asked


def test_a_killed_build_keeps_each_answer_that_had_arrived(project, server):
    asked, reached, killed = questions(12), threading.Event(), threading.Event()

    def reply(question):
        if question == asked[5] and not killed.is_set():
            reached.set()
            killed.wait(300)
        return question.upper()

    server.reply = reply
    teach(project, server.model | {"concurrency": 1}, asked)
    with subprocess.Popen([BIN / "lm-assets", "inspect", "default"], cwd=project.path) as build:
        arrived = reached.wait(300)
        build.kill()
    killed.set()
    assert arrived
    assert server.asked() == asked[:6]
    assert answers(project) == in_capitals(asked)
    assert server.asked() == asked[5:]


def test_only_so_many_requests_run_at_once_over_all_files(project, server):
    together = threading.Barrier(3, timeout=120)
    server.reply = lambda question: str(together.wait())
    for at, name in enumerate("ab"):
        project.write(f"data/{name}.jsonl", [{"prompt": own} for own in questions(6, 6 * at)])
    assert len(teach(project, server.model | {"concurrency": 3}, path="data").examples()) == 12
    assert server.most_at_once == 3


def test_retry_after_is_obeyed_unless_it_is_too_long(project, server):
    times, script = [], iter([failure(429, Retry_After="0.3"), "Yes.", failure(429, Retry_After="7200")])
    server.reply = lambda question: times.append(time.monotonic()) or next(script)
    with pytest.raises(UserError, match=r"left 1 of 2 .* 429.* asks to wait 2 h"):
        answers(teach(project, server.model | {"concurrency": 1}, questions(2)))
    assert times[1] - times[0] >= 0.3


def test_a_server_that_hangs_is_given_up(project, server):
    ended = threading.Event()
    server.reply = lambda question: ended.wait(120) and None
    with pytest.raises(UserError, match=r"no reply within 0\.05 s"):
        answers(teach(project, server.model | {"timeout": 0.05}, questions(30)))
    ended.set()
    assert len(server.asked()) < 30


def test_a_row_that_always_fails_holds_up_no_other(project, server):
    asked = questions(6)
    server.reply = lambda question: failure(500) if question == asked[0] else question.upper()
    with pytest.raises(UserError, match=r"left 1 of 6 requests unanswered: it replies 500"):
        answers(teach(project, server.model | {"concurrency": 1, "retries": 2}, asked))
    assert server.asked() == [asked[0]] * 2 + asked


def test_a_refused_row_is_a_bad_row(project, server):
    asked = questions(4)
    server.reply = lambda question: failure(400, "Too long.") if question == asked[1] else question.upper()
    with pytest.raises(
        UserError, match=r"row 2: the teacher refuses it \(400: Too long\)(?s:.*)allow_bad_rows"
    ):
        answers(teach(project, server.model, asked))
    assert server.asked() == asked
    assert len(answers(teach(project, server.model, data={"allow_bad_rows": 0.3}))) == 3
    assert server.asked() == [asked[1]]


@pytest.mark.parametrize(
    ("status", "message"),
    [(400, "refuses every request"), (401, "check OPENAI_API_KEY"), (404, "check `url`")],
)
def test_a_wrong_setting_stops_the_run_early(project, server, status, message):
    server.reply = lambda question: failure(status)
    with pytest.raises(UserError, match=message):
        answers(teach(project, server.model, questions(99)))
    assert len(server.asked()) < 60


@pytest.mark.parametrize("where", ["OPENAI_API_KEY", "key_variable", "password", "query"])
def test_the_key_is_sent_and_is_never_written(project, server, monkeypatch, in_process, where):
    model = server.model
    if where == "password":
        model["url"] = model["url"].replace("//", f"//me:{KEY}@")
    elif where == "query":
        model["url"] += f"?key={KEY}"
    else:
        monkeypatch.setenv("OUR_KEY" if where == "key_variable" else where, KEY)
        model |= {"key_variable": "OUR_KEY"} if where == "key_variable" else {}
    teach(project, model, questions(4), adapter={"init": "default"}, train={"steps": 1})
    said = []
    for status in (401, 400, 500):
        server.reply = lambda question, status=status: failure(status, f"{'x' * 290} {KEY} is wrong")
        said.append(project.command("inspect", "default", status=1))
    server.reply = lambda question: f"Your key is {KEY}."
    project.build()
    said += [project.command(*line.split()) for line in ("plan default --json", "trace default --json")]
    sent = server.requests[-1]
    expected = {"password": "Basic bWU6c2stdmVyeS1zZWNyZXQtMDEyMzQ1Njc4OQ==", "query": None}
    assert sent["headers"]["Authorization"] == expected.get(where, f"Bearer {KEY}")
    assert sent["path"] == "/v1/chat/completions" + f"?key={KEY}" * (where == "query")
    assert answers(project) == ["Your key is [key]."] * 4
    assert KEY[:7] not in json.dumps([said, project.log])
    files = [path for path in project.path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]
    assert {path.name for path in files} <= {"default.yaml"}


def test_a_stand_in_for_a_key_is_left_in_answers(project, server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "ANYTHING")
    assert answers(teach(project, server.model, ["anything goes"])) == ["ANYTHING GOES"]


def test_the_usual_key_goes_only_where_it_is_meant_for(monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", "https://ours.invalid/v1")
    hosts = {"api.openai.com": True, "localhost:1": True, "ours.invalid": True, "theirs.invalid": False}
    assert {
        host: bool(http_client._key_variable(Server(f"https://{host}/v1", "m"))) for host in hosts
    } == hosts


def test_a_variable_that_is_not_set_stops_the_build_before_any_request(project, server):
    with pytest.raises(UserError, match="`key_variable` names is not set"):
        answers(teach(project, server.model | {"key_variable": "NO_SUCH_KEY"}, questions(2)))
    assert not server.asked()
