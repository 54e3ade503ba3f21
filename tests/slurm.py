"""A real Slurm of one node, with two processors and two make-believe GPUs.

Slurm cannot be told to listen on loopback alone, so it runs in a network of its own that has nothing else. It
also has its own mounts and process table. Every process there ends with the first, which has a time limit.
"""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

from tests.requirements import unavailable

_CLIENTS = ("sbatch", "squeue", "scancel", "scontrol", "sinfo")
_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
_LIFETIME_SECONDS = 1500

_CONFIGURATION = """
ClusterName=tests
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
MessageTimeout=60
KillWait=120
ReturnToService=2
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
# With only 127.0.0.1 the C library takes the machine to have no IPv4 address, and Slurm finds no host.
_START = """
set -e
mount --bind hosts /etc/hosts
ip link set lo up
ip address add 127.0.0.2/8 dev lo
munged --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --log-file=munge.log \
    --seed-file=munge.seed --foreground &
while [ ! -S munge.socket ]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
sleep {seconds} &
wait $!
"""


class Slurm:
    """`variables` put its commands on the PATH of a process outside its network."""

    def __init__(self, folder):
        self.folder, host = folder, socket.gethostname().partition(".")[0]
        for name in ("state", "spool", "bin"):
            (folder / name).mkdir()
        (folder / "slurm.conf").write_text(_CONFIGURATION.format(host=host, folder=folder))
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (folder / "hosts").write_text(f"127.0.0.1 localhost {host} {socket.gethostname()}\n")
        (folder / "munge.key").write_bytes(os.urandom(128))
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": _PATH}
        with (folder / "log").open("wb") as log:
            self.process = subprocess.Popen(
                [*_ISOLATED, "sh", "-c", _START.format(seconds=_LIFETIME_SECONDS)],
                cwd=folder,
                env=os.environ | self.variables,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        for name in _CLIENTS:
            # A job sees only Slurm's own processes, and is in its network already.
            network = f"/proc/{self.process.pid}/ns/net"
            enter = f'[ -n "$SLURM_JOB_ID" ] || set -- nsenter --net={network} "$@"'
            script = (
                f'#!/bin/sh\nset -- {shutil.which(name, path=_PATH)} "$@"\n{enter}\nexec timeout 600 "$@"\n'
            )
            (folder / "bin" / name).write_text(script)
            (folder / "bin" / name).chmod(0o755)
        self.variables["PATH"] = f"{folder / 'bin'}:{Path(sys.executable).parent}:{_PATH}"

    def run(self, *words, **options):
        options["env"] = options.get("env", os.environ) | self.variables
        return subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **options)

    def wait_until_idle(self):
        deadline = time.monotonic() + 180
        # Until the controller's socket exists, the network may still be this machine's own.
        while not (self.folder / "munge.socket").exists() or self.run("sinfo", "-ho%t").stdout.split() != [
            "idle"
        ]:
            assert self.process.poll() is None and time.monotonic() < deadline, (
                self.folder / "log"
            ).read_text()
            time.sleep(0.2)


@pytest.fixture(scope="module")
def slurm_cluster():
    programs = ("slurmctld", "slurmd", "munged", "ip", "unshare", "nsenter", "srun", *_CLIENTS)
    if missing := [name for name in programs if not shutil.which(name, path=_PATH)]:
        unavailable(f"Slurm is not installed ({missing[0]} is missing); `make test` installs it where it can")
    if subprocess.run([*_ISOLATED, "true"], capture_output=True, check=False).returncode:
        pytest.skip("Slurm is started only in a network of its own, which this user may not make")
    # The path of a socket must be short.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        cluster = Slurm(Path(folder))
        try:
            cluster.wait_until_idle()
            yield cluster
        finally:
            cluster.process.kill()
            cluster.process.wait()


@pytest.fixture
def slurm(slurm_cluster, monkeypatch):
    for name, value in slurm_cluster.variables.items():
        monkeypatch.setenv(name, value)
    yield slurm_cluster
    slurm_cluster.run("scancel", "--user=root")
    slurm_cluster.wait_until_idle()
