"""Runs one of lm-evaluation-harness's tasks."""

import json
import os
from typing import Any

from lm_assets.errors import UserError, first_line
from lm_assets.models.distributed.process_group import ProcessGroup
from lm_assets.models.loading import offline
from lm_assets.progress import Log
from lm_assets.store.hashing import hash_value
from lm_assets.worker.job import PREDICTIONS, HarnessTask, Job
from lm_assets.worker.metrics import HarnessMetrics
from lm_assets.worker.tasks.setup import model_to_score


def run(job: Job[HarnessTask], group: ProcessGroup, log: Log) -> HarnessMetrics:
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    task, tokenizer = job.task.name, job.load_tokenizer()
    with offline():
        model = model_to_score(job, job.task.trained, tokenizer, group)
    add_bos = False if job.task.chat_template else None  # A chat template writes any BOS itself.
    scored = HFLM(model, tokenizer=tokenizer, batch_size=8, add_bos_token=add_bos)
    if job.task.project:
        os.chdir(job.task.project)  # Its data files are named from there.
    try:
        manager = TaskManager(include_defaults=not job.task.project)
        report: Any = simple_evaluate(
            scored,
            tasks=[task],
            num_fewshot=job.task.shots,
            samples=_sampled(manager, task, job.task.limit) if job.task.limit else None,
            apply_chat_template=job.task.chat_template,
            fewshot_as_multiturn=job.task.chat_template,
            task_manager=manager,
            bootstrap_iters=1000,
        )
    except Exception as error:
        raise UserError(
            f"evaluation: the harness cannot run `{task}` ({type(error).__name__}: {first_line(error)}); "
            "`lm-eval ls tasks` lists its tasks."
        ) from None
    with (job.output / PREDICTIONS).open("w") as file:
        for name, samples in report["samples"].items():
            file.writelines(json.dumps({"task": name} | sample, default=str) + "\n" for sample in samples)
    tasks = sorted(report["results"], key=lambda name: name != task)
    scores: dict[str, list[float | None]] = {}
    directions = []
    for name in tasks:
        for key, value in report["results"][name].items():
            metric, comma, filter_name = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, int | float):
                spread = report["results"][name].get(f"{metric}_stderr,{filter_name}")
                label = f"{name} " * (len(tasks) > 1) + key.removesuffix(",none")
                scores[label] = [value, spread if isinstance(spread, float) else None]
                directions.append(report["higher_is_better"].get(name, {}).get(metric) is not False)
    if not scores:
        raise UserError(f"evaluation: the task `{task}` gives no score; name another.")
    examples = sum(len({sample["doc_id"] for sample in samples}) for samples in report["samples"].values())
    return {"examples": examples, "higher_is_better": directions[0], "scores": scores}


def _sampled(manager: Any, task: str, limit: int) -> dict[str, list[int]]:
    """A sample of each subtask's questions, which a larger limit contains. The harness takes the first."""
    return {
        name: sorted(sorted(range(len(subtask.eval_docs)), key=hash_value)[:limit])
        for name, subtask in manager.load([task])["tasks"].items()
    }
