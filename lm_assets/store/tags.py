"""Names for models. A tag is a series of numbered moves, each written once, and the last one stands.

Object storage lets one writer create a key, so two machines that move a tag at once both leave their mark.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from lm_assets.errors import UserError
from lm_assets.store.outputs import TAGS, output_path
from lm_assets.store.shared import SharedStore
from lm_assets.store.store import Store
from lm_assets.store.versioned_json import now, stamped

ROLLBACKS = 5
"""How many earlier models a tag can go back to."""

Stack = list[dict[str, str]]
"""The `asset` and `fingerprint` of a tag's model, and then of those that it would roll back to."""


@dataclass(frozen=True)
class Move:
    action: str
    models: Stack
    """Empty once the tag is removed."""
    time: str = field(default_factory=now)


def tag_path(store: Store, name: str) -> Path:
    return output_path(store, TAGS, name)


def current_tags(store: Store) -> dict[str, Move]:
    last = {name: _read(store, name, numbers[-1]) for name, numbers in _numbers(store).items()}
    return {name: move for name, move in last.items() if move.models}


def tag_history(store: Store, name: str) -> list[Move]:
    return [_read(store, name, number) for number in _numbers(store).get(name, ())]


def move_tag(store: Store, name: str, action: str, change: Callable[[Stack], Stack]) -> Stack:
    """`change` is asked again if another machine moves the tag first."""
    while True:
        number = max(_numbers(store).get(name, [0]))
        before = _read(store, name, number).models if number else []
        if (after := change(before)[: ROLLBACKS + 1]) == before:
            return before
        key, move = _key(name, number + 1), asdict(Move(action, after))
        store.set_note(key, move)
        if store.note(key) == stamped(move):
            return after


def _numbers(store: Store) -> dict[str, list[int]]:
    keys = {f"{path.parent.name}/{path.name}" for path in store.root.glob("tags/*/*.json")}
    numbers: dict[str, list[int]] = {}
    for key in sorted(keys.union(store.remote.listing("tags")) if isinstance(store, SharedStore) else keys):
        name, _, number = key.removesuffix(".json").partition("/")
        if number.isdecimal():
            numbers.setdefault(name, []).append(int(number))
    return numbers


def _read(store: Store, name: str, number: int) -> Move:
    note = store.note(key := _key(name, number)) or {}
    try:
        return Move(note["action"], note["models"], note["time"])
    except KeyError:
        raise UserError(
            f"{store.url or store.root.name}/{key}.json is damaged. Delete it, and the tag `{name}` "
            "is as it was before that move."
        ) from None


def _key(name: str, number: int) -> str:
    return f"tags/{name}/{number:08}"
