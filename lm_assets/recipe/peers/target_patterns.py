"""Turns peft's regular expression for target layers into the suffixes that `adapter.targets` takes."""

import re

_MAX_CHOICES = 2000
_WILDCARD = re.compile(r"(?:\[\\d]|\[0-9]|\\d|(?<!\\)\.)[+*]\??")
_GROUP = re.compile(r"\((?:\?:)?([^()]*)\)(\??)")


def suffixes(pattern: str) -> list[str] | None:
    """The layer names that a pattern matches. None unless it has only alternatives and leading wildcards."""
    pending = [f"({_WILDCARD.sub('#', pattern.strip())})"]
    tails: set[str] = set()
    for _ in range(_MAX_CHOICES):
        if not pending:
            return _shortest(tails)
        text = pending.pop()
        if group := _GROUP.search(text):
            choices = group[1].split("|") + [""] * len(group[2])
            pending += [text[: group.start()] + choice + text[group.end() :] for choice in choices]
        elif plain := re.fullmatch(r"\^?(?:[\w.#]*#)?\.?(\w[\w.]*)\$?", text.replace("\\.", ".")):
            tails.add(plain[1])
        else:
            break
    return None


def _shortest(tails: set[str]) -> list[str]:
    """Drops the module from a name found under several, since `(mlp|attn).(up|q)` also spells `mlp.q`."""
    names = set()
    for tail in tails:
        name = tail.rpartition(".")[2]
        shared = sum(other.rpartition(".")[2] == name for other in tails) > 1
        names.add(name if shared and not re.search(r"(^|\.)\d+\.", tail) else tail)
    return sorted(names)
