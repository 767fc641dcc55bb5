"""Real servers on loopback: SeaweedFS for S3, Postgres, and Ray."""

import os
import random
import secrets
import shlex
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from glob import glob
from pathlib import Path

import psutil

from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.project import BIN, program


def free_ports(count):
    """From below the range that the kernel hands out, so that each stays free over a restart."""
    ports = set()
    while len(ports) < count:
        with suppress(OSError), socket.create_server(("127.0.0.1", port := random.randrange(20000, 30000))):
            ports.add(port)
    return list(ports)


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def end(process):
    """It, and all that it started."""
    with suppress(psutil.NoSuchProcess):
        for each in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()
    process.wait()


class S3:
    def __init__(self, folder):
        self.folder, self.weed = folder, program("weed")
        names = [
            f"{server}.port{kind}" for server in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        ]
        self.ports = dict(zip(names, free_ports(len(names)), strict=True))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test-only",
        }

    def start(self):
        options = [f"-{name}={port}" for name, port in self.ports.items()]
        options += [
            "-s3",
            "-s3.port.iceberg=0",
            "-ip=127.0.0.1",
            "-ip.bind=127.0.0.1",
            "-master.telemetry=false",
            "-master.peers=none",  # Skips the wait for a Raft quorum.
        ]
        options += [f"-dir={self.folder}", "-master.volumeSizeLimitMB=64", "-volume.max=100"]
        with (self.folder / "log").open("a") as log:
            self.process = psutil.Popen(
                [self.weed, "server", *options], stdout=log, stderr=log, env=os.environ | self.environment
            )
        eventually(lambda: listening(self.ports["s3.port"]), 120)

    def stop(self):
        end(self.process)


@contextmanager
def postgres():
    """Gives its URL."""
    initdb = Path(program("initdb", *glob("/usr/lib/postgresql/*/bin/initdb"))).resolve()
    (port,), user = free_ports(1), "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)
        quiet = {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        subprocess.run([initdb, "-D", folder, "-U", "test", "-A", "trust", "--no-sync"], check=True, **quiet)
        options = ["-D", folder, "-p", str(port), "-h", "127.0.0.1", "-k", folder, "-F"]
        server = psutil.Popen([initdb.with_name("postgres"), *options], **quiet)
        try:
            ready = [initdb.with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(port)]
            eventually(lambda: subprocess.call(ready) == 0, 60)
            yield f"postgresql+psycopg2://test@127.0.0.1:{port}/postgres"
        finally:
            server.send_signal(2)
            server.wait()


# Ray swaps 127.0.0.1 for an outward address, and leaves the rest of loopback alone.
RAY_NODES = ("127.0.0.2", "127.0.0.3")
RAY_ON_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray then seeks no address of its own.
    "GLOO_SOCKET_IFNAME": "lo",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


@contextmanager
def ray_nodes(folder, script, port):
    """Runs the docs' lines. Each node has one core, and its own home, working folder and cache."""
    prepare, *starts = script.replace("head.example", RAY_NODES[0]).replace("6379", str(port)).splitlines()
    with ExitStack() as running:
        sockets = running.enter_context(tempfile.TemporaryDirectory())  # Their paths must be short.
        nodes = []
        for number, line in enumerate(starts):
            (home := folder / f"node{number}").mkdir()
            environment = os.environ | RAY_ON_LOOPBACK | {"HOME": str(home), "RAY_TMPDIR": sockets}
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = str(number)  # A second node needs it.
            subprocess.run(["sh", "-c", prepare], env=environment, check=True)
            options = [
                "--block",
                f"--node-ip-address={RAY_NODES[number]}",
                "--num-cpus=1",
                "--object-store-memory=200000000",
            ]
            options += ["--min-worker-port=0", "--max-worker-port=0"]
            log = running.enter_context((home / "log").open("w"))
            command = [BIN / "ray", *shlex.split(line)[1:], *options]
            nodes.append(psutil.Popen(command, cwd=home, env=environment, stdout=log, stderr=log))
            running.callback(end, nodes[-1])
            while "Ray runtime started" not in (said := (home / "log").read_text()):
                assert nodes[-1].poll() is None, said
                time.sleep(0.2)
        yield nodes, sockets
