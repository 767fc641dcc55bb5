"""The builds that are killed. Each writes its recipe and data into a project."""

import json
from contextlib import contextmanager
from functools import partial

from lm_assets_tests.agents import vault
from lm_assets_tests.chat_server import ChatServer
from lm_assets_tests.images import vlms
from lm_assets_tests.teacher.taught import questions, teach
from lm_assets_tests.training.sampled import GRPO, prompted, stopping_often

_TRAIN = {"steps": 12, "checkpoint_every": 3}
_PLAIN = {"init": "default"}
_CONCURRENCY = 4


class Workload:
    in_flight = 0
    """The most answers of a teacher that one kill may lose."""

    def __init__(self, write):
        self.write = write

    def asked(self, actions):
        """The answers that a teacher gave in the run with these actions."""
        return set()

    def kept(self, project):
        """The answers on disk, named as in `asked`."""
        return set()


class _ServedTeacher(Workload):
    in_flight = _CONCURRENCY

    def __init__(self, server):
        self.server = server

    def write(self, project):
        # So many that their files are joined at the end.
        teacher = self.server.model | {"concurrency": _CONCURRENCY}
        return teach(project, teacher, questions(70), adapter=_PLAIN, train=_TRAIN)

    def asked(self, actions):
        return set(map(self.server.reply, self.server.asked()))

    def kept(self, project):
        batches = (json.loads(path.read_text())["replies"] for path in _reply_files(project))
        return {entry["reply"]["message"]["content"] for batch in batches for entry in batch.values()}


class _LocalTeacher(Workload):
    """Each answer is a file, which is named by its content."""

    in_flight = 1

    def __init__(self, folder):
        self.folder = stopping_often(folder)

    def write(self, project):
        answers = {"samples": 2, "max_new_tokens": 16}
        return teach(project, str(self.folder), questions(12), answers, adapter=_PLAIN, train=_TRAIN)

    def asked(self, actions):
        written = (action.name for action in actions if action.name.startswith("os.rename"))
        return {name.rpartition("/")[2] for name in written if "/replies/" in name}

    def kept(self, project):
        return {path.name for path in _reply_files(project)}


def _reply_files(project):
    return project.path.glob(".lm_assets/replies/*/[!.]*.json")


def _supervised(project):
    return project.recipe(adapter={"dropout": 0.1}, train=_TRAIN)


def _sharded(project):
    return project.recipe(adapter=None, train=_TRAIN | {"processes": 2, "sharding": "fsdp"})


def _dpo(project):
    data = {"sources": ["bundled:order_pairs.jsonl"], "validation": 8}
    return project.recipe(data=data, objective={"type": "dpo"}, adapter=_PLAIN, train=_TRAIN)


def _grpo(project):
    return prompted(project, GRPO, train={"steps": 8, "batch_size": 2, "checkpoint_every": 3})


def _agent(model, project):
    if not model.exists():
        vault.save_calling_model(model)
    rows = [{"prompt": "Open the vault.", "code": 1 + row % 2, "n": row} for row in range(8)]
    train = {"steps": 6, "batch_size": 2, "checkpoint_every": 3}
    settings = {"model": {"name": str(model)}, "data": {"validation": 1}, "train": train}
    return vault.with_vault(project, rows=rows, objective={"max_new_tokens": 64}, **settings)


def _images(model, project):
    if not model.exists():
        vlms.save(model, "idefics3")
    settings = {"model": {"name": str(model)}, "data": {"validation": 2}, "output": {"labels": True}}
    return vlms.labelled(project).recipe(**settings, adapter={"rank": 2}, train=_TRAIN)


@contextmanager
def workloads(scratch):
    """By name."""
    with ChatServer(str.upper) as server:
        yield {
            "supervised": Workload(_supervised),
            "sharded": Workload(_sharded),
            "dpo": Workload(_dpo),
            "grpo": Workload(_grpo),
            "agent": Workload(partial(_agent, scratch / "caller")),
            "images": Workload(partial(_images, scratch / "idefics")),
            "served-teacher": _ServedTeacher(server),
            "local-teacher": _LocalTeacher(scratch / "teacher"),
        }
