"""The model that a recipe or a tag stands for now."""

import gc
import math
import time
from threading import Lock, Thread

from lm_assets.errors import UserError, first_line
from lm_assets.models.hardware.memory import out_of_memory
from lm_assets.progress import Log
from lm_assets.registry.loading import image_support
from lm_assets.registry.references import find_model
from lm_assets.registry.thresholds import held_back, model_to_serve
from lm_assets.serving.chat_model import ChatModel
from lm_assets.serving.shared_bases import SharedBases
from lm_assets.store.result import Result
from lm_assets.store.store import Store
from lm_assets.store.tags import current_tags

_RETRY_SECONDS = 60
# transformers and peft patch torch for every thread while they load, so two loads at once spoil each other.
_LOADING = Lock()


class Following:
    """Keeps the model that `ref` names loaded. A request finishes on the model that it started with."""

    def __init__(
        self, store: Store, ref: str, batch_size: int, log: Log, shared: SharedBases | None = None
    ) -> None:
        self.store, self.ref, self.batch_size, self.log, self._shared = store, ref, batch_size, log, shared
        model, remark = model_to_serve(store, ref, log)
        if remark:
            log(remark)
        self.model = self._load(model)
        self._lock, self._last_warning = Lock(), ""
        self._failed: dict[str, float] = {}
        """The model that `ref` names and that could not be loaded, if any, and when to try it again."""

    def current(self) -> ChatModel:
        """Waits for a new model to load. If it cannot be, the old one answers, and no retry is waited for."""
        with self._lock:
            try:
                new = (result := find_model(self.store, self.ref)).fingerprint
                if new not in self._failed:
                    self._failed.clear()
                    if new != self.model.fingerprint:
                        self._refuse_unless_passed(result)
                        self._use(self._try_loading(result))
                elif self._failed[new] <= time.monotonic():
                    self._failed[new] = math.inf
                    Thread(target=self._retry, args=(result,), daemon=True).start()
            except Exception as error:
                self._warn(first_line(error))
            return self.model

    def _try_loading(self, result: Result) -> ChatModel | None:
        if prefixes := self.model.generator.prefix_cache:
            prefixes.clear()
        gc.collect()  # Frees the model before the old one.
        try:
            return self._load(result)
        except Exception as error:
            if too_large := out_of_memory(error):
                self._warn(f"memory cannot hold {result.fingerprint[:12]} beside it; restart to serve that.")
            else:
                self._warn(first_line(error))
        gc.collect()  # Frees what was loaded of it.
        self._failed[result.fingerprint] = math.inf if too_large else time.monotonic() + _RETRY_SECONDS
        return None

    def _retry(self, result: Result) -> None:
        loaded = self._try_loading(result)
        with self._lock:
            if result.fingerprint in self._failed:  # Otherwise, `ref` has moved on meanwhile.
                self._use(loaded)

    def _use(self, loaded: ChatModel | None) -> None:
        if loaded:
            self.model, self._last_warning = loaded, ""
            self._failed.clear()
            self.log(f"`{self.ref}` is now the model {loaded.fingerprint[:12]}.")

    def _warn(self, reason: str) -> None:
        line = f"Still serving the model {self.model.fingerprint[:12]}: {reason}"
        if line != self._last_warning:
            self._last_warning = line
            self.log(line)

    def _refuse_unless_passed(self, model: Result) -> None:
        """A tag was guarded when it moved."""
        if self.ref not in current_tags(self.store) and (reason := held_back(self.store, self.ref, model)):
            raise UserError(f"the model {model.fingerprint[:12]} is held back, since {reason}.")

    def _load(self, result: Result) -> ChatModel:
        images = image_support(self.store, result, is_wanted=lambda: True, may_download=False)
        with _LOADING:
            model = ChatModel(
                self.store, result, self.batch_size, self._shared, keep_prefixes=True, images=images
            )
        if model.sharing:
            self.log(f"`{self.ref}` {model.sharing}.")
        return model
