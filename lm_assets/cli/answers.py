"""`lm-assets answers`."""

from json import dumps
from pathlib import Path

from lm_assets.evaluation.review_text import plain, tally
from lm_assets.registry.opening import open_project
from lm_assets.reports.answers import answers


def run(ref: str, against: str | None, limit: int, json: bool) -> None:
    reviews, other = answers(open_project(Path.cwd()), ref, against, limit), against or "base"
    if json:
        print(dumps(reviews, indent=2))
        return
    titles = {"worst": "The worst", "worse": "Worse than the base"}
    if against:
        titles = {"worse": f"Worse than {against}", "better": f"Better than {against}"}
    blocks = []
    for review in reviews:
        (_, examples), (name, value) = review["overall"].items()
        overall = f"{review['name']}: {name} is {value:.4g} over {examples:,} rows."
        blocks.append(f"{overall} Against {against or 'the base'}: {tally(review['counts'])}")
        for key, title in titles.items():
            blocks += [f"== {title} ==", plain(review[key], review["score"], other)] if review[key] else []
    if against and any(review["counts"]["not_compared"] for review in reviews):
        blocks.append(
            "A row is comparable only if both models were scored on it. To hold out the same rows after "
            "editing their answers, set `data.split_by: prompt`, or give the evaluation its own `source`."
        )
    print("\n\n".join(blocks))
