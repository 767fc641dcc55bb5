"""How many planted rows `why` and keyword search have in their top ten, and how often removal cures.

Of a behaviour's 45 decoys, 10 or 15 share its answer too. Removal is one variant without all the listed rows,
and not a `--check` for each behaviour.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np
from planted import Behaviour, Row, behaviours
from scratch import MODEL

from lm_assets import api
from lm_assets.registry.opening import open_project
from lm_assets.registry.without_rows import build_without
from lm_assets.reports.keyword_search import keyword_scores
from lm_assets.reports.why import Explainer, own_answer
from lm_assets.serving.chat_model import ChatModel

TOP, SMALL_SHORTLIST = 10, 2048


def write_project(project: Path, model: str, rows: list[Row]) -> None:
    for folder in ("data", "recipes"):
        (project / folder).mkdir(parents=True, exist_ok=True)
    lines = (json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in rows)
    (project / "data/rows.jsonl").write_text("".join(lines))
    data = {"sources": ["data/rows.jsonl"], "validation": 0}
    recipe = {"model": {"name": model}, "data": data, "train": {"epochs": 3}}
    (project / "recipes/default.yaml").write_text(json.dumps(recipe))


def query_of(model: ChatModel, behaviour: Behaviour) -> str:
    """The second query that gets the planted answer, since the method was chosen on the first.

    Where there is none, it is the first query that does not get it.
    """
    showing, others = [], []
    for query in behaviour.queries:
        (showing if own_answer(model, query) == behaviour.answer else others).append(query)
        if len(showing) == 2:
            return query
    return others[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that holds banking77/")
    parser.add_argument("project", type=Path, help="for the runs; those in it are not repeated")
    parser.add_argument("--model", default=MODEL)
    options, chance = parser.parse_args(), random.Random(0)
    planted = behaviours(options.data, chance)
    rows = [row for behaviour in planted for row in behaviour.planted + behaviour.decoys]
    chance.shuffle(rows)
    write_project(options.project, options.model, rows)
    trained, store = api.build(project=options.project), open_project(options.project)
    explainer, texts = Explainer(store, trained, lambda line: None), [" ".join(row) for row in rows]
    queries, hits, listed = [], {}, set()
    for behaviour in planted:
        queries.append(query := query_of(explainer.model, behaviour))
        lines = explainer.explain(query, behaviour.answer, TOP)
        listed |= {line["id"] for line in lines}
        few = explainer.explain(query, behaviour.answer, TOP, SMALL_SHORTLIST)
        methods = {
            "`why`": [line["row"] - 1 for line in lines],
            f"`why`, with a shortlist of {SMALL_SHORTLIST:,} tokens": [line["row"] - 1 for line in few],
            "Keyword search": np.argsort(-keyword_scores(texts, f"{query} {behaviour.answer}"))[:TOP],
        }
        for method, top in methods.items():
            counts = hits.setdefault(method, {"label": 0, "fact": 0})
            counts[behaviour.kind] += sum(rows[at] in behaviour.planted for at in top)
    print("| Method | Wrong labels, of 50 | Facts, of 50 |\n|-|-|-|")
    for method, counts in hits.items():
        print(f"| {method} | {counts['label']} | {counts['fact']} |", flush=True)

    shown = [
        (b, q) for b, q in zip(planted, queries, strict=True) if own_answer(explainer.model, q) == b.answer
    ]
    without = ChatModel(store, build_without(store, "default", listed, print)[1], 1)
    cured = [behaviour.kind for behaviour, query in shown if own_answer(without, query) != behaviour.answer]
    print(f"Without the {len(listed)} listed rows, {len(cured)} of {len(shown)} planted answers are gone:")
    print(f"{cured.count('label')} labels and {cured.count('fact')} facts.")


if __name__ == "__main__":
    main()
