"""The keys and values of finished sequences, kept for later prompts that start alike."""

from collections import OrderedDict, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from threading import RLock

import torch

from lm_assets.inference.kv_cache import Layout, Span
from lm_assets.inference.sampling import Request

_NODE_TOKENS = 256
_NODES_AT_ONCE = 8

Keys = tuple[Hashable, ...]


@dataclass(eq=False)
class _Node:
    """Consecutive tokens, in a radix tree of sequences."""

    siblings: dict[Hashable, "_Node"]
    keys: Keys
    states: torch.Tensor
    """A row for each token, as `Pool.read` gives them."""
    children: dict[Hashable, "_Node"] = field(default_factory=dict)
    """By their first token."""


class PrefixCache:
    """A sequence is known by its request's adapter and `token_keys`. Call `clear` when a weight changes.

    It holds copies, since a decoding step reads every page of a pool, whether or not an answer needs it.
    """

    def __init__(self) -> None:
        self.bytes, self._lock, self._layout = 0, RLock(), Layout()
        self._roots: dict[str | None, dict[Hashable, _Node]] = defaultdict(dict)
        self._nodes = OrderedDict[_Node, None]()
        """The least recently used come first, and each node comes before its parent."""

    def clear(self) -> None:
        """Any thread may call this."""
        with self._lock:
            self.shrink(0)
            self._roots.clear()

    def shrink(self, most_bytes: float) -> None:
        with self._lock:
            while self._nodes and self.bytes > most_bytes:
                node, _ = self._nodes.popitem(last=False)
                del node.siblings[node.keys[0]]
                self.bytes -= node.states.nbytes

    def restore(self, request: Request, prompt: Span) -> int:
        """Fills the prompt's pages as far as it can, and returns the count. The last token is left to run."""
        with self._lock:
            path, filled = self._path(request, request.token_keys[:-1]), 0
            for at in range(0, len(path), _NODES_AT_ONCE):
                states = torch.cat([node.states for node in path[at : at + _NODES_AT_ONCE]])
                prompt.pool.write(prompt, filled, states, self._layout)
                filled += len(states)
            return filled

    def keep(self, request: Request, tokens: list[int], spans: tuple[Span, Span], most_bytes: float) -> None:
        """Copies what it lacks of a prompt's span and an answer's, whose tokens these are, as far as fits."""
        with self._lock:
            self._layout, token_bytes = spans[0].pool.layout, spans[0].pool.token_bytes
            keys = (*request.token_keys, *tokens[: spans[1].length])[: int(most_bytes // token_bytes)]
            path = self._path(request, keys)
            known = sum(len(node.keys) for node in path)
            self.shrink(most_bytes - (len(keys) - known) * token_bytes)
            for span in spans:
                end = min(span.start + span.length, len(keys))
                for first in range(max(span.start, known), end, _NODE_TOKENS):
                    last = min(first + _NODE_TOKENS, end)
                    siblings = path[-1].children if path else self._root(request)
                    states = span.pool.read(span, first - span.start, last - span.start)
                    siblings[keys[first]] = node = _Node(siblings, keys[first:last], states)
                    path.append(node)
                    self._nodes[node] = None
                    self.bytes += states.nbytes
            self._touch(path)

    def _root(self, request: Request) -> dict[Hashable, _Node]:
        return self._roots[request.adapter.name if request.adapter else None]

    def _path(self, request: Request, keys: Keys) -> list[_Node]:
        """The nodes that spell the longest known start of the keys. They count as used."""
        path, siblings, at = [], self._root(request), 0
        while at < len(keys) and (node := siblings.get(keys[at])):
            pairs = list(zip(node.keys, keys[at : at + len(node.keys)], strict=False))
            count = next((n for n, (ours, theirs) in enumerate(pairs) if ours != theirs), len(pairs))
            path.append(node if count == len(node.keys) else _split(node, count))
            siblings, at = path[-1].children, at + count
        self._touch(path)
        return path

    def _touch(self, path: list[_Node]) -> None:
        for node in reversed(path):
            self._nodes[node] = None
            self._nodes.move_to_end(node)


def _split(node: _Node, count: int) -> _Node:
    """Moves a node's first tokens into a new parent, which it returns."""
    head, tail = node.states[:count].clone(), node.states[count:].clone()
    node.siblings[node.keys[0]] = parent = _Node(node.siblings, node.keys[:count], head)
    node.siblings, node.keys, node.states = parent.children, node.keys[count:], tail
    parent.children[node.keys[0]] = node
    return parent
