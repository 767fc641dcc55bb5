"""The defaults on fewer tokens, against a tuned plain LoRA."""

from itertools import product
from statistics import mean
from typing import Any

from scratch import MODEL
from short_runs import SETS, STEPS, Run, arguments, build_all, write_sets

# Its best rates on the first two sets, and for the unseen one their geometric mean.
PLAIN_RATES = {"gsm8k": 4e-3, "self_instruct": 2e-3, "wikitext2": 2.8e-3}
SHARES = {"half": 0.5, "three_quarters": 0.75, "equal": 1}
CONTENDERS = ("plain", *SHARES)


def settings(contender: str, dataset: str) -> dict[str, Any]:
    """The plain LoRA keeps the default momentum and schedule, which help it too."""
    if contender == "plain":
        return {"adapter": {"init": "default"}, "train": {"learning_rate": PLAIN_RATES[dataset]}}
    return {"train": {"steps": int(STEPS * SHARES[contender])}}


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=CONTENDERS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    options = parser.parse_args()
    write_sets(options.data, options.project)
    runs = {
        (dataset, who, seed): Run.of(
            options.project, options.model, dataset, settings(who, dataset), seed=seed
        )
        for seed, who, dataset in product(options.seeds, options.contenders, options.sets)
    }
    if not options.report:
        build_all(list(runs.values()))
    print("| Set | Run | Base | Each seed | Mean |\n|-|-|-|-|-|")
    for dataset, who in product(options.sets, options.contenders):
        if found := [own for seed in options.seeds if (own := runs[dataset, who, seed].metrics)]:
            losses = [own["val_loss"] for own in found]
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(f"| {dataset} | {who} | {found[0]['base_val_loss']:.4f} | {each} | {mean(losses):.4f} |")


if __name__ == "__main__":
    main()
