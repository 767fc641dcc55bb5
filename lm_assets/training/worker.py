"""A worker process: one job comes in on standard input, and messages go out as JSON lines."""

import json
import logging
import os
import signal
import sys
import threading
import warnings
from typing import Any

from lm_assets.errors import UserError


def _exit_with_parent() -> None:
    os.read(0, 1)  # The parent holds this pipe open for as long as it lives, however it ends.
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    request = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print must not be taken for a message.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)

    def send(**message: Any) -> None:
        channel.write(json.dumps(message) + "\n")

    import torch

    from lm_assets.training.job import Job
    from lm_assets.training.ranks import Ranks
    from lm_assets.training.tasks import TASKS

    try:
        job, ranks = Job.from_json(request), Ranks.join()
        send(metrics=TASKS[job.task](job, ranks, lambda line: send(log=line) if ranks.leads else None))
    except UserError as error:
        send(error=str(error))
    except torch.OutOfMemoryError:
        send(
            error="Out of memory. Lower `train.micro_batch_tokens`, "
            "or set `train.gradient_checkpointing: true`."
        )
    sys.stderr.flush()
    os._exit(0)  # A tracker's threads could otherwise hold the process open.


if __name__ == "__main__":
    main()
