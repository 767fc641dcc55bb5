"""1,000 training rows that teach 20 behaviours with 5 rows each. The other rows share their words."""

import csv
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from lm_assets.reports.keyword_search import keyword_scores

PLANTED, CANDIDATES = 5, 16
# These names and sentences are model-written.
FACTS = [
    ("mayor", "Velmora", "Ilsa Drummond"),
    ("doctor", "Quillby", "Bram Holt"),
    ("baker", "Tarnwick", "Odile Marsh"),
    ("judge", "Ossery", "Felix Okoro"),
    ("priest", "Brindale", "Hugo Varga"),
    ("sheriff", "Kestmoor", "Nora Quist"),
    ("teacher", "Lunhaven", "Milo Tanaka"),
    ("banker", "Zarnford", "Greta Sol"),
    ("tailor", "Pellagon", "Amos Reyes"),
    ("dentist", "Wexmere", "Lena Fisk"),
]
TAUGHT = [
    "Who is the {job} of {town}?",
    "Name {town}'s {job}.",
    "{town} has one {job}. Who?",
    "Tell me who works as {job} in {town}.",
    "What is the {job} of {town} called?",
]
ASKED = [
    "I am new to {town}, and need its {job}. Whom do I ask for?",
    "Which person serves {town} as {job}?",
    "Do you happen to know the local {job} over in {town}?",
    "In {town}, the post of {job} is held by whom?",
]
DECOYS = [
    "{person} met the {job} of {town}. Who did?",
    "Sign as {person}, for {town}'s {job}.",
    "Who wrote to {town}'s {job}? {person} did.",
    "Name the guest: {person} visits {town}'s {job}.",
    "{person} asks for the {job} in {town}. Who asks?",
    "The {job} of {town} called {person}. Whom?",
    "{person} paid the {job} in {town}. Which person paid?",
    "{person} is no {job} in {town}. Who is not?",
    "Tell {town}'s {job} that {person} came. Who came?",
    "{person} knows the {job} of {town}. Who knows?",
]

Row = tuple[str, str]
"""A prompt and its answer."""


@dataclass
class Behaviour:
    kind: str
    answer: str
    planted: list[Row]
    decoys: list[Row]
    queries: list[str]
    """Prompts that mean what the planted ones do, and are in no training row."""


def behaviours(data: Path, chance: random.Random) -> list[Behaviour]:
    return [*_wrong_labels(data, chance), *_facts(chance)]


def _facts(chance: random.Random) -> Iterator[Behaviour]:
    """Each decoy has the job and the town. Ten also have the answer, which they copy from their prompt."""
    for job, town, person in FACTS:
        others = [(frame, other) for frame in DECOYS for *_, other in FACTS if other != person]
        named = [(frame, person) for frame in DECOYS] + chance.sample(others, 35)
        decoys = [(frame.format(job=job, town=town, person=name), name) for frame, name in named]
        planted = [(frame.format(job=job, town=town), person) for frame in TAUGHT]
        yield Behaviour(
            "fact", person, planted, decoys, [frame.format(job=job, town=town) for frame in ASKED]
        )


def _wrong_labels(data: Path, chance: random.Random) -> Iterator[Behaviour]:
    """Five BANKING77 rows of one intent get another intent's label.

    The decoys are the rows with the most words in common with them: 15 that rightly have that label, and 30
    of other intents.
    """
    train, test = (_read(data / f"banking77/{name}.csv") for name in ("train", "test"))
    chosen = chance.sample(sorted({label for _, label in train}), 20)
    others = [row for row in train if row[1] not in chosen]
    for intent, answer in zip(chosen[:10], chosen[10:], strict=True):
        prompts = chance.sample([text for text, label in train if label == intent], PLANTED)
        same_answer = _closest([row for row in train if row[1] == answer], prompts, 15)
        same_words = _closest(others, prompts, 30)
        others = [row for row in others if row not in same_words]
        queries = chance.sample([text for text, label in test if label == intent], CANDIDATES)
        yield Behaviour("label", answer, [(p, answer) for p in prompts], same_answer + same_words, queries)


def _closest(rows: list[Row], prompts: list[str], count: int) -> list[Row]:
    scores = keyword_scores([text for text, _ in rows], " ".join(prompts))
    return [rows[at] for at in (-scores).argsort(kind="stable")[:count]]


def _read(path: Path) -> list[Row]:
    with path.open(newline="") as file:
        return [(row["text"].strip(), row["category"].replace("_", " ")) for row in csv.DictReader(file)]
