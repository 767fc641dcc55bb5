"""A worker process: one job comes in on standard input, and messages go out as JSON lines."""

import base64
import logging
import os
import pickle
import signal
import sys
import threading
import traceback
import warnings

from lm_assets.errors import UserError, first_line
from lm_assets.progress import Notice
from lm_assets.training import stopping
from lm_assets.worker.job import InitialiseTask, MergeTask, TrainTask
from lm_assets.worker.messages import Crashed, Finished, LogLine, Message, OutOfMemory, Refused, encode


def _obey_parent() -> None:
    while os.read(0, 1):  # The parent holds this pipe open for as long as it lives, however it ends.
        stopping.ask()
    os._exit(1)


def silence_libraries() -> None:
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent decides what Ctrl-C ends.
    signal.signal(signal.SIGTERM, lambda *_: stopping.ask())
    if not (line := sys.stdin.buffer.readline()).endswith(b"\n"):  # Its parent was stopped as it started.
        os._exit(1)
    job = pickle.loads(base64.b64decode(line))  # Only its parent can write here.
    threading.Thread(target=_obey_parent, daemon=True).start()
    channel = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What libraries print must not be taken for a message.
    silence_libraries()

    def send(message: Message) -> None:
        channel.write(encode(message))

    def log(line: str) -> None:
        if group.is_main:
            send(LogLine.of(line))

    from lm_assets.models.distributed.process_group import ProcessGroup
    from lm_assets.models.hardware.devices import (
        default_device,
        device_notice,
        idle_gpus_notice,
        local_processes,
    )
    from lm_assets.models.hardware.memory import out_of_memory
    from lm_assets.training.out_of_memory import TooLarge
    from lm_assets.worker.tasks.dispatch import run_task

    try:
        on_device = not isinstance(job.task, InitialiseTask | MergeTask)
        precision = job.train.precision if on_device else "fp32"
        # A card that torch has no kernels for is refused here, before NCCL or accelerate touches it.
        notices = [device_notice(default_device(), precision)] if on_device else []
        notices += [idle_gpus_notice(local_processes())] if isinstance(job.task, TrainTask) else []
        group = ProcessGroup.join(precision)
        for notice in filter(None, notices):
            log(Notice(notice))
        send(Finished(run_task(job, group, log)))
    except UserError as error:
        send(Refused.of(error))
    except TooLarge as error:
        send(OutOfMemory(error.args[0]))
    except Exception as error:
        if out_of_memory(error):
            advice = "Lower `train.memory_gb` or `data.max_length`, or end what else uses the device"
            send(Refused(f"Out of memory. {advice}; the same command carries on from the last checkpoint."))
        elif isinstance(error, OSError) or "os error" in str(error):
            send(Refused(f"A file could not be used ({first_line(error)}). Nothing built before is lost."))
        else:
            send(Crashed(traceback.format_exc()))
    sys.stderr.flush()
    os._exit(0)  # A tracker's threads could otherwise hold the process open.


if __name__ == "__main__":
    main()
