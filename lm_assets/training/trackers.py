"""Reports metrics through accelerate's trackers. A tracker's failure never stops training."""

import threading
import uuid
from pathlib import Path
from typing import Any

from accelerate import PartialState
from accelerate.tracking import TensorBoardTracker, WandBTracker

from lm_assets.errors import first_line
from lm_assets.progress import Log
from lm_assets.recipe.schema import Tracking
from lm_assets.store.folder import open_folder

_PATIENCE_SECONDS = 20
_WANDB = "wandb.json"


class Trackers:
    def __init__(
        self,
        tracking: Tracking,
        run: Path,
        name: str,
        config: dict[str, Any],
        log: Log,
        url: str | None = None,
    ) -> None:
        """`url` is the run's folder in object storage."""
        self.url = url
        self.tracking, self.run, self.name, self.config, self.log = tracking, run, name, config, log
        self.links: dict[str, str] = {}
        self._open: dict[str, Any] = {}

    def start(self, step: int) -> None:
        """`step` is the first that will be reported."""
        for name in self.tracking.trackers:
            try:
                PartialState()  # The trackers need accelerate's state, which a worker has made already.
                self._open[name] = self._wandb() if name == "wandb" else self._tensorboard(step)
            except Exception as error:
                self.log(f"Training goes on without {name}: {first_line(error)}")

    def report(self, values: dict[str, float], step: int) -> None:
        for name, tracker in list(self._open.items()):
            try:
                tracker.log(values, step)
            except Exception as error:
                self.log(f"Training goes on without {name}: {first_line(error)}")
                del self._open[name]

    def finish(self) -> None:
        for tracker in self._open.values():
            # A server that has gone away would be retried for hours. The files stay in the run's folder.
            closing = threading.Thread(target=tracker.finish, daemon=True)
            closing.start()
            closing.join(3 * _PATIENCE_SECONDS)

    def _wandb(self) -> Any:
        import wandb

        settings = {"init_timeout": _PATIENCE_SECONDS, "console": "off", "silent": True}
        options = {"name": self.name, "dir": self.run, "config": self.config, "settings": settings}
        options |= self._wandb_identity()
        try:
            (tracker := WandBTracker(self.tracking.project, resume="allow", **options)).start()
        except Exception as error:
            self.log(f"wandb is not reachable ({first_line(error)}). Logging offline, for `wandb sync`.")
            wandb.teardown()  # The failed attempt still holds the run's id.
            (tracker := WandBTracker(self.tracking.project, mode="offline", **options)).start()
        run = tracker.run
        self.links["wandb"] = str(Path(run.dir).parent) if run.offline else run.url
        return tracker

    def _wandb_identity(self) -> dict[str, Any]:
        """The id under which a resumed run goes on reporting, also from another machine."""
        folder = open_folder(self.run, self.url, "trackers" if self.url else "")
        if not (identity := folder.read_json(_WANDB)):
            folder.write_json(_WANDB, identity := {"id": uuid.uuid4().hex[:12]})
        return identity

    def _tensorboard(self, first_step: int) -> Any:
        (tracker := TensorBoardTracker("tensorboard", self.run, purge_step=first_step)).start()
        self.links["tensorboard"] = str(self.run / "tensorboard")
        return tracker
