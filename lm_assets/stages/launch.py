"""Runs a job in worker processes, so that its memory is returned and a crash takes nothing else down."""

import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from lm_assets.data.parallel import cores
from lm_assets.errors import UserError
from lm_assets.progress import Log
from lm_assets.training.job import Job

ALLOCATOR_ENVIRONMENT = {
    # glibc otherwise hands each large tensor back to the kernel, and faults it in again a moment later.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
    # Its caches of small blocks otherwise pin the gaps between tensors apart, and the heap grows each step.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
WORKER_ENVIRONMENT = ALLOCATOR_ENVIRONMENT | {
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_OFFLINE": "1",  # All that a worker needs is on disk, but bitsandbytes looks for kernels online.
    "WANDB_ERROR_REPORTING": "false",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def run_job(job: Job, log: Log, processes: int = 1) -> dict[str, Any]:
    messages: queue.Queue[tuple[int, dict[str, Any]]] = queue.Queue()
    workers: list[subprocess.Popen[bytes]] = []

    def listen(rank: int, worker: Any) -> None:
        for line in worker.stdout:
            with suppress(ValueError):  # A killed worker's last line may be cut short.
                messages.put((rank, json.loads(line)))
        messages.put((rank, {"exit": worker.wait()}))

    with tempfile.TemporaryDirectory() as scratch:
        try:
            for rank in range(processes):
                worker = _start(job, rank, processes, scratch)
                workers.append(worker)
                threading.Thread(target=listen, args=(rank, worker), daemon=True).start()
            results: dict[int, dict[str, Any]] = {}
            while len(results) < processes:
                rank, message = messages.get()
                if "log" in message:
                    log(message["log"])
                elif "metrics" in message:
                    results[rank] = message["metrics"]
                elif "error" in message:
                    raise UserError(message["error"])
                elif rank not in results:
                    raise UserError(_death(message["exit"]))
            return results[0]
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
                with suppress(OSError):
                    worker.stdin.close()  # type: ignore[union-attr]


def _start(job: Job, rank: int, processes: int, scratch: str) -> subprocess.Popen[bytes]:
    environment = WORKER_ENVIRONMENT | dict(os.environ) | {"WORLD_SIZE": str(processes)}
    environment.pop("LOCAL_RANK", None)
    if processes > 1:
        environment.setdefault("OMP_NUM_THREADS", str(max(1, cores() // processes)))
        environment |= {
            "RANK": str(rank),
            "LOCAL_RANK": str(rank),
            "LOCAL_WORLD_SIZE": str(processes),
            "MASTER_ADDR": "127.0.0.1",
            "LM_ASSETS_RENDEZVOUS": os.path.join(scratch, "rendezvous"),
        }
    # -P keeps a project's own files, such as a `tokenizers.py`, from standing in for a library.
    command = [sys.executable, "-P", "-m", "lm_assets.training.worker"]
    worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
    assert worker.stdin
    worker.stdin.write(json.dumps(asdict(job)).encode() + b"\n")
    worker.stdin.flush()
    return worker


def _death(status: int) -> str:
    cause = f"ended with status {status}; its own error is above"
    if status < 0:
        cause = f"was killed by signal {-status}; if memory ran out, lower `train.micro_batch_tokens`"
    return f"A worker {cause}. The same command carries on from the last checkpoint."
