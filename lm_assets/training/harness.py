"""Runs one of lm-evaluation-harness's tasks."""

import json
import os
from pathlib import Path
from typing import Any

from lm_assets.errors import UserError, first_line
from lm_assets.progress import Log
from lm_assets.training.job import PREDICTIONS, Job
from lm_assets.training.predicting import model_to_score
from lm_assets.training.ranks import Ranks


def harness(job: Job, ranks: Ranks, log: Log) -> dict[str, Any]:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    task, tokenizer = job.options["task"], job.load_tokenizer()
    scored = HFLM(model_to_score(job, tokenizer, ranks), tokenizer=tokenizer, batch_size=8)
    own_file = "project" in job.folders
    if own_file:
        os.chdir(job.folder("project"))  # Its data files are named from there.
    try:
        found: Any = simple_evaluate(
            scored,
            tasks=[task],
            num_fewshot=job.options["shots"],
            limit=job.options["limit"],
            task_manager=TaskManager(include_defaults=not own_file),
            bootstrap_iters=1000,
        )
    except Exception as error:
        raise UserError(
            f"evaluation: the harness cannot run `{task}` ({type(error).__name__}: {first_line(error)}); "
            "`lm-eval ls tasks` lists its tasks."
        ) from None
    with Path(job.output, PREDICTIONS).open("w") as file:
        for name, samples in found["samples"].items():
            file.writelines(json.dumps({"task": name} | sample, default=str) + "\n" for sample in samples)
    tasks = sorted(found["results"], key=lambda name: name != task)
    scores, directions = {}, []
    for name in tasks:
        for key, value in found["results"][name].items():
            metric, comma, cleaning = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                spread = found["results"][name].get(f"{metric}_stderr,{cleaning}")
                label = f"{name} " * (len(tasks) > 1) + key.removesuffix(",none")
                scores[label] = [value, spread if isinstance(spread, float) else None]
                directions.append(found["higher_is_better"].get(name, {}).get(metric) is not False)
    if not scores:
        raise UserError(f"evaluation: the task `{task}` gives no score; name another.")
    examples = sum(counts["effective"] for counts in found["n-samples"].values())
    return {"examples": examples, "higher_is_better": directions[0], "scores": scores}
