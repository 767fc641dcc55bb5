"""One workload: built unbroken, and then again and again in new projects, through kills."""

import json
import shutil
import signal
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path

from lm_assets.store.outputs import current_outputs
from lm_assets.store.result import CARD, MANIFEST
from lm_assets.store.store import Store
from lm_assets_tests.faults.moments import Action, Timeline
from lm_assets_tests.project import Project

_WEIGHTS = dict.fromkeys(("steps", "save", "samples", "replies", "publishing"), 2)
# These tell of the last process's work and speed, and so does a model card.
_OF_ONE_RUN = {
    CARD,
    "seconds",
    "tokens_per_second",
    "peak_memory_gb",
    "resumed_from_step",
    "computed",
    "reused",
}


class Trial:
    def __init__(self, commands, workload, model):
        self.commands, self.workload, self.model = commands, workload, model
        self.kills, self.counts = Counter(), Counter()
        whole = self._new_project()
        self.asset = whole.graph().recipe.result_asset
        actions, _ = self._run(whole, None, cold=False)
        stored = Store(whole.path).stored()
        self.timeline = Timeline(actions, {fingerprint: asset for asset, fingerprint in stored})
        self.expected = _contents(whole)

    def draw(self, chance, count):
        """Aims for one build, at the moments that are furthest short of their share."""
        moments = chance.sample(sorted(self.timeline.places), len(self.timeline.places))
        chosen = sorted(moments, key=lambda moment: self.kills[moment] / _WEIGHTS.get(moment, 1))[:count]
        aims = sorted(self.timeline.aim(moment, chance) for moment in chosen)
        if "start" in chosen:  # Each rerun has a start, in which it clears up after the run before it.
            aims.insert(chance.randrange(len(aims)), aims.pop(0))
        return aims

    def build(self, aims, cold):
        """Kills a new project's build and its reruns, and lets the last end. Gives the kills' moments."""
        project, hit = self._new_project(), []
        for aim in [*aims, None]:
            actions, killed = self._run(project, aim, cold)
            if not killed:
                break
            hit.append(self.timeline.moment(actions[-1]))
            self.counts.update({"cold kills": cold, "kills of the command alone": aim.alone})
        found = _contents(project)
        unlike = sorted(name for name in found | self.expected if found.get(name) != self.expected.get(name))
        assert not unlike, f"{project.path} differs from the unbroken build in {unlike}"
        self.kills.update(hit)
        self.counts["finished reruns"] += bool(hit)
        shutil.rmtree(project.path.parent)
        return hit

    def _new_project(self):
        folder = Path(tempfile.mkdtemp(dir=self.commands.scratch), "project")
        return self.workload.write(Project(folder, self.model))

    def _run(self, project, aim, cold):
        """Gives its actions, and whether it was killed before it could end."""
        known, actions = self.workload.kept(project), [Action(time.monotonic())]
        with self.commands.start(project.path, self.asset, cold) as command:

            def follow(deadline=None):
                yield actions[-1]
                while announced := command.next_action(deadline):
                    own = announced.replace(str(project.path), "")
                    actions.append(actions[-1].followed_by(own, time.monotonic()))
                    yield actions[-1]

            if not aim:
                list(follow())
            elif self.timeline.reach(aim.place, follow()):
                if aim.delay:
                    list(islice(follow(time.monotonic() + aim.delay), 2))
                command.kill(aim.alone)
        killed = bool(aim) and command.status == -signal.SIGKILL
        assert killed or command.status == 0, (project.path / "log").read_text()
        assert "is whole" in project.command("verify")
        assert all((link / MANIFEST).exists() for link in project.path.glob("outputs/*/[!.]*")), project.path
        asked, kept = self.workload.asked(actions), self.workload.kept(project)
        assert known <= kept and not asked & known, f"{project.path} lost or asked again what it had kept"
        lost = asked - kept
        assert len(lost) <= self.workload.in_flight * killed, f"{project.path} lost the answers {lost}"
        self.counts["answers lost in flight"] += len(lost)
        return actions, killed


def _contents(project):
    """The outputs, and each result's files and metrics."""
    store = Store(project.path)
    found = {f"outputs/{asset}": fingerprint for (_, asset), fingerprint in current_outputs(store).items()}
    for asset, fingerprint in store.stored():
        manifest = json.loads((store.result_path(asset, fingerprint) / MANIFEST).read_text())
        for name, value in (manifest["files"] | manifest["metrics"]).items():
            if name not in _OF_ONE_RUN:
                found[f"{asset}/{fingerprint[:8]}/{name}"] = value
    return found
