"""`learning_rate: auto` against a grid of five rates, with version 2's other defaults."""

from itertools import product

from short_runs import SETS, Run, arguments, build_all, write_sets

MODELS = ("distilbert/distilgpt2", "EleutherAI/pythia-70m")
RATES = ("auto", 2.5e-4, 5e-4, 1e-3, 2e-3, 4e-3)


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--set", choices=SETS, default="wikitext2")
    options = parser.parse_args()
    write_sets(options.data, options.project)
    runs = {
        (model, rate): Run.of(options.project, model, options.set, {"version": 2}, learning_rate=rate)
        for rate, model in product(RATES, options.models)
    }
    if not options.report:
        build_all(list(runs.values()))
    print(f"| Model | {' | '.join(map(str, RATES))} | `auto` chose |\n|{'-|' * (len(RATES) + 2)}")
    for model in options.models:
        found = [runs[model, rate].metrics for rate in RATES]
        losses = " | ".join(f"{own['val_loss']:.4f}" if own else "" for own in found)
        print(f"| {model} | {losses} | {found[0]['learning_rate'] if found[0] else ''} |")


if __name__ == "__main__":
    main()
