"""One of srun's tasks: it runs a worker, and writes its messages to a file."""

import os
import pickle
import signal
import socket
import sys
import threading
from pathlib import Path

from lm_assets.backends.slurm.message_file import MessageFile
from lm_assets.backends.worker_process import WorkerProcess, group_settings
from lm_assets.worker.messages import LogLine

JOB = "job.pickle"
TERMINATED = LogLine("Slurm has sent SIGTERM.")


def main(folder: str, main_address: str, port: str) -> None:
    names = ("PROCID", "NTASKS", "LOCALID", "JOB_NUM_NODES")
    process_rank, size, local_rank, nodes = (int(os.environ[f"SLURM_{name}"]) for name in names)
    messages = MessageFile(Path(folder, str(process_rank)))
    signal.signal(signal.SIGTERM, lambda *_: messages.send(TERMINATED))
    settings = group_settings(process_rank, size, local_rank, size // nodes, f"tcp://{main_address}:{port}")
    os.environ.setdefault("OMP_NUM_THREADS", os.environ.get("SLURM_CPUS_PER_TASK", "1"))
    with socket.socket(type=socket.SOCK_DGRAM) as route:  # Nothing is sent.
        route.connect((main_address, int(port)))
        address = route.getsockname()[0]
    worker = WorkerProcess(pickle.loads(Path(folder, JOB).read_bytes()), settings, address)

    def obey() -> None:
        if os.read(0, 1):
            worker.ask_to_stop()

    threading.Thread(target=obey, daemon=True).start()
    for message in worker.messages():
        messages.send(message)


if __name__ == "__main__":
    main(*sys.argv[1:])
