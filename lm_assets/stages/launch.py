"""Runs a job in worker processes, so that its memory is returned and a crash takes nothing else down."""

import os
import queue
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any, Protocol

from lm_assets.data.parallel import cores
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.stages.process import WorkerProcess
from lm_assets.training.job import Job

_RESUME = "The same command carries on from the last checkpoint."
# When a rank dies, the others fail for want of it. Its own end is the news, and may come a moment later.
_ECHO_SECONDS = 2


class Worker(Protocol):
    def messages(self) -> Iterator[dict[str, Any]]:
        """Ends with the one that gives its exit status."""

    def ask_to_stop(self) -> None: ...


Team = Callable[[Job, int], AbstractContextManager[list[Worker]]]
"""Starts a job's ranks, and ends them all on leaving."""


class WorkerLost(UserError):
    """It ended without a word, as when its machine is taken away."""


def rank_settings(rank: int, size: int, local_rank: int, local_size: int, meeting: str) -> dict[str, str]:
    places = {"RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_size}
    settings = {"WORLD_SIZE": size} | (places | {"LM_ASSETS_RENDEZVOUS": meeting} if size > 1 else {})
    return {key: str(value) for key, value in settings.items()}


@contextmanager
def local_team(job: Job, size: int) -> Iterator[list[Worker]]:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as started:
        workers: list[Worker] = []
        for rank in range(size):
            # Meeting through a file opens no port to the network.
            settings = rank_settings(rank, size, rank, size, f"file://{scratch}/rendezvous")
            if size > 1:
                settings["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", str(max(1, cores() // size)))
            workers.append(worker := WorkerProcess(job, settings, "127.0.0.1"))
            started.callback(worker.end)
        yield workers


def run_job(job: Job, log: Log, processes: int = 1, team: Team = local_team) -> dict[str, Any]:
    while True:
        with team(job, processes) as workers:
            outcome = _follow(workers, log)
        if "metrics" in outcome:
            return outcome["metrics"]
        log(f"Memory ran out. Starting again in micro-batches of {outcome['micro_batch_tokens']:,} tokens.")
        job = replace(job, train=replace(job.train, **outcome))


def _follow(workers: list[Worker], log: Log) -> dict[str, Any]:
    messages: queue.Queue[tuple[int, dict[str, Any]]] = queue.Queue()

    def listen(rank: int) -> None:
        for message in workers[rank].messages():
            messages.put((rank, message))

    def until(seconds: float) -> Iterator[tuple[int, dict[str, Any]]]:
        deadline = time.monotonic() + seconds
        with suppress(queue.Empty):
            while True:
                yield messages.get(timeout=max(deadline - time.monotonic(), 0))

    for rank in range(len(workers)):
        threading.Thread(target=listen, args=(rank,), daemon=True).start()
    results: dict[int, dict[str, Any]] = {}
    try:
        while len(results) < len(workers):
            rank, message = messages.get()
            if "log" in message:
                log(message["log"])
            elif "metrics" in message:
                results[rank] = message
            elif rank not in results:
                break
        else:
            return results[0]
    except BaseException:  # Ctrl-C, SIGTERM or a cancel. A second one ends the wait.
        for worker in workers:
            worker.ask_to_stop()
        running = set(range(len(workers))) - results.keys()
        for rank, message in until(float(os.environ.get("LM_ASSETS_GRACE_SECONDS", 60))):
            if "error" in message and rank == 0:
                log(message["error"])
            if "log" not in message and not (running := running - {rank}):
                break
        raise

    crashed = {rank}
    for other, later in until(_ECHO_SECONDS) if "crash" in message and len(workers) > 1 else ():
        if "crash" in later:
            crashed.add(other)
        elif "log" not in later and other not in crashed:
            message = later
            break
    if "micro_batch_tokens" in message:
        return message
    if "error" in message:
        raise UserError(message["error"])
    if "crash" in message:
        raise UserError(f"{message['crash']}A worker failed with the error above. {_RESUME}")
    if message["exit"] < 0:
        raise WorkerLost(
            f"A worker was killed by signal {-message['exit']}; if memory ran out, "
            f"lower `train.micro_batch_tokens`. {_RESUME}"
        )
    raise WorkerLost(f"A worker ended with status {message['exit']}. {_RESUME}")
