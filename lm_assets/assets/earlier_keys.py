"""Keeps a model that was stored under an earlier key, where a later setting need not retrain it."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from lm_assets.engine.node import Node
from lm_assets.store.records import last_builds


class Successor(Node):
    """It is `former` where `adopts` says so, and otherwise `own`. The two differ only in their settings."""

    def __init__(self, own: Node, former: Node, adopts: Callable[[Node], bool]) -> None:
        vars(self).update(vars(own))
        self._choices, self._adopts = (own, former), adopts
        # Until its inputs are built, a plan compares it with its last build.
        last = last_builds(own.store, own.recipe).get(own.asset, {}).get("")
        if last and (own.settings.keys() - former.settings.keys()).isdisjoint(last["settings"]):
            self.settings = former.settings

    @cached_property
    def identity(self) -> dict[str, Any]:
        own, former = self._choices
        chosen = former if not own.stored() and self._adopts(former) else own
        self.settings = chosen.settings
        return chosen.identity
