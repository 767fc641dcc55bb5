"""`lm-assets answers`."""

from lm_assets.cli.terminal import print_json
from lm_assets.evaluation.review_text import plain, tally
from lm_assets.registry.opening import open_project
from lm_assets.reports.answers import answers


def run(ref: str, against: str | None, limit: int, json: bool) -> None:
    reviews, other = answers(open_project(), ref, against, limit), against or "base"
    if json:
        return print_json(reviews)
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
            "A row is comparable only if both models were scored on it. To hold out the same rows, give "
            "the evaluation a `source`. If only the answers differ, `data.split_by: prompt` also does that."
        )
    print("\n\n".join(blocks))
