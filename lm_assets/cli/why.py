"""`lm-assets why`."""

# ruff: noqa: E402

import gc
from pathlib import Path

from lm_assets.cli.terminal import quieten_libraries, say, warn

quieten_libraries()

import torch

from lm_assets.cli.row_lines import print_rows
from lm_assets.errors import UserError
from lm_assets.registry.opening import open_project
from lm_assets.registry.references import find_model, recipe_giving
from lm_assets.registry.without_rows import build_without
from lm_assets.reports.why import Explainer, model_for, own_answer
from lm_assets.serving.given_images import GivenImages

_LEADING = 10


def run(
    ref: str, prompt: str, image: list[Path], answer: str | None, limit: int | None, check: bool, json: bool
) -> None:
    store, images = open_project(), GivenImages.read(image)
    model = find_model(store, ref)
    recipe = recipe_giving(store, model, ref) if check else None
    if check and not recipe:
        raise UserError(
            f"--check: trains a variant, and no recipe gives `{ref}` now. Put its recipe and data back as "
            f"they were; `lm-assets trace {ref}` shows what has changed."
        )
    explainer = Explainer(store, model, warn, images)
    lines = explainer.explain(prompt, answer, limit or (None if json and not check else _LEADING))
    if not json:
        print_rows(lines, json)
    if recipe:
        if len(lines) == explainer.rows.count:
            raise UserError(f"--check: would leave out all {len(lines):,} training rows; lower --limit.")
        before = own_answer(explainer.model, prompt, images)
        del explainer  # Training needs its memory.
        gc.collect()
        torch.cuda.empty_cache()
        variant, without = build_without(store, recipe, (line["id"] for line in lines), warn)
        after = own_answer(model_for(store, without, images), prompt, images)
        outcome = {"variant": variant, "before": before, "after": after, "changed": after != before}
        lines = [line | {"check": outcome} for line in lines]
        (warn if json else say)(
            f"\nWithout these rows, the answer {'changes' if after != before else 'stays the same'}.\n"
            f"  With them     {before!r}\n  Without them  {after!r}\n"
            f"That model is the variant `{variant}`. `lm-assets gc --abandon {variant} --delete` removes it."
        )
    if json:
        print_rows(lines, json)
