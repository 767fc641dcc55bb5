"""One model's replies so far, by request, so that none is paid for twice. `gc` leaves them alone."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from lm_assets.inference.asking.exchange import ChatReply, ChatRequest
from lm_assets.store.atomic import read_json, write_json
from lm_assets.store.hashing import hash_value
from lm_assets.store.remote import Remote
from lm_assets.store.versioned_json import readable, stamped

_FILES_LEFT_LOOSE = 64


class KeptReplies:
    """Each batch is a file that is written whole and named by its content; a damaged one is passed over."""

    def __init__(self, folder: Path, url: str | None) -> None:
        self.folder, self.remote = folder, Remote(url) if url else None
        self._known: dict[str, dict[str, Any]] = {}
        self._files: dict[str, dict[str, Any]] = {}
        names = self.remote.listing() if self.remote else [path.name for path in folder.glob("[!.]*.json")]
        for name in sorted(names):
            value = self.remote.read_json(name) if self.remote else read_json(folder / name)
            if (batch := readable(value, f"{url or folder}/{name}")) and name == _name(batch):
                self._take(name, batch["replies"])

    def get(self, request: ChatRequest) -> ChatReply | None:
        """None where it has to be asked."""
        if not (entry := self._known.get(request.key)):
            return None
        reply, limit = ChatReply(**entry["reply"]), request.max_new_tokens
        if limit > entry["limit"] and reply.fault:
            return None
        return (
            ChatReply(fault="cut off", tokens=limit) if limit < min(reply.tokens, entry["limit"]) else reply
        )

    def missing(self, requests: Iterable[ChatRequest]) -> dict[str, ChatRequest]:
        """By key, so that equal requests are one."""
        return {request.key: request for request in requests if not self.get(request)}

    def add(self, replies: Iterable[tuple[ChatRequest, ChatReply]]) -> None:
        """Several threads may call it at once."""
        if batch := {
            own.key: {"limit": own.max_new_tokens, "reply": asdict(reply)} for own, reply in replies
        }:
            self._write(batch)

    def compact(self) -> None:
        """Joins the many small files of a run. The caller holds the model's lock."""
        loose = [name for name, own in self._files.items() if len(own) <= _FILES_LEFT_LOOSE]
        if len(loose) > _FILES_LEFT_LOOSE:
            joined = self._write({key: self._known[key] for name in loose for key in self._files[name]})
            for name in set(loose) - {joined}:
                self.remote.remove(name) if self.remote else (self.folder / name).unlink(missing_ok=True)
                del self._files[name]

    def _write(self, replies: dict[str, Any]) -> str:
        name = _name(batch := stamped({"replies": replies}))
        self.remote.write_json(name, batch) if self.remote else write_json(self.folder / name, batch)
        self._take(name, replies)
        return name

    def _take(self, name: str, replies: dict[str, Any]) -> None:
        self._files[name] = replies
        for key, entry in replies.items():
            self._known[key] = max(self._known.get(key, entry), entry, key=_worth)


def _name(batch: dict[str, Any]) -> str:
    return f"{hash_value(batch)}.json"


def _worth(entry: dict[str, Any]) -> tuple[bool, int]:
    return not entry["reply"]["fault"], entry["limit"]
