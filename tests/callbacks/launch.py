import os
import subprocess
import sys
from pathlib import Path

from tests.stores import free_port

ROOT = Path(__file__).parents[2]


def environment(folder):
    return os.environ | {
        "PYTHONPATH": str(ROOT),
        "SL_TRACKER_SPOOL": str(folder / "spool"),
        "OMP_NUM_THREADS": "1",
    }


def python(folder, *arguments):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=folder, env=environment(folder), capture_output=True, text=True, timeout=500
    )


def torchrun(folder, *arguments):
    """Two processes that meet on loopback."""
    address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return python(folder, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, *arguments)
