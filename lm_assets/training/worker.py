"""A worker process: one job comes in on standard input, and messages go out as JSON lines."""

import json
import logging
import os
import signal
import sys
import threading
import traceback
import warnings
from typing import Any

from lm_assets.errors import UserError, first_line
from lm_assets.training import stopping


def _obey_parent() -> None:
    while os.read(0, 1):  # The parent holds this pipe open for as long as it lives, however it ends.
        stopping.ask()
    os._exit(1)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    signal.signal(signal.SIGTERM, lambda *_: stopping.ask())
    request = json.loads(sys.stdin.buffer.readline())
    threading.Thread(target=_obey_parent, daemon=True).start()
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print must not be taken for a message.
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)

    def send(**message: Any) -> None:
        channel.write(json.dumps(message) + "\n")

    from lm_assets.training.job import Job
    from lm_assets.training.ranks import Ranks
    from lm_assets.training.step import TooLarge, out_of_memory
    from lm_assets.training.tasks import TASKS

    try:
        job, ranks = Job.from_json(request), Ranks.join()
        send(metrics=TASKS[job.task](job, ranks, lambda line: send(log=line) if ranks.leads else None))
    except UserError as error:
        send(error=str(error))
    except TooLarge as error:
        send(micro_batch_tokens=error.args[0])
    except Exception as error:
        if out_of_memory(error):
            send(
                error="Out of memory. Set `train.gradient_checkpointing: true`, or lower `data.max_length`; "
                "the same command carries on from the last checkpoint."
            )
        elif isinstance(error, OSError) or "os error" in str(error):
            send(error=f"A file could not be used ({first_line(error)}). Nothing built before is lost.")
        else:
            send(crash=traceback.format_exc())
    sys.stderr.flush()
    os._exit(0)  # A tracker's threads could otherwise hold the process open.


if __name__ == "__main__":
    main()
