"""The model that a recipe or a tag stands for now."""

import gc
import time
from threading import Lock
from typing import NamedTuple

from lm_assets.errors import UserError, first_line
from lm_assets.inference.scheduler import Scheduler
from lm_assets.progress import Log
from lm_assets.registry.references import find_model
from lm_assets.registry.thresholds import held_back, model_to_serve
from lm_assets.serving.chat_model import ChatModel
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.tags import current_tags

_RETRY_SECONDS = 60


class Loaded(NamedTuple):
    model: ChatModel
    scheduler: Scheduler


class Following:
    """Keeps the model that `ref` names loaded. A request finishes on the model that it started with."""

    def __init__(self, store: Store, ref: str, batch_size: int, log: Log) -> None:
        self.store, self.ref, self.batch_size, self.log = store, ref, batch_size, log
        model, remark = model_to_serve(store, ref, log)
        if remark:
            log(remark)
        self.loaded = self._load(model)
        self._lock, self._last_warning = Lock(), ""
        self._failed: dict[str, float] = {}

    def current(self) -> Loaded:
        """Waits for a new model to load. If it cannot be, the old one goes on answering."""
        with self._lock:
            old = self.loaded.model.fingerprint
            try:
                new = (result := find_model(self.store, self.ref)).fingerprint
                if new != old and self._failed.get(new, 0) <= time.monotonic():
                    self._refuse_unless_passed(result)
                    self._failed[new] = time.monotonic() + _RETRY_SECONDS
                    gc.collect()  # Frees the model before the old one.
                    self.loaded, self._last_warning = self._load(result), ""
                    del self._failed[new]
                    self.log(f"`{self.ref}` is now the model {new[:12]}.")
            except Exception as error:
                if (line := f"Still serving the model {old[:12]}: {first_line(error)}") != self._last_warning:
                    self._last_warning = line
                    self.log(line)
            return self.loaded

    def _refuse_unless_passed(self, model: Result) -> None:
        """A tag was guarded when it moved."""
        if self.ref not in current_tags(self.store) and (reason := held_back(self.store, self.ref, model)):
            raise UserError(f"the model {model.fingerprint[:12]} is held back, since {reason}.")

    def _load(self, result: Result) -> Loaded:
        model = ChatModel(self.store, result, self.batch_size)
        return Loaded(model, Scheduler(model.generator))
