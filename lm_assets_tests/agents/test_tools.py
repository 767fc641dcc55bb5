"""An environment's tools, whatever they do, answer the model and leave no process behind."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import pytest

from lm_assets.agents.episode import Episode
from lm_assets.agents.spec import AgentSpec
from lm_assets.agents.tools import connection
from lm_assets.agents.tools.environment import Environment
from lm_assets.agents.trajectory import Attempt, Ending
from lm_assets.data.dataset.index import Prompt
from lm_assets.errors import UserError
from lm_assets.inference.call_syntax import Call
from lm_assets.inference.reply_form import Parts
from lm_assets.recipe.schema import Data
from lm_assets.recipe.schema.agent import AgentKeys
from lm_assets_tests.agents.vault import SERVER, VAULT, running_in
from lm_assets_tests.defs.ui import eventually

RUNNER = '''
import asyncio, os, random, signal, subprocess, sys, tempfile, time
import numpy

class Runner:
    def reset(self, **row):
        self.count, self.folder = 0, tempfile.TemporaryDirectory(dir=".", prefix="scratch")
        return f" {random.random()} {numpy.random.rand()}"

    def run(self, code: str) -> str:
        """Runs code.

        Args:
            code: Python.
        """
        self.count += 1
        return eval(code)

    async def nap(self, seconds: float) -> str:
        """Sleeps.

        Args:
            seconds: How long.
        """
        await asyncio.sleep(seconds)
        return "Awake."

    async def get_reward(self):
        return self.count
'''
ROW = Prompt([], [{"role": "user", "content": "Go."}], None, {"code": 3}, "tasks.jsonl", 7)


@pytest.fixture
def opened(tmp_path):
    """Opens an environment of these files. At the end, nothing of it may still run."""
    environments = []

    def open_(files, **keys):
        for name, source in files.items():
            (tmp_path / name).write_text(dedent(source))
        environments.append(Environment(AgentSpec.read(tmp_path, AgentKeys(**keys), "objective", Data(()))))
        return environments[-1]

    yield open_
    for environment in environments:
        environment.close()
    eventually(lambda: not running_in(tmp_path), 20, pause=0.05)


@pytest.fixture
def runner(opened):
    return lambda **keys: opened({"r.py": RUNNER}, environment="r.py:Runner", max_turns=20, **keys)


def started(environment, task=0, seed=0):
    (episode := Episode(environment, Attempt(ROW, (task,), (seed,)))).start()
    return episode


def result(episode, name, **arguments):
    episode.respond(Parts(calls=[Call(name, arguments)]))
    return episode.trajectory.messages[-1]["content"]


def finish(episode):
    episode.respond(Parts(content="Done."))
    return episode.trajectory


def test_each_fault_of_a_call_goes_back_to_the_model(runner):
    episode = started(runner(max_result_chars=100))
    assert result(episode, "run", code="1 + 1") == "2"
    assert result(episode, "run", code="1 / 0") == "{'error': 'division by zero'}"
    assert "unexpected keyword argument 'cod'" in result(episode, "run", cod="1")
    assert result(episode, "run", code="sys.exit(3)") == "{'error': '3'}"
    assert result(episode, "run", code="input()") == "{'error': 'EOF when reading a line'}"
    assert (
        result(episode, "run", code="'\\ud800' + 'a' * 999")
        == f"?{'a' * 99}\n[900 more characters are left out]"
    )
    assert result(episode, "run", code="[{'type': 'text', 'text': 'Hi'}]") == "Hi"
    for private in ("reset", "get_reward", "__init__"):
        assert result(episode, private) == f"{{'error': 'Tool {private} not found.'}}"
    episode.respond(Parts(content="<tool_call>{"), has_malformed_call=True)
    assert "could not be read" in episode.trajectory.messages[-1]["content"]
    ended = finish(episode)
    assert (ended.ending, ended.rewards) == (Ending.ANSWERED, {"Runner": 6})
    assert (ended.tool_calls, ended.tool_errors, ended.invalid_calls) == (11, 8, 4)


def test_a_slow_tool_is_interrupted_and_its_environment_lives_on(runner, tmp_path):
    episode = started(runner(tool_timeout=1))
    daemon = "subprocess.Popen(['sleep', '600'], start_new_session=True).wait()"
    for name, arguments in (("run", {"code": daemon}), ("nap", {"seconds": 600})):
        assert result(episode, name, **arguments) == "{'error': 'The tool took more than 1 s.'}"
    assert result(episode, "nap", seconds=0) == "Awake."
    assert any(process.name() == "sleep" for process in running_in(tmp_path))
    assert finish(episode).rewards == {"Runner": 1}
    eventually(lambda: len(running_in(tmp_path)) == 1, 20, pause=0.05)  # The host.
    assert not list(tmp_path.glob("scratch*"))


@pytest.mark.parametrize("code", ["os.kill(os.getpid(), signal.SIGKILL)", "sum(range(10**15))"])
@pytest.mark.slow
def test_a_crash_or_a_hang_that_ignores_signals_ends_only_its_rollout(runner, monkeypatch, code):
    monkeypatch.setattr(connection, "GRACE_SECONDS", 0.5)
    environment = runner(tool_timeout=1)
    lost, other = started(environment), started(environment)
    assert "error" in result(lost, "run", code=code)
    assert (lost.trajectory.ending, lost.trajectory.rewards) == (Ending.CRASHED, {"Runner": None})
    assert result(other, "run", code="self.count") == "1"


def test_rollouts_run_at_once_and_share_their_task_but_not_their_draws(runner):
    environment = runner()
    episodes = [started(environment, *seeds) for seeds in ((0, 1), (0, 2), (1, 1))]
    first, second, third = (episode.trajectory.messages[0]["content"].split() for episode in episodes)
    assert first == second and first[1] != third[1] and first[2] != third[2]
    # Each waits until all three have begun.
    waiting = "any(iter(lambda: sum('here' in name for name in os.listdir()) == 3 or None, False))"
    meet = f"open(f'here{{os.getpid()}}', 'w') and {waiting} and random.random()"
    with ThreadPoolExecutor(3) as threads:
        draws = list(threads.map(lambda episode: float(result(episode, "run", code=meet)), episodes))
    assert draws[0] != draws[1]


def test_a_socket_that_a_file_opens_as_it_is_imported_is_not_shared(opened):
    source = '''
        import socket
        opened = socket.create_server(("127.0.0.1", 0))
        def port() -> int:
            """Its port."""
            return opened.getsockname()[1]
    '''
    environment = opened({"t.py": source}, tools=("t.py:port",))
    assert len({result(episode, "port") for episode in (started(environment), started(environment))}) == 2


@pytest.mark.parametrize(
    "work",
    [
        "lambda: pool.submit(int, 8).result()",
        pytest.param(
            "lambda: int(__import__('torch').ones(8, 10**6).exp().log().mean(1).sum() + 0.5)",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_threads_that_a_file_starts_as_it_is_imported_do_not_hang_its_tools(opened, monkeypatch, work):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    source = f'''
        from concurrent.futures import ThreadPoolExecutor
        pool, work = ThreadPoolExecutor(1), {work}
        work()
        def eight() -> int:
            """Gives 8."""
            return work()
    '''
    assert result(started(opened({"t.py": source}, tools=("t.py:eight",))), "eight") == "8"


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("class Vault", "class Safe", "vault.py has no class `Vault`; it has Safe"),
        ("class Vault", "import gone\nclass Vault", "vault.py fails on import: ModuleNotFoundError"),
        ("class Vault", "import os; os._exit(1)\nclass Vault", "loading `vault.py:Vault` ended its process"),
        ("def reset", "def _reset", "has no method `reset`"),
        ('"""Gives the code."""', "", "the tool `peek` cannot be described .* no docstring"),
        ("code, **row", "code, door", "(?s)tasks.jsonl, row 7: `reset` of `vault.py:Vault` fails .*'door'"),
        ("float(self.opened)", "1 / 0", r'(?s)row 7: `get_reward` of .* fails .*File "vault.py", line \d+'),
        ("float(self.opened)", "None", "row 7: `get_reward` of .* gives None; make it give a finite number"),
        ("float(self.opened)", "float('inf')", "gives inf"),
    ],
)
def test_a_broken_environment_is_named_with_its_row(opened, old, new, said):
    with pytest.raises(UserError, match=said):
        finish(started(opened({"vault.py": VAULT.replace(old, new)}, environment="vault.py:Vault")))


@pytest.mark.slow
def test_each_rollout_has_its_own_mcp_server_and_one_that_dies_or_hangs_is_replaced(opened, tmp_path):
    environment = opened({"notes.py": SERVER}, tools=({"mcp": ["python", "notes.py"]},), tool_timeout=3)
    (definition,) = (tool["function"] for tool in environment.definitions)
    assert (definition["name"], definition["parameters"]["required"]) == ("note", ["text"])
    one, other = started(environment), started(environment)
    said = [result(episode, "note", text=text) for episode, text in ((one, "a"), (other, "b"), (one, "c"))]
    assert said == ["a", "b", "a,c"]
    assert "error" in result(one, "note") and result(one, "note", text="d") == "a,c,d"
    assert result(one, "note", text="die") == str({"error": "The tool's server has stopped."})
    assert "took more than 3 s" in result(other, "note", text="hang")
    assert result(one, "note", text="e") == "e"
    assert [finish(episode).ending for episode in (one, other)] == [Ending.ANSWERED] * 2
    eventually(lambda: len(running_in(tmp_path)) == 1, 20, pause=0.05)  # The host.
    (tmp_path / "notes.py").write_text(f"{SERVER}\n# Edited.")
    with pytest.raises(UserError, match=r"the source of `python notes\.py` has changed"):
        result(started(environment), "note", text="f")


@pytest.mark.slow
def test_a_stateless_mcp_server_serves_one_rollout_after_another(opened):
    environment = opened({"notes.py": SERVER}, tools=({"mcp": ["python", "notes.py"], "stateless": True},))
    assert [result(started(environment), "note", text=text) for text in "ab"] == ["a", "a,b"]


@pytest.mark.slow
@pytest.mark.parametrize("command", [["no-such-program", "secret"], ["python", "-c", "'secret'"]])
def test_an_mcp_server_that_cannot_start_is_refused_without_its_arguments(opened, command):
    with pytest.raises(UserError, match=f"objective.tools: `{command[0]}` did not start") as refusal:
        opened({}, tools=({"mcp": command},))
    assert "secret" not in str(refusal.value)


def test_two_tools_of_one_name_are_refused(opened):
    with pytest.raises(UserError, match="2 tools are called `peek`"):
        files = {"vault.py": VAULT, "t.py": 'def peek() -> str:\n    """Peeks."""'}
        opened(files, environment="vault.py:Vault", tools=("t.py:peek",))


@pytest.mark.slow
def test_nothing_outlives_a_trainer_that_is_killed_while_a_tool_hangs(tmp_path):
    (tmp_path / "r.py").write_text(RUNNER)
    trainer = f"""
        import sys
        from pathlib import Path
        from {__name__} import *
        keys = AgentKeys(environment="r.py:Runner")
        episode = started(Environment(AgentSpec.read(Path(sys.argv[1]), keys, "objective", Data(()))))
        result(episode, "run", code="os.system('setsid sleep 600 &'), sum(range(10**15))")
    """
    with subprocess.Popen([sys.executable, "-c", dedent(trainer), tmp_path]) as process:
        try:
            eventually(lambda: any(other.name() == "sleep" for other in running_in(tmp_path)), 120, pause=0.1)
        finally:
            process.send_signal(signal.SIGKILL)
    eventually(lambda: not running_in(tmp_path), 20, pause=0.05)
