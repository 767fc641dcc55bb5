"""One trainer's turn at DPO. Its time includes the reference's pass over the timed rows."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from contender import (
    Clock,
    Work,
    by_length,
    main,
    our_network,
    our_run,
    peer_figures,
    peer_model,
    peer_settings,
    timed_rows,
)

BETA = 0.1


def _tokens(row: Work) -> int:
    return 2 * len(row["prompt_ids"]) + len(row["chosen_ids"]) + len(row["rejected_ids"])


def _longest(row: Work) -> int:
    return len(row["prompt_ids"]) + max(len(row["chosen_ids"]), len(row["rejected_ids"]))


def ours(work: Work, rows: list[Work], scratch: Path) -> Work:
    from lm_assets.data.dataset.index import Segment
    from lm_assets.data.tokenizing.sides import Side
    from lm_assets.models.kernels.fused_blocks import fuse
    from lm_assets.recipe.schema import Objective
    from lm_assets.training.objectives.preference import Preference
    from lm_assets.training.objectives.reference import ReferenceScores, content_key, log_probabilities

    def sequence(row: Work, side: Side) -> Segment:
        ids = np.array(row["prompt_ids"] + row[f"{side.name.lower()}_ids"])
        return Segment(ids, np.arange(len(ids)) >= len(row["prompt_ids"]), side)

    examples = [[sequence(row, side) for side in (Side.CHOSEN, Side.REJECTED)] for row in rows]
    longest, untimed, scores = max(map(_longest, rows)), work["untimed"] * work["batch"], {}
    # As in a build, the reference is scored by a model of its own, which is fused without an adapter.
    reference = our_network(work, longest)
    fuse(reference.model.requires_grad_(False))
    for part in (examples[:untimed], examples[untimed:]):
        segments, started = [segment for row in part for segment in row], time.perf_counter()
        scores |= zip(map(content_key, segments), log_probabilities(reference, segments), strict=True)
    scoring = time.perf_counter() - started
    del reference
    ReferenceScores.write(scratch, scores)
    objective = Preference(Objective(type="dpo", beta=BETA), ReferenceScores(scratch))
    clock, figures = our_run(work, our_network(work, longest), examples, scratch, objective)
    return {"speed": sum(map(_tokens, timed_rows(work))) / (clock.timed_seconds(work) + scoring)} | figures


def peer(work: Work, rows: list[Work], scratch: Path) -> Work:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import DPOConfig, DPOTrainer

    class Tokenized(DPOTrainer):
        scoring = 0.0

        def _prepare_dataset(self, dataset: Dataset, *_: Any) -> Dataset:
            return dataset

        def _precompute_ref_logps(self, *arguments: Any) -> Dataset:
            started = time.perf_counter()
            scored = super()._precompute_ref_logps(*arguments)
            self.scoring = time.perf_counter() - started
            return scored

    first, clock = work.get("precompute", False), Clock()
    options = DPOConfig(
        **peer_settings(work, scratch),
        beta=BETA,
        max_length=None,
        precompute_ref_log_probs=first,
        pad_to_multiple_of=work.get("pad_to"),
    )
    trainer = Tokenized(
        peer_model(work),
        args=options,
        train_dataset=Dataset.from_list(by_length(rows, work["batch"], _longest)),
        processing_class=AutoTokenizer.from_pretrained(work["model"]),
        callbacks=[clock],
    )
    trainer.train()
    tokens = sum(map(_tokens, timed_rows(work)))
    scoring = trainer.scoring * tokens / sum(map(_tokens, rows))
    return {"speed": tokens / (clock.timed_seconds(work) + scoring)} | peer_figures(trainer)


if __name__ == "__main__":
    main(ours, peer)
