"""A real Slurm cluster of two nodes. It has no login, so it gets a network of its own: loopback alone."""

import os
import shlex
import subprocess
from contextlib import contextmanager

import psutil
import pytest

from lm_assets_tests.defs.ui import eventually
from lm_assets_tests.project import program
from lm_assets_tests.services import end

# It keeps no accounts, so `sacct` has nothing to say. Its GPUs are stand-ins that Slurm only counts.
_SETTINGS = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0,sched_min_interval=0,bf_interval=1
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=120
MaxArraySize=4
MessageTimeout=60
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=DEFAULT CPUs=4 RealMemory=256000 Gres=gpu:a100:1
NodeName=n1 NodeHostname=localhost Port=17001
NodeName=n2 NodeHostname=localhost Port=17002
PartitionName=gpu Nodes=n1,n2 Default=YES
PartitionName=cpu Nodes=n1,n2
PartitionName=urgent Nodes=n1,n2 PriorityTier=2
PartitionName=closed Nodes=n1,n2 State=DOWN
"""
# Slurm resolves no name unless the machine has an address besides 127.0.0.1.
_START = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo
hostname localhost
touch isolated
"$1" -D &
"$2" -D -N n1 &
"$2" -D -N n2 &
wait
"""


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


@contextmanager
def two_nodes(folder):
    """Meanwhile, Slurm's commands reach this cluster."""
    daemons = [program(name, f"/usr/sbin/{name}") for name in ("slurmctld", "slurmd")]
    program("ip")
    # Every process of a job ends with the namespace of process ids.
    isolated = [program("unshare"), "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Slurm's namespaces need root")
    (folder / "slurm.conf").write_text(_SETTINGS.format(folder=folder))
    (folder / "gres.conf").write_text("Name=gpu Type=a100 File=/dev/zero\n")
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        cluster = psutil.Popen(
            [*isolated, "sh", "-c", _START, "sh", *daemons], cwd=folder, stdout=log, stderr=log
        )
        try:
            (clients := folder / "bin").mkdir()
            for name in ("sbatch", "scancel", "scontrol", "sinfo", "squeue"):
                real = f'{shlex.quote(program(name))} "$@"'
                (clients / name).write_text(
                    f'#!/bin/sh\n[ -z "$SLURMD_NODENAME" ] || exec {real}\n'
                    f"exec nsenter --target {cluster.pid} --net --uts {real}\n"
                )
                (clients / name).chmod(0o755)
            patch.setenv("PATH", str(clients), prepend=os.pathsep)

            def ready():
                assert cluster.poll() is None, (folder / "log").read_text()
                states = ["sinfo", "--noheader", "--Node", "--partition=gpu", "--format=%T"]
                return (folder / "isolated").exists() and slurm(*states).split() == ["idle", "idle"]

            eventually(ready, 120, pause=0.2)
            yield
        finally:
            end(cluster)
