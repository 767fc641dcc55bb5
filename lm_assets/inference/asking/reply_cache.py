"""One model's replies so far, by request, so that none is paid for twice. `gc` leaves them alone."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.store.folder import open_folder
from lm_assets.store.hashing import hash_value
from lm_assets.store.versioned_json import readable, stamped

_FILES_LEFT_LOOSE = 64


class ReplyCache:
    """Each batch is a file named by the hash of its content, so a damaged one is passed over."""

    def __init__(self, folder: Path, url: str | None, subfolder: str = "") -> None:
        self._folder = open_folder(folder, url, subfolder)
        self._known: dict[str, dict[str, Any]] = {}
        self._files: dict[str, dict[str, Any]] = {}
        for name in self._folder.names():
            batch = readable(self._folder.read_json(name), f"{url or folder}/{name}")
            if batch and name == _name(batch):
                self._remember(name, batch["replies"])

    def get(self, request: ChatRequest) -> ChatReply | None:
        """The kept reply, or None where the model has to be asked."""
        if not (entry := self._known.get(request.key)):
            return None
        reply, limit = ChatReply(**entry["reply"]), request.max_new_tokens
        if limit > entry["limit"] and reply.fault not in (None, "a refusal"):
            return None
        if limit < min(reply.tokens, entry["limit"]):
            return ChatReply(fault="cut off", tokens=limit)
        return reply

    def missing(self, requests: Iterable[ChatRequest]) -> dict[str, ChatRequest]:
        """The requests that have no kept reply, by key, so that equal ones are asked once."""
        return {request.key: request for request in requests if not self.get(request)}

    def add(self, replies: Iterable[tuple[ChatRequest, ChatReply]]) -> None:
        """Several threads may call it at once."""
        batch = {ask.key: {"limit": ask.max_new_tokens, "reply": asdict(reply)} for ask, reply in replies}
        if batch:
            self._write(batch)

    def compact(self) -> None:
        """Joins the many small files of a run. The caller holds the model's lock."""
        loose = [name for name, replies in self._files.items() if len(replies) <= _FILES_LEFT_LOOSE]
        if len(loose) > _FILES_LEFT_LOOSE:
            joined = self._write({key: self._known[key] for name in loose for key in self._files[name]})
            self._folder.remove(replaced := set(loose) - {joined})
            self._files = {name: replies for name, replies in self._files.items() if name not in replaced}

    def _write(self, replies: dict[str, Any]) -> str:
        name = _name(batch := stamped({"replies": replies}))
        self._folder.write_json(name, batch)
        self._remember(name, replies)
        return name

    def _remember(self, name: str, replies: dict[str, Any]) -> None:
        self._files[name] = replies
        for key, entry in replies.items():
            self._known[key] = max(self._known.get(key, entry), entry, key=_preference)


def _name(batch: dict[str, Any]) -> str:
    return f"{hash_value(batch)}.json"


def _preference(entry: dict[str, Any]) -> tuple[bool, int]:
    return not entry["reply"]["fault"], entry["limit"]
